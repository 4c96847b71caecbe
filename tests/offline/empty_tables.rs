//! PHP and Erlang write an empty table as `[]`, and Go writes it as `null`.

use serde_json::{Value, json};

use crate::support::process::{Keyway, basic, explain, run};
use crate::{ACME, DEMO};

#[test]
fn every_http_endpoint_takes_an_empty_list_and_no_other() {
    let keyway = Keyway::observing("stdout:");
    let post = |path, properties: &Value| {
        let body = json!({
            "exchange": "x", "routing_key": "k", "properties": properties, "payload": "", "payload_encoding": "string",
        });
        keyway.post(keyway.http, path, &[("authorization", &basic(ACME))], body.to_string().as_bytes())
    };
    for (properties, status) in [
        (json!([]), 200),
        (json!({"headers": []}), 200),
        (json!({"headers": null}), 200),
        (json!([1]), 400),
        (json!({"headers": ["a"]}), 400),
    ] {
        assert_eq!(post("/api/exchanges/%2F/x/publish", &properties).status, status, "{properties}");
        assert_eq!(post("/v1/batch", &properties).json()["status"], status, "{properties}");
    }
    for (headers, status) in [("[]", 200), ("null", 200), ("[1]", 400)] {
        assert_eq!(keyway.publish_with(ACME, "x/k", &[("amqp-headers", headers)], b"").status, status);
    }
}

#[test]
fn explain_and_the_rules_take_an_empty_list() {
    let rules = format!(
        "{DEMO}\n[[tests]]\nexchange = 'events'\nkey = 'orders.acme'\nheaders = []\nexpect.outcome = 'routed'"
    );
    let answers =
        explain(&rules, &[json!({"exchange": "events", "routing_key": "orders.acme", "headers": []})]);
    assert_eq!(answers[0]["outcome"], "routed");
}

#[test]
fn an_export_means_the_same_however_its_empty_tables_are_written() {
    let imported = |empty: Value| {
        let export = json!({
            "exchanges": [{"vhost": "/", "name": "x", "type": "headers", "arguments": empty}],
            "queues": [{"name": "q", "arguments": empty}],
            "bindings": [{"source": "x", "destination": "q", "destination_type": "queue", "arguments": empty}],
            "policies": [{"name": "p", "pattern": "x", "definition": empty}],
        });
        run("import FILE --local", &export.to_string(), "")
    };
    let usual = imported(json!({}));
    assert!(usual.1.contains(r#"queue = "q""#), "{usual:?}");
    assert_eq!(imported(json!([])), usual);
    assert_eq!(imported(json!(null)), usual);
    assert!(!imported(json!([1])).0);
}
