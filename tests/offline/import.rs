use serde_json::{Value, json};

use crate::support::process::{explain, run};

const EXPORT: &str = include_str!("../data/definitions-export.json");

#[test]
fn several_vhosts_need_a_choice() {
    let (success, stdout, stderr) = run("import FILE", EXPORT, "");
    assert_eq!((success, &*stdout), (false, ""));
    assert!(stderr.contains(r#"--vhost; there are "/", "shop", "tenants/eu""#), "{stderr}");
    assert!(
        run("import FILE --vhost tenants/eu", EXPORT, "").1.contains("amqp://localhost:5672/tenants%2Feu")
    );
}

#[test]
fn an_export_of_one_vhost_leads_there() {
    let policy = json!({"vhost": "shop", "name": "p", "pattern": "x", "definition": {}});
    for (mut export, flags) in [
        (json!({"original_vhost_name": "shop"}), ""),
        (json!({"original_vhost_name": "shop"}), " --vhost shop --upstream amqp://localhost:5672/shop"),
        // RabbitMQ 3.10 names the vhost only in these two lists.
        (json!({"policies": [policy]}), ""),
        (json!({"parameters": [{"vhost": "shop", "name": "s", "value": []}]}), ""),
        (json!({}), " --vhost shop"),
        (json!({}), " --upstream amqp://localhost:5672/shop"),
        (json!({"vhosts": [{"name": "/"}, {"name": "shop"}]}), " --upstream amqp://localhost:5672/shop"),
    ] {
        export["exchanges"] = json!([]);
        let (_, rules, stderr) = run(&format!("import FILE{flags}"), &export.to_string(), "");
        assert!(rules.contains(r#"["amqp://localhost:5672/shop"]"#), "{export}{flags}: {rules}{stderr}");
        assert_eq!(stderr, "");
    }
}

#[test]
fn the_vhost_is_never_guessed_in_silence() {
    let named = |vhost| json!({"original_vhost_name": vhost, "exchanges": []}).to_string();
    for (export, flags, error) in [
        (&*named("shop"), " --vhost other", r#"no vhost "other"; it has "shop""#),
        (
            &named("shop"),
            " --upstream amqp://rabbit/%2F",
            r#"--upstream names a vhost that the export does not have"#,
        ),
        (
            EXPORT,
            " --vhost shop --upstream amqp://rabbit/%2F",
            "--vhost and --upstream name different vhosts",
        ),
        (&named(".."), "", r#"a URL cannot name the vhost "..""#),
    ] {
        let (success, rules, stderr) = run(&format!("import FILE{flags}"), export, "");
        assert_eq!((success, &*rules), (false, ""), "{flags}");
        assert!(stderr.contains(error), "{stderr}");
    }
    let (success, _, stderr) = run("import FILE", r#"{"rabbit_version": "3.13.7", "exchanges": []}"#, "");
    assert!(success && stderr.contains(r#"does not name its vhost, so the rules lead to "/""#), "{stderr}");
}

#[test]
fn a_login_in_the_url_stays_out_of_the_rules() {
    let (_, rules, stderr) = run("import FILE --upstream amqp://me:hunter2@rabbit/shop", EXPORT, "");
    assert!(rules.contains(r#"["amqp://rabbit/shop"]"#), "{rules}");
    assert!(stderr.contains("login in --upstream is left out") && !stderr.contains("hunter2"), "{stderr}");
}

#[test]
fn a_local_import_follows_policies_and_names_what_it_leaves() {
    let (_, rules, stderr) = run("import FILE --vhost shop --local", EXPORT, "");
    assert!(stderr.contains(r#""shards" has the plugin type "x-consistent-hash""#), "{stderr}");
    for (exchange, key, expected) in [
        ("events", "order.eu.created", json!(["orders.created"])),
        ("events", "order.eu.paid", json!([])),
        ("events", "other", json!(["unrouted.q"])),
        ("events", "payment.cash.ok", json!(["payments.lost.q"])),
        ("events", "click.1", json!(["shards"])),
        ("events.legacy", "other", json!([])),
    ] {
        let answer = explain(&rules, &[json!({"tenant": "admin", "exchange": exchange, "routing_key": key})])
            .remove(0);
        let deliveries = answer["deliveries"].as_array().unwrap().iter();
        assert_eq!(
            deliveries.map(|to| to.get("queue").unwrap_or(&to["exchange"]).clone()).collect::<Value>(),
            expected,
            "{key}"
        );
    }
}

#[test]
fn a_plain_import_relays_everything_and_reports_unbound_keys() {
    let (_, rules, _) = run("import FILE --vhost shop --upstream amqp://rabbit/shop", EXPORT, "");
    let answers = explain(
        &rules,
        &["order.x", "ordres.x"].map(|key| json!({"exchange": "events", "routing_key": key})),
    );
    assert!(answers.iter().all(|answer| answer["deliveries"][0]["exchange"] == "events"));
    assert_eq!([0, 1].map(|index| answers[index].get("reported").is_some()), [false, true]);
}

#[test]
fn names_stay_text() {
    let odd = "a\"b'\n${HOME} $${x} \u{7F}{key}]";
    let binding =
        json!({"source": odd, "destination": odd, "destination_type": "queue", "arguments": { odd: odd }});
    let export = json!({"exchanges": [{"name": odd, "type": "headers"}], "bindings": [binding]});
    let (_, rules, _) = run("import FILE --local", &format!("\u{FEFF}{export}"), "");
    let answers = explain(&rules, &[json!({"exchange": odd, "routing_key": "", "headers": { odd: odd }})]);
    assert_eq!(answers[0]["deliveries"][0]["queue"], odd);
}

/// `front` leads to the headers exchange `odd`, which has a binding with these arguments. `plain` stands apart.
fn export_with(arguments: &Value) -> Value {
    json!({
        "exchanges": [
            {"name": "front", "type": "fanout"},
            {"name": "odd", "type": "headers"},
            {"name": "plain", "type": "fanout"},
        ],
        "bindings": [
            {"source": "front", "destination": "odd", "destination_type": "exchange"},
            {"source": "odd", "destination": "q", "destination_type": "queue", "arguments": arguments},
            {"source": "plain", "destination": "q", "destination_type": "queue"},
        ],
    })
}

/// The exchanges of [`export_with`] that stay relayed, and the warnings.
fn relayed_after_import(export: &Value) -> (Vec<&'static str>, String) {
    let (_, rules, stderr) = run("import FILE --local --ignore-permissions", &export.to_string(), "");
    let names = ["front", "odd", "plain"];
    let answers = explain(&rules, &names.map(|name| json!({"exchange": name, "routing_key": ""})));
    let relayed =
        names.into_iter().zip(answers).filter(|(name, it)| it["deliveries"][0]["exchange"] == *name);
    (relayed.map(|(name, _)| name).collect(), stderr)
}

#[test]
fn a_binding_that_rules_cannot_express_keeps_its_exchange_relayed() {
    let deep = (0..70).fold(json!("v"), |inner, _| json!([inner]));
    for (name, mut arguments) in [
        ("t", json!({"t": {"n": null}})),
        ("t", json!({"t": [null]})),
        ("t", json!({"t": u64::MAX})),
        ("t", json!({"t": deep})),
        ("t", json!({"t": [null], "x-match": "any"})),
        ("x-t", json!({"x-t": [null], "x-match": "all-with-x"})),
        ("x-t", json!({"x-t": [null], "x-match": "any-with-x"})),
        ("x-match", json!({"x-match": "most"})),
    ] {
        arguments["other"] = json!(1);
        let (relayed, stderr) = relayed_after_import(&export_with(&arguments));
        assert_eq!(relayed, ["front", "odd"], "{arguments}");
        assert!(stderr.contains(r#"exchange "odd" stays relayed"#), "{stderr}");
        assert!(stderr.contains(&format!(r#"argument "{name}" of its binding to "q""#)), "{stderr}");
    }
}

#[test]
fn a_value_whose_type_a_broker_does_not_export_keeps_its_exchange_relayed() {
    for value in [json!("undefined"), json!(["undefined"]), json!([1]), json!({"n": 1.5})] {
        let mut export = export_with(&json!({"t": value}));
        assert_eq!(relayed_after_import(&export).0, [""; 0], "written by hand, {value} is what it says");
        export["rabbit_version"] = json!("4.2.5");
        assert_eq!(relayed_after_import(&export).0, ["front", "odd"], "{value}");
    }
}

#[test]
fn an_argument_that_the_broker_ignores_keeps_nothing_relayed() {
    for arguments in [
        json!({"x-t": [null], "a": null}),
        json!({"x-t": [null], "x-u": "undefined", "x-match": "any", "a": 1}),
    ] {
        let mut export = export_with(&arguments);
        export["rabbit_version"] = json!("4.2.5");
        export["bindings"][2]["arguments"] = json!({"t": [null]});
        assert_eq!(relayed_after_import(&export).0, [""; 0], "{arguments}");
    }
}

#[test]
fn a_federated_exchange_stays_relayed() {
    for setting in ["federation-upstream", "federation-upstream-set"] {
        let mut export = export_with(&json!({}));
        export["policies"] = json!([{"pattern": "^odd$", "definition": { setting: "all" }}]);
        let (relayed, stderr) = relayed_after_import(&export);
        assert_eq!(relayed, ["front", "odd"], "{stderr}");
    }
}

#[test]
fn a_bad_line_for_explain_spares_the_others() {
    let good = r#"{"exchange": "events", "routing_key": "Orders/Acme"}"#;
    let (success, stdout, stderr) =
        run("explain --config FILE --jsonl", crate::DEMO, &format!("\u{FEFF}{good}\r\n\r\n{{}}\n{good}"));
    let routed = r#"{"outcome":"routed","routing_key":"orders.acme","deliveries":[{"upstream":"main","exchange":"orders","routing_key":"orders.acme"}]}"#;
    let lines: Vec<_> = stdout.lines().collect();
    assert_eq!((success, lines.len(), lines[0], lines[2]), (false, 3, routed, routed));
    assert!(stderr.contains("input line 3: missing field `exchange`"), "{stderr}");
}
