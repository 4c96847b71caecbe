//! Renames whose new keys are all refused, because a grant or the contract still speaks of the old ones.

use crate::config::Problems;
use crate::config::schema::{Exchange, Mode, Rename};
use crate::matcher::{Trie, find_key};
use crate::review::Rules;
use crate::review::scope::{grant_tries, names_exchange, trie_of};

/// How many pairs of a rename and a tenant are looked at.
const MOST_PAIRS: usize = 20_000;

pub fn check(rules: &Rules, warnings: &mut Problems) {
    let mut pairs = 0..MOST_PAIRS;
    for (name, exchange) in rules.sections().filter(|(_, it)| !it.rename.is_empty() && !it.internal) {
        let grants_of = |login| {
            let tenant = rules.tenant(login).filter(|it| !it.unrestricted && it.mode == Mode::Enforce)?;
            let grants = tenant.publish.iter().filter(|grant| names_exchange(grant, login, name.as_str()));
            Some((login, Vec::from_iter(grants.map(|grant| grant_tries(grant, login)))))
        };
        let tenants = Vec::from_iter(
            rules.logins_under(name, exchange).filter_map(grants_of).filter(|it| !it.1.is_empty()),
        );
        let contract = enforced_keys(exchange);
        for rename in &exchange.rename {
            let (old, new) = (trie_of([rename.from.as_str()]), new_keys(rename));
            if contract.as_ref().is_some_and(|keys| find_key(&new, &[keys], |it| it[0]) == Ok(None)) {
                warnings.add(&rename.to, "the contract refuses every key that this rename makes");
                continue;
            }
            let granted = |keys, [allowed, except]: &[Trie; 2]| {
                find_key(keys, &[allowed, except], |it| it == [true, false]).map(|key| key.is_some())
            };
            let locked_out = tenants.iter().zip(&mut pairs).find(|((_, grants), _)| {
                grants.iter().all(|grant| granted(&new, grant) == Ok(false))
                    && grants.iter().any(|grant| granted(&old, grant) == Ok(true))
            });
            if let Some(((login, _), _)) = locked_out {
                let fix = "grants judge the new key, so add it to them";
                warnings.add(&rename.to, format!("tenant `{login}` may publish only the old key; {fix}"));
            }
        }
    }
}

fn enforced_keys(exchange: &Exchange) -> Option<Trie> {
    let contract = exchange.contract.as_ref().filter(|contract| contract.mode == Mode::Enforce)?;
    Some(trie_of(contract.keys.as_ref()?.iter().map(|pattern| pattern.as_str())))
}

/// A pattern that matches every key that the rename can make, and maybe more.
fn new_keys(rename: &Rename) -> Trie {
    let words = rename.to.as_str().split('.').map(|word| if word.contains(['{', '}']) { "#" } else { word });
    trie_of([Vec::from_iter(words).join(".")])
}
