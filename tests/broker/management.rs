//! The same calls to RabbitMQ's management endpoint and to keyway's.

use serde_json::{Value, json};

use crate::support::broker::LOGIN;
use crate::support::node::{Node, free_address};
use crate::support::process::{Keyway, basic};

fn request(changes: Value) -> String {
    let mut request =
        json!({"routing_key": "k", "properties": {}, "payload": "hi", "payload_encoding": "string"});
    request.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    request.to_string()
}

#[test]
fn statuses_and_bodies_are_the_brokers_apart_from_the_listed_differences() {
    let management = free_address();
    let node = Node::start(
        &format!("management.tcp.ip = 127.0.0.1\nmanagement.tcp.port = {}", management.port()),
        "rabbitmq_management",
    );
    node.await_listener(management);
    let mut direct = node.broker.with_queue("x", "k");
    direct.declare_queue("full", json!({"x-max-length": 0, "x-overflow": "reject-publish"})).unwrap();
    let keyway = Keyway::observing(&format!("amqp://{}", node.broker.0));
    let both = |login: &str, target: &str, body: &str| {
        [management, keyway.http].map(|address| {
            let reply = keyway.post(
                address,
                &format!("/api/exchanges/{target}/publish"),
                &[("authorization", &basic(login))],
                body.as_bytes(),
            );
            (reply.status, serde_json::from_str::<Value>(&reply.body).unwrap_or_default())
        })
    };

    let headers = json!({"s": "é", "i": 1, "d": 1.5, "t": true, "a": [1, "b"], "f": {"k": "v"}});
    let full = json!({"headers": headers, "delivery_mode": 2, "priority": 1, "timestamp": 5, "message_id": "m", "colour": "red"});
    both(
        LOGIN,
        "%2F/x",
        &request(json!({"properties": full, "payload": "AAH/", "payload_encoding": "base64"})),
    );
    let [theirs, ours] = &direct.drain("x")[..] else { panic!("not two messages") };
    assert_eq!(theirs, ours);

    let (usual, mut differences) = (request(json!({})), Vec::new());
    for (login, target, body) in [
        (LOGIN, "%2F/x", usual.clone()),
        (
            LOGIN,
            "%2f/amq.default",
            request(json!({"routing_key": "x", "vhost": "/", "name": "x", "props": {}})),
        ),
        (LOGIN, "%2F/x", request(json!({"routing_key": "lost"}))),
        (LOGIN, "%2F/amq.default", request(json!({"routing_key": "full"}))),
        (LOGIN, "%2F/missing", usual.clone()),
        (LOGIN, "%2F/amq.rabbitmq.trace", usual.clone()),
        (LOGIN, "nowhere/x", usual.clone()),
        ("zoe:zoe-password", "shop/amq.topic", usual.clone()),
        ("zoe:wrong", "%2F/x", usual.clone()),
        ("reader:reader-password", "%2F/x", usual.clone()),
        (LOGIN, "%2F/x", "{".into()),
        (LOGIN, "%2F/x", "".into()),
        (LOGIN, "%2F/x", usual.replace("properties", "props")),
        (LOGIN, "%2F/x", r#"{"payload": "hi"}"#.into()),
        (LOGIN, "%2F/x", request(json!({"payload": 7}))),
        (LOGIN, "%2F/x", request(json!({"payload_encoding": "hex"}))),
        (LOGIN, "%2F/x", request(json!({"payload": "!", "payload_encoding": "base64"}))),
        (LOGIN, "%2F/x", request(json!({"properties": {"headers": {"n": null}}}))),
        (LOGIN, "%2F/x", request(json!({"properties": {"user_id": "root"}}))),
    ] {
        let [theirs, ours] = both(login, target, &body);
        differences.extend((theirs != ours).then(|| format!("{target} {body}: {theirs:?} and {ours:?}")));
    }
    assert!(differences.is_empty(), "{differences:#?}");

    for (changes, statuses) in [
        (json!({"routing_key": "k".repeat(256)}), [200, 400]),
        (json!({"properties": []}), [500, 400]),
        (json!({"properties": {"expiration": "soon"}}), [400, 400]),
        (json!({"properties": {"headers": {"CC": "k"}}}), [400, 400]),
    ] {
        assert_eq!(both(LOGIN, "%2F/x", &request(changes)).map(|reply| reply.0), statuses);
    }
}
