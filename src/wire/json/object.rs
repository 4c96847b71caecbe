//! Reading a JSON object, whose empty form has three spellings.

use std::fmt;

use serde::Deserializer;
use serde::de::value::MapDeserializer;
use serde::de::{Error, IgnoredAny, MapAccess, SeqAccess, Unexpected, Visitor};

/// Like `deserialize_map`, but `[]`, as PHP and Erlang write it, and Go's `null` are empty objects too.
pub fn deserialize_object<'de, D: Deserializer<'de>, V: Visitor<'de>>(
    deserializer: D,
    visitor: V,
) -> Result<V::Value, D::Error> {
    deserializer.deserialize_any(Object(visitor))
}

struct Object<V>(V);

impl<'de, V: Visitor<'de>> Visitor<'de> for Object<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    fn visit_map<A: MapAccess<'de>>(self, members: A) -> Result<V::Value, A::Error> {
        self.0.visit_map(members)
    }

    fn visit_unit<E: Error>(self) -> Result<V::Value, E> {
        self.visit_map(MapDeserializer::new(std::iter::empty::<((), ())>()))
    }

    /// serde's own error would quote all of it.
    fn visit_str<E: Error>(self, _: &str) -> Result<V::Value, E> {
        Err(Error::invalid_type(Unexpected::Other("string"), &self))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<V::Value, A::Error> {
        match elements.next_element()? {
            None => self.visit_unit(),
            Some(IgnoredAny) => Err(Error::invalid_type(Unexpected::Seq, &self)),
        }
    }
}
