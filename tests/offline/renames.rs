//! What a broker gets, and what people are told, of a rename with `deliver = "old"`.

use serde_json::{Value, json};

use crate::ACME;
use crate::support::amqp::message;
use crate::support::process::{Keyway, explain, run};

const RULES: &str = r##"
upstreams.main.urls = ["stdout:"]
tenants.acme = { secret = "demo", home = "main", publish = [{ exchange = "*", keys = ["new.#"], except = ["new.denied"] }] }
upstreams.far.urls = ["stdout:"]

[exchanges.relayed]
normalize = ["lowercase"]
contract = { keys = ["new.*"], forbid = ["number"] }
rename = [
  { from = "old.*", to = "new.{1}", deliver = "old" },
  { from = "both.*", to = "new.{1}", deliver = "old", keep_old = true },
  { from = "kept.*", to = "new.{1}", deliver = "new", keep_old = true },
  { from = "long.#", to = "new.short", deliver = "old" },
]

[exchanges.local]
type = "topic"
rename = [{ from = "old.*", to = "new.{1}", deliver = "old" }]
bindings = [
  { key = "old.a", to = { exchange = "x" } },
  { key = "new.a", to = { exchange = "x" } },
  { key = "new.b", to = { upstream = "far", exchange = "log", key = "{tenant}.{key}" } },
  { key = "old.c", to = { queue = "q" } },
]"##;

/// The key and the headers of the one copy that is delivered.
fn delivered(exchange: &str, key: &str, headers: Value) -> (String, Value) {
    let keyway = Keyway::start(RULES);
    keyway.client(ACME).confirming().publish_acked(message(exchange, key, "").with_headers(headers), 1);
    let [copy] = &keyway.printed()[..] else { panic!("not one copy: {:?}", keyway.printed()) };
    (copy["routing_key"].as_str().unwrap().into(), copy["properties"]["headers"].clone())
}

fn with_origin(exchange: &str, key: &str, mut headers: Value) -> Value {
    headers["x-original-routing-key"] = key.into();
    headers["x-original-exchange"] = exchange.into();
    headers
}

#[test]
fn the_message_keeps_its_key_and_gets_the_new_one_in_bcc() {
    for key in ["old.a", "both.a"] {
        assert_eq!(delivered("relayed", key, json!({})), (key.into(), json!({"BCC": ["new.a"]})));
    }
}

#[test]
fn the_old_key_is_normalized() {
    let headers = with_origin("relayed", "OLD.A", json!({"BCC": ["new.a"]}));
    assert_eq!(delivered("relayed", "OLD.A", json!({})), ("old.a".into(), headers));
}

#[test]
fn each_cc_and_bcc_key_follows_its_own_rule() {
    let sent = json!({"CC": ["new.b", "old.c", "kept.d"], "BCC": ["old.e"]});
    let expected = json!({"CC": ["new.b", "old.c", "new.d"], "BCC": ["new.e", "new.c", "kept.d", "old.e"]});
    assert_eq!(delivered("relayed", "new.a", sent), ("new.a".into(), expected));
}

#[test]
fn a_local_exchange_routes_by_both_keys_and_fills_a_template_with_each() {
    assert_eq!(delivered("local", "old.a", json!({})), ("old.a".into(), json!({"BCC": ["new.a"]})));
    let headers = with_origin("local", "old.b", json!({"BCC": ["acme.new.b"]}));
    assert_eq!(delivered("local", "old.b", json!({})), ("acme.old.b".into(), headers));
    assert_eq!(
        delivered("local", "old.c", json!({})),
        ("q".into(), with_origin("local", "old.c", json!({})))
    );
}

#[test]
fn grants_the_contract_and_metrics_speak_of_the_new_key() {
    let keyway = Keyway::start(RULES);
    let publish = |key| keyway.publish(ACME, &format!("relayed/{key}"), "");
    assert_eq!(publish("old.a").json(), json!({"routed": true, "routing_key": "new.a"}));
    assert!(publish("old.denied").body.contains("may not publish key 'new.denied'"));
    assert!(publish("old.7").body.contains("by key 'new.7'"));
    assert_eq!(keyway.metric("keyway_key_publishes_total", "shape=new.a"), 1);
    assert_eq!(keyway.metric("keyway_renamed_total", "rule=old.*"), 3);
}

#[test]
fn an_old_key_that_normalizing_makes_too_long_is_refused() {
    let question = json!({"exchange": "relayed", "routing_key": format!("long.{}", "İ".repeat(100))});
    assert_eq!(
        explain(RULES, &[question])[0]["reason"],
        "the routing key is 305 bytes long; the limit is 255"
    );
}

#[test]
fn explain_and_rule_tests_show_both_keys() {
    let question = json!({"exchange": "relayed", "routing_key": "old.a", "headers": {"BCC": ["new.b"]}});
    let delivery =
        json!({"upstream": "main", "exchange": "relayed", "routing_key": "old.a", "bcc": ["new.a"]});
    assert_eq!(
        explain(RULES, &[question]),
        [json!({"outcome": "routed", "routing_key": "new.a", "deliveries": [delivery]})]
    );
    let story = run("explain --config FILE relayed old.a", RULES, "").1;
    assert!(story.contains(r#"exchange "relayed" with key "old.a" and BCC ["new.a"]"#), "{story}");

    let test =
        "exchange = 'relayed'\nkey = 'old.a'\nexpect = { key = 'new.a', deliveries = [{ key = 'old.a' }] }";
    let (success, _, stderr) =
        run("check --config FILE --strict", &format!("{RULES}\n[[tests]]\n{test}"), "");
    assert!(success, "{stderr}");
}
