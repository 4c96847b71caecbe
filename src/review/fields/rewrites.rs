//! Proving that other patterns do the same, as `a` with `a.*.#` does for `a.#`.
//!
//! It is not enough that every publish is treated alike: grants also decide what a tenant may dead-letter, and
//! destinations decide whether clients can bind an exchange.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

use crate::config::schema::{Binding, Exchange, ExchangeKind, Grant, Mode, Text};
use crate::key::KeyBuf;
use crate::matcher::{Trie, find_key};
use crate::policy::ANYONE;
use crate::review::Rules;
use crate::review::scope::{filled, trie_of, uses_name};

/// Patterns, by everything else that their grant or binding says.
type Groups<G> = HashMap<G, BTreeSet<KeyBuf>>;

/// For a field that differs. False where there is no proof.
pub fn is_rewrite(both: [&Rules; 2], path: &[&str]) -> bool {
    let sections = |owner: Option<&str>, name: &str| {
        let [old, new] = both.map(|rules| match owner {
            Some(owner) => rules.config.rules.tenants.get(owner)?.exchanges.get(name),
            None => rules.config.rules.exchanges.get(name),
        });
        Some([old?, new?])
    };
    let (name, exchanges, field) = match path {
        ["tenants", name, field @ ("publish" | "subscribe")] => {
            let tenants = both.map(|rules| &rules.config.rules.tenants[*name]);
            return same_grants(
                name,
                tenants.map(|it| if *field == "publish" { &it.publish } else { &it.subscribe }),
            );
        }
        ["tenants", owner, "exchanges", name, field @ ..] => (name, sections(Some(owner), name), field),
        ["exchanges", name, field @ ..] => (name, sections(None, name), field),
        _ => return false,
    };
    match (exchanges, field) {
        (Some(exchanges), ["contract", "keys"]) => same_contract_keys(exchanges),
        (Some(exchanges), ["bindings"]) => same_bindings(exchanges, &keys_let_in(both, name, exchanges)),
        _ => false,
    }
}

fn same_grants(name: &str, both: [&Vec<Grant>; 2]) -> bool {
    // Under `"*"` the placeholder stays, as a word that no other pattern has. Using it at all turns some logins away.
    let login = if name == ANYONE { "{tenant}" } else { name };
    if name == ANYONE && both[0].iter().any(uses_name) != both[1].iter().any(uses_name) {
        return false;
    }
    let [old, new] = both.map(|grants| {
        let mut groups = Groups::new();
        for Grant { exchange, keys, except } in grants {
            let except = BTreeSet::from_iter(except.iter().map(|pattern| filled(pattern, login)));
            let patterns = groups.entry((filled(exchange, login), except)).or_default();
            match keys {
                Some(keys) => patterns.extend(keys.iter().map(|pattern| filled(pattern, login))),
                None => patterns.extend([KeyBuf::from_slice(b"#")]),
            }
        }
        groups
    });
    match_same_keys(&old, &new, &trie_of(["#"]))
}

fn same_contract_keys(both: [&Exchange; 2]) -> bool {
    let [old, new] = both.map(|exchange| {
        let keys = exchange.contract.as_ref()?.keys.as_ref()?;
        Some(Groups::from([((), keys.iter().map(|pattern| pattern.as_str().as_bytes().into()).collect())]))
    });
    old.zip(new).is_some_and(|(old, new)| match_same_keys(&old, &new, &trie_of(["#"])))
}

fn same_bindings(both: [&Exchange; 2], domain: &Trie) -> bool {
    let [old, new] = both.map(|exchange| {
        let mut groups = Groups::new();
        for binding in &exchange.bindings {
            let Binding { key, headers: _, present: _, to, optional } = binding.get_ref();
            let patterns = groups.entry((to, optional)).or_default();
            patterns.extend(key.iter().map(|key| KeyBuf::from_slice(key.as_str().as_bytes())));
        }
        groups
    });
    both.iter().all(|exchange| exchange.kind == Some(ExchangeKind::Topic))
        && match_same_keys(&old, &new, domain)
}

/// The keys that can reach an exchange's bindings: its contract's, unless some key can get around that.
fn keys_let_in(both: [&Rules; 2], name: &str, [old, new]: [&Exchange; 2]) -> Trie {
    let leads_here = |exchange: &Exchange| exchange.onward().any(|next| next.as_str() == name);
    let has_other_way = !(old.rename.is_empty() && new.rename.is_empty())
        || both.iter().flat_map(|rules| rules.sections()).any(|(_, exchange)| leads_here(exchange));
    let contract =
        old.contract.as_ref().filter(|it| it.mode == Mode::Enforce && old.contract == new.contract);
    match contract.and_then(|contract| contract.keys.as_ref()) {
        Some(keys) if !has_other_way => trie_of(keys.iter().map(Text::as_str)),
        _ => trie_of(["#"]),
    }
}

/// Whether both have the same groups, and the patterns of each match the same keys of `domain`.
fn match_same_keys<G: Eq + Hash>(old: &Groups<G>, new: &Groups<G>, domain: &Trie) -> bool {
    let covers = |these: &BTreeSet<KeyBuf>, those: &BTreeSet<KeyBuf>| {
        let is_missed = |matched: &[bool]| matched == [true, false];
        find_key(&trie_of(those.difference(these)), &[domain, &trie_of(these)], is_missed) == Ok(None)
    };
    let are_alike = |old, new| old == new || (covers(old, new) && covers(new, old));
    old.len() == new.len()
        && old.iter().all(|(group, old)| new.get(group).is_some_and(|new| are_alike(old, new)))
}
