//! What changes for publishers between two sets of rules, each change with a key that shows it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::ControlFlow::{Break, Continue};

use serde::Serialize;

use super::Rules;
use super::scope::{Scope, filled, keys_of, normalizer_of, trie_of};
use crate::config::schema::{self, Outcome, Text};
use crate::key::text;
use crate::matcher::{Search, Trie};
use crate::policy::explain::Explanation;

/// For proving that one pattern's keys are unchanged, and for all such proofs together.
const STEPS_PER_PROOF: usize = 2_000_000;
const STEPS_PER_EXCHANGE: usize = 6_000_000;
/// Shared among the changed patterns, for finding more kinds of change once one is known.
const STEPS_FOR_VARIETY: usize = 200_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    NewlyUnroutable,
    NewlyRefused,
    NewlyAllowed,
    Rerouted,
}

#[derive(Debug, Serialize)]
pub struct Change {
    #[serde(skip)]
    pub kind: Kind,
    pub tenant: String,
    pub exchange: String,
    pub routing_key: String,
    pub old: Explanation,
    pub new: Explanation,
}

#[derive(Debug, Default)]
pub struct Diff {
    pub changes: Vec<Change>,
    /// What could not be compared. Unless it is empty, an empty `changes` does not prove the rules equal.
    pub not_compared: BTreeSet<String>,
}

pub fn diff(old: &Rules, new: &Rules) -> Diff {
    let mut diff = Diff::default();
    let same_shared = old.config.rules.exchanges == new.config.rules.exchanges
        && old.config.rules.upstreams.keys().eq(new.config.rules.upstreams.keys());
    for login in old.logins().chain(new.logins()).collect::<BTreeSet<_>>() {
        let tenants = [old, new].map(|rules| rules.tenant(login));
        if same_shared && tenants[0] == tenants[1] {
            continue;
        }
        for exchange in exchanges_to_try([old, new], login, &mut diff) {
            let sides = [old, new].map(|rules| Scope::new(rules, login, &exchange));
            if sides.iter().any(Scope::is_open) {
                Comparison {
                    sides: &sides,
                    diff: &mut diff,
                    seen: HashSet::new(),
                    steps: STEPS_PER_EXCHANGE,
                }
                .run();
            }
        }
    }
    diff.changes.sort_by_key(|change| change.kind);
    diff
}

/// The exchanges that have rules, and one sample name for each way in which the grants can treat the others.
fn exchanges_to_try(both: [&Rules; 2], login: &str, diff: &mut Diff) -> BTreeSet<String> {
    let mut names: BTreeSet<String> =
        both.iter().flat_map(|rules| rules.exchange_names(login)).chain([""]).map(String::from).collect();
    let grants = both.iter().filter_map(|rules| rules.tenant(login)).flat_map(|tenant| &tenant.publish);
    let patterns = grants.map(|grant| trie_of([filled(&grant.exchange, login)]));
    let tries: Vec<_> = std::iter::once(Trie::of_literals(names.iter().zip(0..))).chain(patterns).collect();
    let mut treatments = HashSet::new();
    let explored =
        Search::within(STEPS_PER_PROOF).explore(&trie_of(["#"]), &Vec::from_iter(&tries), |name, matched| {
            names.extend((!matched[0] && treatments.insert(matched.to_vec())).then(|| text(name)));
            Continue(())
        });
    diff.not_compared
        .extend(explored.err().map(|_| format!("tenant {login:?}: its exchange patterns are too complex")));
    names
}

struct Comparison<'a> {
    sides: &'a [Scope<'a>; 2],
    diff: &'a mut Diff,
    /// Each kind of change is shown once for each set of destinations that it gains or loses, and each domain.
    seen: HashSet<(Kind, Vec<String>)>,
    steps: usize,
}

impl<'a> Comparison<'a> {
    fn run(mut self) {
        let [old, new] = self.sides;
        let rerouting = changed_routing(self.sides);
        let gates_differ = gate_of(old) != gate_of(new);
        let reshapes = normalizer_of(old.entry) != normalizer_of(new.entry) || old.renames() != new.renames();
        if rerouting.is_empty() && !gates_differ && !reshapes {
            return;
        }
        let gates: Vec<_> = self.sides.iter().flat_map(|side| &side.gates).collect();
        let has_new_gate = gates_differ && self.compare(&trie_of(["#"]), &gates, STEPS_PER_PROOF);

        let renamed = trie_of(self.sides.iter().flat_map(Scope::renames).map(|rename| rename.from.as_str()));
        let all: Vec<_> =
            gates.into_iter().chain(self.sides.iter().flat_map(Scope::routers)).chain([&renamed]).collect();
        let variety = STEPS_FOR_VARIETY / rerouting.len().max(1);
        for domain in &rerouting {
            self.seen.clear();
            self.compare(domain, &all, variety);
        }
        // The change itself is known. This only looks for the routed keys that it touches.
        if has_new_gate || reshapes {
            self.sample(&trie_of(["#"]), &all, reshapes);
        }
        if reshapes || !old.renames().is_empty() {
            self.sample(&renamed, &all, reshapes);
            self.leave_out("keys that are renamed or normalized differently were only sampled");
        }
        if !rerouting.is_empty() && self.sides.iter().any(Scope::reads_headers) {
            self.leave_out("only messages with no headers were compared");
        }
    }

    fn leave_out(&mut self, what: &str) {
        self.diff.not_compared.insert(format!(
            "tenant {:?}, exchange {:?}: {what}",
            self.sides[0].login, self.sides[0].exchange
        ));
    }

    fn search(&self, steps: usize) -> Search<'a> {
        let mut search = Search::within(steps);
        self.sides.iter().for_each(|side| side.prepare(&mut search));
        search
    }

    /// Whether a key of `domain` has changed. After the first, `variety` steps go into finding others.
    fn compare(&mut self, domain: &Trie, tries: &[&Trie], variety: usize) -> bool {
        let mut has_changed = domain.example().is_some_and(|key| self.try_key(&key));
        for (steps, must_prove) in [(variety, false), (self.steps.min(STEPS_PER_PROOF), true)] {
            if must_prove && has_changed {
                break;
            }
            let mut search = self.search(steps);
            let explored = search.explore(domain, tries, |key, _| {
                has_changed |= self.try_key(key);
                if must_prove && has_changed { Break(()) } else { Continue(()) }
            });
            if must_prove {
                self.steps = self.steps.saturating_sub(steps - search.steps_left);
            }
            match explored {
                Ok(()) => break,
                Err(_) if must_prove => {
                    self.leave_out("the patterns are too many or too complex to compare every key")
                }
                Err(_) => {}
            }
        }
        has_changed
    }

    /// With `misspelt`, each key is also tried in the spellings that normalizing would mend.
    fn sample(&mut self, domain: &Trie, tries: &[&Trie], misspelt: bool) {
        let _only_a_sample = self.search(STEPS_FOR_VARIETY / 4).explore(domain, tries, |key, _| {
            let key = text(key);
            let spellings = [
                key.to_uppercase(),
                key.replace('.', "/"),
                format!(" {key}"),
                format!("{key}."),
                format!("{key}e\u{301}"),
            ];
            for key in std::iter::once(&key).chain(spellings.iter().filter(|_| misspelt)) {
                self.try_key(key.as_bytes());
            }
            Continue(())
        });
    }

    /// Whether the old and the new rules treat the key differently.
    fn try_key(&mut self, key: &[u8]) -> bool {
        let [old, new] = self.sides.each_ref().map(|side| match side.decide(key) {
            Some(decision) => side.rules.snapshot.describe(&decision),
            None => Explanation::turned_away(text(key), &side.login),
        });
        let [before, after] = [&old, &new].map(|side| side.deliveries.iter().collect::<BTreeSet<_>>());
        let kind = match (old.outcome, new.outcome) {
            (Outcome::Refused, Outcome::Refused) => return false,
            (Outcome::Refused, _) => Kind::NewlyAllowed,
            (_, Outcome::Refused) => Kind::NewlyRefused,
            (Outcome::Routed, Outcome::Unroutable) => Kind::NewlyUnroutable,
            _ if before == after => return false,
            _ => Kind::Rerouted,
        };
        let moved = before
            .symmetric_difference(&after)
            .map(|to| format!("{} {:?} {}", to.upstream, to.target, before.contains(to)));
        let (Scope { login, exchange, .. }, routing_key) = (&self.sides[0], text(key));
        let is_listed = |change: &Change| {
            (&change.tenant, &change.exchange, &change.routing_key) == (login, exchange, &routing_key)
        };
        if self.seen.insert((kind, moved.collect()))
            && !self.diff.changes.iter().rev().take(64).any(is_listed)
        {
            self.diff.changes.push(Change {
                kind,
                tenant: login.clone(),
                exchange: exchange.clone(),
                routing_key,
                old,
                new,
            });
        }
        true
    }
}

/// All that decides whether a key is allowed.
fn gate_of<'a>(side: &Scope<'a>) -> impl PartialEq + use<'a> {
    let tenant =
        side.tenant.map(|tenant| (tenant.unrestricted, tenant.mode, tenant.replies, &tenant.publish));
    (
        tenant,
        side.entry.is_some_and(|entry| entry.internal),
        side.entry.and_then(|entry| entry.contract.as_ref()),
    )
}

/// Sets of keys outside which routing cannot have changed: those of the bindings that only one side has.
fn changed_routing(sides: &[Scope<'_>; 2]) -> Vec<Trie> {
    let [old, new] = sides.each_ref().map(|side| {
        let bindings = side.graph().iter().flat_map(|&(name, exchange)| {
            exchange.bindings.iter().map(move |binding| (name, exchange.kind, binding.get_ref()))
        });
        bindings.collect::<Vec<(&str, _, &schema::Binding)>>()
    });
    let in_old = old.iter().collect::<HashSet<_>>();
    let in_new = new.iter().collect::<HashSet<_>>();
    let mut patterns = HashSet::new();
    let changed =
        old.iter().chain(&new).filter(|binding| !(in_old.contains(binding) && in_new.contains(binding)));
    let mut domains: Vec<_> = changed
        .filter(|(_, kind, binding)| patterns.insert((*kind, &binding.key)))
        .map(|(_, kind, binding)| keys_of(*kind, binding))
        .collect();

    // An exchange that only one side reaches is behind a changed binding or alternate, or is the entry itself.
    let [frame, other] = sides.each_ref().map(|side| {
        let frames = side
            .graph()
            .iter()
            .map(|(name, exchange)| (*name, (exchange.kind, exchange.alternate.as_ref().map(Text::as_str))));
        frames.collect::<BTreeMap<_, _>>()
    });
    let [home, other_home] = sides.each_ref().map(|side| {
        side.rules
            .snapshot
            .caller(&side.login)
            .ok()
            .flatten()
            .map(|it| &side.rules.snapshot.upstream(it.home).name)
    });
    let is_reframed = frame.iter().any(|(name, own)| other.get(name).is_some_and(|theirs| theirs != own));
    if is_reframed
        || home != other_home
        || sides[0].entry.and_then(|entry| entry.kind) != sides[1].entry.and_then(|entry| entry.kind)
    {
        domains.push(trie_of(["#"]));
    }
    domains
}
