//! The `[exchanges]` of an import.

use std::collections::BTreeSet;

use serde_json::Value;

use super::definitions::{Binding, Definitions, Exchange};
use super::graph::{Graph, Names};
use super::{Warnings, conditions};
use crate::config::emit;
use crate::config::schema::ExchangeKind;
use crate::config::topology::DestinationType;

pub struct Writer<'a> {
    pub graph: &'a Graph<'a>,
    pub local: &'a Names<'a>,
    /// Whether relayed exchanges get a contract from their bindings.
    pub with_contracts: bool,
    pub warnings: &'a mut Warnings,
}

impl<'a> Writer<'a> {
    pub fn sections(mut self, definitions: &'a Definitions) -> String {
        let mut text = String::new();
        for exchange in &definitions.exchanges {
            let lines = match ExchangeKind::named(&exchange.kind) {
                None => self.plugin(exchange),
                Some(_) if self.local.contains(&*exchange.name) => self.local(exchange),
                Some(_)
                    if exchange.name.starts_with("amq.") && self.graph.bindings_of(exchange).is_empty() =>
                {
                    continue;
                }
                Some(kind) => self.relayed(exchange, kind),
            };
            text += &format!("\n[exchanges.{}]\n{}\n", emit::key(&exchange.name), lines.join("\n"));
        }
        self.note_leftovers(definitions);
        text
    }

    fn plugin(&mut self, exchange: &Exchange) -> Vec<String> {
        let Exchange { name, kind, .. } = exchange;
        self.warnings.push(format!(
            "exchange {name:?} has the plugin type {kind:?}; it and its bindings stay with the broker"
        ));
        vec![match kind.as_str() {
            "x-delayed-message" => {
                "watch_returns = false    # the plugin returns the messages that it keeps".into()
            }
            _ => format!("# The broker routes it, by the plugin type {}.", emit::key(kind)),
        }]
    }

    fn relayed(&self, exchange: &Exchange, kind: ExchangeKind) -> Vec<String> {
        let keys: BTreeSet<_> = self
            .graph
            .bindings_of(exchange)
            .iter()
            .map(|binding| emit::string(&binding.routing_key))
            .collect();
        let mut lines = vec![format!("broker_type = {}", emit::string(&exchange.kind))];
        if self.with_contracts && kind.routes_by_key() && !keys.is_empty() {
            lines.push("contract.mode = \"report\"".into());
            lines.push(format!("contract.keys = {}", emit::list(&Vec::from_iter(keys))));
        }
        lines
    }

    fn local(&mut self, exchange: &'a Exchange) -> Vec<String> {
        let mut lines = vec![format!("type = {}", emit::string(&exchange.kind))];
        lines.extend(exchange.is_internal().then(|| "internal = true".into()));
        lines.extend(self.alternate(exchange).map(|name| format!("alternate = {}", emit::string(name))));
        let bindings: BTreeSet<_> =
            self.graph.bindings_of(exchange).iter().map(|b| self.binding(exchange, b)).collect();
        lines.extend(
            (!bindings.is_empty()).then(|| format!("bindings = {}", emit::list(&Vec::from_iter(bindings)))),
        );
        lines
    }

    fn alternate(&mut self, exchange: &'a Exchange) -> Option<&'a str> {
        let name = self.graph.alternate(exchange)?;
        let found = name.as_str().filter(|name| self.graph.exchanges.contains_key(name));
        if found.is_none() {
            self.warnings.push(format!(
                "exchange {:?}: its alternate {name} routes nowhere, and is left out",
                exchange.name
            ));
        }
        found
    }

    fn binding(&mut self, exchange: &Exchange, binding: &Binding) -> String {
        let mut members = match exchange.kind.as_str() {
            "fanout" => Vec::new(),
            "headers" => self.conditions(binding),
            _ => vec![format!("key = {}", emit::string(&binding.routing_key))],
        };
        let kind = match binding.destination_type {
            DestinationType::Queue => "queue",
            DestinationType::Exchange if self.local.contains(&*binding.destination) => "local",
            DestinationType::Exchange => "exchange",
        };
        members.push(format!("to = {{ {kind} = {} }}", emit::string(&binding.destination)));
        emit::table(&members)
    }

    fn conditions(&mut self, binding: &Binding) -> Vec<String> {
        let Binding { source, destination, arguments, .. } = binding;
        conditions::fields(arguments, |name, what| {
            self.warnings
                .push(format!("binding from {source:?} to {destination:?}: argument {name:?} {what}"));
        })
    }

    fn note_leftovers(&mut self, definitions: &Definitions) {
        let strays = self.graph.bindings.keys().filter(|source| !self.graph.exchanges.contains_key(*source));
        self.warnings.extend(strays.map(|source| {
            format!("exchange {source:?} is not in the export; its bindings stay with the broker")
        }));
        for queue in &definitions.queues {
            let target = queue.arguments.get("x-dead-letter-exchange").and_then(Value::as_str);
            if let Some(target) = target.filter(|name| self.local.contains(name)) {
                self.warnings.push(format!(
                    "queue {:?} dead-letters to {target:?}: the broker still routes those messages by its own bindings, \
                     and a tenant for which that exchange is local cannot declare the queue",
                    queue.name
                ));
            }
        }
    }
}
