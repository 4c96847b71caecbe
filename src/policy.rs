//! The rules, compiled, and the decisions made with them. Nothing here does I/O.

mod access;
mod command;
mod contract;
mod decide;
mod decision;
mod exchange;
pub mod explain;
mod grants;
mod refusal;
mod rename;
mod tenant;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::config::schema::{Limits, Listen, Text};
use crate::config::topology::Topology;
use crate::config::{Config, ConfigError, ListenerTls, Problems, Upstream};
use exchange::{Compiler, Exchanges};
use tenant::Tenants;

pub use access::KnownQueues;
pub use command::{Action, Ruling};
pub use decide::Scratch;
pub use decision::{Copies, Decision, Delivery, Note, Prefix};
pub use refusal::{Reason, Refusal};
pub use tenant::{Caller, UnusableName};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct UpstreamId(u32);

/// One version of the rules. It never changes: a reload makes another.
#[derive(Debug)]
pub struct Snapshot {
    /// Higher for each later snapshot.
    pub generation: u64,
    pub listen: Listen,
    pub tls: Option<ListenerTls>,
    pub limits: Limits,
    upstreams: Upstreams,
    /// In the order of `upstreams`.
    topologies: Vec<Arc<Topology>>,
    tenants: Tenants,
    exchanges: Exchanges,
}

impl Snapshot {
    pub fn compile(config: &Config) -> Result<Self, ConfigError> {
        static GENERATIONS: AtomicU64 = AtomicU64::new(1);
        let (rules, mut problems) = (&config.rules, Problems::default());
        if rules.upstreams.is_empty() {
            problems.add_at_start("the rules name no broker; add an `[upstreams.NAME]` section with `urls`");
        }
        if rules.tenants.is_empty() {
            problems.add_at_start("the rules let nobody in; add a `[tenants.NAME]` section");
        }
        let upstreams = Upstreams(config.upstreams.iter().cloned().map(Arc::new).collect());
        let mut compiler = Compiler::new(rules, &upstreams, &mut problems);
        let tenants = Tenants::compile(rules, &upstreams, &mut compiler, &mut problems);
        let exchanges = compiler.exchanges;
        let topologies = rules.upstreams.values().map(|section| Arc::new(section.declare.clone())).collect();
        if !problems.is_empty() {
            return Err(config.locate(problems));
        }
        let generation = GENERATIONS.fetch_add(1, Ordering::Relaxed);
        Ok(Self {
            generation,
            listen: rules.listen.clone(),
            tls: config.listener_tls.clone(),
            limits: rules.limits,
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

    pub fn upstreams(&self) -> impl Iterator<Item = (UpstreamId, &Arc<Upstream>)> {
        (0..).map(UpstreamId).zip(&self.upstreams.0)
    }
}

/// In the order of their names.
#[derive(Debug)]
struct Upstreams(Vec<Arc<Upstream>>);

impl Upstreams {
    fn get(&self, id: UpstreamId) -> &Arc<Upstream> {
        &self.0[id.0 as usize]
    }

    fn named(&self, name: &Text, problems: &mut Problems) -> Option<UpstreamId> {
        let found = self.0.binary_search_by(|upstream| upstream.name.cmp(name.get_ref()));
        let id = found.map(|index| UpstreamId(index as u32));
        problems.check(name, id.map_err(|_| format!("there is no upstream named `{name}`")))
    }

    /// A tenant with a secret has no login of its own on any broker.
    fn require_login<T>(&self, id: UpstreamId, at: &toml::Spanned<T>, problems: &mut Problems) {
        if let Upstream { name, login: None, .. } = &**self.get(id) {
            problems.add(
                at,
                format!("upstream `{name}` needs a `user` and `password` to serve tenants with a secret"),
            );
        }
    }
}

#[cfg(test)]
mod tests;
