//! Grants that overlap, and grants that can never be met.

use std::collections::BTreeSet;
use std::ops::ControlFlow::Continue;

use crate::config::Problems;
use crate::config::schema::{ExchangeKind, Grant, Tenant, Text};
use crate::key::text;
use crate::matcher::{Scratch, Search, Trie, find_key};
use crate::review::Rules;
use crate::review::scope::{UNNAMED_LOGIN, filled, grant_tries, trie_of};

const STEPS_PER_PATTERN: usize = 2000;
/// How many pairs of grants are looked at closely.
const MOST_PAIRS: usize = 20_000;

pub fn check(rules: &Rules, warnings: &mut Problems) {
    check_overlaps(rules, warnings);
    for login in rules.logins() {
        for grant in rules.tenant(login).iter().flat_map(|tenant| &tenant.subscribe) {
            let name = text(&filled(&grant.exchange, login));
            let [keys, except] = grant_tries(grant, login);
            let kind = ExchangeKind::of_built_in(name.as_bytes())
                .or_else(|| rules.section(login, &name)?.1.broker_type);
            let has_gap = || {
                matches!(
                    find_key(&trie_of(["#"]), &[&keys, &except], |matched| matched != [true, false]),
                    Ok(Some(_))
                )
            };
            if !kind.is_some_and(ExchangeKind::routes_by_key)
                && !name.contains(['*', '#'])
                && grant.keys.as_ref().is_none_or(|keys| !keys.is_empty())
                && has_gap()
            {
                let fix = "every binding will be refused until the exchange has a `broker_type` of `topic` or `direct`";
                warnings.add(&grant.exchange, format!("this grant has only some keys, so {fix}"));
            }
        }
    }
}

/// All key patterns go into one trie, so that only those with a key in common are compared.
fn check_overlaps(rules: &Rules, warnings: &mut Problems) {
    let second_unnamed = rules.logins().any(|login| login == UNNAMED_LOGIN).then_some("someone");
    let logins = rules.logins().chain(second_unnamed);
    let grants: Vec<(&str, &Grant)> = logins
        .flat_map(|login| {
            rules.tenant(login).into_iter().flat_map(|it| &it.publish).map(move |it| (login, it))
        })
        .collect();
    let every_key = [Text::unplaced("#".into())];
    // The exchange is put before the pattern, or every grant of `#` would be compared with every other.
    let patterns = grants.iter().zip(0..).flat_map(|((login, grant), number)| {
        let joined =
            move |pattern| [&filled(&grant.exchange, login)[..], b".\0.", &filled(pattern, login)].concat();
        grant.keys.as_deref().unwrap_or(&every_key).iter().map(move |pattern| (joined(pattern), number))
    });
    let patterns: Vec<_> = patterns.collect();
    let all = Trie::new(patterns.iter().map(|(pattern, number)| (pattern, *number)));
    let mut pairs = BTreeSet::new();
    let mut inner = Scratch::default();
    for (pattern, number) in &patterns {
        let _as_far_as_it_got =
            Search::within(STEPS_PER_PATTERN).explore(&trie_of([pattern]), &[&all], |key, _| {
                let others = all
                    .matches(key, &mut inner)
                    .filter(|other| grants[*other as usize].0 != grants[*number as usize].0);
                let room = MOST_PAIRS.saturating_sub(pairs.len());
                pairs.extend(others.take(room).map(|other| (other.min(*number), other.max(*number))));
                Continue(())
            });
    }
    let mut named = BTreeSet::new();
    for (a, b) in pairs.into_iter().map(|(a, b)| (grants[a as usize], grants[b as usize])) {
        if rules.tenant(a.0).zip(rules.tenant(b.0)).is_none_or(|(a, b)| may_share_a_vhost(a, b))
            && !named.contains(&(a.0, b.0))
            && let Some((exchange, key)) = common_address(a, b)
        {
            named.insert((a.0, b.0));
            warnings.add(
                &b.1.exchange,
                format!(
                    "tenants `{}` and `{}` may both publish key `{key}` to exchange `{exchange}`",
                    a.0, b.0
                ),
            );
        }
    }
}

fn may_share_a_vhost(a: &Tenant, b: &Tenant) -> bool {
    let vhosts = a.vhosts.as_ref().zip(b.vhosts.as_ref());
    a.home.as_ref().zip(b.home.as_ref()).is_none_or(|(a, b)| a == b)
        && vhosts.is_none_or(|(a, b)| a.get_ref().iter().any(|name| b.get_ref().contains(name)))
}

fn common_address(a: (&str, &Grant), b: (&str, &Grant)) -> Option<(String, String)> {
    let [first, second] = [a, b].map(|(login, grant)| trie_of([filled(&grant.exchange, login)]));
    let exchange = find_key(&first, &[&second], |matched| matched[0]).ok()??;
    let [[keys, except], [other_keys, other_except]] = [a, b].map(|(login, grant)| grant_tries(grant, login));
    let key =
        find_key(&keys, &[&except, &other_keys, &other_except], |matched| matched == [false, true, false])
            .ok()??;
    Some((text(&exchange), text(&key)))
}
