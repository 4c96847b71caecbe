//! The `[tenants]` of an import: who has which exchanges routed by keyway.
//!
//! The broker cannot check a publish to a local exchange. So an exchange is local only for the users whom the broker
//! would never refuse there, and stays relayed for all others. Every tenant is unrestricted, and the broker judges it.

use super::definitions::Definitions;
use super::graph::{Graph, Names};
use super::permissions::{User, users};
use super::vhost::ChosenVhost;
use super::{Options, Warnings};
use crate::config::emit;
use crate::config::schema::ANYONE;

const MOST_LISTED: usize = 5;

pub struct Tenants<'a> {
    /// The exchanges that are local for anybody.
    pub local: Names<'a>,
    /// Each tenant, with those that are local for it.
    tenants: Vec<(&'a str, Names<'a>)>,
}

impl<'a> Tenants<'a> {
    pub fn plan(
        definitions: &'a Definitions,
        graph: &Graph<'a>,
        vhost: &str,
        options: &Options,
        warnings: &mut Warnings,
    ) -> Self {
        let everyone = |local: Names<'a>| Self { tenants: vec![(ANYONE, local.clone())], local };
        if !options.local {
            return everyone(Names::new());
        }
        graph.warn_of_relayed(warnings);
        // A topology that somebody wrote has no broker behind it whose permissions could be kept.
        let is_bare_topology = definitions.permissions.is_none() && !definitions.is_from_broker();
        if options.ignore_permissions || is_bare_topology {
            warnings.push(format!(
                "no permissions are carried over: whoever may write to \"amq.default\" can publish any key to every \
                 local exchange, nobody else can publish to one, and no vhost but {vhost:?} can be entered"
            ));
            everyone(graph.routable(|_| true))
        } else if definitions.permissions.is_none() {
            warnings.push(
                "every exchange stays relayed, because the export holds no permissions; export the whole broker, \
                 or add --ignore-permissions"
                    .into(),
            );
            everyone(Names::new())
        } else {
            Self::of_users(&users(definitions, vhost), graph, warnings)
        }
    }

    fn of_users(users: &[User<'a>], graph: &Graph<'a>, warnings: &mut Warnings) -> Self {
        let local_for = |user: &User<'_>| {
            // The rules have no way to mean only the user who is called `*`.
            if user.name != ANYONE && user.can_publish_to_queues() {
                graph.reachable(&graph.routable(|exchange| user.can_publish_anything(exchange)))
            } else {
                Names::new()
            }
        };
        let mut tenants: Vec<_> = users.iter().map(|user| (user.name, local_for(user))).collect();
        let local: Names<'_> = tenants.iter().flat_map(|(_, own)| own).copied().collect();
        for (user, (_, own)) in users.iter().zip(&tenants) {
            warn_of_changes(user, own, &local, graph, warnings);
        }
        if local.is_empty() {
            warnings.push(
                "every exchange stays relayed: one is local only for a user who may write both to it and to \"amq.default\""
                    .into(),
            );
        }
        tenants.retain(|(_, own)| !own.is_empty());
        tenants.push((ANYONE, Names::new()));
        Self { local, tenants }
    }

    pub fn sections(&self, graph: &Graph<'_>, chosen: &ChosenVhost) -> String {
        let mut text = String::from("\n# Every login is passed on to the broker.");
        for (name, own) in &self.tenants {
            let mut lines = vec![format!("[tenants.{}]", emit::key(name)), "unrestricted = true".into()];
            // Local exchanges would apply in any vhost, and take the place of its own. A dry run has no vhosts.
            if !own.is_empty() && chosen.url.has_host() {
                lines.push(format!("vhosts = [{}]", emit::string(&chosen.vhost)));
            }
            if *own != self.local {
                lines.push("# These stay relayed, so that the broker checks its permissions.".into());
            }
            lines.extend(self.local.difference(own).map(|name| {
                format!(
                    "exchanges.{}.broker_type = {}",
                    emit::key(name),
                    emit::string(&graph.exchanges[name].kind)
                )
            }));
            text += &format!("\n{}\n", lines.join("\n"));
        }
        text
    }
}

/// `own` are the exchanges that are local for this user, and `local` those that are for anybody.
fn warn_of_changes(
    user: &User<'_>,
    own: &Names<'_>,
    local: &Names<'_>,
    graph: &Graph<'_>,
    warnings: &mut Warnings,
) {
    let name = user.name;
    let open = graph.exchanges.values().filter(|exchange| exchange.can_be_local() && !exchange.is_internal());
    let relayed =
        open.map(|exchange| &*exchange.name).filter(|name| !own.contains(name) && user.write.may_match(name));
    if let Some(exchanges) = listed(relayed) {
        warnings
            .push(format!("user {name:?}: the broker goes on routing {exchanges}, and checks each publish"));
    }
    if let Some(exchanges) = listed(local.difference(own).copied().filter(|name| user.read.may_match(name))) {
        warnings.push(format!(
            "user {name:?} can still bind to {exchanges}, but what keyway routes follows only the bindings in the rules"
        ));
    }
    if let Some(exchanges) = listed(own.iter().copied()) {
        warnings.push(format!(
            "user {name:?} can no longer bind or dead-letter to {exchanges}, which keyway routes"
        ));
        if let Some(vhosts) = listed(user.other_vhosts.iter().copied()) {
            warnings.push(format!("user {name:?} can no longer enter the vhosts {vhosts} through keyway"));
        }
    }
}

/// `None` for no names.
fn listed<'a>(mut names: impl Iterator<Item = &'a str>) -> Option<String> {
    let first = Vec::from_iter(names.by_ref().take(MOST_LISTED).map(|name| format!("{name:?}"))).join(", ");
    match names.count() {
        0 => Some(first).filter(|first| !first.is_empty()),
        more => Some(format!("{first} and {more} more")),
    }
}
