//! PHP's php-amqplib, which logs in with AMQPLAIN.

use serde_json::json;

use crate::{Program, check};

fn php_amqplib() -> Program {
    Program::php().args(["scenarios.php"])
}

#[test]
fn no_message_is_lost_with_a_connection_for_each_and_no_confirms() {
    check(php_amqplib, "connection_per_message", 20, json!(Vec::from_iter(0..20)));
}
