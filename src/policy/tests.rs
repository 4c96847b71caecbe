//! Decisions and compile errors, from the text of the rules.

use super::*;
use crate::key::text;
use crate::testing::{compile, header_with};
use crate::wire::address::Address;
use crate::wire::content::ContentHeader;

const RULES: &str = r##"
[upstreams.eu]
urls = ["amqp://keyway:hunter2@eu/%2F"]
[upstreams.us]
urls = ["stdout:"]

[tenants.acme]
secret = "s3"
home = "eu"
publish = [{ exchange = "events", keys = ["*.{tenant}.#"], except = ["#.internal"] }, { exchange = "logs.*" }]

[tenants."*"]
home = "us"
publish = [{ exchange = "events", keys = ["*.{tenant}.#"] }]

[exchanges.events]
type = "topic"
normalize = ["lowercase", "slashes-to-dots"]
bindings = [
  { key = "orders.#", to = { exchange = "orders" } },
  { key = "*.*.paid", to = { upstream = "eu", exchange = "orders" } },
  { key = "#.created", to = { upstream = "us", exchange = "log" } },
]
"##;

fn decide(login: &str, exchange: &str, key: &str, headers: serde_json::Value) -> Decision {
    decide_by(RULES, login, exchange, key, headers)
}

fn decide_by(rules: &str, login: &str, exchange: &str, key: &str, headers: serde_json::Value) -> Decision {
    let snapshot = compile(rules).unwrap();
    let (caller, header) = (snapshot.caller(login).unwrap().unwrap(), header_with(&headers));
    let address = Address { exchange: exchange.as_bytes(), key: key.as_bytes() };
    let mut decision = Decision::default();
    snapshot.decide(
        &caller,
        address,
        &ContentHeader::parse(&header).unwrap(),
        &mut Scratch::default(),
        &mut decision,
    );
    decision
}

/// The deliveries as `upstream exchange key`, or the refusal.
fn outcome(login: &str, exchange: &str, key: &str, headers: serde_json::Value) -> String {
    let decision = decide(login, exchange, key, headers);
    let line = |(delivery, to): (&Delivery, Address<'_>)| {
        format!("{} {} {}", ["eu", "us"][delivery.upstream.index()], text(to.exchange), text(to.key))
    };
    match &decision.refusal {
        Some(refusal) => refusal.to_string(),
        None => decision.addressed().map(line).collect::<Vec<_>>().join(", "),
    }
}

fn plain(login: &str, exchange: &str, key: &str) -> String {
    outcome(login, exchange, key, serde_json::json!({}))
}

#[test]
fn keys_are_normalized_before_they_are_authorized_and_routed() {
    assert_eq!(
        plain("acme", "events", "Orders/Acme/Created"),
        "eu orders orders.acme.created, us log orders.acme.created"
    );
    assert_eq!(
        plain("acme", "events", "orders/Globex.acme.x"),
        "tenant 'acme' may not publish key 'orders.globex.acme.x' to exchange 'events'"
    );
    assert!(plain("acme", "events", "orders.acme.INTERNAL").contains("may not publish"));
}

#[test]
fn a_destination_gets_one_copy_however_it_is_named() {
    assert_eq!(plain("acme", "events", "orders.acme.paid"), "eu orders orders.acme.paid");
    assert_eq!(
        plain("zed", "events", "orders.zed.paid"),
        "eu orders orders.zed.paid, us orders orders.zed.paid"
    );
}

#[test]
fn an_exchange_without_rules_is_relayed_unchanged() {
    assert_eq!(plain("acme", "logs.app", "Any/Key"), "eu logs.app Any/Key");
    assert!(plain("acme", "", "logs.app").contains("may not publish"));
}

#[test]
fn cc_and_bcc_are_normalized_authorized_and_routed() {
    for name in ["CC", "BCC"] {
        let with =
            |copy: serde_json::Value| outcome("acme", "events", "x.acme", serde_json::json!({ name: copy }));
        assert_eq!(with(serde_json::json!([7, "Orders/Acme"])), "eu orders x.acme");
        assert!(with(serde_json::json!(["x.acme", "orders.globex"])).contains("key 'orders.globex'"));
        assert!(with("orders.acme".into()).contains("must be an array"));
    }
}

#[test]
fn a_prefix_is_judged_whatever_becomes_of_the_publish() {
    let prefix = |exchange, key| decide("acme", exchange, key, serde_json::json!({})).prefix;
    assert_eq!(prefix("events", "Orders.globex"), Prefix::Known);
    assert_eq!(prefix("events", "ordres.acme.created"), Prefix::Unknown);
    assert_eq!(prefix("logs.app", "anything"), Prefix::Unlisted);
}

#[test]
fn a_key_that_grows_past_the_limit_is_refused() {
    let key = format!("orders.acme.{}", "İ".repeat(100));
    assert_eq!(plain("acme", "events", &key), "the routing key is 312 bytes long; the limit is 255");
}

#[test]
fn a_login_that_could_reach_another_tenants_keys_is_turned_away() {
    let snapshot = compile(RULES).unwrap();
    for login in ["acme.eu", "Acme", "a/b", "#", "*", ""] {
        assert!(snapshot.caller(login).is_err(), "{login}");
    }
}

#[test]
fn mistakes_name_their_line_and_column_and_never_a_secret() {
    for (old, new, expected) in [
        ("secret = ", "secert = ", "rules.toml:8:1: unknown field `secert`"),
        ("home = \"eu\"", "home = \"asia\"", "rules.toml:9:8: there is no upstream named `asia`"),
        ("home = \"eu\"", "", "rules.toml:7:10: there are several upstreams"),
        ("\"s3\"", "\"\"", "rules.toml:8:10: a secret cannot be empty"),
        (
            "\"s3\"",
            "\"${KEYWAY_UNSET}\"",
            "rules.toml:8:10: the environment variable `KEYWAY_UNSET` is not set",
        ),
        ("\"lowercase\"", "\"lower\"", "rules.toml:18:14: unknown variant `lower`"),
        ("type = \"topic\"", "", "rules.toml:20:3: only an exchange with a `type` has bindings"),
        ("keyway:hunter2@", "", "rules.toml:8:10: upstream `eu` needs a `user` and `password`"),
        ("hunter2@", "hunter2/x@", "rules.toml:3:9: bad URL"),
        (
            "[\"amqp://keyway:hunter2@eu/%2F\"]",
            "\"amqp://keyway:hunter2@eu\"",
            "rules.toml:3:8: expected a list",
        ),
        ("[tenants.acme]", "[tenants.Acme]", "rules.toml:7:10: `{tenant}` needs a name"),
        ("[tenants.acme]", "[tenants.acme", "rules.toml:7:14: "),
    ] {
        let error = compile(&RULES.replacen(old, new, 1)).unwrap_err().to_string();
        assert!(error.starts_with(expected) && !error.contains("hunter2"), "{new}: {error}");
    }
}

/// The decision for `key` under these fields of a relayed exchange.
fn under(fields: &str, key: &str, headers: serde_json::Value) -> Decision {
    let rules =
        format!("upstreams.a.urls = ['stdout:']\ntenants.t.unrestricted = true\n[exchanges.e]\n{fields}");
    decide_by(&rules, "t", "e", key, headers)
}

#[test]
fn a_broken_contract_names_the_rule_and_the_word() {
    let contract = r#"contract.keys = ["orders.*.paid", "free.#"]
        contract.max_words = 5
        contract.forbid = ["uppercase", "empty-word", "non-ascii", "uuid", "timestamp", "number", "email"]"#;
    for (key, expected) in [
        ("orders.eu-west-1.paid", None),
        ("ordres.eu.paid", Some("'keys' is broken (word 'ordres')")),
        ("orders.eu.lost", Some("'keys' is broken (word 'lost')")),
        ("orders.eu", Some("'keys' is broken (it ends too early)")),
        ("free.b.c.d.e.f", Some("'max_words 5' is broken (word 'f')")),
        ("free.caféÉ", Some("'forbid uppercase' is broken (word 'caféÉ')")),
        ("free..x", Some("'forbid empty-word' is broken (word '')")),
        ("free.café", Some("'forbid non-ascii' is broken (word 'café')")),
        ("free.id-ffffffff-ffff-ffff-ffff-ffffffffffff", Some("'forbid uuid' is broken (word 'ffffffff-")),
        ("free.2027-01-02", Some("'forbid timestamp' is broken (word '2027-01-02')")),
        ("free.7", Some("'forbid number' is broken (word '7')")),
        ("free.zoe@example.test", Some("'forbid email' is broken (word 'zoe@example.test')")),
    ] {
        let refusal = under(contract, key, serde_json::json!({})).refusal.map(|refusal| refusal.to_string());
        assert_eq!(refusal.is_some(), expected.is_some(), "{key}");
        assert!(refusal.as_deref().unwrap_or_default().contains(expected.unwrap_or_default()), "{refusal:?}");
    }
}

#[test]
fn a_contract_in_report_mode_refuses_nothing() {
    let decision =
        under("contract = { keys = ['a'], mode = 'report' }", "a", serde_json::json!({"CC": ["b"]}));
    assert!(decision.refusal.is_none() && decision.deliveries.len() == 1);
    assert!(
        matches!(&decision.notes[..], [Note::Reported(refusal), ..] if refusal.reason() == Reason::Contract)
    );
}

#[test]
fn renaming_fills_in_wildcards_and_keeps_old_keys_out_of_the_contract() {
    let fields = r##"contract.keys = ["new.#"]
        rename = [{ from = "old.*.#.end", to = "new.{2}.x-{1}", keep_old = true }, { from = "old.#", to = "new" }]"##;
    let renamed = |key| text(&under(fields, key, serde_json::json!({})).key);
    assert_eq!(["old.a.b.c.end", "old.a.end", "old.a"].map(renamed), ["new.b.c.x-a", "new.x-a", "new"]);

    let decision = under(fields, "old.a.end", serde_json::json!({"CC": ["old.b.end"]}));
    let keys = |keys: &[&str]| keys.iter().map(|key| key.as_bytes().into()).collect();
    let expected = Copies { cc: keys(&["new.x-b"]), bcc: keys(&["old.a.end", "old.b.end"]) };
    assert_eq!(decision.deliveries[0].copies.as_deref(), Some(&expected));
    assert_eq!((&decision.notes[0], decision.prefix), (&Note::Renamed("old.*.#.end".into()), Prefix::Known));
}

#[test]
fn mistakes_in_an_exchange_are_explained() {
    for (fields, expected) in [
        ("type = 'fanout'\nbindings = [{ to = { queue = 'q', exchange = 'x' } }]", "exactly one of"),
        ("type = 'fanout'\nbindings = [{ to = { local = 'absent' } }]", "no exchange `absent` with a `type`"),
        (
            "type = 'fanout'\nbindings = [{ to = { exchange = 'x', key = '{1}' } }]",
            "unknown placeholder `{1}`",
        ),
        ("type = 'fanout'\nalternate = 'absent'", "no exchange `absent`"),
        ("type = 'direct'\nbindings = [{ to = { queue = 'q' } }]", "needs a `key`"),
        (
            "type = 'headers'\nbindings = [{ headers = { x-match = 'ALL' }, to = { queue = 'q' } }]",
            "`x-match` is `all`",
        ),
        (
            "type = 'headers'\nbindings = [{ headers = { at = 2027-01-02 }, to = { queue = 'q' } }]",
            "cannot be a date",
        ),
        ("rename = [{ from = 'a.*', to = 'b.{2}' }]", "here you can use `{1}`"),
        ("rename = [{ from = 'a.*', to = 'b.*' }]", "a key, not a pattern"),
    ] {
        let error = compile(&format!("{RULES}[exchanges.e]\n{fields}")).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
