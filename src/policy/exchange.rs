//! The rules of each exchange, and the graph that the local ones form.

mod compile;
mod walk;

use foldhash::{HashMap, HashSet};

use super::UpstreamId;
use super::contract::Contract;
use super::prefixes::Prefixes;
use super::rename::Renames;
use crate::config::schema::ExchangeKind;
use crate::key::KeyBuf;
use crate::key::normalize::Normalizer;
use crate::key::template::Template;
use crate::matcher::{HeaderIndex, Trie};

pub(super) use compile::Compiler;
pub(super) use walk::{Query, Routing};

/// An interned exchange name. A tenant's own exchange and a shared one of that name have the same id.
pub(super) type NameId = u32;
pub(super) type RouteId = u32;

/// The `[exchanges]` of the file, or of one tenant.
pub(super) type Section = HashMap<NameId, Exchange>;

#[derive(Debug, Default)]
pub(super) struct Exchanges {
    names: HashMap<Box<[u8]>, NameId>,
    /// By name.
    shared: Vec<Option<Box<Exchange>>>,
    /// What the shared exchanges need of a tenant's name.
    needs: NameNeeds,
    /// Each distinct route once, so that equal routes have equal ids.
    routes: Vec<Route>,
}

#[derive(Debug, Default)]
pub(super) struct NameNeeds {
    /// Whether a destination's key has `{tenant}`.
    is_used: bool,
    normalizers: HashSet<Normalizer>,
}

#[derive(Debug, Default)]
pub(super) struct OwnExchanges {
    section: Section,
    needs: NameNeeds,
}

/// What routing needs to know of a tenant.
#[derive(Clone, Copy)]
pub(super) struct TenantView<'a> {
    pub home: UpstreamId,
    pub own: &'a OwnExchanges,
}

#[derive(Debug)]
pub(super) struct Exchange {
    name: NameId,
    /// The route to the broker's exchange of the same name.
    namesake: RouteId,
    pub normalizer: Normalizer,
    pub renames: Renames,
    pub contract: Option<Contract>,
    pub is_internal: bool,
    pub watch_returns: bool,
    pub broker_type: Option<ExchangeKind>,
    /// The literal first words of its bindings and contract keys.
    pub prefixes: Prefixes,
    /// `None` for a relayed exchange.
    router: Option<Router>,
}

#[derive(Debug)]
struct Router {
    /// Its values index `bindings`.
    index: Index,
    bindings: Vec<Binding>,
    /// Where its bindings start among the snapshot's rule names.
    first_rule: u32,
    alternate: Option<NameId>,
}

#[derive(Debug)]
enum Index {
    Direct(HashMap<KeyBuf, Vec<u32>>),
    Fanout,
    Topic(Trie),
    Headers(HeaderIndex),
}

#[derive(Debug, Clone, Copy)]
struct Binding {
    to: NextHop,
    is_optional: bool,
}

#[derive(Debug, Clone, Copy)]
enum NextHop {
    Local(NameId),
    /// With no upstream, it is the tenant's home.
    Broker(Option<UpstreamId>, RouteId),
}

/// Where on a broker a copy goes.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Route {
    /// The template's values are the key and the tenant.
    Exchange {
        name: KeyBuf,
        key: Option<Template>,
    },
    Queue(KeyBuf),
}

impl Exchanges {
    pub fn get<'a>(&'a self, tenant: TenantView<'a>, name: &[u8]) -> Option<&'a Exchange> {
        self.by_id(tenant, self.id_of(name)?)
    }

    pub fn id_of(&self, name: &[u8]) -> Option<NameId> {
        self.names.get(name).copied()
    }

    #[inline(always)]
    pub fn by_id<'a>(&'a self, tenant: TenantView<'a>, name: NameId) -> Option<&'a Exchange> {
        let own = Some(&tenant.own.section).filter(|own| !own.is_empty()).and_then(|own| own.get(&name));
        own.or_else(|| self.shared.get(name as usize)?.as_deref())
    }

    pub fn route(&self, id: RouteId) -> &Route {
        &self.routes[id as usize]
    }

    /// Whether a tenant with these exchanges of its own has its name put into keys.
    pub fn use_tenant_name(&self, own: &OwnExchanges) -> bool {
        self.needs.is_used || own.needs.is_used
    }

    pub fn normalizing_keeps(&self, own: &OwnExchanges, word: &[u8]) -> bool {
        self.needs
            .normalizers
            .iter()
            .chain(&own.needs.normalizers)
            .all(|normalizer| *normalizer.apply(word) == *word)
    }
}

impl Exchange {
    pub fn is_local(&self) -> bool {
        self.router.is_some()
    }
}

impl Route {
    /// A queue is reached through the default exchange.
    pub fn exchange(&self) -> &[u8] {
        match self {
            Self::Exchange { name, .. } => name,
            Self::Queue(_) => b"",
        }
    }
}
