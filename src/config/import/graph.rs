//! How the exchanges of an export lead to each other, and which of them keyway can route.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::definitions::{Binding, Definitions, Exchange, Queue};
use super::policies::Policies;
use super::{Warnings, conditions};
use crate::config::topology::DestinationType;

const ALTERNATE: &str = "alternate-exchange";

pub type Names<'a> = BTreeSet<&'a str>;
type Edges<'a> = BTreeMap<&'a str, Vec<&'a str>>;

pub struct Graph<'a> {
    pub exchanges: BTreeMap<&'a str, &'a Exchange>,
    /// By their source.
    pub bindings: BTreeMap<&'a str, Vec<&'a Binding>>,
    policies: Policies<'a>,
    /// The exchanges that keyway would not route as the broker does, each with the reason.
    pinned: BTreeMap<&'a str, String>,
    /// From each exchange that keyway could route to those that it passes messages on to, and back.
    onward: Edges<'a>,
    back: Edges<'a>,
    /// The exchanges that the export refers to but leaves out, as `rabbitmqctl` does with internal ones.
    hidden: Names<'a>,
    is_from_broker: bool,
}

impl<'a> Graph<'a> {
    pub fn new(definitions: &'a Definitions) -> Self {
        let mut graph = Self {
            exchanges: definitions.exchanges.iter().map(|exchange| (&*exchange.name, exchange)).collect(),
            bindings: BTreeMap::new(),
            policies: Policies::new(definitions),
            pinned: BTreeMap::new(),
            onward: Edges::new(),
            back: Edges::new(),
            hidden: Names::new(),
            is_from_broker: definitions.is_from_broker(),
        };
        for binding in &definitions.bindings {
            graph.bindings.entry(&binding.source).or_default().push(binding);
        }
        let keyed = definitions.queues.iter().filter(|queue| graph.dead_letters_by_key(queue));
        let keyed = Names::from_iter(keyed.map(|queue| &*queue.name));
        for exchange in definitions.exchanges.iter().filter(|exchange| exchange.can_be_local()) {
            let bindings = graph.bindings_of(exchange).iter();
            let bound = bindings.filter(|binding| binding.destination_type == DestinationType::Exchange);
            let alternate = graph.alternate(exchange).and_then(Value::as_str).filter(|name| !name.is_empty());
            let targets: Vec<_> = bound.map(|binding| &*binding.destination).chain(alternate).collect();
            for &target in &targets {
                graph.back.entry(target).or_default().push(&exchange.name);
                if graph.is_from_broker && !graph.exchanges.contains_key(target) {
                    graph.hidden.insert(target);
                }
            }
            graph.onward.insert(&exchange.name, targets);
            graph
                .pinned
                .extend(graph.reason_to_pin(exchange, &keyed).map(|reason| (&*exchange.name, reason)));
        }
        graph
    }

    fn dead_letters_by_key(&self, queue: &Queue) -> bool {
        let policies = self.policies.of_queue(queue);
        let is_set = |name| {
            let argument = queue.arguments.get(&format!("x-{name}"));
            policies.values(name).map(move |value| argument.or(value).is_some())
        };
        is_set("dead-letter-exchange").zip(is_set("dead-letter-routing-key")).any(|set| set == (true, false))
    }

    /// Why the exchange must stay relayed, if it has a binding or a setting that rules cannot express.
    fn reason_to_pin(&self, exchange: &'a Exchange, keyed_queues: &Names<'_>) -> Option<String> {
        // A message that keyway sends straight to a queue has that queue's name for its key.
        let is_keyed = |binding: &&&Binding| {
            binding.destination_type == DestinationType::Queue && keyed_queues.contains(&*binding.destination)
        };
        if let Some(Binding { destination, .. }) = self.bindings_of(exchange).iter().find(is_keyed) {
            return Some(format!(
                "queue {destination:?} dead-letters messages under the key that they came with"
            ));
        }
        for binding in self.bindings_of(exchange).iter().filter(|_| exchange.kind == "headers") {
            if let Some((name, reason)) = conditions::inexpressible(&binding.arguments, self.is_from_broker) {
                return Some(format!(
                    "argument {name:?} of its binding to {:?} {reason}",
                    binding.destination
                ));
            }
        }
        if self.may_be_federated(exchange) {
            return Some("it is federated, and what keyway routes would not pass through it".into());
        }
        let alternate = self.alternate(exchange);
        let is_unclear = !exchange.arguments.contains_key(ALTERNATE)
            && self.policies.of_exchange(exchange).values(ALTERNATE).any(|other| other != alternate);
        is_unclear.then(|| "only the broker can tell which policy sets its alternate".into())
    }

    pub fn bindings_of(&self, exchange: &Exchange) -> &[&'a Binding] {
        self.bindings.get(&*exchange.name).map_or(&[], Vec::as_slice)
    }

    fn may_be_federated(&self, exchange: &Exchange) -> bool {
        let policies = self.policies.of_exchange(exchange);
        policies
            .values("federation-upstream")
            .chain(policies.values("federation-upstream-set"))
            .any(|it| it.is_some())
    }

    /// The argument beats a policy.
    pub fn alternate(&self, exchange: &'a Exchange) -> Option<&'a Value> {
        exchange
            .arguments
            .get(ALTERNATE)
            .or_else(|| self.policies.of_exchange(exchange).values(ALTERNATE).next()?)
    }

    /// The exchanges that keyway cannot route, but cannot publish to either.
    fn closed(&self) -> impl Iterator<Item = &'a str> {
        let closed =
            self.exchanges.values().filter(|exchange| exchange.is_internal() && !exchange.can_be_local());
        closed.map(|exchange| &*exchange.name).chain(self.hidden.iter().copied())
    }

    pub fn warn_of_relayed(&self, warnings: &mut Warnings) {
        warnings.extend(self.pinned.iter().map(|(name, reason)| {
            format!("exchange {name:?} stays relayed, and so do those that lead to it: {reason}")
        }));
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
        let unfree = unfree.map(|exchange| &*exchange.name);
        let relayed = follow(&self.back, unfree.chain(self.closed()).chain(self.pinned.keys().copied()));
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
