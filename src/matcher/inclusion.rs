//! Questions about all the keys that patterns can match.
//!
//! Only the words that the patterns name, and one that they do not, can make a difference. So the tries
//! are run side by side over those words, breadth first, until no new combination of states turns up.

use std::collections::{HashSet, VecDeque};
use std::ops::ControlFlow;

use super::Trie;
use super::trie::Position;

/// The bound of [`find_key`]. Inner `#` can multiply the states.
const MAX_STEPS: usize = 50_000;

#[derive(Debug, PartialEq, Eq)]
pub struct TooComplex;

/// A property of a key that no pattern tests. Keys that differ in it are explored separately.
pub type Trait<'a> = Box<dyn Fn(&[u8]) -> usize + 'a>;

pub struct Search<'a> {
    /// A step is one trie over one word.
    pub steps_left: usize,
    pub traits: Vec<Trait<'a>>,
    /// Words that no pattern names but that a trait tells apart.
    pub extra_words: Vec<&'a str>,
}

impl Search<'_> {
    pub fn within(steps: usize) -> Self {
        Self { steps_left: steps, traits: Vec::new(), extra_words: Vec::new() }
    }

    /// Shows `visit` a key of `domain` for every state that the tries can be in, shortest first, and which of
    /// `others` match it.
    pub fn explore(
        &mut self,
        domain: &Trie,
        others: &[&Trie],
        mut visit: impl FnMut(&[u8], &[bool]) -> ControlFlow<()>,
    ) -> Result<(), TooComplex> {
        let tries: Vec<_> = std::iter::once(domain).chain(others.iter().copied()).collect();
        self.spend(tries.len())?;
        let mut candidates = (0..).map(|n| if n == 0 { "x".to_owned() } else { format!("x{n}") });
        let unnamed = candidates
            .find(|word| !tries.iter().any(|trie| trie.has_word(word.as_bytes())))
            .unwrap_or_default();

        let start: Vec<Position> = tries.iter().map(|trie| trie.start()).collect();
        let mut seen = HashSet::new();
        let mut queue = VecDeque::from([(start, Vec::<&[u8]>::new())]);
        while let Some((positions, words)) = queue.pop_front() {
            let matched: Vec<_> =
                tries.iter().zip(&positions).map(|(trie, position)| trie.accepts(position)).collect();
            if is_key(&words) && matched[0] && visit(&words.join(&b'.'), &matched[1..]).is_break() {
                return Ok(());
            }
            // Where the domain takes only its own words, no others are worth trying.
            let is_open = domain.is_open_at(&positions[0]);
            let named = tries
                .iter()
                .zip(&positions)
                .take(if is_open { tries.len() } else { 1 })
                .flat_map(|(trie, at)| trie.words_at(at));
            let mut alphabet: Vec<_> = named.take(self.steps_left + 1).collect();
            alphabet.sort_unstable();
            alphabet.dedup();
            let unnamed =
                std::iter::once(&*unnamed).chain(self.extra_words.iter().copied()).filter(|_| is_open);
            alphabet.splice(..0, unnamed.map(str::as_bytes));
            self.spend(alphabet.len() * tries.len())?;
            for word in alphabet {
                let next: Vec<_> =
                    tries.iter().zip(&positions).map(|(trie, at)| trie.advance(at, word)).collect();
                let words = [&words[..], &[word]].concat();
                let traits: Vec<_> = self.traits.iter().map(|of| of(&words.join(&b'.'))).collect();
                if !next[0].is_dead() && (!is_key(&words) || seen.insert((next.clone(), traits))) {
                    queue.push_back((next, words));
                }
            }
        }
        Ok(())
    }

    fn spend(&mut self, steps: usize) -> Result<(), TooComplex> {
        let left = self.steps_left.checked_sub(steps);
        self.steps_left = left.unwrap_or(0);
        left.map(drop).ok_or(TooComplex)
    }
}

/// A shortest key that matches `domain` and for which `is_wanted` holds. That is told which of `others` match.
pub fn find_key(
    domain: &Trie,
    others: &[&Trie],
    is_wanted: impl Fn(&[bool]) -> bool,
) -> Result<Option<Vec<u8>>, TooComplex> {
    let mut found = None;
    Search::within(MAX_STEPS).explore(domain, others, |key, matched| {
        found = is_wanted(matched).then(|| key.to_vec());
        if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    Ok(found)
}

/// One empty word cannot be written: the empty key has none.
fn is_key(words: &[&[u8]]) -> bool {
    !matches!(words, [[]])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{dotted, naive_match, seeded};

    fn trie(patterns: &[impl AsRef<[u8]>]) -> Trie {
        Trie::new(patterns.iter().map(|pattern| (pattern, 0)))
    }

    fn outside(pattern: &str, allowed: &[String], except: &[String]) -> Result<Option<String>, TooComplex> {
        let is_outside = |matched: &[bool]| !matched[0] || matched[1];
        let found = find_key(&trie(&[pattern]), &[&trie(allowed), &trie(except)], is_outside)?;
        Ok(found.map(|key| crate::key::text(&key)))
    }

    #[test]
    fn several_patterns_can_cover_one_together() {
        assert_eq!(outside("a.#", &["a".into(), "a.*.#".into()], &[]), Ok(None));
        assert_eq!(outside("a.#", &["a".into(), "a.*".into()], &[]), Ok(Some("a.x.x".into())));
    }

    #[test]
    fn the_work_is_bounded() {
        assert_eq!(outside(&format!("#.a{}", ".*".repeat(40)), &["#".into()], &[]), Err(TooComplex));
    }

    proptest! {
        #![proptest_config(seeded(400))]

        #[test]
        fn inclusion_agrees_with_enumeration(
            pattern in dotted(&["a", "b", "", "*", "#"], 3),
            allowed in prop::collection::vec(dotted(&["a", "b", "", "*", "#", "#"], 3), 0..4),
            except in prop::collection::vec(dotted(&["a", "b", "*", "#"], 3), 0..2),
        ) {
            let any = |patterns: &[String], key: &str| patterns.iter().any(|pattern| naive_match(pattern, key));
            let is_outside = |key: &str| naive_match(&pattern, key) && (!any(&allowed, key) || any(&except, key));
            match outside(&pattern, &allowed, &except).unwrap() {
                Some(witness) => prop_assert!(is_outside(&witness), "{witness}"),
                None => {
                    let key = |(length, number): (u32, usize)| {
                        (0..length).map(|place| ["a", "b", "", "x"][number >> (2 * place) & 3]).collect::<Vec<_>>().join(".")
                    };
                    let mut keys = (0..=6).flat_map(|length| (0..1 << (2 * length)).map(move |number| (length, number))).map(key);
                    prop_assert_eq!(keys.find(|key| is_outside(key)), None);
                }
            }
        }
    }
}
