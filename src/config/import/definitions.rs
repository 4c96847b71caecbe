//! The parts of a RabbitMQ definitions export that bear on routing and on who may publish.

use std::collections::BTreeSet;
use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use crate::config::schema::ExchangeKind;
use crate::config::topology::DestinationType;
use crate::wire::json::deserialize_object;

pub type Arguments = Map<String, Value>;

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a RabbitMQ definitions export, which is a JSON object")]
pub struct Definitions {
    rabbit_version: Option<IgnoredAny>,
    rabbitmq_version: Option<IgnoredAny>,
    /// In RabbitMQ 4's export of one vhost.
    original_vhost_name: Option<String>,
    vhosts: Vec<Vhost>,
    parameters: Value,
    /// The export of one vhost has neither of these two lists.
    pub permissions: Option<Vec<Permission>>,
    pub topic_permissions: Option<Vec<TopicPermission>>,
    pub exchanges: Vec<Exchange>,
    pub queues: Vec<Queue>,
    pub bindings: Vec<Binding>,
    pub policies: Vec<Policy>,
}

#[derive(Deserialize)]
struct Vhost {
    name: String,
}

#[derive(Deserialize)]
pub struct Permission {
    pub vhost: Option<String>,
    pub user: String,
    pub write: String,
    pub read: String,
}

#[derive(Deserialize)]
pub struct TopicPermission {
    pub vhost: Option<String>,
    pub user: String,
    pub exchange: String,
    pub write: String,
}

#[derive(Deserialize)]
pub struct Exchange {
    /// The export of one vhost leaves it out.
    vhost: Option<String>,
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default)]
    internal: bool,
    #[serde(default, deserialize_with = "arguments")]
    pub arguments: Arguments,
}

#[derive(Deserialize)]
pub struct Queue {
    vhost: Option<String>,
    pub name: String,
    #[serde(default, deserialize_with = "arguments")]
    pub arguments: Arguments,
}

#[derive(Deserialize)]
pub struct Binding {
    vhost: Option<String>,
    pub source: String,
    pub destination: String,
    pub destination_type: DestinationType,
    #[serde(default)]
    pub routing_key: String,
    #[serde(default, deserialize_with = "arguments")]
    pub arguments: Arguments,
}

#[derive(Deserialize)]
pub struct Policy {
    vhost: Option<String>,
    pub pattern: String,
    #[serde(rename = "apply-to")]
    pub apply_to: Option<String>,
    #[serde(default)]
    pub priority: i64,
    #[serde(default, deserialize_with = "arguments")]
    pub definition: Arguments,
}

fn arguments<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arguments, D::Error> {
    struct Members;
    impl<'de> Visitor<'de> for Members {
        type Value = Arguments;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, members: A) -> Result<Arguments, A::Error> {
            Arguments::deserialize(MapAccessDeserializer::new(members))
        }
    }
    deserialize_object(deserializer, Members)
}

impl Exchange {
    /// The broker's logs, traces and events. `rabbitmqctl` exports the first without saying that it is internal.
    fn is_the_brokers_own(&self) -> bool {
        self.name.starts_with("amq.rabbitmq.")
    }

    pub fn is_internal(&self) -> bool {
        self.internal || self.is_the_brokers_own()
    }

    pub fn can_be_local(&self) -> bool {
        ExchangeKind::named(&self.kind).is_some() && !self.is_the_brokers_own()
    }
}

/// Every vhost has these, and exports leave them out.
const BUILT_IN: [(&str, &str); 5] = [
    ("amq.direct", "direct"),
    ("amq.fanout", "fanout"),
    ("amq.topic", "topic"),
    ("amq.headers", "headers"),
    ("amq.match", "headers"),
];

impl Definitions {
    /// Every export has the broker's version. A file that somebody wrote to be loaded seldom does.
    pub fn is_from_broker(&self) -> bool {
        self.rabbit_version.is_some() || self.rabbitmq_version.is_some() || self.original_vhost_name.is_some()
    }

    /// Those that the export names. RabbitMQ 3's export of one vhost may name none.
    pub fn vhosts(&self) -> BTreeSet<&str> {
        let mut names: BTreeSet<_> = (self.exchanges.iter().map(|exchange| &exchange.vhost))
            .chain(self.queues.iter().map(|queue| &queue.vhost))
            .chain(self.bindings.iter().map(|binding| &binding.vhost))
            .chain([&self.original_vhost_name])
            .flatten()
            .chain(self.vhosts.iter().map(|vhost| &vhost.name))
            .map(String::as_str)
            .collect();
        if names.is_empty() {
            // RabbitMQ 3.10 leaves the name in these.
            let parameters = self.parameters.as_array().into_iter().flatten();
            names.extend(parameters.filter_map(|parameter| parameter["vhost"].as_str()));
            names.extend(self.policies.iter().filter_map(|policy| policy.vhost.as_deref()));
        }
        names
    }

    /// Drops the topology of other vhosts, and adds the built-in exchanges.
    pub fn narrow(&mut self, vhost: &str) {
        let is_kept = |of: &Option<String>| of.as_ref().is_none_or(|name| name == vhost);
        self.exchanges.retain(|exchange| is_kept(&exchange.vhost) && !exchange.name.is_empty());
        self.queues.retain(|queue| is_kept(&queue.vhost));
        self.bindings.retain(|binding| is_kept(&binding.vhost) && !binding.source.is_empty());
        self.policies.retain(|policy| is_kept(&policy.vhost));
        self.exchanges.extend(BUILT_IN.map(|(name, kind)| Exchange {
            vhost: None,
            name: name.into(),
            kind: kind.into(),
            internal: false,
            arguments: Arguments::new(),
        }));
        self.exchanges.sort_by(|a, b| a.name.cmp(&b.name));
        self.exchanges.dedup_by(|a, b| a.name == b.name);
    }
}
