//! Every recorded publish reaches exactly the queues that it reached on RabbitMQ.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::process::{explain, run};

fn names<'a>(list: &'a Value, name_of: impl Fn(&'a Value) -> &'a Value) -> BTreeSet<&'a str> {
    list.as_array().into_iter().flatten().filter_map(|item| name_of(item).as_str()).collect()
}

/// The default exchange is relayed, and there the broker takes each key for a queue's name.
fn by_default_exchange<'a>(publish: &'a Value, queues: &BTreeSet<&'a str>) -> BTreeSet<&'a str> {
    let mut keys = BTreeSet::from([publish["routing_key"].as_str().unwrap()]);
    keys.extend(["CC", "BCC"].into_iter().flat_map(|header| names(&publish["headers"][header], |key| key)));
    &keys & queues
}

#[test]
fn import_and_explain_route_as_rabbitmq_did() {
    let mut checked = 0;
    for line in include_str!("../data/routing.jsonl").lines() {
        let scenario: Value = serde_json::from_str(line).unwrap();
        let (success, rules, stderr) = run("import FILE --local", &scenario["definitions"].to_string(), "");
        assert!(success, "{stderr}");
        let publishes = scenario["publishes"].as_array().unwrap();
        for (publish, answer) in publishes.iter().zip(explain(&rules, publishes)) {
            let reached = if publish["exchange"] == "" {
                assert_eq!(answer["deliveries"][0]["exchange"], "");
                by_default_exchange(
                    publish,
                    &names(&scenario["definitions"]["queues"], |queue| &queue["name"]),
                )
            } else {
                let reached = names(&answer["deliveries"], |delivery| &delivery["queue"]);
                assert_eq!(
                    answer["deliveries"].as_array().unwrap().len(),
                    reached.len(),
                    "one copy for each queue"
                );
                assert_eq!(answer["outcome"], if reached.is_empty() { "unroutable" } else { "routed" });
                reached
            };
            assert_eq!(reached, names(&publish["queues"], |queue| queue), "{}: {publish}", scenario["name"]);
            checked += 1;
        }
    }
    assert_eq!(checked, 4024);
}
