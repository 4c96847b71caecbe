//! Cutting a stream into lines of bounded length.

use std::borrow::Cow;

/// Holds the start of a line whose end has not come.
#[derive(Default)]
pub struct Lines {
    partial: Vec<u8>,
    is_too_long: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct TooLong;

pub type Line<'a> = Result<Cow<'a, [u8]>, TooLong>;

impl Lines {
    pub fn is_mid_line(&self) -> bool {
        self.is_too_long || !self.partial.is_empty()
    }

    pub fn held_bytes(&self) -> usize {
        self.partial.len()
    }

    /// The buffer that [`Lines::feed`] would add to, and how many bytes.
    #[inline]
    pub fn buffer_for(&mut self, input: &[u8], limit: usize) -> Option<(&mut Vec<u8>, usize)> {
        let end = memchr::memchr(b'\n', input);
        let more = end.unwrap_or(input.len());
        let is_kept = !self.is_too_long
            && self.partial.len() + more <= limit
            && (end.is_none() || !self.partial.is_empty());
        is_kept.then_some((&mut self.partial, more))
    }

    /// Takes `input` up to its first line break, and gives that line. A line within one piece of input is not copied.
    pub fn feed<'a>(&mut self, input: &mut &'a [u8], limit: usize) -> Option<Line<'a>> {
        let end = memchr::memchr(b'\n', input);
        let part = &input[..end.unwrap_or(input.len())];
        self.is_too_long |= self.partial.len() + part.len() > limit;
        if self.is_too_long {
            self.partial = Vec::new();
        } else if end.is_none() || !self.partial.is_empty() {
            self.partial.extend_from_slice(part);
        }
        *input = &input[end.map_or(input.len(), |end| end + 1)..];
        let Self { partial, is_too_long } = end.map(|_| std::mem::take(self))?;
        let line = if partial.is_empty() { part.into() } else { partial.into() };
        Some(if is_too_long { Err(TooLong) } else { Ok(line) })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(1000))]

        #[test]
        fn the_lines_do_not_depend_on_the_pieces(text in "[ab\n]{0,40}\n", piece in 1..12usize) {
            let (mut lines, mut found) = (Lines::default(), Vec::new());
            for mut input in text.as_bytes().chunks(piece) {
                while !input.is_empty() {
                    found.extend(lines.feed(&mut input, 4).map(|line| line.map(Cow::into_owned)));
                    prop_assert!(lines.held_bytes() <= 4);
                }
            }
            let expected = text.lines().map(|line| if line.len() > 4 { Err(TooLong) } else { Ok(line.into()) });
            prop_assert_eq!(found, expected.collect::<Vec<_>>());
        }
    }
}
