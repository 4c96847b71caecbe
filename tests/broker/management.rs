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
    let both_at = |login: &str, path: &str, body: &str| {
        [management, keyway.http].map(|address| {
            let reply = keyway.post(address, path, &[("authorization", &basic(login))], body.as_bytes());
            (reply.status, serde_json::from_str::<Value>(&reply.body).unwrap_or_default())
        })
    };
    let both =
        |login, target: &str, body: &str| both_at(login, &format!("/api/exchanges/{target}/publish"), body);

    let headers = json!({"s": "é", "i": 1, "d": 1.5, "t": true, "a": [1, "b"], "f": {"k": "v"}});
    let full = json!({"headers": headers, "delivery_mode": 2, "priority": 1, "timestamp": 5, "message_id": "m", "colour": "red"});
    let persistent =
        |changes| request(changes).replace(r#""properties":{}"#, r#""properties":{"delivery_mode":2}"#);
    let base64 = |payload| persistent(json!({"payload": payload, "payload_encoding": "base64"}));
    let with_headers =
        |headers: Value| request(json!({"properties": {"delivery_mode": 2, "headers": headers}}));
    let bodies = [
        request(json!({"properties": full, "payload": "AAH/", "payload_encoding": "base64"})),
        with_headers(json!([])),
        with_headers(json!({})),
        with_headers(json!({"a": 1, "b": 2, "in": [{"a": 3, "b": 4}]})).replace(r#""b""#, r#""a""#),
        persistent(json!({"second": "no"})).replace("second", "payload"),
        base64(" aG\tk=\r"),
        base64("aA= ="),
        base64("aGl="),
    ];
    let paths = [
        "/api/exchanges/%2F/x/publish/",
        "/api/exchanges/%2F/./y/%2E%2E/x/publish",
        "/%61pi/exchanges/%2F/%78/publis%68?columns=routed",
    ];
    let forms = bodies.map(|body| ("/api/exchanges/%2F/x/publish", body));
    for (path, body) in forms.into_iter().chain(paths.map(|path| (path, persistent(json!({}))))) {
        assert_eq!(both_at(LOGIN, path, &body).map(|reply| reply.0), [200, 200], "{path} {body}");
        let [theirs, ours] = &direct.drain("x")[..] else { panic!("not two messages") };
        assert_eq!(theirs, ours, "{path} {body}");
    }

    both(LOGIN, "%2F/x", &request(json!({"properties": {"delivery_mode": 0}})));
    let modes = Vec::from_iter(direct.drain("x").iter().map(|message| *message.properties.delivery_mode()));
    assert_eq!(modes, [Some(0), Some(1)]);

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
        (LOGIN, "%2F/x", "null".into()),
        (LOGIN, "%2F/x", base64("aGk")),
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
        (json!({"properties": []}), [500, 200]),
        (json!({"properties": {"headers": null}}), [500, 200]),
        (json!({"properties": {"headers": [1]}}), [500, 400]),
        (json!({"properties": {"priority": 256}}), [200, 400]),
        (json!({"properties": {"expiration": "soon"}}), [400, 400]),
        (json!({"properties": {"headers": {"CC": "k"}}}), [400, 400]),
    ] {
        assert_eq!(both(LOGIN, "%2F/x", &request(changes)).map(|reply| reply.0), statuses);
    }
}
