//! Field tables, walked in place. Order, repeated names and type letters all survive.

use std::marker::PhantomData;

use super::Malformed;
use super::reader::{Reader, put_short_string, put_sized};

/// How deep tables and arrays may nest.
pub const MAX_DEPTH: usize = 64;

/// The entries of a table, without the length before them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Table<'a>(pub &'a [u8]);

/// A field value: its type letter, and its bytes without any length before them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Value<'a> {
    pub letter: u8,
    pub bytes: &'a [u8],
}

impl<'a> Table<'a> {
    /// Ends after the first error.
    #[inline]
    pub fn try_entries(self) -> impl Iterator<Item = Result<(&'a [u8], Value<'a>), Malformed>> {
        Items(Reader(self.0), PhantomData)
    }

    /// The entries of a table whose top level is known to be well-formed.
    pub fn entries(self) -> impl Iterator<Item = (&'a [u8], Value<'a>)> {
        self.try_entries().flatten()
    }

    /// The first value of that name.
    pub fn get(self, name: &[u8]) -> Option<Value<'a>> {
        self.entries().find(|entry| entry.0 == name).map(|entry| entry.1)
    }

    /// Checks, at every depth, for what makes RabbitMQ drop the whole connection.
    pub fn validate(self) -> Result<(), Malformed> {
        self.try_entries().try_for_each(|entry| entry?.1.validate_as_entry())
    }
}

impl<'a> Value<'a> {
    pub fn string(bytes: &'a [u8]) -> Self {
        Self { letter: b'S', bytes }
    }

    pub fn as_string(self) -> Option<&'a [u8]> {
        (self.letter == b'S').then_some(self.bytes)
    }

    pub fn as_integer(self) -> Option<i64> {
        let unsigned =
            |bytes: &[u8], start: i64| bytes.iter().fold(start, |n, &byte| n << 8 | i64::from(byte));
        match self.letter {
            b'B' | b'u' | b'i' => Some(unsigned(self.bytes, 0)),
            b'b' | b's' | b'I' | b'l' | b'L' => {
                Some(unsigned(self.bytes, -i64::from(self.bytes.first()? >> 7)))
            }
            _ => None,
        }
    }

    pub fn as_float(self) -> Option<f64> {
        match self.letter {
            b'f' => Some(f32::from_be_bytes(self.bytes.try_into().ok()?).into()),
            b'd' => Some(f64::from_be_bytes(self.bytes.try_into().ok()?)),
            _ => None,
        }
    }

    /// The elements of an array. Ends after the first error.
    pub fn elements(self) -> impl Iterator<Item = Result<Value<'a>, Malformed>> {
        Items(Reader(if self.letter == b'A' { self.bytes } else { &[] }), PhantomData)
    }

    /// The strings in an array. RabbitMQ skips every other element of `CC` and `BCC`.
    pub fn strings(self) -> impl Iterator<Item = &'a [u8]> {
        self.elements().flatten().filter_map(Self::as_string)
    }

    /// [`Table::validate`], for one of a table's values.
    #[inline]
    pub fn validate_as_entry(self) -> Result<(), Malformed> {
        if matches!(self.letter, b'A' | b'F' | b'f' | b'd') { self.validate(1) } else { Ok(()) }
    }

    fn validate(self, depth: usize) -> Result<(), Malformed> {
        match self.letter {
            b'A' | b'F' if depth > MAX_DEPTH => Err(Malformed("tables nest more than 64 deep")),
            b'A' => self.elements().try_for_each(|element| element?.validate(depth + 1)),
            b'F' => Table(self.bytes).try_entries().try_for_each(|entry| entry?.1.validate(depth + 1)),
            _ if self.as_float().is_some_and(|number| !number.is_finite()) => {
                Err(Malformed("a table holds a number that is not finite"))
            }
            _ => Ok(()),
        }
    }

    pub fn put(self, out: &mut Vec<u8>) {
        out.push(self.letter);
        match self.letter {
            b'S' | b'x' | b'A' | b'F' => put_sized(out, |out| out.extend_from_slice(self.bytes)),
            _ => out.extend_from_slice(self.bytes),
        }
    }
}

/// Items that follow one another. It ends after the first error.
struct Items<'a, T>(Reader<'a>, PhantomData<T>);

trait Item<'a>: Sized {
    fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed>;
}

impl<'a> Item<'a> for (&'a [u8], Value<'a>) {
    #[inline(always)]
    fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        Ok((reader.short_string()?, Value::read(reader)?))
    }
}

impl<'a> Item<'a> for Value<'a> {
    /// The letters are RabbitMQ's, which differ from the specification's.
    #[inline(always)]
    fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        let letter = reader.u8()?;
        let bytes = match letter {
            b'S' | b'x' | b'A' | b'F' => reader.long_string(),
            b'V' => reader.take(0),
            b't' | b'b' | b'B' => reader.take(1),
            b's' | b'u' => reader.take(2),
            b'I' | b'i' | b'f' => reader.take(4),
            b'D' => reader.take(5),
            b'l' | b'L' | b'd' | b'T' => reader.take(8),
            _ => Err(Malformed("a table holds a value of an unknown type")),
        }?;
        Ok(Self { letter, bytes })
    }
}

impl<'a, T: Item<'a>> Iterator for Items<'a, T> {
    type Item = Result<T, Malformed>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.0.0.is_empty() {
            return None;
        }
        let item = T::read(&mut self.0);
        if item.is_err() {
            self.0.0 = &[];
        }
        Some(item)
    }
}

pub fn put_entry(out: &mut Vec<u8>, name: &[u8], value: Value<'_>) {
    put_short_string(out, name);
    value.put(out);
}

/// Appends an entry whose value is an array of strings.
pub fn put_strings(out: &mut Vec<u8>, name: &[u8], strings: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    put_short_string(out, name);
    out.push(b'A');
    put_sized(out, |out| strings.into_iter().for_each(|text| Value::string(text.as_ref()).put(out)));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table_of(letter: u8, bytes: &[u8]) -> Vec<u8> {
        let mut table = Vec::new();
        put_entry(&mut table, b"n", Value { letter, bytes });
        table
    }

    #[test]
    fn integers_of_every_width_keep_their_sign() {
        let integer = |letter, bytes| Value { letter, bytes }.as_integer().unwrap();
        assert_eq!(integer(b'b', &[0xFF]), -1);
        assert_eq!(integer(b'B', &[0xFF]), 255);
        assert_eq!(integer(b's', &[0x80, 0]), -32768);
        assert_eq!(integer(b'i', &[0xFF; 4]), i64::from(u32::MAX));
        assert_eq!(integer(b'L', &[0xFF; 8]), -1);
    }

    #[test]
    fn the_first_of_a_repeated_name_is_found() {
        let table = [table_of(b'S', b"first"), table_of(b'S', b"second")].concat();
        assert_eq!(Table(&table).get(b"n"), Some(Value::string(b"first")));
    }

    #[test]
    fn validation_finds_what_would_close_a_broker_connection() {
        let nested = |inner: Vec<u8>| Table(&table_of(b'F', &inner)).validate();
        assert_eq!(nested(table_of(b'd', &1.5f64.to_be_bytes())), Ok(()));
        assert!(nested(table_of(b'd', &f64::NAN.to_be_bytes())).is_err());
        assert!(nested(table_of(b'?', b"")).is_err());
        assert!(nested(table_of(b'l', b"1234")).is_err());
        assert!(nested((0..MAX_DEPTH).fold(Vec::new(), |inner, _| table_of(b'F', &inner))).is_err());
    }
}
