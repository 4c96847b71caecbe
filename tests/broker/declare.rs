//! What keyway declares, and what becomes of a client's declares.

use serde_json::json;

use crate::support::amqp::{Class, message, queue};
use crate::support::broker::{brokers, upstreams};
use crate::support::eventually;
use crate::support::process::Keyway;
use crate::support::tunnel::{Tunnel, Weather};
use crate::{ACME, start};

const TENANT: &str = r#"tenants.acme = { secret = "s3", home = "a", unrestricted = true }"#;

#[test]
fn topology_is_made_at_start_on_reload_and_after_a_reconnect() {
    let [a, b] = brokers();
    let tunnel = Tunnel::to(b.0);
    let rules = |name: &str| {
        upstreams(a.0, tunnel.address)
            + &format!(
                r##"{TENANT}
                upstreams.b.declare.exchanges = [{{ name = "amq.reserved", type = "topic" }}, {{ name = "{name}", type = "headers" }}]
                upstreams.b.declare.queues = [{{ name = "{name}", arguments = {{ x-max-length = 10 }} }}]
                upstreams.b.declare.bindings = [{{ source = "{name}", destination = "{name}", arguments = {{ x-match = "all" }} }}]
                exchanges.events = {{ type = "fanout", bindings = [{{ to = {{ upstream = "b", exchange = "{name}" }} }}] }}"##
            )
    };
    let (keyway, mut direct) = (Keyway::start(&rules("declared.first")), b.direct());
    assert_eq!(keyway.publish(ACME, "events/k", "at start").status, 200);
    assert_eq!(keyway.metric("keyway_declare_errors_total", "upstream=b"), 1);
    assert_eq!(keyway.reload(&rules("declared.second")).status, 200);
    assert_eq!(keyway.publish(ACME, "events/k", "on reload").status, 200);
    assert_eq!(
        [direct.drain_bodies("declared.first"), direct.drain_bodies("declared.second")],
        [["at start"], ["on reload"]]
    );

    tunnel.set(Weather::Down);
    eventually("the loss is noticed", || keyway.logs().contains("link lost"));
    direct
        .call(Class::Queue(queue::AMQPMethod::Delete(queue::Delete {
            queue: "declared.second".into(),
            ..Default::default()
        })))
        .unwrap();
    tunnel.set(Weather::Clear);
    assert_eq!(keyway.publish(ACME, "events/k", "after a reconnect").status, 200);
    assert_eq!(direct.drain_bodies("declared.second"), ["after a reconnect"]);
}

#[test]
fn a_service_that_declares_its_topology_runs_unchanged() {
    let keyway = start(&format!(
        r##"{TENANT}
        exchanges."declare.hidden" = {{ type = "fanout", bindings = [{{ to = {{ queue = "declare.q" }} }}] }}
        exchanges."declare.dead".normalize = ["lowercase", "slashes-to-dots"]
        [exchanges."declare.same"]
        type = "topic"
        normalize = ["lowercase"]
        bindings = [{{ key = "#", to = {{ exchange = "declare.same" }} }}]"##
    ));
    let mut client = keyway.client(ACME);
    for name in ["declare.hidden", "declare.same", "declare.dead"] {
        client.declare_exchange(name, "topic", json!({})).unwrap();
    }
    let dead_letters = json!({"x-message-ttl": 0, "x-dead-letter-exchange": "declare.dead", "x-dead-letter-routing-key": "Too/Late"});
    client.declare_queue("declare.expiring", dead_letters).unwrap();
    client.bind("", "declare.same", "Expire.*").unwrap();
    client.declare_queue("declare.q", json!({})).unwrap();
    client.bind("declare.q", "declare.dead", "TOO.*").unwrap();
    client.publish([
        message("declare.hidden", "k", "local"),
        message("declare.same", "EXPIRE.Now", "dead letter"),
    ]);
    client.consume("declare.q").unwrap();
    assert_eq!([(); 2].map(|()| client.delivery().key), ["declare.q", "too.late"]);

    for refused in [
        client.bind("declare.q", "declare.hidden", "#").map(drop),
        client.declare_queue("declare.never", json!({"x-dead-letter-exchange": "declare.hidden"})).map(drop),
        client
            .declare_exchange("declare.never", "topic", json!({"alternate-exchange": "declare.hidden"}))
            .map(drop),
    ] {
        assert!(refused.unwrap_err().starts_with(
            "406 PRECONDITION_FAILED - exchange 'declare.hidden' exists only in keyway's rules"
        ));
    }
    assert!(brokers()[0].direct().bind("declare.q", "declare.hidden", "#").unwrap_err().starts_with("404"));
}

#[test]
fn check_online_names_what_is_missing_and_creates_nothing() {
    let [a, b] = brokers();
    a.with_queue("online.there", "#");
    let rules = upstreams(a.0, b.0)
        + &format!(
            r#"{TENANT}
            upstreams.b.declare.queues = [{{ name = "online.declared" }}]
            [exchanges.events]
            type = "fanout"
            bindings = [
              {{ to = {{ queue = "online.absent" }} }},
              {{ to = {{ exchange = "online.there" }} }},
              {{ to = {{ upstream = "b", exchange = "online.there" }} }},
              {{ to = {{ upstream = "b", queue = "online.declared" }} }},
            ]"#
        );
    let (success, _, stderr) = crate::support::process::run("check --config FILE --online", &rules, "");
    let errors: Vec<_> = stderr
        .lines()
        .filter_map(|line| line.strip_prefix("error: FILE:")?.split_once(": "))
        .map(|it| it.1)
        .collect();
    let expected = [
        "on upstream `a`: no queue 'online.absent' in vhost '/'",
        "on upstream `b`: no exchange 'online.there' in vhost '/'",
    ];
    assert_eq!((success, errors), (false, expected.into()));
    assert!(b.direct().consume("online.declared").unwrap_err().starts_with("404"));
}
