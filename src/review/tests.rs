//! `diff` against trying every short key.

use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::*;
use crate::policy::Scratch;
use crate::policy::explain::{Explanation, Outcome, Question};
use crate::testing::{dotted, seeded};

fn rules(text: &str) -> Rules {
    Rules::compile(Config::of_text("rules.toml", text).unwrap()).unwrap()
}

/// One line of a rules file, and the list or table that it belongs in.
#[derive(Debug, Clone)]
struct Line(usize, String);

fn line() -> impl Strategy<Value = Line> {
    let pattern = || dotted(&["a", "b", "*", "#"], 3).prop_map(|pattern| format!("'{pattern}'"));
    let binding = |list, targets: &'static [&'static str]| {
        (pattern(), select(targets))
            .prop_map(move |(key, to)| Line(list, format!("{{ key = {key}, to = {{ {to} }} }}")))
    };
    prop_oneof![
        3 => pattern().prop_map(|pattern| Line(0, pattern)),
        1 => pattern().prop_map(|pattern| Line(1, pattern)),
        2 => pattern().prop_map(|pattern| Line(2, pattern)),
        6 => binding(3, &["queue = 'p'", "queue = 'p'", "exchange = 'q'", "local = 'inner'"]),
        2 => binding(4, &["queue = 'p'", "queue = 'r'"]),
        1 => select(&["alternate = 'net'", "contract.max_words = 2", "contract.forbid = ['uppercase']"][..]).prop_map(|it| Line(5, it.into())),
    ]
}

fn file(lines: &[Line]) -> String {
    let list = |which| {
        Vec::from_iter(std::collections::BTreeSet::from_iter(
            lines.iter().filter(|it| it.0 == which).map(|it| &*it.1),
        ))
    };
    let [keys, except, contract, outer, inner] = [0, 1, 2, 3, 4].map(|which| list(which).join(", "));
    let contract =
        if contract.is_empty() { contract } else { format!("contract.keys = ['a.#', {contract}]") };
    format!(
        "upstreams.u.urls = ['stdout:']
        tenants.t.publish = [{{ exchange = 'e', keys = ['a.#', {keys}], except = [{except}] }}]
        exchanges.inner = {{ type = 'direct', bindings = [{inner}] }}
        exchanges.net = {{ type = 'fanout', bindings = [{{ to = {{ queue = 'p' }} }}] }}
        [exchanges.e]
        type = 'topic'
        bindings = [{outer}]
        {contract}
        {}",
        list(5).join("\n")
    )
}

fn explain(rules: &Rules, exchange: &str, key: &str) -> Explanation {
    let question =
        Question { tenant: None, exchange: exchange.into(), routing_key: key.into(), headers: None };
    rules.snapshot.explain(&question, &mut Scratch::default()).unwrap()
}

fn fate(mut explanation: Explanation) -> (Outcome, Vec<String>) {
    explanation.deliveries.sort();
    (explanation.outcome, explanation.deliveries.iter().map(ToString::to_string).collect())
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn diff_is_empty_exactly_when_no_key_differs(old in prop::collection::vec(line(), 1..9), added in line(), removed in prop::option::of(any::<Index>())) {
        let mut new = old.clone();
        removed.map(|index| new.remove(index.index(old.len())));
        new.push(added);
        let [old, new] = [old, new].map(|lines| rules(&file(&lines)));
        let found = diff::diff(&old, &new);
        prop_assert!(found.not_compared.is_empty());

        // Each example key is checked with `decide`, so a change that is reported is real.
        for change in &found.changes {
            let [before, after] = [&old, &new].map(|rules| explain(rules, &change.exchange, &change.routing_key));
            prop_assert_eq!([serde_json::json!(before), serde_json::json!(after)], [serde_json::json!(change.old), serde_json::json!(change.new)]);
            prop_assert_ne!(fate(before), fate(after));
        }
        let key = |(length, number): (u32, usize)| (0..length).map(|place| ["a", "b", "X", "*", "#", "x"][number / 6usize.pow(place) % 6]).collect::<Vec<_>>().join(".");
        let keys = (0..=4).flat_map(|length| (0..6usize.pow(length)).map(move |number| (length, number))).map(key);
        let differing = keys.filter(|_| found.changes.is_empty()).find(|key| fate(explain(&old, "e", key)) != fate(explain(&new, "e", key)));
        prop_assert_eq!(differing, None);
    }
}

#[test]
fn another_way_to_say_the_same_is_no_change() {
    let with = |patterns: &[&str]| {
        rules(&file(&Vec::from_iter(
            patterns.iter().map(|key| Line(3, format!("{{ key = '{key}', to = {{ queue = 'p' }} }}"))),
        )))
    };
    let found = diff::diff(&with(&["a.#"]), &with(&["a", "a.*.#"]));
    assert!(found.changes.is_empty() && found.not_compared.is_empty());
    assert_eq!(
        diff::diff(&with(&["a.#"]), &with(&["a", "a.*"])).changes[0].kind,
        diff::Kind::NewlyUnroutable
    );
}
