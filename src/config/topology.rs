//! What keyway declares on an upstream. The field names are those of a definitions export.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::wire::table::Table;
use crate::wire::{MAX_SHORT_STRING, json};

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Topology {
    pub exchanges: Vec<Exchange>,
    pub queues: Vec<Queue>,
    pub bindings: Vec<Binding>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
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
    pub arguments: Arguments,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Queue {
    pub name: Name,
    pub durable: Option<bool>,
    #[serde(default)]
    pub auto_delete: bool,
    #[serde(default)]
    pub arguments: Arguments,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Binding {
    pub source: Name,
    pub destination: Name,
    #[serde(default)]
    pub destination_type: DestinationType,
    pub routing_key: Option<String>,
    #[serde(default)]
    pub arguments: Arguments,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DestinationType {
    #[default]
    Queue,
    Exchange,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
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

/// A TOML table as an encoded field table, in the order it was written.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(try_from = "toml::Table")]
pub struct Arguments(Vec<u8>);

impl Arguments {
    pub fn table(&self) -> Table<'_> {
        Table(&self.0)
    }
}

impl TryFrom<toml::Table> for Arguments {
    type Error = String;

    fn try_from(table: toml::Table) -> Result<Self, String> {
        let mut bytes = Vec::new();
        json::put_entries(&mut bytes, &to_object(table)?).map_err(|error| error.to_string())?;
        Ok(Self(bytes))
    }
}

pub fn to_object(table: toml::Table) -> Result<Map<String, Value>, &'static str> {
    table.into_iter().map(|(name, value)| Ok((name, to_json(value)?))).collect()
}

fn to_json(value: toml::Value) -> Result<Value, &'static str> {
    Ok(match value {
        toml::Value::String(text) => text.into(),
        toml::Value::Integer(integer) => integer.into(),
        toml::Value::Float(float) if float.is_finite() => float.into(),
        toml::Value::Boolean(flag) => flag.into(),
        toml::Value::Array(items) => items.into_iter().map(to_json).collect::<Result<_, _>>()?,
        toml::Value::Table(table) => to_object(table)?.into(),
        toml::Value::Float(_) | toml::Value::Datetime(_) => {
            return Err("a header cannot be a date, `nan` or `inf`");
        }
    })
}

impl Topology {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
