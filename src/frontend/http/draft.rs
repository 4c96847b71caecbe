//! A message's properties, as a request gives them.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use smallvec::SmallVec;

use crate::wire::MAX_SHORT_STRING;
use crate::wire::content::{Properties, Property};
use crate::wire::json::{OwnedTable, Text, deserialize_object};
use crate::wire::table::{self, Value};

const PERSISTENT: &[u8] = &[2];

#[derive(Default)]
pub struct Draft<'a> {
    texts: SmallVec<[(Property, Cow<'a, [u8]>); 3]>,
    integers: SmallVec<[(Property, [u8; 8]); 2]>,
    /// An empty table is sent too: consumers can tell it from none.
    pub headers: Option<OwnedTable>,
    /// The first member of a JSON object that is no property.
    pub unknown: Option<String>,
}

impl<'a> Draft<'a> {
    /// An integer property takes its digits here.
    pub fn set_text(&mut self, property: Property, text: Cow<'a, [u8]>) -> Result<(), String> {
        match property.integer_width() {
            Some(_) => {
                return self.set_integer(
                    property,
                    str::from_utf8(&text).ok().and_then(|digits| digits.parse().ok()),
                );
            }
            None if text.len() > MAX_SHORT_STRING => return Err("is longer than 255 bytes".into()),
            None => self.texts.push((property, text)),
        }
        Ok(())
    }

    fn set_integer(&mut self, property: Property, number: Option<u64>) -> Result<(), String> {
        let range = match property {
            Property::DeliveryMode => 1..=2,
            Property::Priority => 0..=255,
            _ => 0..=u64::MAX,
        };
        let wanted = || format!("must be a number from {} to {}", range.start(), range.end());
        self.integers.push((
            property,
            number.filter(|number| range.contains(number)).ok_or_else(wanted)?.to_be_bytes(),
        ));
        Ok(())
    }

    pub fn add_header(&mut self, name: &str, text: &[u8]) -> Result<(), String> {
        if name.len() > MAX_SHORT_STRING {
            return Err("has a name longer than 255 bytes".into());
        }
        table::put_entry(&mut self.headers.get_or_insert_default().0, name.as_bytes(), Value::string(text));
        Ok(())
    }

    /// Appends the payload of the header frame. The message is persistent unless the request says otherwise.
    pub fn put(&self, out: &mut Vec<u8>, body_size: u64) {
        let mut properties = Properties::default();
        properties.set(Property::DeliveryMode, PERSISTENT);
        self.texts.iter().for_each(|(property, text)| properties.set(*property, text));
        for (property, bytes) in &self.integers {
            properties.set(*property, &bytes[8 - property.integer_width().unwrap_or(8)..]);
        }
        if let Some(OwnedTable(entries)) = &self.headers {
            properties.set(Property::Headers, entries);
        }
        properties.put(out, body_size);
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Draft<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_object(deserializer, Draft::default())
    }
}

impl<'de: 'a, 'a> Visitor<'de> for Draft<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of message properties")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<Self, A::Error> {
        while let Some(Text(name)) = members.next_key()? {
            let set = match Property::ALL.into_iter().find(|property| property.name() == name) {
                None => {
                    members.next_value::<IgnoredAny>()?;
                    self.unknown.get_or_insert_with(|| name.to_string());
                    continue;
                }
                Some(Property::Headers) => {
                    self.headers = members.next_value()?;
                    continue;
                }
                Some(property) if property.integer_width().is_some() => {
                    self.set_integer(property, members.next_value().ok().map(|Unsigned(number)| number))
                }
                Some(property) => self.set_text(property, members.next_value::<Text<'de>>()?.into_bytes()),
            };
            set.map_err(|problem| Error::custom(format!("property `{name}` {problem}")))?;
        }
        Ok(self)
    }
}

/// Any other value is an error, and costs nothing however large it is.
struct Unsigned(u64);

impl<'de> Deserialize<'de> for Unsigned {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(0))
    }
}

impl Visitor<'_> for Unsigned {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number")
    }

    fn visit_u64<E>(self, number: u64) -> Result<Self, E> {
        Ok(Self(number))
    }

    fn visit_str<E: Error>(self, _: &str) -> Result<Self, E> {
        Err(E::custom("a string"))
    }
}
