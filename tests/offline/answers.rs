//! Answers stay true, and order is kept, with a broker that does what real ones do only at times.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use serde_json::json;

use crate::support::PATIENCE;
use crate::support::amqp::{Basic, Class, Connection, Event, connection, message};
use crate::support::process::Keyway;
use crate::support::scripted::Scripted;
use crate::support::tunnel::{Tunnel, Weather};
use crate::{FAR, NEAR, rules_before};

fn statuses(keyway: &Keyway, lines: [serde_json::Value; 2]) -> Vec<u64> {
    let results = keyway.batch(FAR, &lines.map(|line| format!("{line}\n")).concat());
    results.iter().map(|result| result["status"].as_u64().unwrap()).collect()
}

#[test]
fn a_return_that_the_broker_has_changed_is_never_given_to_another_message() {
    // The first of a pair is routed, and confirmed only after the second has come back.
    let broker = Scripted::start(131_072, |mut received| {
        if received.message.header("routed").is_none() {
            received.message = received.message.with_headers(json!({"x-added": 1}));
            if received.message.key == "garbled" {
                received.message.body = b"compressed".into();
            }
            received.give_back();
            received.ack_with_earlier();
        }
    });
    let keyway = Keyway::start(&rules_before(&broker, ""));
    let pair = |key, second| {
        [
            json!({"exchange": "events", "routing_key": key, "payload": "same", "properties": {"headers": {"routed": 1}}}),
            json!({"exchange": "events", "routing_key": key, "payload": second}),
        ]
    };
    assert_eq!(statuses(&keyway, pair("k", "same")), [200, 422]);
    assert_eq!(statuses(&keyway, pair("k", "other")), [200, 422]);
    assert_eq!(statuses(&keyway, pair("garbled", "other")), [504, 504]);
    assert_eq!(statuses(&keyway, pair("garbled", "other")), [200, 422]);
}

#[test]
fn a_direct_reply_is_not_called_unroutable_by_a_broker_that_returns_it() {
    let broker = Scripted::start(131_072, |received| {
        if received.message.mandatory {
            received.give_back();
        }
        received.ack();
    });
    let keyway = Keyway::start(&rules_before(&broker, ""));
    let targets = ["amq.rabbitmq.reply-to.a.b", "amq.rabbitmq.reply-to.a.b?mandatory=true", "no.queue"];
    assert_eq!(
        targets.map(|key| keyway.publish(NEAR, &format!("amq.default/{key}"), "").status),
        [200, 200, 422]
    );
}

#[test]
fn a_link_needs_no_more_than_the_right_to_write() {
    let broker = Scripted::start(131_072, |received| received.ack());
    assert_eq!(Keyway::start(&rules_before(&broker, "")).publish(FAR, "events/k", "").status, 200);
}

#[test]
fn an_outage_of_optional_destinations_is_not_called_unroutable() {
    let (silent, _held) = Scripted::holding();
    let optional = |upstreams: &[&str]| {
        let to = |name| format!("{{ to = {{ upstream = '{name}', exchange = 'x' }}, optional = true }}");
        format!("{{ type = 'fanout', bindings = [{}] }}", Vec::from_iter(upstreams.iter().map(to)).join(", "))
    };
    let keyway = Keyway::start(&format!(
        "upstreams.down.urls = ['{}']\nexchanges.down = {}\nexchanges.silent = {}\nexchanges.either = {}\n{}",
        crate::url(crate::support::node::free_address()),
        optional(&["down"]),
        optional(&["scripted"]),
        optional(&["down", "dry"]),
        rules_before(&silent, "publish_timeout = '500ms'"),
    ));
    let exchanges = ["down", "silent", "either"];
    assert_eq!(exchanges.map(|it| keyway.publish(FAR, &format!("{it}/k"), "").status), [503, 504, 200]);
    let mut client = keyway.client(FAR).confirming();
    client.publish(exchanges.map(|exchange| message(exchange, "k", "").mandatory()));
    let confirms = client.confirms(1..=3);
    assert_eq!((confirms.acked(), confirms.answers.len(), confirms.returns), (vec![3], 3, vec![]));
}

#[test]
fn messages_after_a_new_secret_do_not_overtake_those_before_it() {
    let arrived = Arc::new(Mutex::new(Vec::new()));
    let queue = arrived.clone();
    let broker = Scripted::start(131_072, move |received| {
        std::thread::sleep(std::time::Duration::from_millis(2));
        queue.lock().unwrap().push(received.message.text().parse::<u64>().unwrap());
        received.ack();
    });
    let keyway = Keyway::start(&format!(
        "tenants.'*' = {{ home = 'dry', unrestricted = true }}\n{}",
        rules_before(&broker, "")
    ));
    let mut client = keyway.client("zoe:first").confirming();
    for (numbers, secret) in [(1..=200, "second"), (201..=210, "third"), (211..=220, "first")] {
        client.publish(numbers.map(|n| message("events", "k", n)));
        let update = connection::UpdateSecret { new_secret: secret.into(), reason: "rotation".into() };
        client.send(0, Class::Connection(Connection::UpdateSecret(update)));
    }
    client.close();
    assert_eq!(*arrived.lock().unwrap(), Vec::from_iter(1..=220));
}

#[test]
fn a_consumer_that_the_broker_has_cancelled_but_kept_does_not_outlive_its_grant() {
    let broker = Scripted::start(131_072, |received| received.ack());
    let rules = |queues| {
        let tenant =
            format!("secret = 's', home = 'scripted', queues = {queues}, publish = [{{ exchange = '' }}]");
        format!("tenants.acme = {{ {tenant} }}\n{}", rules_before(&broker, ""))
    };
    let keyway = Keyway::start(&rules("['slow']"));
    let mut client = keyway.client("acme:s");
    client.consume_with_acks("slow");
    assert!(matches!(client.event(), Event::Method(Class::Basic(Basic::Cancel(_)))));
    assert_eq!(keyway.reload(&rules("[]")).status, 200);
    client.publish([message("", "slow", "secret")]);
    assert_eq!(client.close(), []);
}

#[test]
fn a_message_that_comes_back_only_when_it_is_sent_again_may_have_arrived() {
    let (arrived, first) = mpsc::channel();
    let was_seen = AtomicBool::new(false);
    let broker = Scripted::start(131_072, move |received| {
        if was_seen.swap(true, Ordering::SeqCst) {
            received.give_back();
            received.ack();
        } else {
            arrived.send(()).unwrap();
        }
    });
    let tunnel = Tunnel::to(broker.address);
    let rules = rules_before(&broker, "").replace(&broker.address.to_string(), &tunnel.address.to_string());
    let keyway = Keyway::start(&rules);
    std::thread::scope(|scope| {
        let caller = scope.spawn(|| keyway.publish(FAR, "events/k", "").status);
        first.recv_timeout(PATIENCE).unwrap();
        tunnel.set(Weather::Down);
        tunnel.set(Weather::Clear);
        assert_eq!(caller.join().unwrap(), 504);
    });
}

#[test]
fn a_number_in_json_reaches_the_broker_to_its_last_digit() {
    let (broker, held) = Scripted::holding();
    let keyway = Keyway::start(&rules_before(&broker, ""));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            keyway.publish_with(FAR, "events/k", &[("amqp-headers", r#"{"f": 449.49106478873813}"#)], b"")
        });
        let received = held.next();
        received.ack();
        let expected = message("", "", "").with_headers(json!({"f": 449.491_064_788_738_13}));
        assert_eq!(received.message.header("f"), expected.header("f"));
    });
}

#[test]
fn a_return_from_a_local_exchange_lacks_bcc_like_a_brokers() {
    let (broker, _held) = Scripted::holding();
    let keyway = Keyway::start(&format!("exchanges.none.type = 'direct'\n{}", rules_before(&broker, "")));
    let mut client = keyway.client(FAR).confirming();
    let with = |headers| message("none", "k", "").mandatory().with_headers(headers);
    client.publish([with(json!({"BCC": ["hidden"], "CC": ["shown"], "n": 1}))]);
    assert_eq!(client.confirms(1..=1).returns, [with(json!({"CC": ["shown"], "n": 1}))]);
}
