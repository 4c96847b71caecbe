//! Node's amqplib.

use serde_json::json;

use crate::{Program, check};

fn amqplib() -> Program {
    Program::node().args(["scenarios.js"])
}

#[test]
fn each_publish_gets_its_ack_nack_or_return() {
    let expected = json!({
        "acked": Vec::from_iter(0..300),
        "nacked": [300],
        "returned": ["image.Unbound"],
        "received": Vec::from_iter(0..300),
    });
    check(amqplib, "confirms", 303, expected);
}

#[test]
fn rejected_and_expired_messages_are_dead_lettered() {
    let dead = |reason| json!({"body": reason, "reason": reason, "key": "image.resizeFailed", "firstKeys": ["image.resizeRequested"]});
    check(amqplib, "deadLettering", 2, json!([dead("rejected"), dead("expired")]));
}
