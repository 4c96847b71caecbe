//! `diff` lists every field that changes, and never a secret.

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::process::{command, run};

const EVERY_FIELD: &str = include_str!("../data/every-field.toml");
const BASE: &str = "upstreams.a.urls = ['amqp://keyway:hunter2@one/shop']\ntenants.t = {}\n";

/// The exit status, and all that was printed. Only the new file has a `secret` beside it.
fn diff(old: &str, new: &str, flags: &[&str]) -> (i32, String) {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("new")).unwrap();
    for (name, text) in [("old.toml", old), ("new/rules.toml", new), ("new/secret", "hunter2-file")] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let output = command()
        .args(["diff", "old.toml", "new/rules.toml"])
        .args(flags)
        .current_dir(&folder)
        .output()
        .unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(!printed.contains("hunter2"), "{printed}");
    (output.status.code().unwrap(), printed)
}

#[track_caller]
fn assert_lists(old: &str, new: &str, field: &str) {
    let (status, printed) = diff(old, new, &[]);
    assert!(status == 1 && printed.contains(&format!("  {field}\n")), "{field}: {status} {printed}");
}

/// The fields below `node` that hold no others, as JSON pointers with `*` for a name or a position.
fn schema_fields(schema: &Value, node: &Value, path: &str) -> BTreeSet<String> {
    let below = |node, step: &str| schema_fields(schema, node, &format!("{path}{step}"));
    let mut fields = BTreeSet::new();
    for (keyword, value) in node.as_object().into_iter().flatten() {
        match (keyword.as_str(), value) {
            ("$ref", Value::String(target)) => {
                fields.extend(below(schema.pointer(&target[1..]).unwrap(), ""))
            }
            ("anyOf" | "oneOf" | "allOf", Value::Array(choices)) => {
                fields.extend(choices.iter().flat_map(|choice| below(choice, "")))
            }
            ("items" | "additionalProperties", _) => fields.extend(below(value, "/*")),
            ("properties", Value::Object(members)) => {
                for (name, member) in members {
                    let inner = below(member, &format!("/{name}"));
                    fields.extend(inner.is_empty().then(|| format!("{path}/{name}")));
                    fields.extend(inner);
                }
            }
            _ => {}
        }
    }
    fields
}

/// Where two files differ in the field at `path`, its name as far as the first list.
fn edited_field(old: &Value, new: &Value, path: &[&str]) -> Option<Vec<String>> {
    let Some((step, rest)) = path.split_first() else { return (old != new).then(Vec::new) };
    if let (Value::Array(old), Value::Array(new)) = (old, new) {
        return old.iter().zip(new).find_map(|(old, new)| edited_field(old, new, rest)).map(|_| Vec::new());
    }
    let mut members = old.as_object()?.iter().filter(|(name, _)| ["*", name].contains(step));
    members.find_map(|(name, old)| Some([vec![name.clone()], edited_field(old, &new[name], rest)?].concat()))
}

#[test]
fn every_field_of_the_schema_is_listed_when_it_alone_changes() {
    let mut schema: Value = serde_json::from_str(&run("schema", "", "").1).unwrap();
    // A tenant's own exchanges have the fields of the shared ones.
    schema.pointer_mut("/$defs/Tenant/properties/exchanges").unwrap().take();
    let fields = schema_fields(&schema, &schema, "");
    assert!(fields.contains("/exchanges/*/bindings/*/to/queue"), "{fields:?}");

    let old: Value = toml::from_str(EVERY_FIELD).unwrap();
    let lines: Vec<_> = EVERY_FIELD.lines().collect();
    let edits = lines.iter().enumerate().filter_map(|(number, line)| {
        let edited = format!("{} = {}", line.split_once(" = ")?.0, line.split_once(" #> ")?.1);
        let text = [&lines[..number], &[&edited], &lines[number + 1..]].concat().join("\n");
        Some((toml::from_str::<Value>(&text).unwrap(), text))
    });
    let edits: Vec<_> = edits.collect();
    for field in &fields {
        let path: Vec<_> = field.split('/').skip(1).collect();
        let (name, text) =
            (edits.iter().find_map(|(new, text)| Some((edited_field(&old, new, &path)?, text))))
                .unwrap_or_else(|| panic!("tests/data/every-field.toml has no edit of {field}"));
        let (status, printed) = diff(EVERY_FIELD, text, &[]);
        let is_listed = printed.contains(&format!("Changed fields\n  {}", name.join(".")));
        assert!(status == 1 && is_listed, "{field}: {status} {printed}");
    }
}

#[test]
fn whatever_comes_or_goes_is_listed() {
    for (line, field) in [
        ("tenants.idle = { secret = 'hunter2-idle' }", "tenants.idle"),
        ("tenants.'*' = {}", "tenants.\"*\""),
        ("exchanges.'a.b' = {}", "exchanges.\"a.b\""),
        ("listen.admin_token = 'hunter2-admin'", "listen.admin_token"),
        ("limits.max_message_bytes = 1024", "limits.max_message_bytes"),
    ] {
        assert_lists(BASE, &format!("{BASE}{line}"), field);
        assert_lists(&format!("{BASE}{line}"), BASE, field);
    }
    let at_home = BASE.replace("{}", "{ home = 'a' }");
    assert_lists(&at_home, &format!("{at_home}upstreams.b.urls = ['amqp://u:hunter2@two']"), "upstreams.b");
}

#[test]
fn each_part_of_a_url_is_compared() {
    for (old, new, field) in [
        ("amqp:", "amqps:", "urls"),
        ("one", "one:1", "urls"),
        ("shop", "shop2", "urls"),
        ("shop", "shop?heartbeat=1", "urls"),
        ("keyway", "hunter2-user", "user"),
        ("hunter2", "hunter2-new", "password"),
    ] {
        assert_lists(BASE, &BASE.replace(old, new), &format!("upstreams.a.{field}"));
    }
}

#[test]
fn a_variable_that_is_not_set_is_compared_by_its_name() {
    let old = "upstreams.a.urls = ['${KEYWAY_UNSET_A}']\ntenants.t.secret = '${KEYWAY_UNSET_B}'";
    assert_lists(old, &old.replace("_A", "_C"), "upstreams.a.urls");
    assert_lists(old, &old.replace("_B", "_C"), "tenants.t.secret");
}

#[test]
fn a_secrets_file_that_is_beside_only_one_of_the_two_is_no_change() {
    let rules = BASE.replace("{}", "{ secret = '${file:secret}' }");
    assert_eq!(diff(&rules, &rules, &[]), (0, "no change\n".into()));
}

#[test]
fn another_order_or_a_default_spelled_out_is_no_change() {
    let old = format!("{BASE}exchanges.e.normalize = ['trim', 'nfc']");
    let new = "upstreams.a = { urls = ['amqp://one:5672/shop'], user = 'keyway', password = 'hunter2' }
        tenants.t.mode = 'enforce'
        limits.publish_timeout = '15000ms'
        exchanges.e = { normalize = ['nfc', 'trim'], watch_returns = true }";
    assert_eq!(diff(&old, new, &[]), (0, "no change\n".into()));
}

#[test]
fn patterns_that_are_rewritten_to_match_the_same_keys_are_no_change() {
    let rules = |patterns: &[&str]| {
        let bindings =
            Vec::from_iter(patterns.iter().map(|key| format!("{{ key = '{key}', to.queue = 'q' }}")));
        format!(
            "{BASE}tenants.'*'.publish = [{{ exchange = '{{tenant}}' }}, {{ exchange = 'e', keys = {patterns:?} }}]
            exchanges.e = {{ type = 'topic', contract.keys = {patterns:?}, bindings = [{}] }}",
            bindings.join(", ")
        )
    };
    let (status, printed) = diff(&rules(&["a.#"]), &rules(&["a", "a.*.#"]), &[]);
    assert!(status == 0 && printed.starts_with("no change\n"), "{printed}");
    assert_eq!(printed.matches("is rewritten to the same effect").count(), 3, "{printed}");
}

#[test]
fn a_rewrite_whose_keys_were_only_sampled_is_not_called_no_change() {
    let old = format!(
        "{BASE}tenants.u.unrestricted = true
        exchanges.e.type = 'topic'
        exchanges.e.rename = [{{ from = 'b', to = 'a' }}]
        exchanges.e.bindings = [{{ key = 'a.#', to.queue = 'q' }}]"
    );
    let (status, printed) = diff(&old, &old.replace("a.#", "a.#.#"), &[]);
    assert!(status == 2 && printed.starts_with("nothing differs in what could be compared"), "{printed}");
}

#[test]
fn patterns_whose_change_no_publish_shows_are_listed() {
    // The contract hides it, but the tenant could now dead-letter with any key.
    let old = format!(
        "{BASE}exchanges.e.contract.keys = ['a']\ntenants.u.publish = [{{ exchange = 'e', keys = ['a'] }}]"
    );
    assert_lists(&old, &old.replace("['a'] }", "['#'] }"), "tenants.u.publish");

    // Only the login `acme` can reach this binding.
    let old = format!(
        "{BASE}tenants.'*'.publish = [{{ exchange = 'e', keys = ['{{tenant}}.#'] }}]
        exchanges.e = {{ type = 'topic', bindings = [{{ key = 'acme.#', to.queue = 'q' }}] }}"
    );
    assert_lists(&old, &old.replace("acme.#", "acme.*"), "exchanges.e.bindings");

    // The contract lets in only keys that both patterns match, but not every key has to pass it.
    for way_around in [
        "exchanges.e.contract.mode = 'report'",
        "exchanges.e.rename = [{ from = 'a', to = 'a.a', keep_old = true }]",
        "exchanges.outer = { type = 'topic', alternate = 'e' }",
    ] {
        let old = format!(
            "{BASE}{way_around}
            exchanges.e.type = 'topic'
            exchanges.e.contract.keys = ['a.*']
            exchanges.e.bindings = [{{ key = 'a.#', to.queue = 'q' }}]"
        );
        assert_lists(&old, &old.replace("a.#", "a.*.#"), "exchanges.e.bindings");
    }
}

#[test]
fn a_key_that_a_rename_no_longer_adds_to_bcc_is_rerouted() {
    let old = format!(
        "{BASE}tenants.u.unrestricted = true\nexchanges.e.rename = [{{ from = 'a', to = 'b', keep_old = true }}]"
    );
    let printed = diff(&old, &old.replace(", keep_old = true", ""), &[]).1;
    assert!(printed.contains("Rerouted") && printed.contains(r#"with key "b" and BCC ["a"]"#), "{printed}");
}

#[test]
fn with_json_the_fields_are_listed_on_stderr() {
    let (status, printed) = diff(BASE, &BASE.replace("{}", "{ rate.per_second = 1 }"), &["--json"]);
    assert_eq!(
        (status, &*printed),
        (1, "[]\nChanged fields\n  tenants.t.rate\n    added { per_second = 1 }\n")
    );
}

#[test]
fn a_missing_variable_can_stand_for_a_number_in_a_url() {
    for url in ["amqp://u:${KEYWAY_UNSET}@one:${KEYWAY_UNSET_A}/v", "amqp://one?heartbeat=${KEYWAY_UNSET_A}"]
    {
        let old = format!("upstreams.a.urls = ['{url}']\ntenants.t = {{}}");
        assert_eq!(diff(&old, &old, &[]).0, 0, "{url}");
        assert_eq!(diff(&old, &old.replace("UNSET_A", "UNSET_B"), &[]).0, 1, "{url}");
    }
}
