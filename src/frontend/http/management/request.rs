//! The body of a management publish, read as RabbitMQ reads it.

use std::fmt;

use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::{Rejection, bad};
use crate::frontend::http::long_json::Json;
use crate::frontend::http::problem::shortened;
use crate::wire::json::{Text, decode_base64, line_content};

const REQUIRED: [&str; 4] = ["routing_key", "properties", "payload", "payload_encoding"];

/// The members have any type here, since each wrong one has a reply of its own.
pub struct Request {
    pub routing_key: Value,
    pub properties: Value,
    payload: Value,
    payload_encoding: Value,
}

impl Request {
    pub fn parse(Json { text, payload: long_payload }: Json<'_>) -> Result<Self, Rejection> {
        let text = line_content(&text).filter(|text| !matches!(*text, b"null" | b"undefined"));
        let Members(members) = serde_json::from_slice(text.unwrap_or(b"{}")).map_err(|_| bad("not_json"))?;
        let [Some(routing_key), Some(properties), Some(payload), Some(payload_encoding)] = members else {
            let missing = REQUIRED.iter().zip(members).filter(|(_, member)| member.is_none());
            let missing: Vec<_> = missing.map(|(name, _)| format!("{{key_missing,{name}}}")).collect();
            // Erlang breaks a list that does not fit on a line, and three of these do not.
            return Err(bad(format!("[{}]", missing.join(if missing.len() > 2 { ",\n " } else { "," }))));
        };
        let mut request = Self {
            routing_key: tree("routing_key", routing_key)?,
            properties: tree("properties", properties)?,
            payload: long_payload.map_or_else(|| tree("payload", payload), |text| Ok(text.into()))?,
            payload_encoding: tree("payload_encoding", payload_encoding)?,
        };
        if holds_null(&request.properties["headers"]) {
            return Err(bad("null_not_allowed"));
        }
        // RabbitMQ 4 takes every mode but 2 as transient, and Go's clients send 0. Older brokers know only 1 and 2.
        if let Some(mode) = request.properties.get_mut("delivery_mode")
            && matches!(mode.as_u64(), Some(0 | 3..=255))
        {
            *mode = 1.into();
        }
        Ok(request)
    }

    pub fn take_body(&mut self) -> Result<Vec<u8>, Rejection> {
        let Value::String(payload) = self.payload.take() else { return Err(bad("payload_not_string")) };
        match self.payload_encoding.as_str() {
            Some("string") => Ok(payload.into()),
            Some("base64") => {
                let start = shortened(&payload);
                decode_base64(payload.into_bytes().into()).map_err(|_| bad(json!(["not_base64", start])))
            }
            other => Err(bad(json!(["unsupported_encoding", other.map(shortened)]))),
        }
    }
}

/// A tree of JSON values is many times the size of its text, so only text may be long.
fn tree(name: &str, raw: &RawValue) -> Result<Value, Rejection> {
    match raw.get() {
        raw if raw.len() > 256 << 10 && !raw.starts_with('"') => {
            Err(bad(format!("{name} is larger than 256 KiB")))
        }
        // Only the properties can be anything but text.
        raw if name != "properties" && !raw.starts_with('"') => Ok(Value::Null),
        raw => serde_json::from_str(raw).map(|Tree(value)| value).map_err(|_| bad("not_json")),
    }
}

fn holds_null(value: &Value) -> bool {
    let is_or_holds_null = |inner: &Value| inner.is_null() || holds_null(inner);
    match value {
        Value::Array(items) => items.iter().any(is_or_holds_null),
        Value::Object(members) => members.values().any(is_or_holds_null),
        _ => false,
    }
}

/// The first member under each of the [`REQUIRED`] names.
#[derive(Default)]
struct Members<'a>([Option<&'a RawValue>; 4]);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    /// serde's own error would quote all of it.
    fn visit_str<E: Error>(self, _: &str) -> Result<Self, E> {
        Err(E::custom("a string"))
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<Self, A::Error> {
        while let Some((Text(name), value)) = members.next_entry()? {
            if let Some(place) = REQUIRED.iter().position(|required| *required == name) {
                self.0[place].get_or_insert(value);
            }
        }
        Ok(self)
    }
}

/// Of a repeated name it keeps the first value, as RabbitMQ does. A plain [`Value`] keeps the last.
struct Tree(Value);

impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TreeVisitor).map(Self)
    }
}

struct TreeVisitor;

impl<'de> Visitor<'de> for TreeVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(flag.into())
    }

    fn visit_i64<E>(self, integer: i64) -> Result<Value, E> {
        Ok(integer.into())
    }

    fn visit_u64<E>(self, integer: u64) -> Result<Value, E> {
        Ok(integer.into())
    }

    fn visit_f64<E>(self, float: f64) -> Result<Value, E> {
        Ok(float.into())
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Value, A::Error> {
        let mut array = Vec::new();
        while let Some(Tree(element)) = elements.next_element()? {
            array.push(element);
        }
        Ok(array.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some((name, Tree(value))) = members.next_entry::<String, _>()? {
            object.entry(name).or_insert(value);
        }
        Ok(object.into())
    }
}
