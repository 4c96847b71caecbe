//! The part of the rules that bears on one tenant's publishes to one exchange.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeSet;
use std::sync::Arc;

use super::Rules;
use crate::config::schema::{self, ExchangeKind, Forbidden, Grant, Mode, Text};
use crate::key::normalize::Normalizer;
use crate::key::template::Template;
use crate::key::{self, KeyBuf};
use crate::matcher::{self, Search, Trie};
use crate::policy::{self, ANYONE, Caller, Decision};
use crate::wire::address::Address;
use crate::wire::content::{ContentHeader, Properties};

/// A made-up login that stands for all that fall to the `"*"` tenant.
pub const UNNAMED_LOGIN: &str = "anyone";

pub struct Scope<'a> {
    pub rules: &'a Rules,
    pub login: String,
    pub exchange: String,
    /// `None` if the login is turned away.
    pub tenant: Option<&'a schema::Tenant>,
    caller: Option<Arc<Caller>>,
    /// The rules of the exchange itself.
    pub entry: Option<&'a schema::Exchange>,
    /// What decides whether a key is allowed: grants, and the contract's keys.
    pub gates: Vec<Trie>,
    scratch: RefCell<policy::Scratch>,
    graph: OnceCell<Vec<(&'a str, &'a schema::Exchange)>>,
    routers: OnceCell<Vec<Trie>>,
}

impl Rules {
    /// One login for each tenant.
    pub(super) fn logins(&self) -> impl Iterator<Item = &str> {
        self.config
            .rules
            .tenants
            .keys()
            .map(|name| if name.as_str() == ANYONE { UNNAMED_LOGIN } else { name.as_str() })
    }

    pub(super) fn tenant(&self, login: &str) -> Option<&schema::Tenant> {
        self.config.rules.tenants.get(login).or_else(|| self.config.rules.tenants.get(ANYONE))
    }

    pub(super) fn section(&self, login: &str, exchange: &str) -> Option<(&Text, &schema::Exchange)> {
        self.tenant(login)?
            .exchanges
            .get_key_value(exchange)
            .or_else(|| self.config.rules.exchanges.get_key_value(exchange))
    }

    /// Every `[exchanges]` section, shared or a tenant's own.
    pub(super) fn sections(&self) -> impl Iterator<Item = (&Text, &schema::Exchange)> {
        let rules = &self.config.rules;
        rules.exchanges.iter().chain(rules.tenants.values().flat_map(|tenant| &tenant.exchanges))
    }

    /// The logins that one of [`Rules::sections`] applies to.
    pub(super) fn logins_under(&self, name: &Text, section: &schema::Exchange) -> impl Iterator<Item = &str> {
        self.logins().filter(move |login| {
            self.section(login, name.as_str()).is_some_and(|(_, own)| std::ptr::eq(own, section))
        })
    }

    /// The exchanges that have rules for this login.
    pub(super) fn exchange_names(&self, login: &str) -> BTreeSet<&str> {
        let own = self.tenant(login).into_iter().flat_map(|tenant| tenant.exchanges.keys());
        own.chain(self.config.rules.exchanges.keys()).map(Text::as_str).collect()
    }
}

/// A grant's pattern, with the tenant's name in it.
pub fn filled(pattern: &Text, login: &str) -> KeyBuf {
    Template::parse(pattern.as_str(), &["tenant"])
        .map(|template| template.fill(&[login.as_bytes()]))
        .unwrap_or_default()
}

/// Whether `{tenant}` is in any of its patterns.
pub fn uses_name(grant: &Grant) -> bool {
    let mut patterns = grant.keys.iter().flatten().chain(&grant.except).chain([&grant.exchange]);
    patterns.any(|pattern| pattern.as_str().contains("{tenant}"))
}

pub fn trie_of<P: AsRef<[u8]>>(patterns: impl IntoIterator<Item = P>) -> Trie {
    Trie::new(patterns.into_iter().zip(0..))
}

/// A grant's `keys` and its `except`.
pub fn grant_tries(grant: &Grant, login: &str) -> [Trie; 2] {
    let fill = |patterns: &[Text]| trie_of(patterns.iter().map(|pattern| filled(pattern, login)));
    [grant.keys.as_deref().map_or_else(|| trie_of(["#"]), fill), fill(&grant.except)]
}

pub fn names_exchange(grant: &Grant, login: &str, exchange: &str) -> bool {
    trie_of([filled(&grant.exchange, login)]).is_match(exchange.as_bytes(), &mut matcher::Scratch::default())
}

/// The keys that take a binding of an exchange of this kind. For headers, that is any.
pub fn keys_of(kind: Option<ExchangeKind>, binding: &schema::Binding) -> Trie {
    match (kind, &binding.key) {
        (Some(ExchangeKind::Topic), Some(pattern)) => trie_of([pattern.as_str()]),
        (Some(ExchangeKind::Direct), Some(key)) => Trie::of_literals([(key.as_str(), 0)]),
        _ => trie_of(["#"]),
    }
}

/// Its values are the bindings' positions. `None` if keys play no part.
pub fn router_of(exchange: &schema::Exchange) -> Option<Trie> {
    let keys = exchange
        .bindings
        .iter()
        .zip(0..)
        .filter_map(|(binding, position)| Some((binding.get_ref().key.as_ref()?.as_str(), position)));
    match exchange.kind? {
        ExchangeKind::Topic => Some(Trie::new(keys)),
        ExchangeKind::Direct => Some(Trie::of_literals(keys)),
        ExchangeKind::Fanout | ExchangeKind::Headers => None,
    }
}

pub fn normalizer_of(exchange: Option<&schema::Exchange>) -> Normalizer {
    exchange.iter().flat_map(|exchange| &exchange.normalize).copied().collect()
}

impl<'a> Scope<'a> {
    pub fn new(rules: &'a Rules, login: &str, exchange: &str) -> Self {
        let caller = rules.snapshot.caller(login).ok().flatten();
        let tenant = rules.tenant(login).filter(|_| caller.is_some());
        let entry = rules.section(login, exchange).map(|(_, section)| section);
        let grants = tenant
            .iter()
            .flat_map(|tenant| &tenant.publish)
            .filter(|grant| names_exchange(grant, login, exchange));
        let mut gates: Vec<_> = grants.flat_map(|grant| grant_tries(grant, login)).collect();
        let contract = entry.and_then(|entry| entry.contract.as_ref());
        gates.extend(
            contract
                .and_then(|contract| contract.keys.as_ref())
                .map(|keys| trie_of(keys.iter().map(Text::as_str))),
        );
        Self {
            rules,
            login: login.into(),
            exchange: exchange.into(),
            tenant,
            caller,
            entry,
            gates,
            scratch: RefCell::default(),
            graph: OnceCell::new(),
            routers: OnceCell::new(),
        }
    }

    /// False if every key is refused, whatever it is.
    pub fn is_open(&self) -> bool {
        let has_way = |tenant: &schema::Tenant| {
            tenant.unrestricted
                || tenant.mode == Mode::Report
                || (tenant.replies && self.exchange.is_empty())
                || tenant.publish.iter().any(|grant| names_exchange(grant, &self.login, &self.exchange))
        };
        self.tenant.is_some_and(has_way) && !self.entry.is_some_and(|entry| entry.internal)
    }

    /// The exchange itself and all that it can lead to.
    pub fn graph(&self) -> &[(&'a str, &'a schema::Exchange)] {
        self.graph.get_or_init(|| {
            let mut graph = Vec::new();
            let mut seen = BTreeSet::new();
            let mut pending = vec![self.exchange.as_str()];
            while let Some(name) = pending.pop() {
                if let Some((name, exchange)) =
                    self.rules.section(&self.login, name).filter(|_| seen.insert(name))
                {
                    pending.extend(exchange.onward().map(Text::as_str));
                    graph.push((name.as_str(), exchange));
                }
            }
            graph
        })
    }

    pub fn routers(&self) -> &[Trie] {
        self.routers
            .get_or_init(|| self.graph().iter().filter_map(|(_, exchange)| router_of(exchange)).collect())
    }

    pub fn reads_headers(&self) -> bool {
        self.graph().iter().any(|(_, exchange)| exchange.kind == Some(ExchangeKind::Headers))
    }

    pub fn renames(&self) -> &'a [schema::Rename] {
        self.entry.map_or(&[], |entry| &entry.rename)
    }

    /// For a message with no headers. `None` if the login is turned away.
    pub fn decide(&self, key: &[u8]) -> Option<Decision> {
        let (mut payload, mut decision) = (Vec::new(), Decision::default());
        Properties::default().put(&mut payload, 0);
        let header = ContentHeader::parse(&payload).ok()?;
        let address = Address { exchange: self.exchange.as_bytes(), key };
        self.rules.snapshot.decide(
            self.caller.as_ref()?,
            address,
            &header,
            &mut self.scratch.borrow_mut(),
            &mut decision,
        );
        Some(decision)
    }

    /// Tells a search what, besides patterns, can change a key's outcome here.
    pub fn prepare(&self, search: &mut Search<'a>) {
        let normalizer = normalizer_of(self.entry);
        if normalizer != Normalizer::default() {
            search.traits.push(Box::new(move |key| (*normalizer.apply(key) == *key).into()));
        }
        if self.exchange.is_empty() && self.tenant.is_some_and(|tenant| tenant.replies) {
            search.extra_words.extend(["amq", "gen-x", "rabbitmq", "reply-to"]);
            for start in [key::GENERATED_QUEUE, key::REPLY_ADDRESS] {
                search.traits.push(Box::new(move |key| {
                    if key.starts_with(start) || start.starts_with(key) {
                        key.len().min(start.len())
                    } else {
                        usize::MAX
                    }
                }));
            }
        }
        let Some(contract) = self.entry.and_then(|entry| entry.contract.as_ref()) else { return };
        search.traits.extend(contract.max_words.map(|most| {
            Box::new(move |key: &[u8]| key::words(key).take(most.saturating_add(1)).count()) as _
        }));
        search.extra_words.extend(contract.forbid.iter().map(|forbidden| example_of(*forbidden)));
        if !contract.forbid.is_empty() {
            let is_broken =
                |key: &[u8]| contract.forbid.iter().any(|forbidden| policy::has_forbidden(*forbidden, key));
            // An address is complete only with the word after its `@`.
            search.traits.push(Box::new(move |key| {
                if is_broken(key) { 2 } else { is_broken(&[key, b".x"].concat()).into() }
            }));
        }
    }
}

fn example_of(forbidden: Forbidden) -> &'static str {
    match forbidden {
        Forbidden::Uppercase => "X",
        Forbidden::EmptyWord => "",
        Forbidden::NonAscii => "é",
        Forbidden::Uuid => "550e8400-e29b-41d4-a716-446655440000",
        Forbidden::Number => "7",
        Forbidden::Timestamp => "2001-02-03",
        Forbidden::Email => "zoe@example",
    }
}
