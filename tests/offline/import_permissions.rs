//! Whose publishes `import --local` lets keyway route, and whose it leaves to the broker.

use serde_json::{Value, json};

use crate::support::process::{explain, run};

/// `events` feeds the queue `all`, and `user` may write to what matches `write`.
fn export(user: &str, write: &str) -> Value {
    json!({
        "rabbit_version": "4.2.5",
        "vhosts": [{"name": "shop"}],
        "permissions": [{"user": user, "vhost": "shop", "configure": "", "write": write, "read": ""}],
        "topic_permissions": [],
        "exchanges": [{"name": "events", "type": "topic"}],
        "bindings": [{"source": "events", "destination": "all", "destination_type": "queue", "routing_key": "#"}],
    })
}

fn adding(mut export: Value, list: &str, item: Value) -> Value {
    export[list].as_array_mut().unwrap().push(item);
    export
}

fn without(mut export: Value, lists: &[&str]) -> Value {
    lists.iter().for_each(|list| _ = export.as_object_mut().unwrap().remove(*list).unwrap());
    export
}

/// The rules, which pass `check --strict`, and the warnings.
#[track_caller]
fn import(export: &Value, flags: &str) -> (String, String) {
    let (success, rules, warnings) = run(&format!("import FILE --local{flags}"), &export.to_string(), "");
    assert!(success, "{warnings}");
    let (success, _, stderr) = run("check --config FILE --strict", &rules, "");
    assert!(success, "{stderr}\n{rules}");
    (rules, warnings)
}

/// False if the publish goes to the broker's exchange as it is.
#[track_caller]
fn is_local(rules: &str, user: &str, exchange: &str) -> bool {
    let answer =
        explain(rules, &[json!({"tenant": user, "exchange": exchange, "routing_key": "k"})]).remove(0);
    answer["deliveries"] != json!([{"upstream": "main", "exchange": exchange, "routing_key": "k"}])
}

#[track_caller]
fn routes_events(export: &Value) -> bool {
    is_local(&import(export, "").0, "ann", "events")
}

#[test]
fn a_user_must_be_able_to_write_to_the_exchange_and_to_the_default_one() {
    for (write, expected) in [
        (".*", true),
        (r"^(events|amq\.default)$", true),
        ("(?i)VENT|^[a-c]m", true),
        ("^(?!audit).*", true),
        ("", false),
        ("^events$", false),
        ("^(?!events)", false),
        // Rust's regexes match `events` with these, and RabbitMQ's do not.
        (r"^\hvents|default", false),
        (r"\<events|default", false),
        ("^[[e]]vents|default", false),
    ] {
        assert_eq!(routes_events(&export("ann", write)), expected, "{write}");
    }
}

#[test]
fn the_brokers_regexes_read_a_name_by_bytes() {
    let export = adding(export("ann", "^.$|default"), "exchanges", json!({"name": "é", "type": "fanout"}));
    assert!(!is_local(&import(&export, "").0, "ann", "é"));
}

#[test]
fn a_topic_permission_leaves_its_exchange_to_the_broker() {
    let limited = |user, vhost, write| {
        let permission =
            json!({"user": user, "vhost": vhost, "exchange": "events", "write": write, "read": ""});
        adding(export("ann", ".*"), "topic_permissions", permission)
    };
    let (rules, warnings) = import(&limited("ann", "shop", r"^{username}\."), "");
    assert_eq!(["events", "amq.topic"].map(|exchange| is_local(&rules, "ann", exchange)), [false, true]);
    assert!(warnings.contains(r#"user "ann": the broker goes on routing "events""#), "{warnings}");
    assert!(!routes_events(&limited("ann", "shop", "")));
    assert!(!routes_events(&without(export("ann", ".*"), &["topic_permissions"])));
    assert!(routes_events(&limited("ann", "shop", ".*")));
    assert!(routes_events(&limited("ann", "other", "^a")));
    assert!(routes_events(&limited("bob", "shop", "^a")));
}

#[test]
fn logins_without_a_permission_in_this_vhost_are_left_to_the_broker() {
    let elsewhere =
        |user| json!({"user": user, "vhost": "other", "configure": "", "write": ".*", "read": ""});
    let export =
        adding(adding(export("ann", ".*"), "permissions", elsewhere("bob")), "permissions", elsewhere("ann"));
    let (rules, warnings) = import(&export, "");
    assert_eq!(
        ["ann", "bob", "from-ldap"].map(|user| is_local(&rules, user, "events")),
        [true, false, false]
    );
    assert!(warnings.contains(r#"user "ann" can no longer enter the vhosts "other""#), "{warnings}");
    assert!(!warnings.contains("bob"), "{warnings}");
}

#[test]
fn a_users_name_stays_text() {
    let (rules, warnings) = import(&export("*", ".*"), "");
    assert!(!is_local(&rules, "anyone", "events"));
    assert!(warnings.contains(r#"user "*""#), "{warnings}");
    for name in ["#", "a.\"b'\n${HOME} {tenant}]"] {
        let (rules, _) = import(&export(name, ".*"), "");
        assert_eq!([name, "anyone"].map(|user| is_local(&rules, user, "events")), [true, false]);
    }
}

#[test]
fn an_export_without_permissions_stays_relayed_unless_they_are_to_be_ignored() {
    let export = without(export("ann", ".*"), &["permissions", "topic_permissions"]);
    let (rules, warnings) = import(&export, "");
    assert!(!is_local(&rules, "ann", "events"));
    assert!(warnings.contains("--ignore-permissions"), "{warnings}");
    let (rules, _) = import(&export, " --ignore-permissions");
    assert!(is_local(&rules, "ann", "events"));
    assert!(rules.contains(r#"vhosts = ["shop"]"#), "{rules}");
}

#[test]
fn an_exchange_is_relayed_if_its_messages_would_need_a_permission_further_on() {
    let binding = json!({"source": "events", "destination": "next", "destination_type": "exchange", "routing_key": "k"});
    for (next, write, expected) in [
        (json!({"type": "fanout"}), ".*", true),
        (json!({"type": "fanout"}), "events|default", false),
        (json!({"type": "fanout", "internal": true}), "events|default", true),
        (json!({"type": "x-random"}), ".*", true),
        (json!({"type": "x-random"}), "events|default", false),
        (json!({"type": "x-random", "internal": true}), ".*", false),
    ] {
        let mut export = adding(export("ann", write), "exchanges", next);
        export["exchanges"][1]["name"] = "next".into();
        assert_eq!(routes_events(&adding(export.clone(), "bindings", binding.clone())), expected, "{export}");
        export["exchanges"][0]["arguments"] = json!({"alternate-exchange": "next"});
        export["bindings"] = json!([]);
        assert_eq!(routes_events(&export), expected, "{export}");
    }
}

#[test]
fn internal_exchanges_that_rabbitmqctl_hides_stay_with_the_broker() {
    let mut export =
        adding(export("ann", ".*"), "exchanges", json!({"name": "amq.rabbitmq.log", "type": "topic"}));
    let binding = json!({"source": "amq.fanout", "destination": "hidden", "destination_type": "exchange"});
    export = adding(export, "bindings", binding);
    export["exchanges"][0]["arguments"] = json!({"alternate-exchange": "hidden"});
    for flags in ["", " --ignore-permissions"] {
        let (rules, warnings) = import(&export, flags);
        let exchanges = ["amq.rabbitmq.log", "amq.fanout", "events", "amq.direct"];
        assert_eq!(exchanges.map(|exchange| is_local(&rules, "ann", exchange)), [false, false, false, true]);
        assert!(warnings.contains(r#"exchange "events" stays relayed: it leads to "hidden""#), "{warnings}");
    }
}

#[test]
fn those_whose_bindings_change_their_meaning_are_named() {
    let reader =
        json!({"user": "bob", "vhost": "shop", "configure": ".*", "write": "^bob", "read": "^events$"});
    let mut export = adding(export("ann", ".*"), "permissions", reader);
    export["permissions"][0]["read"] = ".*".into();
    let (_, warnings) = import(&export, "");
    assert!(warnings.contains(r#"user "ann" can no longer bind"#), "{warnings}");
    assert!(warnings.contains(r#"user "bob" can still bind to "events""#), "{warnings}");
}

#[test]
fn a_queue_that_dead_letters_by_key_keeps_its_exchanges_relayed() {
    let with = |arguments: Value, scope: &str, definition: Value| {
        let mut export = adding(export("ann", ".*"), "exchanges", json!({"name": "front", "type": "fanout"}));
        export["queues"] = json!([{"name": "all", "arguments": arguments}]);
        export["policies"] =
            json!([{"name": "p", "pattern": "^all$", "apply-to": scope, "definition": definition}]);
        let binding = json!({"source": "front", "destination": "events", "destination_type": "exchange"});
        let (rules, warnings) = import(&adding(export, "bindings", binding), "");
        let local = ["front", "events"].map(|exchange| is_local(&rules, "ann", exchange));
        assert_eq!([!warnings.contains(r#"queue "all" dead-letters messages"#); 2], local, "{warnings}");
        local[0]
    };
    let by_policy = || json!({"dead-letter-exchange": "dlx"});
    assert!(!with(json!({"x-dead-letter-exchange": "dlx"}), "queues", json!({})));
    assert!(!with(json!({}), "queues", by_policy()));
    assert!(!with(json!({}), "quorum_queues", by_policy()));
    assert!(with(json!({"x-queue-type": "classic"}), "quorum_queues", by_policy()));
    assert!(with(json!({}), "exchanges", by_policy()));
    assert!(with(json!({"x-dead-letter-routing-key": "k"}), "all", by_policy()));
    assert!(with(json!({"x-dead-letter-exchange": "dlx"}), "all", json!({"dead-letter-routing-key": "k"})));
}

#[test]
fn an_exchange_whose_alternate_only_the_broker_can_tell_stays_relayed() {
    let policy = |pattern, priority, alternate: Option<&str>| {
        let definition = alternate.map_or(json!({}), |name| json!({"alternate-exchange": name}));
        json!({"name": "p", "pattern": pattern, "priority": priority, "definition": definition})
    };
    let fanout = Some("amq.fanout");
    for (policies, expected) in [
        (json!([policy("^ev", 0, fanout)]), true),
        (json!([policy(r"^\<ev", 0, fanout)]), false),
        (json!([policy(r"^\Qev\E", 0, fanout)]), false),
        (json!([policy(r"^\<ev", 0, None)]), true),
        (json!([policy(r"^\<ev", 0, None), policy("^ev", 1, fanout)]), true),
        (json!([policy("^ev", 1, None), policy("ts$", 1, fanout)]), false),
    ] {
        let mut export = export("ann", ".*");
        export["bindings"][0]["routing_key"] = "k".into();
        export["policies"] = policies.clone();
        assert_eq!(routes_events(&export), expected, "{policies}");
    }
}
