//! How the exchanges of an export lead to each other, and which of them keyway can route.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use fancy_regex::Regex;
use serde_json::Value;

use super::Warnings;
use super::definitions::{Arguments, Binding, Definitions, Exchange, Policy};
use crate::config::topology::DestinationType;

const ALTERNATE: &str = "alternate-exchange";

pub type Names<'a> = BTreeSet<&'a str>;
type Edges<'a> = BTreeMap<&'a str, Vec<&'a str>>;

pub struct Graph<'a> {
    pub exchanges: BTreeMap<&'a str, &'a Exchange>,
    /// By their source.
    pub bindings: BTreeMap<&'a str, Vec<&'a Binding>>,
    /// By exchange, the definition of the policy that applies to it.
    policies: HashMap<&'a str, &'a Arguments>,
    /// From each exchange that keyway could route to those that it passes messages on to, and back.
    onward: Edges<'a>,
    back: Edges<'a>,
    /// The exchanges that the export refers to but leaves out, as `rabbitmqctl` does with internal ones.
    hidden: Names<'a>,
}

impl<'a> Graph<'a> {
    pub fn new(definitions: &'a Definitions, warnings: &mut Warnings) -> Self {
        let mut graph = Self {
            exchanges: definitions.exchanges.iter().map(|exchange| (&*exchange.name, exchange)).collect(),
            bindings: BTreeMap::new(),
            policies: policies(definitions, warnings),
            onward: Edges::new(),
            back: Edges::new(),
            hidden: Names::new(),
        };
        for binding in &definitions.bindings {
            graph.bindings.entry(&binding.source).or_default().push(binding);
        }
        for exchange in definitions.exchanges.iter().filter(|exchange| exchange.can_be_local()) {
            let bindings = graph.bindings_of(exchange).iter();
            let bound = bindings.filter(|binding| binding.destination_type == DestinationType::Exchange);
            let alternate = graph.alternate(exchange).and_then(Value::as_str).filter(|name| !name.is_empty());
            let targets: Vec<_> = bound.map(|binding| &*binding.destination).chain(alternate).collect();
            for &target in &targets {
                graph.back.entry(target).or_default().push(&exchange.name);
                if definitions.is_from_broker() && !graph.exchanges.contains_key(target) {
                    graph.hidden.insert(target);
                }
            }
            graph.onward.insert(&exchange.name, targets);
        }
        graph
    }

    pub fn bindings_of(&self, exchange: &Exchange) -> &[&'a Binding] {
        self.bindings.get(&*exchange.name).map_or(&[], Vec::as_slice)
    }

    pub fn policy(&self, exchange: &Exchange) -> Option<&'a Arguments> {
        self.policies.get(&*exchange.name).copied()
    }

    /// The argument beats a policy.
    pub fn alternate(&self, exchange: &'a Exchange) -> Option<&'a Value> {
        exchange.arguments.get(ALTERNATE).or_else(|| self.policy(exchange)?.get(ALTERNATE))
    }

    /// The exchanges that keyway cannot route, but cannot publish to either.
    fn closed(&self) -> impl Iterator<Item = &'a str> {
        let closed =
            self.exchanges.values().filter(|exchange| exchange.is_internal() && !exchange.can_be_local());
        closed.map(|exchange| &*exchange.name).chain(self.hidden.iter().copied())
    }

    pub fn warn_of_closed(&self, warnings: &mut Warnings) {
        for target in self.closed() {
            warnings.extend(self.back.get(target).into_iter().flatten().collect::<BTreeSet<_>>().iter().map(|source| {
                format!(
                    "exchange {source:?} stays relayed: it leads to {target:?}, which is internal or not in the \
                     export (`rabbitmqctl` leaves internal exchanges out, and the management API does not)"
                )
            }));
        }
    }

    /// The exchanges that can be local for a user who is free to publish to those that pass `is_free`.
    ///
    /// A message that enters at a local exchange must stay local to its queue, or end at an exchange that the user can
    /// publish to. The broker asks for no permission from one exchange to the next, but it would for keyway's publish.
    pub fn routable(&self, is_free: impl Fn(&Exchange) -> bool) -> Names<'a> {
        let unfree = self.exchanges.values().filter(|exchange| !exchange.is_internal() && !is_free(exchange));
        let relayed = follow(&self.back, unfree.map(|exchange| &*exchange.name).chain(self.closed()));
        self.onward.keys().copied().filter(|name| !relayed.contains(name)).collect()
    }

    /// Drops the internal exchanges that no other of `names` leads to.
    pub fn reachable(&self, names: &Names<'a>) -> Names<'a> {
        let entries = names.iter().copied().filter(|name| !self.exchanges[name].is_internal());
        &follow(&self.onward, entries) & names
    }
}

/// The starts, and all that the edges lead to from them.
fn follow<'a>(edges: &Edges<'a>, starts: impl Iterator<Item = &'a str>) -> Names<'a> {
    let (mut seen, mut pending) = (Names::new(), Vec::from_iter(starts));
    while let Some(name) = pending.pop() {
        if seen.insert(name) {
            pending.extend(edges.get(name).into_iter().flatten());
        }
    }
    seen
}

/// Only the matching policy of the highest priority applies to an exchange, whatever it holds.
fn policies<'a>(definitions: &'a Definitions, warnings: &mut Warnings) -> HashMap<&'a str, &'a Arguments> {
    let applies = |policy: &&Policy| matches!(policy.apply_to.as_deref(), None | Some("all" | "exchanges"));
    let mut policies = Vec::new();
    for policy in definitions.policies.iter().filter(applies) {
        match Regex::new(&policy.pattern) {
            Ok(pattern) => policies.push((pattern, policy)),
            Err(error) => warnings
                .push(format!("policy {:?} is left out: its pattern cannot be read: {error}", policy.name)),
        }
    }
    policies.sort_by_key(|(_, policy)| std::cmp::Reverse(policy.priority));
    let of_exchange = |exchange: &'a Exchange| {
        let (_, policy) =
            policies.iter().find(|(pattern, _)| pattern.is_match(&exchange.name).unwrap_or(false))?;
        Some((&*exchange.name, &policy.definition))
    };
    definitions.exchanges.iter().filter_map(of_exchange).collect()
}
