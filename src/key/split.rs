//! A key cut into hashed words. That is done once, however many steps look at it.

use std::hash::BuildHasher;
use std::ops::{Range, RangeInclusive};

use foldhash::fast::FixedState;
use wide::{i8x16, u8x16};

/// How many bytes are looked at in one step.
const LANES: usize = 16;
/// Appended to the key, so that a step may start at any of its bytes. Only a search for a separator matches it.
const PADDING: [u8; LANES] = [b'_'; LANES];

/// The bytes in any of these ranges.
pub type Class = &'static [RangeInclusive<u8>];

const DOT: Class = &[b'.'..=b'.'];
const UNUSUAL: Class = &[0..=b' ', b'/'..=b'/', b'@'..=b'Z', 0x7F..=0xFF];

#[derive(Debug, Clone, Copy)]
pub struct Word {
    /// Its first bytes, then zeros. With its length, that tells a short word from any other.
    head: u128,
    /// The seed is fixed. Clients only look words up, so they cannot make a table's entries collide.
    pub hash: u64,
    start: u32,
    len: u32,
}

/// Loading the next key reuses its memory.
#[derive(Debug, Default)]
pub struct Split {
    padded: Vec<u8>,
    len: usize,
    /// The same words as [`words`](super::words) gives.
    words: Vec<Word>,
    is_unusual: bool,
    has_empty_word: bool,
}

/// A word that outlives its key.
#[derive(Debug)]
pub struct Spelling {
    head: u128,
    pub text: Box<[u8]>,
}

impl Split {
    pub fn new(key: &[u8]) -> Self {
        let mut split = Self::default();
        split.load(key);
        split
    }

    pub fn load(&mut self, key: &[u8]) {
        let Self { padded, words, .. } = self;
        padded.clear();
        padded.extend_from_slice(key);
        padded.extend_from_slice(&PADDING);
        words.clear();
        let (padded, mut start, mut unusual, mut shortest) = (&padded[..], 0, u8x16::splat(0), 1);
        let mut end_word = |end: usize| {
            words.push(Word::at(padded, start, end));
            (shortest, start) = (shortest.min(end - start), end + 1);
        };
        for (step, bytes) in padded.as_chunks().0.iter().enumerate() {
            unusual |= matching(bytes, UNUSUAL);
            let mut dots = matching(bytes, DOT).to_bitmask();
            while dots != 0 {
                end_word(step * LANES + dots.trailing_zeros() as usize);
                dots &= dots - 1;
            }
        }
        if !key.is_empty() {
            end_word(key.len());
        }
        (self.len, self.is_unusual, self.has_empty_word) =
            (key.len(), unusual.to_bitmask() != 0, shortest == 0);
    }

    #[inline]
    pub fn key(&self) -> &[u8] {
        &self.padded[..self.len]
    }

    #[inline]
    pub fn words(&self) -> &[Word] {
        &self.words
    }

    #[inline]
    pub fn text(&self, word: &Word) -> &[u8] {
        &self.padded[word.start as usize..][..word.len as usize]
    }

    /// The words with these numbers, and the dots between them.
    pub fn stretch(&self, words: Range<usize>) -> &[u8] {
        let words = &self.words[words];
        let ends = words.first().zip(words.last());
        ends.map_or(&[], |(first, last)| &self.padded[first.start as usize..(last.start + last.len) as usize])
    }

    pub fn texts(&self) -> impl Iterator<Item = &[u8]> {
        self.words.iter().map(|word| self.text(word))
    }

    /// Whether it has a capital, a slash, an `@`, a space or a byte that is not printable ASCII.
    #[inline]
    pub fn is_unusual(&self) -> bool {
        self.is_unusual
    }

    #[inline]
    pub fn has_empty_word(&self) -> bool {
        self.has_empty_word
    }

    /// Where the first byte of `class` is, from `at` on. With none, that is the key's length.
    #[inline(always)]
    pub fn find(&self, mut at: usize, class: Class) -> usize {
        while let Some(bytes) = self.padded[at..].first_chunk() {
            match matching(bytes, class).to_bitmask() {
                0 => at += LANES,
                found => return self.len.min(at + found.trailing_zeros() as usize),
            }
        }
        self.len
    }
}

/// All ones in the place of each byte that is in `class`.
#[inline(always)]
fn matching(bytes: &[u8; LANES], class: Class) -> u8x16 {
    let bytes = u8x16::from_array(*bytes);
    let within = |range: &RangeInclusive<u8>| match range.end() - range.start() {
        0 => bytes.simd_eq(u8x16::splat(*range.start())),
        // Only signed bytes can be compared in one step, so the range is moved to start at the lowest.
        width => {
            let moved = (bytes + u8x16::splat(0x80u8.wrapping_sub(*range.start()))).cast_signed();
            moved.simd_lt(i8x16::splat((width + 1).wrapping_add(0x80).cast_signed())).cast_unsigned()
        }
    };
    class.iter().fold(u8x16::splat(0), |found, range| found | within(range))
}

impl Word {
    #[inline(always)]
    fn at(padded: &[u8], start: usize, end: usize) -> Self {
        const MASKS: [u128; LANES + 1] = {
            let (mut masks, mut len) = ([u128::MAX; LANES + 1], 0);
            while len < LANES {
                masks[len] = (1 << (8 * len)) - 1;
                len += 1;
            }
            masks
        };
        let (len, hasher) = (end - start, FixedState::with_seed(0));
        let bytes = padded[start..start + LANES].try_into().map_or(0, u128::from_le_bytes);
        let (head, hash) = match MASKS.get(len) {
            Some(mask) => (bytes & mask, hasher.hash_one(bytes & mask)),
            None => (bytes, hash_of_long(&padded[start..end])),
        };
        Self { head, hash, start: start as u32, len: len as u32 }
    }

    /// `text` as one word, dots and all.
    pub fn whole(text: &[u8]) -> Self {
        let mut padded = super::KeyBuf::from_slice(text);
        padded.extend_from_slice(&PADDING);
        Self::at(&padded, 0, text.len())
    }
}

#[inline(never)]
fn hash_of_long(word: &[u8]) -> u64 {
    FixedState::with_seed(0).hash_one(word)
}

impl Spelling {
    pub fn new(text: &[u8]) -> Self {
        Self { head: Word::whole(text).head, text: text.into() }
    }

    /// `text` gives the word's bytes, which only a long one needs.
    #[inline(always)]
    pub fn is<'t>(&self, word: &Word, text: impl FnOnce() -> &'t [u8]) -> bool {
        (self.head, self.text.len()) == (word.head, word.len as usize)
            && (self.text.len() <= LANES || *self.text == *text())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(2000))]

        #[test]
        fn a_word_is_the_same_wherever_it_stands_and_equals_no_other(key in "(\\.|a|_|\\x00|aaaaaaaaaaaaaaa){0,24}") {
            let split = Split::new(key.as_bytes());
            prop_assert!(split.texts().eq(crate::key::words(key.as_bytes())));
            prop_assert_eq!(split.has_empty_word(), split.texts().any(<[u8]>::is_empty));
            for (word, own) in split.words().iter().zip(split.texts()) {
                prop_assert_eq!(word.hash, Word::whole(own).hash);
                prop_assert!(split.texts().all(|text| Spelling::new(text).is(word, || own) == (text == own)));
            }
        }

        #[test]
        fn searches_agree_with_a_loop(mut key in prop::collection::vec(b'a'..=b'z', 1..50), byte: u8, places: [prop::sample::Index; 2]) {
            let [place, at] = places.map(|place| place.index(key.len()));
            key[place] = byte;
            let (split, is_unusual) = (Split::new(&key), UNUSUAL.iter().any(|range| range.contains(&byte)));
            prop_assert_eq!(split.is_unusual(), is_unusual);
            prop_assert_eq!(split.find(at, UNUSUAL), if is_unusual && place >= at { place } else { key.len() });
        }
    }
}
