//! `check` warns of settings that can never take effect, and of no others.

use crate::support::process::run;

/// `inner` and `relayed` are internal. Messages reach both through `events`.
const RULES: &str = r##"
upstreams.main.urls = ["stdout:"]
upstreams.far.urls = ["stdout:"]
tenants.t.home = "main"
tenants.t.publish = [{ exchange = "events" }]
exchanges.events.type = "topic"
exchanges.events.alternate = "relayed"
exchanges.events.bindings = [{ key = "a.#", to.local = "inner" }]
exchanges.inner.type = "fanout"
exchanges.inner.internal = true
exchanges.inner.bindings = [{ to.queue = "q" }]
exchanges.relayed.internal = true
"##;

const RENAME: &str = "rename = [{ from = 'b', to = 'a' }]";

/// Each line of `setting` takes the place of the one for the same field.
fn warnings_with(setting: &str) -> Vec<String> {
    let field = |line: &str| line.split(" = ").next().map(String::from);
    let kept = RULES.lines().filter(|line| setting.lines().all(|new| field(new) != field(line)));
    let rules = Vec::from_iter(kept.chain([setting])).join("\n");
    let (success, _, stderr) = run("check --config FILE --strict", &rules, "");
    assert!(!stderr.contains("error: ") && success == stderr.is_empty(), "{setting}: {stderr}");
    stderr.lines().filter(|line| line.starts_with("warning: ")).map(String::from).collect()
}

#[test]
fn a_setting_that_can_never_take_effect_fails_a_strict_check() {
    let mut missed = Vec::new();
    for (setting, expected) in [
        (&*format!("exchanges.inner.{RENAME}"), "`rename` has no effect"),
        (&format!("exchanges.relayed.{RENAME}"), "`rename` has no effect"),
        (&format!("tenants.t.exchanges.own = {{ internal = true, {RENAME} }}"), "`rename` has no effect"),
        ("exchanges.inner.contract.max_words = 2", "`contract` has no effect"),
        ("exchanges.relayed.watch_returns = false", "`watch_returns` has no effect"),
        ("exchanges.inner.normalize = ['lowercase']", "`normalize` has no effect"),
        (&format!("exchanges.evnets.{RENAME}"), "no tenant may publish"),
        ("exchanges.evnets.contract.max_words = 2", "no tenant may publish"),
        ("exchanges.x.normalize = ['trim']\ntenants.t.exchanges.x = {}", "every tenant has its own"),
        (
            "exchanges.events.rename = [{ from = 'b', to = 'a' }, { from = 'b.*.#', to = 'a' }, { from = 'b.#', to = 'a.b' }]",
            "earlier ones take all its keys",
        ),
        ("exchanges.events.contract.mode = 'report'", "checks nothing"),
        ("exchanges.events.contract = { keys = ['a.*', 'a.b.*.#'], max_words = 2 }", "`max_words`"),
        ("exchanges.'amq.topic'.broker_type = 'direct'", "`broker_type` has no effect"),
        ("exchanges.inner.bindings = [{ key = 'a.b', to.queue = 'q' }]", "ignores a binding's key"),
        (
            "exchanges.inner.type = 'headers'\nexchanges.inner.bindings = [{ headers.x-kind = 1, to.queue = 'q' }]",
            "`x-kind` is ignored",
        ),
        (
            "exchanges.inner.type = 'headers'\nexchanges.inner.bindings = [{ headers.x-match = 'any', present = ['a', 'x-id'], to.queue = 'q' }]",
            "`x-id` is ignored",
        ),
        ("tenants.u = { home = 'main', unrestricted = true, mode = 'report' }", "`mode` has no effect"),
        ("tenants.u = { home = 'main', unrestricted = true, replies = true }", "`replies` has no effect"),
        (
            "tenants.t.publish = [{ exchange = 'events', keys = ['a.#'], except = ['b.#'] }]",
            "excepts nothing",
        ),
        ("upstreams.far.warm_connections = 4", "no tenant's home"),
        (
            "exchanges.x.rename = [{ from = 'old.*', to = 'new.{1}', deliver = 'old' }]\ntenants.t.publish = [{ exchange = 'events' }, { exchange = 'x', keys = ['old.eu'] }]",
            "`t` may publish only the old key",
        ),
        (
            "exchanges.events.rename = [{ from = 'a.*', to = 'b.{1}' }]\nexchanges.events.contract.keys = ['a.*']",
            "the contract refuses every key",
        ),
        ("exchanges.events.rename = [{ from = '{tenant}.b', to = 'a' }]", "means nothing"),
        ("exchanges.events.contract.keys = ['a.{tenant}']", "means nothing"),
        ("tenants.t.publish = [{ exchange = 'events' }, { exchange = 'amq.default' }]", "grants nothing"),
    ] {
        let warnings = warnings_with(setting);
        if !matches!(&warnings[..], [only] if only.contains(expected)) {
            missed.push(format!("{setting}: {warnings:?}"));
        }
    }
    assert!(missed.is_empty(), "{missed:#?}");
}

#[test]
fn a_setting_that_can_take_effect_passes() {
    for setting in [
        "",
        // Clients bind these on the broker, and their binding keys are normalized.
        "exchanges.relayed.normalize = ['lowercase']",
        "exchanges.inner.normalize = ['lowercase']\nexchanges.inner.bindings = [{ to.exchange = 'inner' }]",
        &format!(
            "exchanges.zoe.{RENAME}\ntenants.'*' = {{ home = 'far', publish = [{{ exchange = '{{tenant}}' }}] }}"
        ),
        &format!("exchanges.x.{RENAME}\ntenants.t.mode = 'report'"),
        "exchanges.events.rename = [{ from = 'b.*', to = 'a' }, { from = 'b.#', to = 'a.b' }]",
        "exchanges.events.contract = { keys = ['a.#.b.#'], max_words = 2 }",
        "exchanges.'amq.topic'.broker_type = 'topic'",
        "exchanges.events.rename = [{ from = 'b.#', to = 'a.{1}.c' }]\ntenants.t.publish = [{ exchange = 'events', keys = ['b.#', 'a.x.y.c'] }]",
        "tenants.t.vhosts = ['a']\ntenants.u = { home = 'main', vhosts = ['b'], publish = [{ exchange = 'events' }] }",
        "exchanges.inner.bindings = [{ key = '#', to.queue = 'q' }]",
        "exchanges.inner.type = 'headers'\nexchanges.inner.bindings = [{ headers = { x-match = 'all-with-x', x-kind = 1 }, to.queue = 'q' }]",
        "tenants.t.subscribe = [{ exchange = 'amq.topic', keys = ['a.#'], except = ['#.b'] }]",
        "tenants.'*' = { home = 'far', subscribe = [{ exchange = 'amq.topic', keys = ['{tenant}.#'], except = ['root.#'] }] }",
        "upstreams.main.warm_connections = 4\nupstreams.far.warm_connections = 0",
    ] {
        assert_eq!(warnings_with(setting), [""; 0], "{setting}");
    }
}

#[test]
fn the_examples_and_imported_rules_have_no_such_setting() {
    let export = include_str!("../data/definitions-export.json");
    let imported = ["", " --local"].map(|flag| run(&format!("import FILE --vhost shop{flag}"), export, "").1);
    let examples = std::fs::read_dir("config/examples")
        .unwrap()
        .map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap());
    for rules in examples.chain(imported) {
        let (success, _, stderr) = run("check --config FILE --allow-missing-secrets", &rules, "");
        assert!(success && !stderr.contains("no effect"), "{stderr}");
    }
}
