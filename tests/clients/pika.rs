//! Python's pika.

use serde_json::json;

use crate::{Program, check};

fn pika() -> Program {
    Program::python().args(["pika_scenarios.py"])
}

#[test]
fn rpc_is_answered_through_direct_reply_to() {
    let replies = json!([["0", "ONE"], ["1", "TWO"], ["2", "THREE"]]);
    check(
        pika,
        "rpc_with_direct_reply_to",
        6,
        json!({"address": "amq.rabbitmq.reply-to", "replies": replies}),
    );
}

#[test]
fn rpc_is_answered_through_a_server_named_queue() {
    let replies = json!([["0", "ONE"], ["1", "TWO"], ["2", "THREE"]]);
    check(pika, "rpc_with_server_named_queue", 6, json!({"address": "amq.gen", "replies": replies}));
}

#[test]
fn a_transaction_delivers_on_commit_and_never_after_rollback() {
    let expected = json!({"before_commit": [], "after_commit": ["kept", ""], "after_rollback": ["next"]});
    check(pika, "transactions", 4, expected);
}

#[test]
fn a_consumer_hears_that_the_broker_cancelled_it() {
    check(pika, "cancel_from_broker", 1, json!({"got": ["last"], "cancelled": ["watcher"], "is_open": true}));
}

#[test]
fn prefetch_holds_messages_back_and_nack_and_recover_bring_them_again() {
    let expected = json!({
        "prefetched": ["a", "b"],
        "held_back": 1,
        "after_requeue": ["a again"],
        "after_discard": ["c"],
        "after_recover": ["a again", "c again"],
        "left": [],
    });
    check(pika, "qos_nack_recover", 3, expected);
}

#[test]
fn an_exclusive_queue_belongs_to_its_connection_and_ends_with_it() {
    check(pika, "exclusive_queue", 1, json!({"owner": ["hello"], "other": 405, "after_close": 404}));
}

#[test]
fn a_connection_goes_on_after_updating_its_secret() {
    check(pika, "update_secret", 2, json!(["before", "after"]));
}

#[test]
fn user_id_must_be_the_login_and_arrives_as_the_brokers_user() {
    check(pika, "user_id", 2, json!({"forged": 406, "arrived": [["own", "keyway"]]}));
}
