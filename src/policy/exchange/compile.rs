//! From the `[exchanges]` sections to their compiled form.

use std::sync::Arc;

use foldhash::HashMap;

use super::{
    Binding, Exchange, Exchanges, Index, NameId, NameNeeds, NextHop, OwnExchanges, Route, RouteId, Router,
};
use crate::config::schema::{self, ExchangeKind, Named, Rules, Text};
use crate::config::{Problems, Spanned, did_you_mean};
use crate::key::template::Template;
use crate::key::{self, KeyBuf, Part};
use crate::matcher::{Condition, HeaderIndex, Trie};
use crate::policy::contract::Contract;
use crate::policy::rename::Renames;
use crate::policy::{RuleName, Upstreams};
use crate::wire::table::Table;

pub struct Compiler<'a> {
    rules: &'a Rules,
    upstreams: &'a Upstreams,
    pub exchanges: Exchanges,
    pub rule_names: Vec<RuleName>,
    pub rule_spans: Vec<std::ops::Range<usize>>,
    route_ids: HashMap<Route, RouteId>,
}

/// One `[exchanges]` section being compiled.
struct Scope<'a> {
    /// The tenant whose section it is.
    owner: Option<(Arc<str>, &'a schema::Tenant)>,
    /// Whether a tenant with a secret can use it. Each upstream that it names then needs a login of keyway's own.
    needs_own_login: bool,
    needs: NameNeeds,
    problems: &'a mut Problems,
}

impl<'a> Compiler<'a> {
    /// Compiles the shared exchanges.
    pub fn new(rules: &'a Rules, upstreams: &'a Upstreams, problems: &mut Problems) -> Self {
        let mut compiler = Self {
            rules,
            upstreams,
            exchanges: Exchanges::default(),
            rule_names: Vec::new(),
            rule_spans: Vec::new(),
            route_ids: HashMap::default(),
        };
        let needs_own_login = rules.tenants.values().any(|tenant| tenant.secret.is_some());
        let OwnExchanges { mut section, needs } = compiler.section(
            &rules.exchanges,
            Scope { owner: None, needs_own_login, needs: NameNeeds::default(), problems },
        );
        let names = 0..compiler.exchanges.names.len() as NameId;
        compiler.exchanges.shared = names.map(|name| section.remove(&name).map(Box::new)).collect();
        compiler.exchanges.needs = needs;
        compiler
    }

    pub fn of_tenant(
        &mut self,
        name: &str,
        tenant: &schema::Tenant,
        problems: &mut Problems,
    ) -> OwnExchanges {
        let needs_own_login = tenant.secret.is_some();
        self.section(
            &tenant.exchanges,
            Scope {
                owner: Some((name.into(), tenant)),
                needs_own_login,
                needs: NameNeeds::default(),
                problems,
            },
        )
    }

    fn section(&mut self, sections: &Named<schema::Exchange>, mut scope: Scope<'_>) -> OwnExchanges {
        let compiled = sections.iter().map(|(name, section)| self.exchange(name, section, &mut scope));
        OwnExchanges {
            section: compiled.map(|exchange| (exchange.name, exchange)).collect(),
            needs: scope.needs,
        }
    }

    fn exchange(&mut self, name: &Text, section: &schema::Exchange, scope: &mut Scope<'_>) -> Exchange {
        if name.get_ref().is_empty() && !(section.normalize.is_empty() && section.rename.is_empty()) {
            scope.problems.add(
                name,
                "the default exchange's keys are queue names, and cannot be normalized or renamed",
            );
        }
        if section.kind.is_none() {
            const RELAYED: &str =
                "only an exchange with a `type` has bindings or an alternate; the broker routes the others";
            if let Some(binding) = section.bindings.first() {
                scope.problems.add(binding, RELAYED);
            }
            if let Some(alternate) = &section.alternate {
                scope.problems.add(alternate, RELAYED);
            }
        }
        let normalizer = section.normalize.iter().copied().collect();
        scope.needs.normalizers.insert(normalizer);
        let namesake = Route::Exchange { name: scope.problems.short(name).into(), key: None };
        let first_rename = self.rule_names.len() as u32;
        let exchange = Arc::<str>::from(name.get_ref().as_str());
        let renames = section.rename.iter().map(|rename| (true, format!("{} → {}", rename.from, rename.to)));
        let rules =
            renames.chain(section.bindings.iter().map(|binding| (false, binding.get_ref().to_string())));
        self.rule_spans.extend(
            section
                .rename
                .iter()
                .map(|rename| rename.from.span())
                .chain(section.bindings.iter().map(Spanned::span)),
        );
        let tenant = scope.owner.as_ref().map(|owner| &owner.0);
        self.rule_names.extend(rules.map(|(is_rename, text)| RuleName {
            tenant: tenant.cloned(),
            exchange: exchange.clone(),
            is_rename,
            text: text.into(),
        }));
        Exchange {
            name: self.name_id(name),
            namesake: self.route_id(namesake),
            normalizer,
            renames: Renames::compile(&section.rename, first_rename, scope.problems),
            contract: section.contract.as_ref().map(Contract::compile),
            is_internal: section.internal,
            watch_returns: section.watch_returns.unwrap_or(true),
            broker_type: section.broker_type,
            prefixes: prefixes(section).collect(),
            router: section.kind.map(|kind| Router {
                first_rule: first_rename + section.rename.len() as u32,
                index: index(kind, &section.bindings, scope.problems),
                bindings: section
                    .bindings
                    .iter()
                    .filter_map(|binding| self.binding(binding.get_ref(), scope))
                    .collect(),
                alternate: section.alternate.as_ref().map(|name| self.reference(name, false, scope)),
            }),
        }
    }

    fn binding(&mut self, binding: &schema::Binding, scope: &mut Scope<'_>) -> Option<Binding> {
        let to = binding.to.get_ref();
        let route = match (&to.exchange, &to.queue, &to.local) {
            (Some(name), None, None) => {
                let template = |key: &Text| {
                    scope.problems.check(key, Template::parse(key.get_ref(), &["key", "tenant"]))
                };
                let key = to.key.as_ref().and_then(template).filter(|key| key.sole_value() != Some(0));
                scope.needs.is_used |= key.as_ref().is_some_and(|key| key.uses(1));
                Route::Exchange { name: scope.problems.short(name).into(), key }
            }
            (None, Some(name), None) => {
                if let Some(key) = &to.key {
                    scope.problems.add(key, "a queue is reached by its name, so it has no `key`");
                }
                Route::Queue(scope.problems.short(name).into())
            }
            (None, None, Some(name)) => {
                const UNCHANGED: &str =
                    "a message reaches a local exchange unchanged, so it has no `key` or `upstream`";
                to.key.iter().chain(&to.upstream).for_each(|field| scope.problems.add(field, UNCHANGED));
                return Some(Binding {
                    to: NextHop::Local(self.reference(name, true, scope)),
                    is_optional: binding.optional,
                });
            }
            _ => {
                scope
                    .problems
                    .add(&binding.to, "a destination is exactly one of `exchange`, `queue` and `local`");
                return None;
            }
        };
        let upstream = to.upstream.as_ref().and_then(|name| {
            let id = self.upstreams.named(name, scope.problems)?;
            if scope.needs_own_login {
                self.upstreams.require_login(id, name, scope.problems);
            }
            Some(id)
        });
        Some(Binding { to: NextHop::Broker(upstream, self.route_id(route)), is_optional: binding.optional })
    }

    /// Every tenant that can follow the reference must have an exchange of that name.
    fn reference(&mut self, name: &Text, must_be_local: bool, scope: &mut Scope<'_>) -> NameId {
        let fits = |sections: &Named<schema::Exchange>| {
            sections
                .get(name.get_ref().as_str())
                .is_some_and(|section| section.kind.is_some() || !must_be_local)
        };
        let tenants_have_it = || match &scope.owner {
            Some((_, owner)) => fits(&owner.exchanges),
            None => self.rules.tenants.values().all(|tenant| fits(&tenant.exchanges)),
        };
        if !(fits(&self.rules.exchanges) || tenants_have_it()) {
            let hint = match did_you_mean(
                name.as_str(),
                self.rules.exchanges.keys().map(Text::as_str).filter(|known| *known != name.as_str()),
            ) {
                near if near.is_empty() && must_be_local => {
                    " with a `type`; for the broker's, write `exchange =`".into()
                }
                near => near,
            };
            scope.problems.add(name, format!("the rules have no exchange `{name}`{hint}"));
        }
        self.name_id(name)
    }

    fn name_id(&mut self, name: &Text) -> NameId {
        let unused = self.exchanges.names.len() as NameId;
        *self.exchanges.names.entry(name.get_ref().as_bytes().into()).or_insert(unused)
    }

    fn route_id(&mut self, route: Route) -> RouteId {
        *self.route_ids.entry(route).or_insert_with_key(|route| {
            self.exchanges.routes.push(route.clone());
            self.exchanges.routes.len() as RouteId - 1
        })
    }
}

fn prefixes(section: &schema::Exchange) -> impl Iterator<Item = &[u8]> {
    let keys_of = |kind| {
        let bindings = section.bindings.iter().filter(move |_| section.kind == Some(kind));
        bindings.filter_map(|binding| binding.get_ref().key.as_ref())
    };
    let patterns = keys_of(ExchangeKind::Topic)
        .chain(section.contract.iter().flat_map(|contract| &contract.keys).flatten());
    let literals = patterns.filter_map(|pattern| match key::parts(pattern.get_ref().as_bytes()).next() {
        Some(Part::Literal(word)) => Some(word),
        Some(Part::One | Part::Many) => None,
        None => Some(&[]),
    });
    literals.chain(keys_of(ExchangeKind::Direct).map(|key| key::first_word(key.get_ref().as_bytes())))
}

fn index(kind: ExchangeKind, bindings: &[Spanned<schema::Binding>], problems: &mut Problems) -> Index {
    let (mut keys, mut sets) = (Vec::new(), Vec::new());
    for (spanned, number) in bindings.iter().zip(0..) {
        let binding = spanned.get_ref();
        if kind != ExchangeKind::Headers && !(binding.headers.is_none() && binding.present.is_empty()) {
            problems.add(spanned, "only a binding of a headers exchange has `headers` or `present`");
        }
        match (kind, &binding.key) {
            (ExchangeKind::Headers, _) => {
                sets.extend(condition_sets(binding, problems).into_iter().map(|set| (set, number)))
            }
            (ExchangeKind::Fanout, _) => {}
            (_, Some(key)) => keys.push((problems.short(key), number)),
            (_, None) => problems.add(spanned, "a binding of a direct or topic exchange needs a `key`"),
        }
    }
    match kind {
        ExchangeKind::Fanout => Index::Fanout,
        ExchangeKind::Topic => Index::Topic(Trie::new(keys)),
        ExchangeKind::Headers => Index::Headers(HeaderIndex::new(sets)),
        ExchangeKind::Direct => {
            let mut by_key = HashMap::<KeyBuf, Vec<u32>>::default();
            keys.into_iter().for_each(|(key, number)| by_key.entry(key.into()).or_default().push(number));
            Index::Direct(by_key)
        }
    }
}

/// The binding matches when all the conditions of one of these sets hold.
fn condition_sets(binding: &schema::Binding, problems: &mut Problems) -> Vec<Vec<Condition>> {
    const X_MATCH: &[u8] = b"x-match";
    let arguments = binding.headers.as_ref().map_or(Table::default(), |headers| headers.get_ref().table());
    let (needs_all, with_x) = match arguments.get(X_MATCH).map(|mode| mode.as_string().unwrap_or_default()) {
        None | Some(b"all") => (true, false),
        Some(b"any") => (false, false),
        Some(b"all-with-x") => (true, true),
        Some(b"any-with-x") => (false, true),
        Some(_) => {
            let modes = "`x-match` is `all`, `any`, `all-with-x` or `any-with-x`";
            if let Some(headers) = &binding.headers {
                problems.add(headers, modes);
            }
            return Vec::new();
        }
    };
    let values = arguments.entries().map(|(name, value)| (name, Condition::equals(name, value)));
    let present =
        binding.present.iter().map(|name| problems.short(name)).map(|name| (name, Condition::present(name)));
    let counted = values
        .chain(present)
        .filter(|(name, _)| if with_x { *name != X_MATCH } else { !name.starts_with(b"x-") });
    let conditions = counted.map(|(_, condition)| condition);
    if needs_all { vec![conditions.collect()] } else { conditions.map(|condition| vec![condition]).collect() }
}
