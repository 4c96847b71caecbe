//! The example files and the rules in the docs do what they say.

use std::fs;

use serde_json::json;

use crate::support::process::{explain, run};

fn example(name: &str) -> String {
    fs::read_to_string(format!("config/examples/{name}.toml")).unwrap()
}

#[test]
fn each_example_routes_as_it_describes() {
    for (name, tenant, exchange, key, headers, expected) in [
        ("layered", "any", "events", "orders.failed", json!({}), "main support support, main pager pager"),
        (
            "layered",
            "any",
            "events",
            "documents.new",
            json!({"flagged": null, "version": 2}),
            "main review review",
        ),
        (
            "layered",
            "any",
            "orders",
            "orders.created",
            json!({}),
            "cannot publish to internal exchange 'orders'",
        ),
        ("safety-net", "any", "orders", "orders.paid", json!({}), "main orders orders.paid"),
        ("safety-net", "any", "orders", "ordres.paid", json!({}), "main unrouted unrouted"),
        ("multi-tenant", "acme", "events", "/Orders/Acme/Paid", json!({}), "eu events orders.acme.paid"),
        (
            "multi-tenant",
            "acme",
            "events",
            "orders.acme.zoe@example.test",
            json!({}),
            "contract rule 'forbid email'",
        ),
        ("multi-tenant", "globex", "events", "Paid", json!({}), "us events legacy.globex.paid"),
        ("migration", "any", "events", "order.eu.new", json!({}), "main events order.eu.new"),
        (
            "mirroring",
            "shop",
            "events",
            "orders.paid",
            json!({}),
            "audit log shop.orders.paid?, main events orders.paid",
        ),
    ] {
        let question =
            json!({"tenant": tenant, "exchange": exchange, "routing_key": key, "headers": headers});
        let answer = explain(&example(name), &[question]).remove(0);
        let deliveries = answer["deliveries"].as_array().unwrap().iter().map(|to| {
            let parts = [&to["upstream"], to.get("queue").unwrap_or(&to["exchange"]), &to["routing_key"]];
            parts.map(|part| part.as_str().unwrap()).join(" ") + if to["optional"] == true { "?" } else { "" }
        });
        let mut found: Vec<_> = deliveries.chain(answer["reason"].as_str().map(String::from)).collect();
        found.sort_by_key(|part| expected.find(part));
        assert!(found.join(", ").starts_with(expected), "{name} {key}: {answer}");
    }
}

#[test]
fn every_example_loads_and_so_do_the_rules_of_each_page_as_one_file() {
    let pages = ["rules", "adopting", "designing-keys"].map(|name| {
        let page = fs::read_to_string(format!("docs/{name}.md")).unwrap();
        let blocks = page.split("```toml\n").skip(1);
        blocks.map(|block| block.split("```").next().unwrap()).collect::<String>()
    });
    let files = fs::read_dir("config/examples")
        .unwrap()
        .map(|file| fs::read_to_string(file.unwrap().path()).unwrap());
    for rules in files.chain(pages) {
        let (success, _, stderr) = run("check --config FILE --allow-missing-secrets", &rules, "");
        assert!(success, "{stderr}");
    }
}
