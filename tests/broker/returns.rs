//! A client gets exactly the returns that it asked for, showing what it sent.

use serde_json::json;

use crate::support::amqp::{Class, Event, Message, message, tx};
use crate::support::broker::{brokers, url};
use crate::support::eventually;
use crate::support::process::Keyway;
use crate::{ACME, start};

/// `NAME.relayed` and the local `events` lead to queues that take keys ending in `home` or `far`.
fn fixture(name: &str) -> Keyway {
    let [a, b] = brokers();
    a.with_queue(name, "#.home");
    b.with_queue(name, "#.far");
    start(&format!(
        r#"
        tenants.acme = {{ secret = "s3", home = "a", unrestricted = true }}
        exchanges."{name}".normalize = ["lowercase"]
        [exchanges.events]
        type = "topic"
        normalize = ["lowercase"]
        bindings = [
          {{ key = "one.#", to = {{ exchange = "{name}" }} }},
          {{ key = "link.#", to = {{ upstream = "b", exchange = "{name}" }} }},
          {{ key = "both.#", to = {{ exchange = "{name}" }} }},
          {{ key = "both.#", to = {{ upstream = "b", exchange = "{name}" }} }},
        ]"#
    ))
}

/// Publishes with equal bodies on every path, each with whether it reaches a queue.
fn mixture(name: &str) -> Vec<(Message, bool)> {
    let paths = [
        (name, "x.home", true),
        (name, "x.lost", false),
        (name, "X.Lost", false),
        ("events", "none", false),
        ("events", "One.home", true),
        ("events", "one.lost", false),
        ("events", "link.far", true),
        ("events", "Link.lost", false),
        ("events", "both.home", true),
        ("events", "both.far", true),
        ("events", "Both.lost", false),
    ];
    let mut random = fastrand::Rng::with_seed(7);
    let mut publish = || {
        let (exchange, key, is_routed) = paths[random.usize(..paths.len())];
        let message = message(exchange, key, "same").with_headers(json!({"z": 1, "a": "b"}));
        (Message { mandatory: random.bool(), ..message }, is_routed)
    };
    (0..1500).map(|_| publish()).collect()
}

#[track_caller]
fn assert_returns(mut returns: Vec<Message>, publishes: Vec<(Message, bool)>, keyway: &Keyway) {
    let lost: Vec<_> =
        publishes.into_iter().filter(|(_, is_routed)| !is_routed).map(|(message, _)| message).collect();
    assert_eq!(keyway.metric("keyway_unroutable_total", ""), lost.len() as u64);
    let mut expected: Vec<_> = lost.into_iter().filter(|message| message.mandatory).collect();
    [&mut returns, &mut expected].into_iter().for_each(|list| list.sort_by(|a, b| a.key.cmp(&b.key)));
    assert_eq!(returns.len(), expected.len());
    assert!(returns == expected);
}

fn returned(event: Event) -> Message {
    match event {
        Event::Return(message) => *message,
        other => panic!("unexpected {other:?}"),
    }
}

#[test]
fn with_confirms() {
    let (keyway, publishes) = (fixture("returns.confirmed"), mixture("returns.confirmed"));
    let mut client = keyway.client(ACME).confirming();
    client.publish(publishes.iter().map(|publish| publish.0.clone()));
    let confirms = client.confirms(1..=publishes.len() as u64);
    assert_eq!((confirms.acked().len(), client.close()), (publishes.len(), vec![]));
    assert_returns(confirms.returns, publishes, &keyway);
}

#[test]
fn without_confirms() {
    let (keyway, publishes) = (fixture("returns.plain"), mixture("returns.plain"));
    let mut client = keyway.client(ACME);
    client.publish(publishes.iter().map(|publish| publish.0.clone()));
    assert_returns(client.close().into_iter().map(returned).collect(), publishes, &keyway);
}

#[test]
fn in_a_transaction_they_come_at_the_commit_and_not_after_a_rollback() {
    let keyway = fixture("returns.tx");
    let mut client = keyway.client(ACME);
    client.publish([message("events", "one.lost", "only watched")]);
    client.select_transactions();
    let lost = |body| ["None", "One.lost"].map(|key| message("events", key, body).mandatory());
    client.publish(lost("rolled back"));
    client.call(Class::Tx(tx::AMQPMethod::Rollback(tx::Rollback {}))).unwrap();
    client.publish(lost("committed"));
    client.publish([message("events", "one.home", "kept")]);
    client.send(1, Class::Tx(tx::AMQPMethod::Commit(tx::Commit {})));
    assert_eq!([(); 2].map(|()| returned(client.event())), lost("committed"));
    assert_eq!(client.event(), Event::Method(Class::Tx(tx::AMQPMethod::CommitOk(tx::CommitOk {}))));
    assert_eq!(client.drain_bodies("returns.tx"), ["kept"]);

    client.publish([message("events", "both.home", "would leave home")]);
    assert!(client.refusal().contains("a transaction cannot leave the home broker"));
}

#[test]
fn in_a_transaction_twins_come_back_as_they_were_published() {
    let keyway = fixture("returns.tx.twins");
    let mut client = keyway.client(ACME);
    client.select_transactions();
    let lost = |exchange, key, body| message(exchange, key, body).mandatory();
    let [plain, local, relayed] = [
        lost("events", "One.lost", "a"),
        lost("events", "one.lost", "b"),
        lost("returns.tx.twins", "one.lost", "b"),
    ];
    let routed = plain.clone().with_headers(json!({"BCC": ["one.home"]}));
    client.publish([routed, plain.clone(), local.clone(), relayed.clone()]);
    client.send(1, Class::Tx(tx::AMQPMethod::Commit(tx::Commit {})));
    let returns = [(); 3].map(|()| returned(client.event()));
    assert!(returns.iter().all(|it| it.header("x-original-routing-key").is_none()));
    assert_eq!(
        returns.map(|it| (it.exchange, it.key)),
        [plain, local, relayed].map(|it| (it.exchange, it.key))
    );
}

#[test]
fn in_a_transaction_twins_with_other_headers_come_back_as_they_were_published() {
    let keyway = fixture("returns.tx.headers");
    let mut client = keyway.client(ACME);
    client.select_transactions();
    let twins = [("events", 1), ("returns.tx.headers", 2), ("events", 3)];
    client
        .publish(twins.map(|(exchange, n)| {
            message(exchange, "one.lost", "").mandatory().with_headers(json!({"n": n}))
        }));
    client.send(1, Class::Tx(tx::AMQPMethod::Commit(tx::Commit {})));
    assert_eq!(twins.map(|_| returned(client.event()).exchange), twins.map(|(exchange, _)| exchange));
}

#[test]
fn over_a_link_a_return_is_not_lost_to_a_twin_that_its_bcc_routed() {
    let keyway = fixture("returns.twins");
    let mut client = keyway.client(ACME).confirming();
    let lost = message("events", "link.lost", "same");
    let twins = [lost.clone().with_headers(json!({"BCC": ["link.far"]})), lost.clone().mandatory()];
    client.publish([&twins; 50].into_iter().flatten().cloned());
    assert_eq!(client.confirms(1..=100).returns, vec![lost.mandatory(); 50]);
}

#[test]
fn with_no_rules_the_brokers_drops_and_their_prefixes_are_counted() {
    let [a, _] = brokers();
    a.with_queue("observed", "orders.*.paid");
    let keyway = Keyway::observing(&url(a.0));
    let mut client = keyway.client("zoe:zoe-password");
    let keys = ["orders.eu.paid", "orders.eu.shipped", "ordres.eu.paid", "ordres.us.paid"];
    client.publish(keys.map(|key| message("observed", key, "")));
    client.publish([message("observed", "later", "").with_headers(json!({"x-delay": 1000}))]);
    eventually("the drops are counted", || {
        keyway.metric("keyway_unroutable_total", "tenant=zoe,stage=broker") == 3
    });
    assert_eq!(client.close(), []);
    assert_eq!(keyway.metric("keyway_unknown_prefix_total", "exchange=observed,prefix=ordres"), 2);
    assert_eq!(keyway.metric("keyway_unknown_prefix_total", ""), 2);
    let typo =
        json!({"tenant": "zoe", "exchange": "observed", "prefix": "ordres", "count": 2, "nearest": "orders"});
    assert_eq!(keyway.admin_get("/v1/unknown-prefixes").json(), json!([typo]));
}

#[test]
fn losses_to_the_rules_and_to_the_broker_are_counted_apart_and_delayed_routes_are_exempt() {
    let mut direct = brokers()[0].with_queue("returns.unseen", "bound");
    // Like a delayed exchange, it returns whatever is mandatory.
    direct.declare_exchange("returns.delayed", "topic", json!({})).unwrap();
    let keyway = start(
        r#"
        tenants.acme = { secret = "s3", home = "a", unrestricted = true }
        exchanges."returns.delayed".watch_returns = false
        exchanges.events = { type = "topic", bindings = [{ key = "*.paid", to = { exchange = "returns.unseen" } }] }"#,
    );
    let mut client = keyway.client(ACME);
    for lost in [
        message("events", "unmatched.sent", ""),
        message("events", "unbound.paid", ""),
        message("returns.delayed", "later", ""),
        message("events", "later.paid", "").with_headers(json!({"x-delay": 1000})),
    ] {
        client.publish(vec![lost; 10]);
    }
    assert_eq!(client.close(), []);
    let unroutable =
        ["stage=rules", "stage=broker", ""].map(|stage| keyway.metric("keyway_unroutable_total", stage));
    assert_eq!(unroutable, [10, 10, 20]);
    let prefixes = ["prefix=unmatched", "prefix=unbound", ""];
    assert_eq!(prefixes.map(|prefix| keyway.metric("keyway_unknown_prefix_total", prefix)), [10, 10, 20]);
}
