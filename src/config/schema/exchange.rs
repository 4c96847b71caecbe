//! The fields of an `[exchanges.NAME]` section.

use std::fmt;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Mode, Text};
use crate::config::Spanned;
use crate::key::normalize::Step;
use crate::wire::json::{OwnedTable, from_table};

#[derive(Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Exchange {
    /// Makes the exchange local: keyway routes it by its bindings.
    #[serde(rename = "type")]
    pub kind: Option<ExchangeKind>,
    /// The type of the broker's exchange of this name.
    pub broker_type: Option<ExchangeKind>,
    /// Refuses publishes straight to it.
    pub internal: bool,
    /// The exchange that gets what matches no binding.
    pub alternate: Option<Text>,
    pub normalize: Vec<Step>,
    pub rename: Vec<Rename>,
    pub contract: Option<Contract>,
    /// `false` stops keyway from setting `mandatory` to count the broker's drops.
    pub watch_returns: Option<bool>,
    pub bindings: Vec<Spanned<Binding>>,
}

impl Exchange {
    /// The exchanges of the rules that it can pass a message on to.
    pub fn onward(&self) -> impl Iterator<Item = &Text> {
        let locals = self.bindings.iter().filter_map(|binding| binding.get_ref().to.get_ref().local.as_ref());
        locals.chain(&self.alternate)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ExchangeKind {
    Direct,
    Fanout,
    Topic,
    Headers,
}

impl ExchangeKind {
    /// `None` for a plugin's type.
    pub fn named(name: &str) -> Option<Self> {
        [Self::Direct, Self::Fanout, Self::Topic, Self::Headers].into_iter().find(|kind| kind.name() == name)
    }

    /// For the exchanges that route by key on every broker, and so need no `broker_type`.
    pub fn of_built_in(exchange: &[u8]) -> Option<Self> {
        match exchange {
            b"amq.topic" => Some(Self::Topic),
            b"amq.direct" => Some(Self::Direct),
            _ => None,
        }
    }

    /// Whether a binding's key says which messages it takes.
    pub fn routes_by_key(self) -> bool {
        matches!(self, Self::Direct | Self::Topic)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Fanout => "fanout",
            Self::Topic => "topic",
            Self::Headers => "headers",
        }
    }
}

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rename {
    pub from: Text,
    pub to: Text,
    /// Puts the old key in `BCC`, so that queues bound to it still get the message.
    #[serde(default)]
    pub keep_old: bool,
    /// The key that consumers see.
    #[serde(default)]
    pub deliver: Deliver,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Deliver {
    #[default]
    New,
    /// The message keeps its old key, and the new one goes in `BCC`.
    Old,
}

#[derive(Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Contract {
    pub keys: Option<Vec<Text>>,
    pub max_words: Option<usize>,
    pub forbid: Vec<Forbidden>,
    pub mode: Mode,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Forbidden {
    Uppercase,
    EmptyWord,
    NonAscii,
    Uuid,
    Number,
    Timestamp,
    Email,
}

impl Forbidden {
    pub fn name(self) -> &'static str {
        match self {
            Self::Uppercase => "uppercase",
            Self::EmptyWord => "empty-word",
            Self::NonAscii => "non-ascii",
            Self::Uuid => "uuid",
            Self::Number => "number",
            Self::Timestamp => "timestamp",
            Self::Email => "email",
        }
    }
}

#[derive(Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Binding {
    /// The key for a direct exchange, or the pattern for a topic one.
    pub key: Option<Text>,
    /// The values to match, and `x-match`.
    pub headers: Option<Spanned<OwnedTable>>,
    #[serde(default)]
    pub present: Vec<Text>,
    pub to: Spanned<Destination>,
    #[serde(default)]
    pub optional: bool,
}

impl fmt::Display for Binding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.key.iter().try_for_each(|key| write!(f, "{key} "))?;
        self.headers
            .iter()
            .try_for_each(|headers| write!(f, "{} ", from_table(headers.get_ref().table())))?;
        self.present.iter().try_for_each(|name| write!(f, "has {name} "))?;
        let Destination { upstream, exchange, queue, local, key } = self.to.get_ref();
        let parts =
            [("exchange", exchange), ("queue", queue), ("local", local), ("on", upstream), ("as", key)];
        f.write_str(if self.optional { "→ optional" } else { "→" })?;
        parts.iter().try_for_each(|(word, part)| part.iter().try_for_each(|part| write!(f, " {word} {part}")))
    }
}

#[derive(Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Destination {
    /// The default is the tenant's home.
    pub upstream: Option<Text>,
    pub exchange: Option<Text>,
    pub queue: Option<Text>,
    /// Another local exchange.
    pub local: Option<Text>,
    /// The key to send, with `{key}` and `{tenant}`.
    pub key: Option<Text>,
}
