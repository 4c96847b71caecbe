//! From JSON or TOML straight to a field table, with no tree in between.

use std::borrow::Cow;
use std::fmt;

use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::deserialize_object;
use crate::wire::MAX_SHORT_STRING;
use crate::wire::frame::MAX_FRAME_MAX;
use crate::wire::reader::{put_short_string, put_sized};
use crate::wire::table::{MAX_DEPTH, Table, Value};

/// How the `toml` crate passes a date through serde.
const TOML_DATE: &str = "$__toml_private_datetime";

/// A string that borrows from its input unless it has escapes.
#[derive(Debug, Deserialize)]
#[serde(transparent)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

impl<'a> Text<'a> {
    pub fn into_bytes(self) -> Cow<'a, [u8]> {
        match self.0 {
            Cow::Borrowed(text) => text.as_bytes().into(),
            Cow::Owned(text) => text.into_bytes().into(),
        }
    }
}

/// The entries of a table, in the order they were written.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, schemars::JsonSchema)]
pub struct OwnedTable(#[schemars(with = "serde_json::Map<String, serde_json::Value>")] pub Vec<u8>);

impl OwnedTable {
    pub fn table(&self) -> Table<'_> {
        Table(&self.0)
    }
}

impl<'de> Deserialize<'de> for OwnedTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Entries;
        impl<'de> Visitor<'de> for Entries {
            type Value = OwnedTable;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object of names and values")
            }

            fn visit_map<A: MapAccess<'de>>(self, members: A) -> Result<OwnedTable, A::Error> {
                let mut out = Vec::with_capacity(64);
                put_members(&mut out, members, 1)?;
                Ok(OwnedTable(out))
            }
        }
        deserialize_object(deserializer, Entries)
    }
}

fn put_members<'de, A: MapAccess<'de>>(
    out: &mut Vec<u8>,
    mut members: A,
    depth: usize,
) -> Result<(), A::Error> {
    while let Some(Text(name)) = members.next_key()? {
        match &*name {
            TOML_DATE => return Err(Error::custom("a header cannot be a date")),
            name if name.len() > MAX_SHORT_STRING => {
                return Err(Error::custom("a header's name is longer than 255 bytes"));
            }
            name => put_short_string(out, name.as_bytes()),
        }
        members.next_value_seed(Encoder { out, depth })?;
    }
    Ok(())
}

struct Encoder<'a> {
    out: &'a mut Vec<u8>,
    depth: usize,
}

impl Encoder<'_> {
    fn put<E: Error>(self, letter: u8, bytes: &[u8]) -> Result<(), E> {
        self.check_size(bytes.len())?;
        Value { letter, bytes }.put(self.out);
        Ok(())
    }

    /// A table is several times the size of its JSON, and must fit in a frame.
    fn check_size<E: Error>(&self, more: usize) -> Result<(), E> {
        if self.out.len() + more > MAX_FRAME_MAX {
            Err(E::custom("a table is larger than 1 MiB"))
        } else {
            Ok(())
        }
    }

    fn nest<E: Error>(
        self,
        letter: u8,
        fill: impl FnOnce(&mut Vec<u8>, usize) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.depth > MAX_DEPTH {
            return Err(E::custom("tables nest more than 64 deep"));
        }
        self.check_size(0)?;
        self.out.push(letter);
        put_sized(self.out, |out| fill(out, self.depth + 1))
    }
}

impl<'de> DeserializeSeed<'de> for Encoder<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Encoder<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a header's value")
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.put(b'V', &[])
    }

    fn visit_bool<E: Error>(self, flag: bool) -> Result<(), E> {
        self.put(b't', &[flag.into()])
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        self.put(b'S', text.as_bytes())
    }

    fn visit_i64<E: Error>(self, integer: i64) -> Result<(), E> {
        self.put(b'l', &integer.to_be_bytes())
    }

    fn visit_u64<E: Error>(self, integer: u64) -> Result<(), E> {
        self.visit_i64(
            integer.try_into().map_err(|_| E::custom("an integer does not fit in 64 signed bits"))?,
        )
    }

    fn visit_f64<E: Error>(self, float: f64) -> Result<(), E> {
        if float.is_finite() {
            self.put(b'd', &float.to_be_bytes())
        } else {
            Err(E::custom("a number must be finite"))
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        self.nest(b'A', |out, depth| {
            while elements.next_element_seed(Encoder { out, depth })?.is_some() {}
            Ok(())
        })
    }

    fn visit_map<A: MapAccess<'de>>(self, members: A) -> Result<(), A::Error> {
        self.nest(b'F', |out, depth| put_members(out, members, depth))
    }
}
