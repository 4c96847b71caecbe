//! A suggestion as the text of a rules file.

use std::collections::{BTreeMap, BTreeSet};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::patterns::{condense, pattern_of};
use super::{KeyGrants, Suggestion, Tenant};
use crate::config::schema::{ExchangeKind, Limits};
use crate::config::{Endpoint, Upstream, emit};
use crate::policy::{ANYONE, Snapshot};

/// A comment and not a field, so that the rules load where the variable is not set.
const ABOUT_THE_TOKEN: &str = "\
# Under these rules the status page, `tap`, `suggest` and /-/reload need an admin token. Before `keyway run`:
#   export KEYWAY_ADMIN_TOKEN=$(openssl rand -hex 16)";
const ABOUT_ANYONE: &str = "\
# Every login that is not named above. It has no grants, so all that it does is reported.
# Without its `mode` line, such a login can connect and is refused the rest. Without the section, it cannot connect.";

impl Suggestion {
    fn declared_kind(&self, exchange: &str) -> Option<ExchangeKind> {
        ExchangeKind::named(self.types.get(exchange)?)
    }

    /// If the exchange ignores keys, a grant to subscribe to it must allow every key.
    fn routes_by_key(&self, exchange: &str) -> bool {
        let kind = ExchangeKind::of_built_in(exchange.as_bytes()).or_else(|| self.declared_kind(exchange));
        kind.is_some_and(ExchangeKind::routes_by_key)
    }

    pub fn write(&self, snapshot: &Snapshot) -> String {
        let mut lines = vec![
            "# Suggested from the traffic that keyway has seen since it started. Nothing is refused until you remove".into(),
            "# the `mode` lines; watch keyway_refused_total{mode=\"report\"} first.".into(),
            ABOUT_THE_TOKEN.into(),
        ];
        if self.remarks.iter().any(|remark| remark.starts_with("Left out")) {
            lines.push("# Add any key below that is no mistake, such as an event with no listener: a refusal closes a channel.".into());
        }
        lines.extend(self.remarks.iter().map(|remark| format!("# {remark}")));
        lines
            .extend(self.tenants.is_empty().then(|| "# Incomplete: no tenant has done anything yet.".into()));
        // A tenant that has been quiet keeps its section, or it could no longer log in.
        let quiet = Tenant::default();
        let tenants: BTreeMap<_, _> =
            snapshot.tenant_names().map(|name| (name, &quiet)).chain(&self.tenants).collect();
        let callers: Vec<_> = tenants
            .into_iter()
            // The grants of a login that is itself called `*` would go to everyone.
            .filter(|(name, _)| *name != ANYONE)
            .filter_map(|(name, tenant)| Some((snapshot.caller(name).ok()??, tenant)))
            .collect();
        let anyone = snapshot.anyone();
        let lends_logins = callers.iter().any(|(caller, _)| caller.secret.is_some())
            || anyone.is_some_and(|anyone| anyone.secret.is_some());
        let largest = snapshot.limits.max_message_bytes;
        if largest != Limits::default().max_message_bytes {
            lines.push(format!("\n[limits]\nmax_message_bytes = {largest}"));
        }
        snapshot.upstreams().for_each(|(_, upstream)| write_upstream(&mut lines, upstream, lends_logins));

        for (caller, tenant) in callers {
            lines.push(format!("\n[tenants.{}]\nmode = \"report\"", emit::key(&caller.name)));
            lines.extend(caller.secret.map(|_| format!("secret = {}", variable(&caller.name, "SECRET"))));
            lines.push(format!("home = {}", emit::string(&snapshot.upstream(caller.home).name)));
            lines.extend(caller.vhosts.as_deref().map(|vhosts| names("vhosts", vhosts)));
            let mut subscribe = tenant.subscribe.clone();
            let untyped = subscribe
                .iter_mut()
                .filter(|(exchange, keys)| !keys.is_empty() && !self.routes_by_key(exchange));
            for (_, keys) in untyped {
                keys.insert("#".into());
            }
            let lists = [
                ("publish", key_grants(&tenant.publish)),
                ("subscribe", key_grants(&subscribe)),
                ("queues", strings(&tenant.queues)),
                ("declare", tenant.declare.iter().map(|name| emit::string(name)).collect()),
            ];
            lines.extend(
                lists
                    .iter()
                    .filter(|list| !list.1.is_empty())
                    .map(|(field, items)| format!("{field} = {}", emit::list(items))),
            );
            lines.extend(tenant.replies.then(|| "replies = true".into()));
        }
        if let Some(anyone) = anyone {
            lines.push(format!("\n{ABOUT_ANYONE}\n[tenants.{}]\nmode = \"report\"", emit::key(ANYONE)));
            lines.extend(anyone.secret.map(|_| format!("secret = {}", variable("any login", "SECRET"))));
            lines.push(format!("home = {}", emit::string(&snapshot.upstream(anyone.home).name)));
            lines.extend(anyone.vhosts.as_deref().map(|vhosts| names("vhosts", vhosts)));
        }

        for exchange in self
            .types
            .keys()
            .chain(self.contracts.keys())
            .filter(|name| !name.is_empty())
            .collect::<BTreeSet<_>>()
        {
            let kind = self.declared_kind(exchange);
            lines.push(format!("\n[exchanges.{}]", emit::key(exchange)));
            lines.extend(kind.map(|kind| format!("broker_type = {}", emit::string(kind.name()))));
            let keys =
                self.contracts.get(exchange).filter(|_| kind.is_none() || self.routes_by_key(exchange));
            lines.extend(keys.map(|keys| {
                format!("contract.mode = \"report\"\ncontract.keys = {}", emit::list(&strings(keys)))
            }));
        }
        lines.join("\n") + "\n"
    }
}

/// The running credentials are never written out.
fn write_upstream(lines: &mut Vec<String>, upstream: &Upstream, lends_logins: bool) {
    let url = |endpoint: &Endpoint| match endpoint {
        Endpoint::Stdout => endpoint.to_string(),
        Endpoint::Tcp { is_secure, .. } => {
            format!(
                "amqp{}://{endpoint}/{}",
                if *is_secure { "s" } else { "" },
                utf8_percent_encode(&upstream.vhost, NON_ALPHANUMERIC)
            )
        }
    };
    let urls: Vec<_> = upstream.endpoints.iter().map(|endpoint| emit::string(&url(endpoint))).collect();
    lines.push(format!("\n[upstreams.{}]\nurls = {}", emit::key(&upstream.name), emit::list(&urls)));
    lines.extend(upstream.name_claim.iter().map(|claim| format!("name_claim = {}", emit::string(claim))));
    lines.extend(upstream.loopback_users.as_deref().map(|users| names("loopback_users", users)));
    if let Some(login) = upstream.login.as_ref().filter(|_| lends_logins) {
        lines.push(format!(
            "user = {}\npassword = {}",
            emit::string(&login.user),
            variable(&upstream.name, "PASSWORD")
        ));
    }
}

fn names(field: &str, names: &[String]) -> String {
    format!("{field} = {}", emit::list(&Vec::from_iter(names.iter().map(|name| emit::string(name)))))
}

fn variable(owner: &str, what: &str) -> String {
    format!(
        "\"${{{}_{what}}}\"",
        owner.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_")
    )
}

fn strings(patterns: &BTreeSet<String>) -> Vec<String> {
    condense(patterns).iter().map(|pattern| emit::string(pattern)).collect()
}

fn key_grants(grants: &KeyGrants) -> Vec<String> {
    let grant = |(exchange, keys): (&String, _)| {
        format!(
            "{{ exchange = {}, keys = [{}] }}",
            emit::string(&pattern_of(exchange)),
            strings(keys).join(", ")
        )
    };
    grants.iter().map(grant).collect()
}
