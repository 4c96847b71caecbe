//! keyway closes a client without losing what it wrote before it was told, and a right ends when it is withdrawn.

use rustix::process::Signal;
use serde_json::json;

use crate::support::amqp::{Amqp, Class, Event, encode, message, tx};
use crate::support::broker::{brokers, upstreams};
use crate::support::node::free_address;
use crate::support::process::Keyway;
use crate::support::tunnel::{Tunnel, Weather};
use crate::support::{PROMPTLY, eventually, within};
use crate::{ACME, numbers};

fn rules(acme: &str) -> String {
    let [a, b] = brokers();
    format!("{}tenants.acme = {{ {acme} }}", upstreams(a.0, b.0))
}

#[track_caller]
fn assert_arrives(direct: &mut Amqp, queue: &str, count: u32) {
    within(PROMPTLY, "all have arrived", || direct.counts(queue).0 >= count);
    assert_eq!(direct.drain_bodies(queue), numbers(1..=count.into()));
}

#[test]
fn a_consumer_is_not_cancelled_while_the_broker_is_in_its_commit() {
    let (mut direct, tunnel) = (brokers()[0].with_queue("dismissed.commit", "#"), Tunnel::to(brokers()[0].0));
    let keyway = Keyway::start(
        &(upstreams(tunnel.address, brokers()[1].0)
            + "tenants.acme = { secret = 's3', home = 'a', unrestricted = true }"),
    );
    let mut client = keyway.client(ACME);
    client.declare_queue("dismissed.jobs", json!({})).unwrap();
    client.consume("dismissed.jobs").unwrap();
    client.select_transactions();
    // The broker then gets the commit and whatever keyway sends behind it at once.
    tunnel.set(Weather::Frozen);
    client.publish([message("dismissed.commit", "k", 1)]);
    client.send(1, Class::Tx(tx::AMQPMethod::Commit(tx::Commit {})));
    eventually("it is read", || keyway.metric("keyway_publishes_total", "") == 1);
    keyway.signal(Signal::TERM);
    eventually("its consumers are being ended", || keyway.logs().contains("Settling"));
    tunnel.set(Weather::Clear);
    assert!(matches!(client.event(), Event::Method(Class::Tx(tx::AMQPMethod::CommitOk(_)))));
    assert!(client.dismissal().starts_with("320"));
    assert_arrives(&mut direct, "dismissed.commit", 1);
}

#[test]
fn what_waits_behind_a_rate_is_delivered_whatever_the_reason_for_the_close() {
    let mut direct = brokers()[0].with_queue("dismissed", "#");
    let slow = |secret, home| {
        let tenant =
            format!("secret = '{secret}', home = '{home}', unrestricted = true, rate.per_second = 10");
        rules(&tenant) + "\nlimits.drain_timeout = '4s'"
    };
    for (next, code) in [(Some(slow("s3", "b")), "320"), (Some(slow("new", "a")), "403"), (None, "320")] {
        let keyway = Keyway::start(&slow("s3", "a"));
        let mut client = keyway.client(ACME);
        client.publish((1..=500).map(|n| message("dismissed", "k", n)));
        match next {
            Some(next) => assert_eq!(keyway.reload(&next).status, 200),
            None => keyway.signal(Signal::TERM),
        }
        assert!(client.dismissal().starts_with(code));
        client.answer_close();
        assert_arrives(&mut direct, "dismissed", 500);
    }
}

#[test]
fn what_crosses_the_close_is_delivered_under_the_new_grants_unless_the_login_is_revoked() {
    let mut direct = brokers()[0].with_queue("crossing", "#");
    let tenant = |secret, home, keys| {
        rules(&format!(
            "secret = '{secret}', home = '{home}', publish = [{{ exchange = 'crossing', keys = {keys} }}]"
        ))
    };
    for (next, expected) in [(tenant("s3", "b", "['kept']"), 1), (tenant("new", "a", "['#']"), 0)] {
        let keyway = Keyway::start(&tenant("s3", "a", "['#']"));
        let mut client = keyway.client(ACME);
        assert_eq!(keyway.reload(&next).status, 200);
        client.dismissal();
        std::thread::sleep(std::time::Duration::from_millis(100));
        client.publish([message("crossing", "kept", 1), message("crossing", "withdrawn", 2)]);
        client.answer_close();
        assert_eq!(client.event(), Event::EndOfStream);
        assert_eq!(direct.drain_bodies("crossing"), numbers(1..=expected));
    }
}

fn granting(queues: &str, exchange: &str) -> String {
    rules(&format!(
        "secret = 's3', home = 'a', queues = [{queues}], publish = [{{ exchange = '{exchange}' }}]"
    ))
}

#[test]
fn a_channel_that_loses_a_queue_keeps_what_it_published_before_it_heard() {
    let mut direct = brokers()[0].with_queue("notice", "#");
    direct.declare_queue("notice.in", json!({})).unwrap();
    let keyway = Keyway::start(&granting("'notice.in'", "notice"));
    let mut client = keyway.client(ACME);
    client.consume("notice.in").unwrap();
    assert_eq!(keyway.reload(&granting("", "notice")).status, 200);
    eventually("its consumer has ended", || direct.counts("notice.in").1 == 0);
    client.publish((1..=20).map(|n| message("notice", "k", n)));
    assert!(client.refusal().contains("may not use queue 'notice.in'"));
    client.publish([message("notice", "k", 21)]);
    assert_eq!(client.close(), []);
    assert_arrives(&mut direct, "notice", 21);
}

#[test]
fn so_does_one_without_confirms_whose_other_upstream_is_down() {
    let mut direct = brokers()[0].with_queue("notice.outage", "#");
    let keyway = Keyway::start(&format!(
        r#"{}
        limits.publish_timeout = "100ms"
        tenants.acme = {{ secret = "s3", home = "a", unrestricted = true }}
        exchanges.far = {{ type = "fanout", bindings = [{{ to = {{ upstream = "b", exchange = "x" }} }}] }}"#,
        upstreams(brokers()[0].0, free_address())
    ));
    let mut client = keyway.client(ACME);
    client.publish([message("far", "k", "lost")]);
    client.stream.peek(&mut [0]).unwrap();
    client.publish((1..=20).map(|n| message("notice.outage", "k", n)));
    assert!(client.refusal().contains("could not be delivered"));
    assert_arrives(&mut direct, "notice.outage", 20);
}

#[test]
fn a_withheld_body_keeps_neither_a_queue_nor_a_key() {
    let mut direct = brokers()[0].with_queue("withheld", "#");
    direct.declare_queue("withheld.in", json!({})).unwrap();
    let frames = message("withheld", "k", "late").frames(1, 4096);
    for (next, cause) in
        [(granting("", "withheld"), "queue"), (granting("'withheld.in'", "other"), "key 'k'")]
    {
        let keyway = Keyway::start(&granting("'withheld.in'", "withheld"));
        let mut client = keyway.client(ACME);
        client.consume("withheld.in").unwrap();
        client.write(&encode(&frames[..2]));
        eventually("the header is read", || keyway.metric("keyway_publishes_total", "") == 1);
        assert_eq!(keyway.reload(&next).status, 200);
        if cause != "queue" {
            client.write(&encode(&frames[2..]));
        }
        within(PROMPTLY, "its consumer has ended", || direct.counts("withheld.in").1 == 0);
        let reason = client.dismissal();
        assert!(reason.starts_with("403") && reason.contains(cause), "{reason}");
        assert_eq!(direct.drain("withheld"), []);
    }
}
