use serde_json::json;

use crate::ACME;
use crate::support::amqp::{message, value};
use crate::support::broker::{brokers, upstreams};
use crate::support::eventually;
use crate::support::process::Keyway;
use crate::support::tunnel::{Tunnel, Weather};

fn fixture(name: &str) -> (Keyway, Tunnel) {
    let [a, b] = brokers();
    let tunnel = Tunnel::to(b.0);
    let rules = format!(
        r##"
        tenants.acme = {{ secret = "s3", home = "a", unrestricted = true }}
        [exchanges.events]
        type = "topic"
        bindings = [
          {{ key = "orders.#", to = {{ exchange = "{name}" }} }},
          {{ key = "orders.#", to = {{ exchange = "{name}.missing" }}, optional = true }},
          {{ key = "#", to = {{ upstream = "b", exchange = "{name}", key = "{{tenant}}.{{key}}" }}, optional = true }},
        ]"##
    );
    (Keyway::start(&(upstreams(a.0, tunnel.address) + &rules)), tunnel)
}

#[test]
fn optional_copies_count_as_routing_only_when_there_is_nothing_else() {
    let [a, b] = brokers();
    let (mut home, mut mirror) = (a.with_queue("mirror", "orders.paid"), b.with_queue("mirror", "acme.*.*"));
    let (keyway, _tunnel) = fixture("mirror");
    let mut client = keyway.client(ACME).confirming();
    let keys = ["orders.paid", "orders.lost", "only.mirrored", "nowhere"];
    client
        .publish(keys.map(|key| message("events", key, key).mandatory().with_headers(json!({"CC": ["cc"]}))));
    let confirms = client.confirms(1..=4);
    let mut returned: Vec<_> = confirms.returns.iter().map(|message| message.key.as_str()).collect();
    returned.sort();
    assert_eq!((confirms.acked().len(), returned), (4, vec!["nowhere", "orders.lost"]));
    assert_eq!(keyway.publish(ACME, "events/nowhere", "").problem(), "422 unroutable");

    assert_eq!(home.drain_bodies("mirror"), ["orders.paid"]);
    let mirrored = mirror.drain("mirror");
    assert!(mirrored.iter().map(|message| &message.key).eq([
        "acme.orders.paid",
        "acme.orders.lost",
        "acme.only.mirrored"
    ]));
    assert_eq!(mirrored[0].header("CC"), Some(&value(json!(["acme.cc"]))));
    assert_eq!(mirrored[0].header("x-original-exchange"), Some(&value("events".into())));
}

#[test]
fn a_frozen_mirror_delays_nothing_and_its_overflow_is_counted() {
    let mut home = brokers()[0].with_queue("mirror.frozen", "#");
    let (keyway, tunnel) = fixture("mirror.frozen");
    tunnel.set(Weather::Frozen);
    let mut client = keyway.client(ACME).confirming();
    client.publish(vec![message("events", "orders.paid", "x".repeat(1 << 20)); 20]);
    assert_eq!((client.confirms(1..=20).acked().len(), client.close()), (20, vec![]));
    assert_eq!(keyway.publish(ACME, "events/orders.paid", "").status, 200);
    assert_eq!(home.drain("mirror.frozen").len(), 21);
    eventually("the drops are counted", || {
        keyway.metric("keyway_deliveries_total", "upstream=b,result=dropped") == 5
    });
}
