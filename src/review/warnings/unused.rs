//! Settings that can never take effect. Bindings that do nothing are found in `routing`.

use std::ops::ControlFlow::{Break, Continue};

use crate::config::Problems;
use crate::config::schema::{Binding, Contract, Exchange, ExchangeKind, Mode, Rename, Tenant, Text};
use crate::key::{self, Part, text};
use crate::matcher::{Scratch, Search, find_key};
use crate::policy::ANYONE;
use crate::review::Rules;
use crate::review::scope::{Scope, filled, grant_tries, trie_of, uses_name};

const STEPS_PER_RENAME: usize = 2000;

pub fn check(rules: &Rules, warnings: &mut Problems) {
    for (name, exchange) in rules.sections() {
        check_exchange(rules, name, exchange, warnings);
        check_renames(&exchange.rename, warnings);
        if let Some(contract) = &exchange.contract {
            check_contract(name, contract, warnings);
        }
        for binding in &exchange.bindings {
            check_binding(exchange.kind, binding.get_ref(), warnings);
        }
    }
    for (name, tenant) in &rules.config.rules.tenants {
        check_tenant(name, tenant, warnings);
    }
    for ((name, section), (id, _)) in rules.config.rules.upstreams.iter().zip(rules.snapshot.upstreams()) {
        if section.warm_connections.is_some_and(|count| count > 0) && !rules.snapshot.homes().contains(&id) {
            warnings.add(name, "`warm_connections` has no effect: this upstream is no tenant's home");
        }
    }
}

fn check_exchange(rules: &Rules, name: &Text, exchange: &Exchange, warnings: &mut Problems) {
    let logins = || rules.logins_under(name, exchange);
    let is_shared = rules.config.rules.exchanges.get(name).is_some_and(|it| std::ptr::eq(it, exchange));
    if is_shared && rules.config.rules.tenants.values().all(|tenant| tenant.exchanges.contains_key(name)) {
        return warnings.add(name, "this section has no effect: every tenant has its own for this exchange");
    }
    let mut warn = |fields: &[(&str, bool)], why: &str| {
        for (field, _) in fields.iter().filter(|(_, is_set)| *is_set) {
            warnings.add(name, format!("`{field}` has no effect: {why}"));
        }
    };
    let rename = ("rename", !exchange.rename.is_empty());
    if exchange.internal {
        let why = "it applies to publishes straight to this exchange, which `internal` refuses";
        // With a `broker_type`, `watch_returns = false` has an effect: it says that the broker's exchange may delay.
        let watch_returns =
            ("watch_returns", exchange.watch_returns == Some(false) && exchange.broker_type.is_none());
        warn(&[rename, ("contract", exchange.contract.is_some()), watch_returns], why);
        // Where clients can bind the exchange, their binding keys are still normalized.
        let is_hidden = |login| {
            let caller = rules.snapshot.caller(login).ok().flatten();
            caller.is_some_and(|caller| rules.snapshot.is_hidden(&caller, name.as_str().as_bytes()))
        };
        warn(&[("normalize", !exchange.normalize.is_empty() && logins().all(is_hidden))], why);
    } else {
        // `import` describes every exchange with a contract in report mode, whoever may publish to it.
        let is_enforced = exchange.contract.as_ref().is_some_and(|contract| contract.mode == Mode::Enforce);
        // Under `"*"`, a `{tenant}` in a grant's exchange can stand for any name.
        let mut grants =
            rules.config.rules.tenants.get(ANYONE).into_iter().flat_map(|tenant| &tenant.publish);
        let may_publish = |login| Scope::new(rules, login, name.as_str()).is_open();
        if (rename.1 || is_enforced)
            && !grants.any(|grant| grant.exchange.as_str().contains("{tenant}"))
            && !logins().any(may_publish)
        {
            warn(&[rename, ("contract", is_enforced)], "no tenant may publish to this exchange");
        }
    }
    let kinds = exchange.broker_type.zip(ExchangeKind::of_built_in(name.as_str().as_bytes()));
    if let Some((given, built_in)) = kinds {
        warn(
            &[("broker_type", given != built_in)],
            &format!("this exchange is always `{}`", built_in.name()),
        );
    }
}

fn check_renames(renames: &[Rename], warnings: &mut Problems) {
    let (all, scratch) =
        (trie_of(renames.iter().map(|rename| rename.from.as_str())), &mut Scratch::default());
    for (rename, number) in renames.iter().zip(0..).skip(1) {
        let (domain, mut applies) = (trie_of([rename.from.as_str()]), false);
        let explored = Search::within(STEPS_PER_RENAME).explore(&domain, &[&all], |key, _| {
            applies = all.matches(key, scratch).min() == Some(number);
            if applies { Break(()) } else { Continue(()) }
        });
        if explored.is_ok() && !applies {
            warnings.add(&rename.from, "this rename has no effect: earlier ones take all its keys");
        }
    }
}

fn check_contract(name: &Text, contract: &Contract, warnings: &mut Problems) {
    if *contract == (Contract { mode: contract.mode, ..Contract::default() }) {
        warnings.add(name, "`contract` has no effect: it checks nothing");
    }
    for pattern in contract.keys.iter().flatten() {
        let words =
            key::parts(pattern.as_str().as_bytes()).filter(|part| !matches!(part, Part::Many)).count();
        if contract.max_words.is_some_and(|most| words > most) {
            warnings.add(pattern, "this pattern has no effect: its keys have more words than `max_words`");
        }
    }
}

fn check_binding(kind: Option<ExchangeKind>, binding: &Binding, warnings: &mut Problems) {
    let Some(kind) = kind.filter(|kind| !kind.routes_by_key()) else { return };
    // `""` and `#` are written to mean "any key", which is what happens, so they get no warning.
    if let Some(key) = binding.key.as_ref().filter(|key| !matches!(key.as_str(), "" | "#")) {
        warnings.add(key, format!("this has no effect: a {} exchange ignores a binding's key", kind.name()));
    }
    let headers = binding.headers.as_ref().map(|headers| headers.get_ref().table()).unwrap_or_default();
    if headers
        .get(b"x-match")
        .and_then(|mode| mode.as_string())
        .is_some_and(|mode| mode.ends_with(b"-with-x"))
    {
        return;
    }
    let present = binding.present.iter().map(|name| name.as_str().as_bytes());
    let names = headers.entries().map(|(name, _)| name).chain(present);
    for name in names.filter(|name| name.starts_with(b"x-") && *name != b"x-match") {
        let fix = "unless `x-match` is `all-with-x` or `any-with-x`";
        warnings.add(&binding.to, format!("the header `{}` is ignored {fix}", text(name)));
    }
}

fn check_tenant(name: &Text, tenant: &Tenant, warnings: &mut Problems) {
    for (field, is_set) in [("mode", tenant.mode == Mode::Report), ("replies", tenant.replies)] {
        if is_set && tenant.unrestricted {
            warnings.add(name, format!("`{field}` has no effect: the tenant is unrestricted"));
        }
    }
    for grant in tenant.publish.iter().chain(&tenant.subscribe).filter(|grant| !grant.except.is_empty()) {
        // Under `"*"`, the name could be any word.
        if name.as_str() == ANYONE && uses_name(grant) {
            continue;
        }
        let [keys, _] = grant_tries(grant, name.as_str());
        for pattern in &grant.except {
            let except = trie_of([filled(pattern, name.as_str())]);
            if find_key(&except, &[&keys], |matched| matched[0]) == Ok(None) {
                warnings.add(pattern, "this excepts nothing: the grant's `keys` match none of its keys");
            }
        }
    }
}
