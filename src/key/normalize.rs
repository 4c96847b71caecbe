//! Bringing the spellings of a key to one form.

use serde::Deserialize;
use unicode_normalization::UnicodeNormalization;

use super::KeyBuf;
use super::split::Split;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Step {
    Trim,
    Lowercase,
    Nfc,
    SlashesToDots,
    DropEmptyWords,
}

/// A set of steps. They run in one fixed order, chosen so that a second pass changes nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Normalizer(u8);

impl FromIterator<Step> for Normalizer {
    fn from_iter<I: IntoIterator<Item = Step>>(steps: I) -> Self {
        Self(steps.into_iter().fold(0, |set, step| set | 1 << step as u8))
    }
}

impl Normalizer {
    fn has(self, step: Step) -> bool {
        self.0 & 1 << step as u8 != 0
    }

    /// False for most keys that [`Normalizer::apply`] would leave alone.
    #[inline]
    pub fn may_change(self, key: &Split) -> bool {
        self != Self::default() && (key.is_unusual() || key.has_empty_word())
    }

    /// Bytes that are not UTF-8 stay as they are.
    pub fn apply(self, key: &[u8]) -> KeyBuf {
        let mut key = KeyBuf::from_slice(key);
        if self.has(Step::SlashesToDots) {
            key.iter_mut().for_each(|byte| *byte = if *byte == b'/' { b'.' } else { *byte });
        }
        if self.has(Step::Lowercase) {
            key.make_ascii_lowercase();
        }
        if (self.has(Step::Lowercase) || self.has(Step::Nfc)) && !key.is_ascii() {
            key = self.fold_unicode(&key);
        }
        if self.has(Step::DropEmptyWords) && has_two_dots(&key) {
            key.dedup_by(|next, last| (*last, *next) == (b'.', b'.'));
        }
        self.trim_ends(&mut key);
        key
    }

    fn fold_unicode(self, key: &[u8]) -> KeyBuf {
        let mut folded = KeyBuf::new();
        for chunk in key.utf8_chunks() {
            let mut text = chunk.valid().to_owned();
            if self.has(Step::Lowercase) {
                // Character by character: `str::to_lowercase` spells sigma by what follows it, across dots.
                text = text.chars().flat_map(char::to_lowercase).collect();
            }
            if self.has(Step::Nfc) {
                text = text.nfc().collect();
            }
            folded.extend_from_slice(text.as_bytes());
            folded.extend_from_slice(chunk.invalid());
        }
        folded
    }

    /// Spaces and dots are trimmed in one pass, since removing either can expose the other.
    fn trim_ends(self, key: &mut KeyBuf) {
        let (spaces, dots) = (self.has(Step::Trim), self.has(Step::DropEmptyWords));
        let is_solid = |byte: Option<&u8>| byte.is_none_or(u8::is_ascii_alphanumeric);
        if !(spaces || dots) || (is_solid(key.first()) && is_solid(key.last())) {
            return;
        }
        let unwanted = |c: char| (spaces && c.is_whitespace()) || (dots && c == '.');
        let tail =
            key.utf8_chunks().last().filter(|chunk| chunk.invalid().is_empty()).map_or("", |c| c.valid());
        key.truncate(key.len() - (tail.len() - tail.trim_end_matches(unwanted).len()));
        let head = key.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        key.drain(..head.len() - head.trim_start_matches(unwanted).len());
    }
}

fn has_two_dots(key: &[u8]) -> bool {
    let pairs = key.iter().zip(key.get(1..).unwrap_or_default());
    pairs.fold(false, |found, (first, second)| found | ((*first == b'.') & (*second == b'.')))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{select, subsequence};

    use super::Step::*;
    use super::*;

    const ALL: [Step; 5] = [Trim, Lowercase, Nfc, SlashesToDots, DropEmptyWords];

    #[test]
    fn each_step_does_only_its_own_job() {
        let key = " /E\u{301}//B. ".as_bytes();
        let after =
            |steps: &[Step]| crate::key::text(&steps.iter().copied().collect::<Normalizer>().apply(key));
        assert_eq!(after(&[]), " /E\u{301}//B. ");
        assert_eq!(after(&[Trim]), "/E\u{301}//B.");
        assert_eq!(after(&[Lowercase]), " /e\u{301}//b. ");
        assert_eq!(after(&[Nfc]), " /É//B. ");
        assert_eq!(after(&[SlashesToDots]), " .E\u{301}..B. ");
        assert_eq!(after(&[DropEmptyWords, SlashesToDots]), " .E\u{301}.B. ");
        assert_eq!(after(&ALL), "é.b");
    }

    #[test]
    fn bytes_that_are_not_text_survive() {
        assert_eq!(&Normalizer::from_iter(ALL).apply(b" A\xFF/\xC3 ")[..], b"a\xFF.\xC3");
    }

    fn pieces() -> Vec<&'static [u8]> {
        let text =
            [".", "/", " ", "\t", "\u{2000}", "a", "E", "J", "\u{301}", "\u{30C}", "İ", "Σ", "\u{212A}"];
        text.map(str::as_bytes).into_iter().chain([&b"\xC3"[..], b"\x85"]).collect()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(4000))]

        #[test]
        fn a_second_pass_changes_nothing(
            steps in subsequence(&ALL[..], 0..=5),
            pieces in prop::collection::vec(select(pieces()), 0..8),
        ) {
            let normalizer = Normalizer::from_iter(steps);
            let once = normalizer.apply(&pieces.concat());
            prop_assert!(normalizer.may_change(&Split::new(&pieces.concat())) || *once == *pieces.concat());
            prop_assert_eq!(normalizer.apply(&once), once);
        }
    }
}
