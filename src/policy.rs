//! The rules, compiled, and the decisions made with them. Nothing here does I/O.
//!
//! Start at [`Snapshot::decide`] for a publish, and at [`Snapshot::rule_on`] for a declare, bind or consume.

mod access;
mod arguments;
mod command;
mod contract;
mod decide;
mod decision;
mod exchange;
pub mod explain;
mod false_returns;
mod grants;
mod prefixes;
mod refusal;
mod rename;
mod rule_tests;
mod tenant;
mod upstreams;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::config::schema::{Limits, Listen};
use crate::config::topology::Topology;
use crate::config::{Config, Diagnostics, ListenerTls, Upstream};
use exchange::{Compiler, Exchanges};
use tenant::Tenants;
use upstreams::Upstreams;

pub use crate::config::schema::ANYONE;
pub use access::KnownQueues;
pub use arguments::{ALTERNATE_EXCHANGE, DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY};
pub use command::{Action, Ruling};
pub use contract::has_forbidden;
pub use decide::Scratch;
pub use decision::{Copies, Decision, Delivery, Note, Prefix};
pub use refusal::{Reason, Refusal};
pub use tenant::{Caller, UnusableName};
pub use upstreams::UpstreamId;

/// One version of the rules. It never changes: a reload makes another.
#[derive(Debug)]
pub struct Snapshot {
    /// Higher for each later snapshot.
    pub generation: u64,
    pub listen: Listen,
    pub tls: Option<ListenerTls>,
    pub limits: Limits,
    pub facts: Facts,
    /// Every binding and rename. [`Decision::used`] holds indexes into it.
    pub rule_names: Arc<[RuleName]>,
    /// Where each of `rule_names` is in the file.
    pub rule_spans: Vec<std::ops::Range<usize>>,
    upstreams: Upstreams,
    /// In the order of `upstreams`.
    topologies: Vec<Arc<Topology>>,
    tenants: Tenants,
    exchanges: Exchanges,
}

#[derive(Debug)]
pub struct Facts {
    /// A hash of the rules file's text, small enough to be a metric's value.
    pub hash: u64,
    pub bytes: usize,
    pub bindings: usize,
    /// From the start of parsing.
    pub compile_time: Duration,
}

/// A binding or a rename, in words that stay the same across a reload.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct RuleName {
    /// The tenant whose own exchange it is in.
    pub tenant: Option<Arc<str>>,
    pub exchange: Arc<str>,
    pub is_rename: bool,
    pub text: Box<str>,
}

impl Snapshot {
    pub fn compile(config: &Config) -> Result<Self, Diagnostics> {
        static GENERATIONS: AtomicU64 = AtomicU64::new(1);
        let rules = &config.rules;
        let mut problems = config.problems.clone();
        if rules.upstreams.is_empty() {
            problems.add_at(0..0, "the rules name no broker; add an `[upstreams.NAME]` section with `urls`");
        }
        if rules.tenants.is_empty() {
            problems.add_at(0..0, "the rules let nobody in; add a `[tenants.NAME]` section");
        }
        let upstreams = Upstreams(config.upstreams.iter().cloned().map(Arc::new).collect());
        let mut compiler = Compiler::new(rules, &upstreams, &mut problems);
        let tenants = Tenants::compile(rules, &upstreams, &mut compiler, &mut problems);
        let exchanges = compiler.exchanges;
        let rule_names = Arc::<[_]>::from(compiler.rule_names);
        let topologies = rules.upstreams.values().map(|section| Arc::new(section.declare.clone())).collect();
        if !problems.is_empty() {
            return Err(config.locate(problems));
        }
        let bindings = rule_names.iter().filter(|rule| !rule.is_rename).count();
        let facts = Facts {
            hash: config.hash(),
            bytes: config.size(),
            bindings,
            compile_time: config.started.elapsed(),
        };
        let generation = GENERATIONS.fetch_add(1, Ordering::Relaxed);
        Ok(Self {
            generation,
            listen: rules.listen.clone(),
            tls: config.listener_tls.clone(),
            limits: rules.limits,
            facts,
            rule_names,
            rule_spans: compiler.rule_spans,
            upstreams,
            topologies,
            tenants,
            exchanges,
        })
    }

    pub fn upstream(&self, id: UpstreamId) -> &Arc<Upstream> {
        self.upstreams.get(id)
    }

    /// The upstreams that have something to declare.
    pub fn topologies(&self) -> impl Iterator<Item = (&Arc<Upstream>, &Arc<Topology>)> {
        self.upstreams.0.iter().zip(&self.topologies).filter(|(_, topology)| !topology.is_empty())
    }

    /// The first words that the rules know for this tenant and exchange.
    pub fn known_prefixes(&self, tenant: &str, exchange: &str) -> Vec<String> {
        let Ok(Some(caller)) = self.caller(tenant) else { return Vec::new() };
        let prefixes = self
            .exchanges
            .get(caller.view(), exchange.as_bytes())
            .into_iter()
            .flat_map(|exchange| exchange.prefixes.iter());
        prefixes.map(crate::key::text).collect()
    }

    pub fn upstreams(&self) -> impl Iterator<Item = (UpstreamId, &Arc<Upstream>)> {
        (0..).map(UpstreamId).zip(&self.upstreams.0)
    }
}

#[cfg(test)]
mod tests;
