//! Deliveries to another upstream, when it or the way to it fails.

use serde_json::json;

use crate::support::amqp::{Event, Message, message};
use crate::support::broker::{brokers, upstreams, url};
use crate::support::eventually;
use crate::support::process::Keyway;
use crate::support::tunnel::{Tunnel, Weather};
use crate::{ACME, numbers};

/// On `events`, `far` goes to the exchange `name` behind the tunnel, and `both` to the one at home too.
fn fixture(name: &str, limits: &str) -> (Keyway, Tunnel) {
    let [a, b] = brokers();
    let tunnel = Tunnel::to(b.0);
    let rules = format!(
        r#"
        limits = {{ {limits} }}
        tenants.acme = {{ secret = "s3", home = "a", unrestricted = true }}
        [exchanges.events]
        type = "topic"
        bindings = [
          {{ key = "both", to = {{ exchange = "{name}" }} }},
          {{ key = "*", to = {{ upstream = "b", exchange = "{name}" }} }},
        ]"#
    );
    (Keyway::start(&(upstreams(a.0, tunnel.address) + &rules)), tunnel)
}

#[test]
fn a_missing_exchange_closes_the_channel_with_the_brokers_words() {
    let (keyway, _tunnel) = fixture("links.missing", "");
    let mut client = keyway.client(ACME).confirming();
    client.publish([message("events", "far", "")]);
    assert_eq!(client.refusal(), "404 NOT_FOUND - no exchange 'links.missing' in vhost '/'");

    let mut direct = brokers()[1].with_queue("links.missing", "#");
    client.publish([message("events", "far", "now it exists")]);
    assert_eq!(client.close(), []);
    assert_eq!(direct.drain_bodies("links.missing"), ["now it exists"]);
}

#[test]
fn one_brokers_nack_is_the_publishers_nack() {
    let [a, b] = brokers();
    a.with_queue("links.full", "#");
    let mut direct = b.direct();
    direct.declare_exchange("links.full", "fanout", json!({})).unwrap();
    direct.declare_queue("links.full", json!({"x-max-length": 2, "x-overflow": "reject-publish"})).unwrap();
    direct.bind("links.full", "links.full", "").unwrap();
    let (keyway, _tunnel) = fixture("links.full", "");

    let mut client = keyway.client(ACME).confirming();
    client.publish((1..=4).map(|n| message("events", "both", n)).chain([message("links.full", "home", 5)]));
    assert_eq!(client.confirms(1..=5).acked(), [1, 2, 5]);
    assert_eq!(keyway.publish(ACME, "events/far", "").problem(), "503 rejected");
    assert_eq!(keyway.publish(ACME, "events/both", "").problem(), "504 unknown");
}

#[test]
fn a_cut_link_sends_again_in_order() {
    let mut direct = brokers()[1].with_queue("links.cut", "#");
    let (keyway, tunnel) = fixture("links.cut", "");
    let mut client = keyway.client(ACME).confirming();
    client.publish([message("events", "far", 1)]);
    assert_eq!(client.confirms(1..=1).acked(), [1]);

    tunnel.set(Weather::Mute);
    client.publish((2..=50).map(|n| message("events", "far", n)));
    let mut arrived = Vec::new();
    eventually("the broker has them", || {
        arrived.extend(direct.drain_bodies("links.cut"));
        arrived == numbers(1..=50)
    });
    tunnel.set(Weather::Down);
    client.publish((51..=100).map(|n| message("events", "far", n)));
    eventually("the loss is noticed", || keyway.logs().contains("link lost"));
    tunnel.set(Weather::Clear);
    assert_eq!(client.confirms(2..=100).acked().len(), 99);
    assert_eq!(direct.drain_bodies("links.cut"), numbers(2..=100));
    assert!(keyway.metric("keyway_resends_total", "upstream=b") >= 49);
}

#[test]
fn an_upstream_that_stays_away_fails_its_own_deliveries_and_no_others() {
    let _queues = brokers().map(|broker| broker.with_queue("links.away", "#"));
    let (keyway, tunnel) = fixture("links.away", "publish_timeout = '1s'");
    assert_eq!(keyway.publish(ACME, "events/far", "").status, 200);
    tunnel.set(Weather::Mute);
    assert_eq!(keyway.publish(ACME, "events/far", "").problem(), "504 unknown");
    tunnel.set(Weather::Down);
    eventually("the loss is noticed", || keyway.logs().contains("link lost"));
    assert_eq!(keyway.publish(ACME, "events/far", "").problem(), "503 unavailable");

    let mut client = keyway.client(ACME).confirming();
    client.publish([message("events", "far", ""), message("links.away", "home", "")]);
    assert_eq!(client.confirms(2..=2).acked(), [2]);
    assert_eq!(client.confirms(1..=1).answers, [(1, false)].into());

    let mut unconfirmed = keyway.client(ACME);
    unconfirmed.publish([message("events", "far", "")]);
    unconfirmed.send_close();
    assert!(
        matches!(unconfirmed.event(), Event::ChannelClosed(reason) if reason.contains("could not be delivered"))
    );
    assert!(matches!(unconfirmed.event(), Event::ConnectionClosed(_)));
}

#[test]
fn a_full_share_pauses_amqp_and_http_and_loses_nothing() {
    let mut direct = brokers()[1].with_queue("links.buffer", "#");
    let (keyway, tunnel) = fixture("links.buffer", "max_buffered_bytes = 100_000");
    tunnel.set(Weather::Frozen);
    let mut client = keyway.client(ACME).confirming();
    let sent: Vec<Message> = (1..=100).map(|n| message("events", "far", format!("{n:10000}"))).collect();
    std::thread::scope(|scope| {
        scope.spawn(|| client.publish(sent.clone()));
        eventually("the buffer fills", || keyway.metric("keyway_buffered_bytes", "") >= 30_000);
        let posted = scope.spawn(|| keyway.publish(ACME, "events/far", &"x".repeat(10_000)));
        std::thread::sleep(std::time::Duration::from_millis(300));
        assert!(keyway.metric("keyway_publishes_total", "") <= 5);
        tunnel.set(Weather::Clear);
        assert_eq!(posted.join().unwrap().json()["routed"], true);
    });
    assert_eq!(client.confirms(1..=100).acked().len(), 100);
    let arrived = direct.drain("links.buffer");
    let over_amqp = arrived.iter().map(|got| &got.body).filter(|body| body[0] != b'x');
    assert!(arrived.len() == 101 && over_amqp.eq(sent.iter().map(|sent| &sent.body)));
}

#[test]
fn a_stalled_upstream_leaves_room_for_the_others() {
    let [mut near, mut far] = brokers().map(|broker| broker.with_queue("links.share", "#"));
    let (keyway, tunnel) = fixture("links.share", "max_buffered_bytes = 4_000_000");
    tunnel.set(Weather::Frozen);
    let mut client = keyway.client(ACME).confirming();
    let line = json!({"exchange": "events", "routing_key": "far", "payload": "x".repeat(50_000)}).to_string();
    std::thread::scope(|scope| {
        scope.spawn(|| client.publish((1..=100).map(|n| message("events", "far", format!("{n:50000}")))));
        let batch = scope.spawn(|| keyway.batch(ACME, &format!("{line}\n").repeat(100)));
        eventually("its share fills", || keyway.metric("keyway_buffered_bytes", "") >= 1_300_000);
        for n in 1..=20 {
            assert_eq!(keyway.publish(ACME, "links.share/near", &n.to_string()).json()["routed"], true);
        }
        assert!(keyway.metric("keyway_publishes_total", "") < 20 + 30);
        tunnel.set(Weather::Clear);
        assert_eq!(batch.join().unwrap().iter().filter(|result| result["routed"] == true).count(), 100);
    });
    assert_eq!(client.confirms(1..=100).acked().len(), 100);
    assert_eq!(near.drain_bodies("links.share"), numbers(1..=20));
    assert_eq!(far.drain("links.share").len(), 200);
}

#[test]
fn several_stalled_upstreams_with_many_publishers_still_leave_room() {
    let [a, b] = brokers();
    let (mut near, tunnel) = (a.with_queue("links.shares", "#"), Tunnel::to(b.0));
    tunnel.set(Weather::Frozen);
    let rules = format!(
        r#"
        upstreams.c.urls = ["{}"]
        limits = {{ max_buffered_bytes = 1_000_000, publish_timeout = "60s" }}
        tenants.acme = {{ secret = "s3", home = "a", unrestricted = true }}
        [exchanges.events]
        type = "direct"
        bindings = [
          {{ key = "b", to = {{ upstream = "b", exchange = "amq.direct" }} }},
          {{ key = "c", to = {{ upstream = "c", exchange = "amq.direct" }} }},
        ]"#,
        url(tunnel.address),
    );
    let keyway = Keyway::start(&(upstreams(a.0, tunnel.address) + &rules));
    let publish = |key| {
        let mut client = keyway.client(ACME).confirming();
        client.publish([message("events", key, "x".repeat(30_000))]);
        client
    };
    let stalled: Vec<_> = ["b", "c"].repeat(30).into_iter().map(publish).collect();
    eventually("their shares fill", || keyway.metric("keyway_buffered_bytes", "") >= 600_000);
    assert_eq!(keyway.publish(ACME, "links.shares/near", "passes").json()["routed"], true);
    assert!(keyway.metric("keyway_publishes_total", "") < 30);

    tunnel.set(Weather::Clear);
    stalled.into_iter().for_each(|mut client| assert_eq!(client.confirms(1..=1).acked(), [1]));
    assert_eq!(near.drain_bodies("links.shares"), ["passes"]);
}
