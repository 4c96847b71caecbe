//! What works against the broker works through keyway, and gets the broker's answer.

use serde_json::json;

use crate::support::amqp::{Class, Event, message, queue};
use crate::support::broker::{brokers, url};
use crate::support::node::Node;
use crate::support::process::Keyway;
use crate::{ACME, start};

const ZOE: &str = "zoe:zoe-password";

#[test]
fn queues_and_bindings_from_before_normalizing_can_be_declared_and_removed() {
    let mut direct = brokers()[0].with_queue("older", "Orders.*");
    let dead = |key| json!({"x-dead-letter-exchange": "older", "x-dead-letter-routing-key": key});
    direct.declare_queue("older.work", dead("Orders.Dead")).unwrap();
    let keyway = start(
        r##"exchanges.older.normalize = ["lowercase"]
        tenants.acme = { secret = "s3", home = "a", unrestricted = true }
        tenants.narrow = { secret = "n", home = "a", queues = ["#"], publish = [{ exchange = "older" }] }"##,
    );
    for login in [ACME, "narrow:n"] {
        let mut client = keyway.client(login);
        assert_eq!(client.declare_queue("older.work", dead("Orders.Dead")).unwrap(), "older.work");
        assert_eq!(client.declare_queue("older.new", dead("Orders.Dead")).unwrap(), "older.new");
        assert_eq!(client.close(), []);
    }
    assert!(direct.declare_queue("older.new", dead("orders.dead")).is_ok());

    let mut client = keyway.client(ACME);
    assert!(client.declare_queue("older.work", dead("Orders.Other")).unwrap_err().starts_with("406"));
    let delete = queue::Delete { queue: "older.work".into(), nowait: true, ..Default::default() };
    client.send(1, Class::Queue(queue::AMQPMethod::Delete(delete)));
    client.declare_queue("older.work", dead("Orders.Dead")).unwrap();
    assert!(direct.declare_queue("older.work", dead("orders.dead")).is_ok());
    client.bind("older", "older", "Orders.*").unwrap();
    let (queue, exchange, routing_key) = ("older".into(), "older".into(), "Orders.*".into());
    let unbind = queue::Unbind { queue, exchange, routing_key, ..Default::default() };
    client.call(Class::Queue(queue::AMQPMethod::Unbind(unbind))).unwrap();
    assert_eq!(client.close(), []);
    direct.publish(["Orders.a", "orders.a"].map(|key| message("older", key, "")));
    assert_eq!(direct.drain("older"), []);
}

#[test]
fn a_tenant_can_publish_its_own_message_again() {
    brokers()[0].with_queue("again", "#");
    let keyway = start(r#"tenants.acme = { secret = "s3", home = "a", unrestricted = true }"#);
    let mut client = keyway.client(ACME).confirming();
    client.publish_acked(message("again", "k", "").with(|it| it.with_user_id("acme".into())), 1);
    let [received] = client.drain("again").try_into().unwrap();
    client.publish_acked(received, 2);
    client.publish([message("again", "k", "").with(|it| it.with_user_id("zoe".into()))]);
    assert!(client.refusal().starts_with("406"));
}

#[test]
fn a_delay_header_hides_no_loss_on_an_exchange_that_cannot_delay() {
    let mut direct = brokers()[0].with_queue("undelayed", "bound");
    direct.declare_exchange("undelayed.unknown", "topic", json!({})).unwrap();
    let keyway = start(
        r#"tenants.acme = { secret = "s3", home = "a", unrestricted = true }
        exchanges.undelayed.broker_type = "topic"
        exchanges.copied = { type = "fanout", bindings = [
          { to = { exchange = "amq.direct" } }, { to = { exchange = "undelayed.unknown" }, optional = true },
        ] }
        exchanges.local = { type = "fanout", bindings = [{ to = { queue = "undelayed.missing" } }] }"#,
    );
    let status = |exchange, millis: i64| {
        let headers = json!({"x-delay": millis}).to_string();
        keyway.publish_with(ACME, &format!("{exchange}/lost"), &[("amqp-headers", &headers)], b"").status
    };
    assert_eq!(
        ["undelayed", "amq.direct", "amq.default", "local", "copied"].map(|it| status(it, 5000)),
        [422; 5]
    );
    assert_eq!([5000, -5000].map(|millis| status("undelayed.unknown", millis)), [200, 422]);
}

#[test]
fn the_broker_judges_sizes_and_impersonators_and_its_interceptors_confuse_no_return() {
    let node = Node::start("max_message_size = 20000000", "");
    let mut direct = node.broker.with_queue("own", "#");
    let keyway = Keyway::observing(&url(node.broker.0));
    let large = "x".repeat(17 << 20);
    keyway.client(ZOE).confirming().publish_acked(message("own", "k", &large), 1);
    assert_eq!((keyway.publish(ZOE, "own/k", &large).status, direct.purge("own")), (200, 2));

    // Whatever the broker refuses costs the lines around it nothing.
    let line = |payload: &str, properties| {
        json!({"exchange": "own", "routing_key": "k", "payload": payload, "properties": properties})
            .to_string()
            + "\n"
    };
    let plain = line("", json!({})).repeat(20);
    let lines = [
        &plain,
        &line("", json!({"user_id": "other"})),
        &plain,
        &line(&"x".repeat(20 << 20), json!({})),
        &plain,
    ];
    let failures = |keyway: &Keyway| {
        let statuses =
            keyway.batch(ZOE, &lines.map(String::as_str).concat()).into_iter().map(|it| it["status"].clone());
        Vec::from_iter(statuses.enumerate().filter(|(_, status)| status != 200))
    };
    assert_eq!(failures(&keyway), [(20, json!(400)), (41, json!(413))]);
    node.ctl("set_user_tags zoe impersonator");
    assert_eq!(failures(&Keyway::observing(&url(node.broker.0))), [(41, json!(413))]);

    node.ctl(concat!(
        "eval persistent_term:put(message_interceptors,[{rabbit_msg_interceptor_routing_node,#{overwrite=>true}},",
        "{rabbit_msg_interceptor_timestamp,#{incoming=>true,overwrite=>true}}])."
    ));
    direct.declare_exchange("docs", "headers", json!({})).unwrap();
    direct.declare_queue("docs", json!({"x-queue-type": "quorum"})).unwrap();
    let (queue, exchange) = ("docs".into(), "docs".into());
    let arguments = crate::support::amqp::table(json!({"format": "pdf"}));
    direct
        .call(Class::Queue(queue::AMQPMethod::Bind(queue::Bind {
            queue,
            exchange,
            arguments,
            ..Default::default()
        })))
        .unwrap();
    let keyway = Keyway::start(&format!(
        "upstreams.a.urls = ['{}']\ntenants.'*'.unrestricted = true\nexchanges.docs.normalize = ['lowercase']",
        url(node.broker.0)
    ));
    let formats = ["pdf", "zip"].repeat(10);
    let line = |format| {
        let properties = json!({"headers": {"format": format}});
        json!({"exchange": "docs", "routing_key": "Doc", "payload": "same", "properties": properties})
            .to_string()
            + "\n"
    };
    let results = keyway.batch(ZOE, &String::from_iter(formats.iter().map(line)));
    assert_eq!(
        Vec::from_iter(results.iter().map(|it| it["status"].as_u64().unwrap())),
        [200, 422].repeat(10)
    );
    for is_transaction in [false, true] {
        let mut client = keyway.client(ZOE);
        if is_transaction {
            client.select_transactions()
        } else {
            client.select_confirms()
        }
        client.publish(formats.iter().zip(0..).map(|(format, n)| {
            let sent = message("docs", "Doc", "same").mandatory().with_headers(json!({"format": format}));
            sent.with(|it| it.with_message_id(format!("{n}").into()))
        }));
        if is_transaction {
            client.send(1, Class::Tx(crate::support::amqp::tx::AMQPMethod::Commit(Default::default())));
        }
        let returns = client.close().into_iter().filter_map(|event| match event {
            Event::Return(back) => Some((back.key, back.properties.message_id().as_ref()?.to_string())),
            _ => None,
        });
        assert!(returns.eq((1..20).step_by(2).map(|n| ("Doc".to_owned(), n.to_string()))));
    }
}
