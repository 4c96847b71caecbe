//! A client whose socket has closed consumes nothing, whatever keyway still owes its publishes.

use std::io::Write;

use serde_json::json;

use crate::support::amqp::{
    Amqp, Basic, Class, Connection, Event, basic, encode, exchange, message, queue, tx,
};
use crate::support::broker::{brokers, upstreams, url};
use crate::support::node::{Node, free_address};
use crate::support::process::Keyway;
use crate::support::{PROMPTLY, eventually, within};
use crate::{ACME, numbers};

const SLOW: &str = "slow:s";

/// The exchange `far` leads to an upstream that is down.
fn start() -> Keyway {
    Keyway::start(&format!(
        r#"{}
        limits.publish_timeout = "60s"
        tenants.acme = {{ secret = "s3", home = "a", unrestricted = true }}
        tenants.slow = {{ secret = "s", home = "a", unrestricted = true, rate = {{ per_second = 20, burst = 1 }} }}
        exchanges.far = {{ type = "fanout", bindings = [{{ to = {{ upstream = "b", exchange = "x" }} }}] }}"#,
        upstreams(brokers()[0].0, free_address())
    ))
}

/// A consumer that holds the one message of a new queue, unacked.
fn holding(mut client: Amqp, direct: &mut Amqp, queue: &str) -> Amqp {
    direct.declare_queue(queue, json!({})).unwrap();
    direct.publish([message("", queue, "unacked")]);
    client.consume_with_acks(queue);
    client.delivery();
    client
}

#[track_caller]
fn assert_released(direct: &mut Amqp, queue: &str) {
    within(PROMPTLY, "the consumer has ended and its delivery is back", || direct.counts(queue) == (1, 0));
}

#[test]
fn with_a_publish_waiting_for_another_upstream() {
    let (keyway, mut direct) = (start(), brokers()[0].direct());
    let mut client = holding(keyway.client(ACME), &mut direct, "dead.link");
    let exclusive = queue::Declare { queue: "dead.exclusive".into(), exclusive: true, ..Default::default() };
    client.call(Class::Queue(queue::AMQPMethod::Declare(exclusive))).unwrap();
    client.publish([message("far", "k", "")]);
    drop(client);
    assert_released(&mut direct, "dead.link");
    within(PROMPTLY, "its exclusive queue is gone", || {
        direct.declare_queue("dead.exclusive", json!({})).is_ok()
    });
}

#[test]
fn while_its_own_close_waits_for_another_upstream() {
    let (keyway, mut direct) = (start(), brokers()[0].direct());
    let mut client = holding(keyway.client(ACME), &mut direct, "dead.closing");
    // With an exclusive queue, its connection is closed as a whole and not channel by channel.
    let exclusive = queue::Declare { exclusive: true, ..Default::default() };
    client.call(Class::Queue(queue::AMQPMethod::Declare(exclusive))).unwrap();
    client.publish([message("far", "k", "")]);
    client.send_close();
    assert_released(&mut direct, "dead.closing");
}

#[test]
fn with_publishes_behind_its_rate_which_still_arrive() {
    let (keyway, mut direct) = (start(), brokers()[0].with_queue("dead.paced", "#"));
    let mut client = holding(keyway.client(SLOW), &mut direct, "dead.rate");
    client.publish((1..=200).map(|n| message("dead.paced", "k", n)));
    drop(client);
    assert_released(&mut direct, "dead.rate");
    eventually("all have arrived", || direct.counts("dead.paced").0 == 200);
    assert_eq!(direct.drain_bodies("dead.paced"), numbers(1..=200));
}

#[test]
fn with_a_consume_that_keyway_reads_only_after_its_death() {
    let (keyway, mut direct) = (start(), brokers()[0].with_queue("dead.before", "#"));
    direct.declare_queue("dead.late", json!({})).unwrap();
    direct.publish([message("", "dead.late", "kept")]);
    let mut client = keyway.client(SLOW);
    client.publish((1..=20).map(|n| message("dead.before", "k", n)));
    let consume = basic::Consume { queue: "dead.late".into(), no_ack: true, ..Default::default() };
    client.send(1, Class::Basic(Basic::Consume(consume)));
    client.publish((21..=30).map(|n| message("dead.before", "k", n)));
    drop(client);
    eventually("all have arrived", || direct.counts("dead.before").0 == 30);
    assert_eq!(direct.drain_bodies("dead.late"), ["kept"]);
}

#[test]
fn a_transaction_whose_delivery_has_gone_back_does_not_commit() {
    let (keyway, mut direct) = (start(), brokers()[0].with_queue("dead.results", "#"));
    let mut client = holding(keyway.client(SLOW), &mut direct, "dead.work");
    client.select_transactions();
    client.publish((1..=40).map(|n| message("dead.results", "k", n)));
    client.send(1, Class::Basic(Basic::Ack(basic::Ack { delivery_tag: 1, multiple: false })));
    client.send(1, Class::Tx(tx::AMQPMethod::Commit(tx::Commit {})));
    drop(client);
    assert_released(&mut direct, "dead.work");
    eventually("its connection is over", || keyway.metric("keyway_connections", "protocol=amqp") == 0);
    assert_eq!(direct.drain("dead.results"), []);
}

#[test]
fn nor_does_one_that_holds_an_ack_keep_its_delivery_while_its_publishes_wait() {
    let (keyway, mut direct) = (start(), brokers()[0].with_queue("dead.undone", "#"));
    let mut client = holding(keyway.client(SLOW), &mut direct, "dead.acked");
    client.select_transactions();
    client.send(1, Class::Basic(Basic::Ack(basic::Ack { delivery_tag: 1, multiple: false })));
    client.publish((1..=60).map(|n| message("dead.undone", "k", n)));
    client.send(1, Class::Tx(tx::AMQPMethod::Commit(tx::Commit {})));
    eventually("the ack is read", || keyway.metric("keyway_publishes_total", "") > 0);
    drop(client);
    assert_released(&mut direct, "dead.acked");
    eventually("its connection is over", || keyway.metric("keyway_connections", "protocol=amqp") == 0);
    assert_eq!(direct.drain("dead.undone"), []);
}

#[test]
fn with_more_publishes_than_keyways_socket_holds_and_one_to_an_exchange_that_ends_with_its_queue() {
    let (keyway, mut direct) = (start(), brokers()[0].with_queue("dead.tail", "#"));
    let mut client = keyway.client(SLOW);
    let (exchange, kind) = ("dead.temporary".into(), "fanout".into());
    let temporary = exchange::Declare { exchange, kind, auto_delete: true, ..Default::default() };
    client.call(Class::Exchange(exchange::AMQPMethod::Declare(temporary))).unwrap();
    let own =
        queue::Declare { queue: "dead.own".into(), durable: true, auto_delete: true, ..Default::default() };
    client.call(Class::Queue(queue::AMQPMethod::Declare(own))).unwrap();
    client.bind("dead.own", "dead.temporary", "").unwrap();
    client.consume("dead.own").unwrap();
    let large = vec![message("dead.tail", "k", "x".repeat(16 << 10)); 40];
    client.publish([large.clone(), vec![message("dead.temporary", "k", "")], large].concat());
    drop(client);
    eventually("all have arrived", || direct.counts("dead.tail").0 == 80);
}

#[test]
fn with_its_close_stuck_behind_data_that_keyway_has_no_room_for() {
    let (keyway, mut direct) = (start(), brokers()[0].direct());
    let mut client = holding(keyway.client(SLOW), &mut direct, "dead.stuck");
    let publishes = encode(&message("amq.direct", "dead", "x".repeat(1000)).frames(1, 4096)).repeat(100);
    client.stream.set_write_timeout(Some(std::time::Duration::from_millis(100))).unwrap();
    assert!((0..1000).any(|_| client.stream.write_all(&publishes).is_err()), "the socket never filled");
    drop(client);
    assert_released(&mut direct, "dead.stuck");
}

#[test]
fn during_an_alarm_which_dead_publishers_and_dismissed_consumers_outlast_and_a_withdrawn_grant_does_not() {
    let node = Node::start("", "");
    let rules = |queues| {
        format!(
            "listen.admin_token = 'admin'\nlimits.publish_timeout = '500ms'\nupstreams.a.urls = ['{}?heartbeat=2']
            tenants.acme = {{ secret = 's3', queues = {queues}, publish = [{{ exchange = 'own' }}] }}",
            url(node.broker.0)
        )
    };
    let (keyway, mut direct) = (Keyway::start(&rules("['#']")), node.broker.with_queue("own", "#"));
    let mut consumer = holding(keyway.client(ACME), &mut direct, "held");
    direct.declare_queue("secret", json!({})).unwrap();
    let (mut publisher, mut revoked) = (keyway.client(ACME), keyway.client(ACME));
    revoked.consume("secret").unwrap();
    let leaving = Keyway::start(&rules("['#']"));
    let mut dismissed = leaving.client(ACME);
    direct.declare_queue("idle", json!({})).unwrap();
    dismissed.consume("idle").unwrap();
    let mut direct = node.broker.direct();
    node.set_alarm(true);
    for client in [&mut consumer, &mut publisher, &mut revoked, &mut dismissed] {
        client.publish([message("own", "k", "blocks")]);
        assert!(matches!(client.event(), Event::Method(Class::Connection(Connection::Blocked(_)))));
    }
    publisher.publish((1..=50).map(|n| message("own", "k", n)));
    dismissed.publish((51..=60).map(|n| message("own", "k", n)));
    assert_eq!(leaving.reload(&rules("['#']").replace("%2F", "shop")).status, 200);
    assert!(dismissed.dismissal().starts_with("320"));
    dismissed.answer_close();
    drop((consumer, publisher, dismissed));
    assert_released(&mut direct, "held");

    assert_eq!(keyway.reload(&rules("[]")).status, 200);
    assert!(revoked.dismissal().starts_with("403"));
    within(PROMPTLY, "the revoked consumer has ended", || direct.counts("secret").1 == 0);

    node.set_alarm(false);
    let mut arrived = Vec::new();
    eventually("their messages have arrived", || {
        arrived.extend(direct.drain_bodies("own").into_iter().flat_map(|body| body.parse::<u64>()));
        arrived.sort_unstable();
        arrived == Vec::from_iter(1..=60)
    });
}
