//! What the broker lets each user do in one vhost, as far as an export tells.

use std::collections::{BTreeMap, BTreeSet};

use super::definitions::{Definitions, Exchange, Permission};
use super::pattern::{Pattern, matches_everything};

pub struct User<'a> {
    pub name: &'a str,
    pub write: Pattern,
    pub read: Pattern,
    pub other_vhosts: BTreeSet<&'a str>,
    /// The exchanges on which a topic permission limits its keys. `None` if the export does not say.
    limited: Option<BTreeSet<&'a str>>,
}

/// The users that may enter `vhost`, by name.
pub fn users<'a>(definitions: &'a Definitions, vhost: &str) -> Vec<User<'a>> {
    let is_here = |of: &Option<String>| of.as_ref().is_none_or(|name| name == vhost);
    let (here, elsewhere): (Vec<_>, Vec<_>) =
        definitions.permissions.iter().flatten().partition(|permission| is_here(&permission.vhost));
    let pattern = |text: &str| Pattern::new(if text.is_empty() { "^$" } else { text });
    let user = |permission: &'a Permission| User {
        name: &permission.user,
        write: pattern(&permission.write),
        read: pattern(&permission.read),
        other_vhosts: BTreeSet::new(),
        limited: (definitions.topic_permissions.is_some() || !definitions.is_from_broker())
            .then(BTreeSet::new),
    };
    let mut users: BTreeMap<_, _> =
        here.into_iter().map(|permission| (&permission.user, user(permission))).collect();
    for permission in elsewhere {
        if let Some(user) = users.get_mut(&permission.user) {
            user.other_vhosts.extend(permission.vhost.as_deref());
        }
    }
    let topics = definitions.topic_permissions.iter().flatten();
    for topic in topics.filter(|topic| is_here(&topic.vhost) && !matches_everything(&topic.write)) {
        if let Some(limited) = users.get_mut(&topic.user).and_then(|user| user.limited.as_mut()) {
            limited.insert(&topic.exchange);
        }
    }
    users.into_values().collect()
}

impl User<'_> {
    /// keyway reaches a queue through the default exchange, which permissions know by this name.
    pub fn can_publish_to_queues(&self) -> bool {
        self.write.surely_matches("amq.default")
    }

    /// Whether the broker is sure to let it publish any key there.
    pub fn can_publish_anything(&self, exchange: &Exchange) -> bool {
        let has_every_key = exchange.kind != "topic"
            || self.limited.as_ref().is_some_and(|limited| !limited.contains(&*exchange.name));
        has_every_key && self.write.surely_matches(&exchange.name)
    }
}
