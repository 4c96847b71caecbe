//! The rules of each exchange, and the destinations that local ones lead to.

use foldhash::{HashMap, HashSet};

use super::{UpstreamId, Upstreams};
use crate::config::Problems;
use crate::config::schema::{self, Rules, Text};
use crate::key::normalize::Normalizer;
use crate::key::{self, KeyBuf, Part};
use crate::matcher::Trie;
use crate::wire::MAX_SHORT_STRING;

#[derive(Debug, Default)]
pub(super) struct Exchanges {
    by_name: HashMap<Box<[u8]>, Exchange>,
    normalizers: HashSet<Normalizer>,
    /// Each distinct one once, so that equal routes have equal numbers.
    pub routes: Vec<Route>,
}

#[derive(Debug)]
pub(super) struct Exchange {
    pub normalizer: Normalizer,
    pub watch_returns: bool,
    /// The literal first words of its bindings.
    pub prefixes: HashSet<KeyBuf>,
    /// `None` for a relayed exchange.
    pub router: Option<Router>,
}

#[derive(Debug)]
pub(super) struct Router {
    /// Its values index `destinations`.
    pub bindings: Trie,
    pub destinations: Vec<Destination>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Destination {
    /// `None` for the tenant's home.
    pub upstream: Option<UpstreamId>,
    pub route: u32,
}

/// Where on a broker a copy goes.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Route {
    pub exchange: KeyBuf,
}

impl Exchanges {
    pub fn compile(rules: &Rules, upstreams: &Upstreams, problems: &mut Problems) -> Self {
        let mut compiler = Compiler {
            upstreams,
            problems,
            lends_logins: rules.tenants.values().any(|tenant| tenant.secret.is_some()),
            exchanges: Self::default(),
            route_numbers: HashMap::default(),
        };
        for (name, section) in &rules.exchanges {
            let exchange = compiler.exchange(name, section);
            compiler.exchanges.normalizers.insert(exchange.normalizer);
            compiler.exchanges.by_name.insert(name.get_ref().as_bytes().into(), exchange);
        }
        compiler.exchanges
    }

    pub fn get(&self, name: &[u8]) -> Option<&Exchange> {
        self.by_name.get(name)
    }

    pub fn normalizing_spares(&self, word: &[u8]) -> bool {
        self.normalizers.iter().all(|normalizer| *normalizer.apply(word) == *word)
    }
}

struct Compiler<'a> {
    upstreams: &'a Upstreams,
    problems: &'a mut Problems,
    lends_logins: bool,
    exchanges: Exchanges,
    route_numbers: HashMap<Route, u32>,
}

impl Compiler<'_> {
    fn exchange(&mut self, name: &Text, section: &schema::Exchange) -> Exchange {
        self.check_length(name);
        if name.get_ref().is_empty() && !section.normalize.is_empty() {
            self.problems.add(name, "the default exchange's keys are queue names, and cannot be normalized");
        }
        if let (None, Some(binding)) = (section.kind, section.bindings.first()) {
            self.problems
                .add(binding, "only an exchange with a `type` has bindings; the broker routes the others");
        }
        let mut patterns = Vec::new();
        let mut destinations = Vec::new();
        for binding in &section.bindings {
            match &binding.get_ref().key {
                Some(key) => patterns.push((self.check_length(key), destinations.len() as u32)),
                None => self.problems.add(binding, "a binding of a topic exchange needs a `key`"),
            }
            destinations.push(self.destination(binding.get_ref().to.get_ref()));
        }
        let prefixes = (patterns.iter())
            .filter_map(|(pattern, _)| match key::parts(pattern).next()? {
                Part::Literal(word) => Some(word.into()),
                Part::One | Part::Many => None,
            })
            .collect();
        Exchange {
            normalizer: section.normalize.iter().copied().collect(),
            watch_returns: section.watch_returns.unwrap_or(true),
            prefixes,
            router: section.kind.map(|_| Router { bindings: Trie::new(patterns), destinations }),
        }
    }

    fn destination(&mut self, to: &schema::Destination) -> Destination {
        let upstream = to.upstream.as_ref().and_then(|name| {
            let id = self.upstreams.named(name, self.problems)?;
            if self.lends_logins {
                self.upstreams.require_login(id, name, self.problems);
            }
            Some(id)
        });
        let route = Route { exchange: self.check_length(&to.exchange).into() };
        let routes = &mut self.exchanges.routes;
        let route = *self.route_numbers.entry(route).or_insert_with_key(|route| {
            routes.push(route.clone());
            routes.len() as u32 - 1
        });
        Destination { upstream, route }
    }

    fn check_length<'t>(&mut self, text: &'t Text) -> &'t [u8] {
        let bytes = text.get_ref().as_bytes();
        if bytes.len() > MAX_SHORT_STRING {
            self.problems.add(text, format!("this is {} bytes long; the limit is 255", bytes.len()));
        }
        bytes
    }
}
