//! Cutting a stream into lines of bounded length.

use crate::frontend::http::Problem;
use crate::frontend::http::long_json::{Json, JsonBuffer, Limits};

/// Holds the start of a line whose end has not come.
#[derive(Default)]
pub struct Lines {
    partial: JsonBuffer,
}

impl Lines {
    /// How much of that line has come.
    pub fn received(&self) -> usize {
        self.partial.received()
    }

    pub fn is_holding(&self) -> bool {
        self.partial.bytes.capacity() > 0
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub fn held_bytes(&self) -> usize {
        self.partial.bytes.len()
    }

    /// The buffer that [`Lines::feed`] would add to, and how many bytes.
    #[inline]
    pub fn buffer_for(&mut self, input: &[u8]) -> Option<(&mut Vec<u8>, usize)> {
        let end = memchr::memchr(b'\n', input);
        let is_kept = self.partial.is_collecting() && (end.is_none() || self.received() > 0);
        is_kept.then_some((&mut self.partial.bytes, end.unwrap_or(input.len())))
    }

    /// Takes `input` up to its first line break, and gives that line. A line within one piece of input is not copied.
    #[inline]
    pub fn feed<'a>(&mut self, input: &mut &'a [u8], limits: Limits) -> Option<Result<Json<'a>, Problem>> {
        let end = memchr::memchr(b'\n', input);
        let part = &input[..end.unwrap_or(input.len())];
        *input = &input[end.map_or(input.len(), |end| end + 1)..];
        if end.is_some() && self.received() == 0 && limits.is_short(part.len()) {
            return Some(Ok(Json { text: part.into(), payload: None }));
        }
        self.partial.push(part, limits);
        end.map(|_| std::mem::take(&mut self.partial).finish(limits))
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
                    found.extend(lines.feed(&mut input, Limits::of_short_text(4)).map(|line| Some(line.ok()?.text.to_vec())));
                    prop_assert!(lines.held_bytes() <= 4);
                }
            }
            let expected = text.lines().map(|line| (line.len() <= 4).then(|| line.into()));
            prop_assert_eq!(found, expected.collect::<Vec<_>>());
        }
    }
}
