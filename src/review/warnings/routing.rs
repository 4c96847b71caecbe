//! Bindings that do nothing, keys that go nowhere, and keys that arrive twice.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::ControlFlow::{Break, Continue};

use super::spelling::is_unmatchable;
use crate::config::schema::{Binding, Exchange, ExchangeKind, Outcome};
use crate::config::{Problems, Spanned};
use crate::key::text;
use crate::matcher::{Scratch, Search, Trie};
use crate::policy::Decision;
use crate::review::Rules;
use crate::review::scope::{Scope, UNNAMED_LOGIN, keys_of, normalizer_of, router_of, trie_of};

const STEPS_PER_SEARCH: usize = 20_000;
/// Shared among an exchange's bindings, in the search for a key that two of them match.
const STEPS_FOR_OVERLAPS: usize = 200_000;
/// How many searches for a permitted key there may be, besides a few for each binding.
const SPARE_SEARCHES: usize = 100_000;

pub fn check(rules: &Rules, warnings: &mut Problems) {
    let scratch = &mut Scratch::default();
    for (_, exchange) in rules.sections() {
        check_redundancy(exchange, scratch, warnings);
        check_alternate(exchange, warnings);
    }
    let mut reach =
        Reach { reached: HashSet::new(), searches: SPARE_SEARCHES + 4 * rules.snapshot.facts.bindings };
    let (mut examined, mut noted) = (HashSet::new(), HashSet::new());
    for login in rules.logins() {
        for exchange in rules.exchange_names(login) {
            let scope = Scope::new(rules, login, exchange);
            let (Some(entry), Some(tenant)) =
                (scope.entry.filter(|entry| entry.kind.is_some() && scope.is_open()), scope.tenant)
            else {
                continue;
            };
            reach.search(&scope);
            // Tenants with the same home and the same exchanges are routed alike. A few of them are enough.
            let likeness = (
                exchange,
                tenant.home.as_ref().map(|home| home.as_str()),
                (!tenant.exchanges.is_empty()).then_some(login),
            );
            if (0..4).any(|turn| examined.insert((likeness, turn))) {
                check_contract(&scope, entry, &mut noted, warnings);
                check_double_copies(&scope, &mut noted, warnings);
            }
        }
    }
    for (_, exchange) in rules.sections().filter(|_| reach.searches > 0) {
        let is_explained = |binding: &Binding| {
            binding.key.as_ref().is_some_and(|key| is_unmatchable(key, normalizer_of(Some(exchange))))
        };
        let idle = exchange.bindings.iter().filter(|binding| {
            !reach.reached.contains(&binding.span().start) && !is_explained(binding.get_ref())
        });
        for binding in idle {
            warnings.add(binding, "no key that a tenant may publish can reach this binding");
        }
    }
}

struct Reach {
    /// By their place in the file: the bindings that some key reaches, or may.
    reached: HashSet<usize>,
    searches: usize,
}

impl Reach {
    fn search(&mut self, scope: &Scope<'_>) {
        let cannot_tell = scope.reads_headers() || !scope.renames().is_empty();
        for (_, exchange) in scope.graph() {
            for binding in &exchange.bindings {
                if self.searches == 0 {
                    return;
                }
                if !self.reached.contains(&binding.span().start)
                    && (cannot_tell || self.may_reach(scope, exchange, binding))
                {
                    self.reached.insert(binding.span().start);
                }
            }
        }
    }

    fn may_reach(&mut self, scope: &Scope<'_>, exchange: &Exchange, binding: &Spanned<Binding>) -> bool {
        // Under `"*"`, any word of the binding could be someone's name.
        let words = binding.get_ref().key.iter().flat_map(|key| key.as_str().split('.'));
        let names = words.filter(|word| {
            scope.login == UNNAMED_LOGIN && !scope.rules.config.rules.tenants.contains_key(*word)
        });
        self.may_reach_as(scope, exchange, binding)
            || names.into_iter().any(|name| {
                self.may_reach_as(&Scope::new(scope.rules, name, &scope.exchange), exchange, binding)
            })
    }

    fn may_reach_as(&mut self, scope: &Scope<'_>, exchange: &Exchange, binding: &Spanned<Binding>) -> bool {
        self.searches = self.searches.saturating_sub(1);
        let is_entry = scope.entry.is_some_and(|entry| std::ptr::eq(entry, exchange));
        let tries: Vec<_> = scope.gates.iter().chain(if is_entry { &[] } else { scope.routers() }).collect();
        let uses_it = |decision: Decision| {
            decision.used.iter().any(|&rule| scope.rules.snapshot.rule_spans[rule as usize] == binding.span())
        };
        let domain = keys_of(exchange.kind, binding.get_ref());
        !matches!(
            find(scope, &domain, &tries, STEPS_PER_SEARCH, |key| scope.decide(key).is_some_and(uses_it)),
            Ok(None)
        )
    }
}

/// A key of `domain` that passes `test`. The error means that the search was cut short.
fn find(
    scope: &Scope<'_>,
    domain: &Trie,
    tries: &[&Trie],
    steps: usize,
    mut test: impl FnMut(&[u8]) -> bool,
) -> Result<Option<String>, ()> {
    let mut found = domain.example().filter(|key| test(key)).map(|key| text(&key));
    if found.is_none() {
        let mut search = Search::within(steps);
        scope.prepare(&mut search);
        let visit = |key: &[u8], _: &[bool]| {
            found = test(key).then(|| text(key));
            if found.is_some() { Break(()) } else { Continue(()) }
        };
        search.explore(domain, tries, visit).map_err(drop)?;
    }
    Ok(found)
}

fn check_contract(scope: &Scope<'_>, entry: &Exchange, noted: &mut HashSet<String>, warnings: &mut Problems) {
    let Some(patterns) = entry
        .contract
        .as_ref()
        .and_then(|contract| contract.keys.as_ref())
        .filter(|_| !scope.reads_headers())
    else {
        return;
    };
    let tries: Vec<_> = scope.gates.iter().chain(scope.routers()).collect();
    let is_lost = |key: &[u8]| {
        scope
            .decide(key)
            .is_some_and(|decision| decision.outcome() == Outcome::Unroutable && decision.notes.is_empty())
    };
    let steps = (STEPS_FOR_OVERLAPS / patterns.len().max(1)).clamp(100, STEPS_PER_SEARCH);
    for pattern in patterns {
        if let Ok(Some(key)) = find(scope, &trie_of([pattern.as_str()]), &tries, steps, is_lost)
            && noted.insert(format!("{:?}", pattern.span()))
        {
            warnings.add(pattern, format!("the contract allows keys that no binding takes, such as `{key}`"));
        }
    }
}

fn check_double_copies(scope: &Scope<'_>, noted: &mut HashSet<String>, warnings: &mut Problems) {
    let bindings = scope
        .graph()
        .iter()
        .flat_map(|(_, exchange)| exchange.bindings.iter().map(|binding| (exchange.kind, binding)));
    let bindings: Vec<_> = bindings
        .filter_map(|(kind, binding)| {
            Some((kind, binding, binding.get_ref().to.get_ref().exchange.as_ref()?))
        })
        .collect();
    if bindings.iter().map(|(_, _, name)| name.as_str()).collect::<BTreeSet<_>>().len() < 2 {
        return;
    }
    let tries: Vec<_> = scope.gates.iter().chain(scope.routers()).collect();
    for &(kind, binding, name) in &bindings {
        let mut pair = None;
        let has_new_pair = |key: &[u8]| {
            let decision = scope.decide(key).unwrap_or_default();
            let to_exchanges = || {
                let deliveries = decision.addressed().filter(|(delivery, _)| !delivery.is_to_queue);
                deliveries.map(|(delivery, to)| (delivery.upstream, to.exchange))
            };
            let own = to_exchanges().filter(|own| own.1 == name.as_str().as_bytes());
            let pairs =
                own.flat_map(|own| to_exchanges().filter(move |other| other.0 == own.0 && other.1 != own.1));
            let describe = |(upstream, other)| {
                let names =
                    Vec::from_iter(BTreeSet::from([name.as_str().to_owned(), text(other)])).join("` and `");
                format!("`{names}` on upstream `{}`", scope.rules.snapshot.upstream(upstream).name)
            };
            pair = pairs.map(describe).find(|pair| !noted.contains(pair));
            pair.is_some()
        };
        let found = find(
            scope,
            &keys_of(kind, binding.get_ref()),
            &tries,
            STEPS_FOR_OVERLAPS / bindings.len(),
            has_new_pair,
        );
        if let (Ok(Some(key)), Some(pair)) = (found, pair) {
            warnings.add(
                binding,
                format!("key `{key}` reaches both {pair}; a queue bound to both gets it twice"),
            );
            noted.insert(pair);
        }
    }
}

/// A binding is redundant if others to the same place take all its keys. Of two equal ones, the later is.
fn check_redundancy(exchange: &Exchange, scratch: &mut Scratch, warnings: &mut Problems) {
    let router = router_of(exchange);
    let (mut redundant, mut firsts) = (HashSet::new(), HashMap::new());
    for (position, binding) in exchange.bindings.iter().enumerate() {
        if *firsts.entry(binding.get_ref()).or_insert(position) != position {
            redundant.insert(position);
            warnings.add(binding, "this binding repeats an earlier one");
        }
    }
    let Some(router) = router else { return };
    for (position, spanned) in exchange.bindings.iter().enumerate().rev() {
        let binding = spanned.get_ref();
        let stands_in = |other: &usize| {
            let Binding { to, optional, .. } = exchange.bindings[*other].get_ref();
            *other != position
                && !redundant.contains(other)
                && *to == binding.to
                && (binding.optional || !optional)
        };
        let cover = |key: &[u8], scratch: &mut Scratch| {
            router.matches(key, scratch).map(|other| other as usize).find(stands_in)
        };
        let domain = keys_of(exchange.kind, binding);
        let Some(other) =
            domain.example().and_then(|key| cover(&key, scratch)).filter(|_| !redundant.contains(&position))
        else {
            continue;
        };
        let mut is_covered = true;
        let explored = Search::within(STEPS_PER_SEARCH).explore(&domain, &[&router], |key, _| {
            is_covered = cover(key, scratch).is_some();
            if is_covered { Continue(()) } else { Break(()) }
        });
        if explored.is_ok() && is_covered {
            redundant.insert(position);
            warnings.add(
                spanned,
                format!(
                    "this binding adds nothing to others with its destination, such as `{}`",
                    exchange.bindings[other]
                ),
            );
        }
    }
}

fn check_alternate(exchange: &Exchange, warnings: &mut Problems) {
    let Some(alternate) = &exchange.alternate else { return };
    let takes_all = match router_of(exchange) {
        Some(router) => {
            crate::matcher::find_key(&trie_of(["#"]), &[&router], |matched| !matched[0]) == Ok(None)
        }
        None => exchange.kind == Some(ExchangeKind::Fanout) && !exchange.bindings.is_empty(),
    };
    if takes_all {
        warnings.add(alternate, "the alternate is never used: the bindings match every key, as `#` does");
    }
}
