//! Hands a parsed TOML document to serde, and keeps what went wrong as data.
//!
//! The `toml` crate's own deserializer turns every mistake into a sentence, which may quote a secret.

use std::fmt;
use std::ops::Range;

use serde::de::value::{MapAccessDeserializer, SeqDeserializer};
use serde::de::{
    self, DeserializeSeed, Error as _, Expected, IntoDeserializer, MapAccess, Unexpected, Visitor,
};
use serde::{Deserialize, Deserializer};
use serde_spanned::de::{SpannedDeserializer, is_spanned};
use toml::Spanned;
use toml::de::{DeInteger, DeString, DeTable, DeValue, ValueDeserializer};
use toml_datetime::de::DatetimeDeserializer;

#[derive(Debug, thiserror::Error)]
pub enum Mistake {
    /// A field or a variant is close to a known one.
    #[error("unknown {what} `{name}`; did you mean `{meant}`?")]
    Misspelt { what: &'static str, name: String, meant: String },
    #[error("missing field `{0}`")]
    MissingField(&'static str),
    /// It names only the kind of the value, which may be a password or a URL that holds one.
    #[error("expected {expected}, found {found}")]
    WrongType { expected: String, found: &'static str },
    #[error("{0}")]
    Other(String),
}

#[derive(Debug, thiserror::Error)]
#[error("{mistake}")]
pub struct Error {
    /// Boxed, since every value is returned beside room for an error.
    pub mistake: Box<Mistake>,
    /// Of the innermost name or value that has the mistake.
    pub span: Option<Range<usize>>,
}

impl From<Mistake> for Error {
    fn from(mistake: Mistake) -> Self {
        Self { mistake: mistake.into(), span: None }
    }
}

impl Error {
    fn misspelt(what: &'static str, name: &str, known: &[&str]) -> Option<Self> {
        let meant = crate::key::nearest(name, known.iter().copied())?.into();
        Some(Mistake::Misspelt { what, name: name.into(), meant }.into())
    }

    fn within(mut self, span: Range<usize>) -> Self {
        self.span.get_or_insert(span);
        self
    }
}

impl de::Error for Error {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Mistake::Other(message.to_string()).into()
    }

    fn unknown_field(name: &str, known: &'static [&'static str]) -> Self {
        Self::misspelt("field", name, known)
            .unwrap_or_else(|| Self::custom(de::value::Error::unknown_field(name, known)))
    }

    fn unknown_variant(name: &str, known: &'static [&'static str]) -> Self {
        Self::misspelt("variant", name, known)
            .unwrap_or_else(|| Self::custom(de::value::Error::unknown_variant(name, known)))
    }

    fn missing_field(name: &'static str) -> Self {
        Mistake::MissingField(name).into()
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Str(_) => "string",
            // serde has no variant for an integer past 64 bits.
            Unexpected::Signed(_) | Unexpected::Unsigned(_) | Unexpected::Other(_) => "integer",
            Unexpected::Float(_) => "floating point",
            Unexpected::Bool(_) => "boolean",
            Unexpected::Seq => "sequence",
            Unexpected::Map => "map",
            _ => "another type",
        };
        Mistake::WrongType { expected: expected.to_string(), found }.into()
    }
}

/// The document is freed piece by piece as it is read.
pub fn from_document<'de, T: Deserialize<'de>>(document: Spanned<DeTable<'de>>) -> Result<T, Error> {
    T::deserialize(Node { span: document.span(), value: DeValue::Table(document.into_inner()) })
}

/// A name or a value, with its place in the file.
struct Node<'de> {
    span: Range<usize>,
    value: DeValue<'de>,
}

impl<'de> Node<'de> {
    fn of(value: Spanned<DeValue<'de>>) -> Self {
        Self { span: value.span(), value: value.into_inner() }
    }

    /// Also places the errors that come after reading, such as those of a `try_from`.
    fn read<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        let span = self.span.clone();
        seed.deserialize(self).map_err(|error| error.within(span))
    }

    fn visit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            DeValue::String(DeString::Borrowed(text)) => visitor.visit_borrowed_str(text),
            DeValue::String(DeString::Owned(text)) => visitor.visit_string(text),
            DeValue::Integer(digits) => {
                let number = integer(&digits).ok_or_else(|| Error::custom("integer number overflowed"))?;
                match (i64::try_from(number), u64::try_from(number)) {
                    (Ok(number), _) => visitor.visit_i64(number),
                    (_, Ok(number)) => visitor.visit_u64(number),
                    _ => visitor.visit_i128(number),
                }
            }
            float @ DeValue::Float(_) => {
                let number = f64::deserialize(ValueDeserializer::from(Spanned::new(self.span, float)));
                visitor.visit_f64(number.map_err(|error| Error::custom(error.message()))?)
            }
            DeValue::Boolean(flag) => visitor.visit_bool(flag),
            DeValue::Datetime(date) => visitor.visit_map(DatetimeDeserializer::new(date)),
            DeValue::Array(items) => visitor.visit_seq(SeqDeserializer::new(items.into_iter().map(Self::of))),
            DeValue::Table(table) => visitor.visit_map(Members::of(table)),
        }
    }

    /// If this value has the wrong type, the error calls the right one `wanted`, not by its name in Rust.
    fn visit_as<V: Visitor<'de>>(self, wanted: &str, visitor: V) -> Result<V::Value, Error> {
        let span = self.span.clone();
        self.visit(visitor).map_err(|mut error| {
            if let (Mistake::WrongType { expected, .. }, None) = (&mut *error.mistake, &error.span) {
                *expected = wanted.into();
            }
            error.within(span)
        })
    }

    fn visit_as_unsigned<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        const WHOLE: &str = "a whole number";
        let in_64_bits = i128::from(i64::MIN)..=u64::MAX.into();
        if self.value.as_integer().and_then(integer).is_some_and(|number| in_64_bits.contains(&number)) {
            return self.visit_as(WHOLE, visitor);
        }
        // serde asks for a `NonZero` as for any number, so only offering a zero tells them apart.
        let wanted = if visitor.visit_u64::<Error>(0).is_ok() { WHOLE } else { "a positive whole number" };
        self.visit_as(wanted, Nothing).map(|never| match never {})
    }
}

fn integer(digits: &DeInteger<'_>) -> Option<i128> {
    i128::from_str_radix(digits.as_str(), digits.radix()).ok()
}

/// Takes no value at all, and so makes the error for any.
struct Nothing;

impl Visitor<'_> for Nothing {
    type Value = std::convert::Infallible;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("nothing")
    }
}

impl<'de> IntoDeserializer<'de, Error> for Node<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Node<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let span = self.span.clone();
        self.visit(visitor).map_err(|error| error.within(span))
    }

    fn deserialize_u16<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.visit_as_unsigned(visitor)
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.visit_as_unsigned(visitor)
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.visit_as_unsigned(visitor)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.visit_as("a list", visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.visit_as("a table", visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if is_spanned(name) {
            let span = self.span.clone();
            visitor.visit_map(SpannedDeserializer::new(self, span))
        } else {
            self.deserialize_map(visitor)
        }
    }

    /// A variant is written `"name"`, or `{ name = {} }`.
    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Error> {
        match self.value {
            DeValue::String(name) => visitor.visit_enum(name.into_deserializer()),
            DeValue::Table(table) => match table.len() {
                0 => Err(Error::custom("wanted exactly 1 element, found 0 elements")),
                1 => visitor.visit_enum(MapAccessDeserializer::new(Members::of(table))),
                _ => Err(Error::custom("wanted exactly 1 element, more than 1 element")),
            },
            _ => Err(Error::custom("wanted string or table")),
        }
        .map_err(|error| error.within(self.span))
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &self.value {
            DeValue::Table(table) if table.is_empty() => visitor.visit_unit(),
            DeValue::Array(items) if items.is_empty() => visitor.visit_unit(),
            _ => self.visit_as("an empty table", visitor),
        }
    }

    serde::forward_to_deserialize_any! {
        bool u8 u128 i8 i16 i32 i64 i128 f32 f64 char str string bytes byte_buf
        unit_struct tuple tuple_struct identifier ignored_any
    }
}

struct Members<'de> {
    rest: <DeTable<'de> as IntoIterator>::IntoIter,
    /// The value of the name that was read last.
    value: Option<Node<'de>>,
}

impl<'de> Members<'de> {
    fn of(table: DeTable<'de>) -> Self {
        Self { rest: table.into_iter(), value: None }
    }
}

impl<'de> MapAccess<'de> for Members<'de> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        let Some((name, value)) = self.rest.next() else { return Ok(None) };
        self.value = Some(Node::of(value));
        Node { span: name.span(), value: DeValue::String(name.into_inner()) }.read(seed).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.value.take().expect("serde reads a name before its value").read(seed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::schema::Rules;

    #[test]
    fn a_mistake_is_named_in_the_files_terms_and_placed_on_its_cause() {
        for (text, cause, message) in [
            ("limts = {}", "limts", "unknown field `limts`; did you mean `limits`?"),
            ("listen.tls.zzz = 1", "zzz", "unknown field `zzz`, expected `cert` or `key`"),
            ("tenants.a.mode = 'reprot'", "'reprot'", "unknown variant `reprot`; did you mean `report`?"),
            ("tenants.a.rate = { burst = 1 }", "{ burst = 1 }", "missing field `per_second`"),
            ("tenants.a.secret = ''", "''", "a secret cannot be empty"),
            ("tenants.a.secret = 1234", "1234", "expected a string, found integer"),
            ("tenants.a.queues = 'hunter2'", "'hunter2'", "expected a list, found string"),
            ("tenants.a.queues = ['q', true]", "true", "expected a string, found boolean"),
            ("tenants.a = 'hunter2'", "'hunter2'", "expected a table, found string"),
            ("tenants = 1.5", "1.5", "expected a table, found floating point"),
            ("limits.max_connections = '5'", "'5'", "expected a positive whole number, found string"),
            ("exchanges.e.contract.max_words = []", "[]", "expected a whole number, found sequence"),
            ("tests = [{ headers.d = 1979-05-27 }]", "1979-05-27", "a header cannot be a date"),
        ] {
            let error = from_document::<Rules>(DeTable::parse(text).unwrap()).unwrap_err();
            assert_eq!((&*error.to_string(), &text[error.span.unwrap()]), (message, cause));
        }
    }
}
