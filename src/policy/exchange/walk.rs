//! Following bindings and alternates from exchange to exchange, as RabbitMQ does.

use super::{Binding, Exchange, Exchanges, Index, NameId, NextHop, RouteId, Router, TenantView};
use crate::key::split::Split;
use crate::matcher;
use crate::policy::{Copies, UpstreamId};
use crate::wire::content::BCC;
use crate::wire::table::Table;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reached {
    pub upstream: UpstreamId,
    pub route: RouteId,
    /// Whether every way to it has an optional binding.
    pub is_optional: bool,
}

/// What bindings are matched against.
pub struct Query<'a> {
    pub key: &'a Split,
    pub copies: Option<&'a Copies>,
    pub headers: Table<'a>,
}

/// The result of one walk, and the working memory for the next.
#[derive(Debug, Default)]
pub struct Routing {
    /// Each distinct destination once.
    pub reached: Vec<Reached>,
    /// The rule numbers of the bindings that matched.
    pub matched: Vec<u32>,
    pub used_alternate: bool,
    pub read_headers: bool,
    visited: foldhash::HashSet<NameId>,
    /// The exchanges to visit: first all that required bindings lead to, then the optional ones.
    pending: [Vec<NameId>; 2],
}

impl Routing {
    /// All keys are tried at every exchange, and each exchange is visited once.
    #[inline]
    pub fn run(
        &mut self,
        exchanges: &Exchanges,
        tenant: TenantView<'_>,
        start: &Exchange,
        query: &Query<'_>,
        scratch: &mut matcher::Scratch,
    ) {
        self.begin();
        let mut next = Some((start, false));
        while let Some((exchange, is_optional)) = next {
            match &exchange.router {
                Some(router) => self.visit(router, is_optional, tenant, query, scratch),
                None => self.reached.push(Reached {
                    upstream: tenant.home,
                    route: exchange.namesake,
                    is_optional,
                }),
            }
            let has_more = self.pending.iter().any(|pending| !pending.is_empty());
            next = if has_more { self.next_exchange(exchanges, tenant, start) } else { None };
        }
        self.drop_repeats();
    }

    /// Every destination that some message could reach from `start`.
    fn run_all(&mut self, exchanges: &Exchanges, tenant: TenantView<'_>, start: &Exchange) {
        self.begin();
        let mut next = Some(start);
        while let Some(exchange) = next {
            if let Some(router) = &exchange.router {
                router.bindings.iter().for_each(|&binding| self.follow(binding, false, tenant));
                self.pending[0].extend(router.alternate);
            }
            next = self.next_exchange(exchanges, tenant, start).map(|(exchange, _)| exchange);
        }
    }

    fn begin(&mut self) {
        self.reached.clear();
        self.matched.clear();
        if !self.visited.is_empty() {
            self.visited.clear();
        }
        (self.used_alternate, self.read_headers) = (false, false);
    }

    fn next_exchange<'a>(
        &mut self,
        exchanges: &'a Exchanges,
        tenant: TenantView<'a>,
        start: &Exchange,
    ) -> Option<(&'a Exchange, bool)> {
        loop {
            let is_optional = self.pending[0].is_empty();
            let name = self.pending[usize::from(is_optional)].pop()?;
            if name != start.name
                && self.visited.insert(name)
                && let Some(exchange) = exchanges.by_id(tenant, name)
            {
                return Some((exchange, is_optional));
            }
        }
    }

    #[inline]
    fn visit(
        &mut self,
        router: &Router,
        is_optional: bool,
        tenant: TenantView<'_>,
        query: &Query<'_>,
        scratch: &mut matcher::Scratch,
    ) {
        self.read_headers |= matches!(router.index, Index::Headers(_));
        let mut has_matched = false;
        let mut follow = |number: u32| {
            has_matched = true;
            self.matched.push(router.first_rule + number);
            self.follow(router.bindings[number as usize], is_optional, tenant);
        };
        let copies = query.copies.into_iter().flat_map(Copies::iter);
        match &router.index {
            Index::Fanout => (0..router.bindings.len() as u32).for_each(follow),
            Index::Direct(by_key) => std::iter::once(query.key.key())
                .chain(copies)
                .filter_map(|key| by_key.get(key))
                .flatten()
                .copied()
                .for_each(follow),
            Index::Topic(trie) => {
                trie.visit_matches(query.key, &mut scratch.walk, &mut follow);
                copies.for_each(|key| trie.visit_matches(&Split::new(key), &mut scratch.walk, &mut follow));
            }
            Index::Headers(index) => index
                .matches(query.headers.entries().filter(|entry| entry.0 != BCC), scratch)
                .for_each(follow),
        }
        // A match counts even if it leads nowhere.
        if !has_matched && let Some(alternate) = router.alternate {
            self.used_alternate = true;
            self.pending[usize::from(is_optional)].push(alternate);
        }
    }

    #[inline(always)]
    fn follow(&mut self, binding: Binding, came_optionally: bool, tenant: TenantView<'_>) {
        let is_optional = came_optionally || binding.is_optional;
        match binding.to {
            NextHop::Local(name) if self.visited.contains(&name) => {}
            NextHop::Local(name) => self.pending[usize::from(is_optional)].push(name),
            NextHop::Broker(upstream, route) => {
                self.reached.push(Reached { upstream: upstream.unwrap_or(tenant.home), route, is_optional });
            }
        }
    }

    /// Of a required and an optional way to one destination, the required one stays.
    fn drop_repeats(&mut self) {
        if self.reached.len() > 1 {
            self.reached.sort_unstable();
            self.reached.dedup_by_key(|reached| (reached.upstream, reached.route));
        }
    }
}

impl Exchanges {
    /// Whether messages to this exchange can reach the exchange of the same name on the tenant's home.
    pub fn has_namesake_at_home(&self, tenant: TenantView<'_>, exchange: &Exchange) -> bool {
        let name = self.route(exchange.namesake).exchange();
        let mut walk = Routing::default();
        walk.run_all(self, tenant, exchange);
        let is_namesake = |reached: &Reached| {
            reached.upstream == tenant.home && self.route(reached.route).exchange() == name
        };
        !exchange.is_local() || walk.reached.iter().any(is_namesake)
    }
}
