//! What keyway declares on an upstream. The field names are those of a definitions export.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::wire::MAX_SHORT_STRING;
use crate::wire::json::OwnedTable;

#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Topology {
    pub exchanges: Vec<Exchange>,
    pub queues: Vec<Queue>,
    pub bindings: Vec<Binding>,
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "DeclaredExchange")]
pub struct Exchange {
    pub name: Name,
    #[serde(rename = "type")]
    pub kind: Name,
    pub durable: Option<bool>,
    #[serde(default)]
    pub auto_delete: bool,
    #[serde(default)]
    pub internal: bool,
    #[serde(default)]
    pub arguments: OwnedTable,
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Queue {
    pub name: Name,
    pub durable: Option<bool>,
    #[serde(default)]
    pub auto_delete: bool,
    #[serde(default)]
    pub arguments: OwnedTable,
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "DeclaredBinding")]
pub struct Binding {
    pub source: Name,
    pub destination: Name,
    #[serde(default)]
    pub destination_type: DestinationType,
    pub routing_key: Option<String>,
    #[serde(default)]
    pub arguments: OwnedTable,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DestinationType {
    #[default]
    Queue,
    Exchange,
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Name(pub String);

impl TryFrom<String> for Name {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if (1..=MAX_SHORT_STRING).contains(&text.len()) {
            Ok(Self(text))
        } else {
            Err("a name has 1 to 255 bytes")
        }
    }
}

impl Topology {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
