//! The label values of one series, as one hashable string.

use crate::wire::MAX_SHORT_STRING;

/// Stands for every value that did not get a series of its own.
pub const OTHER: &str = "__other__";

/// Replaces a client's own `__other__`, which would be taken for a folded label, whose series never ends.
#[inline]
fn unreserved(value: &[u8]) -> &[u8] {
    if value == OTHER.as_bytes() { b"__other__ (literal)" } else { value }
}

/// Ends each value. UTF-8 never holds it, so `("ab", "c")` and `("a", "bc")` stay apart.
const END: u8 = 0xFF;

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Labels(Vec<u8>);

impl Labels {
    pub fn new(values: &[&[u8]]) -> Self {
        let mut labels = Self(Vec::with_capacity(128));
        values.iter().for_each(|value| labels.push(value));
        labels
    }

    /// Replaces its values with these, which may come from a client.
    pub fn set(&mut self, values: &[&[u8]]) {
        self.0.clear();
        values.iter().for_each(|value| self.push(unreserved(value)));
    }

    /// Control characters and bytes that are not UTF-8 become U+FFFD here, before series are told apart.
    #[inline]
    pub fn push(&mut self, value: &[u8]) {
        let value = &value[..value.len().min(MAX_SHORT_STRING)];
        if value.iter().fold(true, |plain, byte| plain & matches!(byte, b' '..=b'~')) {
            self.0.extend_from_slice(value);
        } else {
            self.0.extend_from_slice(
                String::from_utf8_lossy(value).replace(char::is_control, "\u{FFFD}").as_bytes(),
            );
        }
        self.0.push(END);
    }

    /// Calls `look` with these values appended. They may come from a client.
    #[inline]
    pub fn with<T>(&mut self, values: &[&[u8]], look: impl FnOnce(&Self) -> T) -> T {
        let len = self.0.len();
        values.iter().for_each(|value| self.push(unreserved(value)));
        let found = look(self);
        self.0.truncate(len);
        found
    }

    /// [`Labels::with`], for one value that is known to be printable ASCII.
    #[inline]
    pub fn with_printable<T>(&mut self, value: &[u8], look: impl FnOnce(&Self) -> T) -> T {
        let len = self.0.len();
        self.0.extend_from_slice(unreserved(&value[..value.len().min(MAX_SHORT_STRING)]));
        self.0.push(END);
        let found = look(self);
        self.0.truncate(len);
        found
    }

    fn ended_values(&self) -> impl Iterator<Item = &[u8]> {
        self.0.split_inclusive(|&byte| byte == END)
    }

    pub fn values(&self) -> impl Iterator<Item = String> {
        self.ended_values().map(|value| crate::key::text(&value[..value.len() - 1]))
    }

    pub fn first(&self, count: usize) -> Self {
        Self(Vec::from(&self.0[..self.ended_values().take(count).map(<[u8]>::len).sum()]))
    }

    pub fn value(&self, position: usize) -> &[u8] {
        self.ended_values().nth(position).map_or(&[], |value| &value[..value.len() - 1])
    }

    /// The first values.
    pub fn array<const N: usize>(&self) -> [String; N] {
        std::array::from_fn(|position| crate::key::text(self.value(position)))
    }

    pub fn replacing(&self, position: usize, new: &[u8]) -> Self {
        let mut replaced = Self(Vec::with_capacity(self.0.len() + new.len()));
        for (index, value) in self.ended_values().enumerate() {
            if index == position { replaced.push(new) } else { replaced.0.extend_from_slice(value) }
        }
        replaced
    }

    pub fn is_folded(&self) -> bool {
        self.ended_values().any(|value| value.strip_suffix(&[END]) == Some(OTHER.as_bytes()))
    }
}
