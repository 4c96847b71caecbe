//! Connections go on with small buffers while others of their tenant hold its whole share.

use rustix::net::sockopt::set_socket_recv_buffer_size;
use serde_json::json;

use crate::support::amqp::{Amqp, Class, Message, message, queue};
use crate::support::broker::brokers;
use crate::support::eventually;
use crate::support::memory::MIB;
use crate::support::process::Keyway;
use crate::{ACME, start};

const RULES: &str = r##"
    limits.max_buffered_bytes = 16_777_216
    tenants.acme = { secret = "s3", home = "a", unrestricted = true }
    exchanges.frugal.normalize = ["lowercase"]
    exchanges.frugal-far = { type = "topic", bindings = [{ key = "kept", to = { upstream = "b", exchange = "frugal" } }] }"##;
/// What buffers may hold in any case. With so small a budget, they get no more.
const SHARE: u64 = 4 << 20;

/// Its queue ends with it.
fn deaf_consumer(keyway: &Keyway) -> Amqp {
    let mut client = keyway.client(ACME);
    set_socket_recv_buffer_size(&client.stream, 16 << 10).unwrap();
    let declare = queue::Declare { exclusive: true, ..Default::default() };
    client.call(Class::Queue(queue::AMQPMethod::Declare(declare))).unwrap();
    client.bind("", "frugal", "flood").unwrap();
    client.consume("").unwrap();
    client
}

fn large(exchange: &str, key: &str) -> Message {
    let mut body = vec![0; 2 * MIB + 1];
    fastrand::fill(&mut body);
    let text: String = (0..100_000).map(|_| fastrand::alphanumeric()).collect();
    Message { body, ..message(exchange, key, "") }.with_headers(json!({ "large": text }))
}

#[track_caller]
fn assert_intact(got: &Message, sent: &Message) {
    assert!(got.body == sent.body, "the body has changed");
    assert!(got.header("large") == sent.header("large"), "the header has changed");
}

#[test]
fn large_publishes_deliveries_returns_and_headers_are_intact_beside_clients_that_do_not_read() {
    let [mut a, mut b] = brokers().map(|broker| broker.with_queue("frugal", "kept"));
    let keyway = start(RULES);
    let is_share_full = || keyway.metric("keyway_buffered_bytes", "") >= SHARE;
    let _deaf: Vec<_> = (0..60).map(|_| deaf_consumer(&keyway)).collect();
    // More than the sockets hold.
    a.publish([message("frugal", "flood", "x".repeat(8 * MIB))]);
    eventually("the share is full", is_share_full);

    let (mut publisher, mut consumer) = (keyway.client(ACME).confirming(), keyway.client(ACME));
    consumer.consume("frugal").unwrap();
    b.consume("frugal").unwrap();
    let mut tags = 1..;
    for (exchange, key) in [("frugal", "kept"), ("frugal", "Kept"), ("frugal-far", "kept")] {
        let sent = large(exchange, key).mandatory();
        publisher.publish_acked(sent.clone(), tags.next().unwrap());
        assert_intact(&if exchange == "frugal" { consumer.delivery() } else { b.delivery() }, &sent);
    }
    // The broker returns the first two, and the rules the third.
    for (exchange, key) in [("frugal", "nowhere"), ("frugal", "Nowhere"), ("frugal-far", "nowhere")] {
        let (sent, tag) = (large(exchange, key).mandatory(), tags.next().unwrap());
        publisher.publish([sent.clone()]);
        let confirms = publisher.confirms(tag..=tag);
        assert_eq!((confirms.acked(), confirms.returns.len()), (vec![tag], 1), "{:?}", confirms.interruption);
        assert_eq!(confirms.returns[0].key, key);
        assert_intact(&confirms.returns[0], &sent);
    }
    assert!(is_share_full(), "the share had room, so no connection was frugal");
}
