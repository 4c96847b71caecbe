//! Questions about all the keys that patterns can match.
//!
//! Only the words that the patterns name, and one that they do not, can make a difference. So the tries
//! are run side by side over those words, breadth first, until no new combination of states turns up.

use std::collections::VecDeque;

use super::trie::{Position, Walk};
use super::{Scratch, Trie};

/// How many steps of one trie over one word a search may take. Inner `#` can multiply the states.
const MAX_STEPS: usize = 50_000;

#[derive(Debug, PartialEq, Eq)]
pub struct TooComplex;

/// A shortest key that matches `domain` and for which `is_wanted` holds. That is told which of `others` match.
pub fn find_key(
    domain: &Trie,
    others: &[&Trie],
    is_wanted: impl Fn(&[bool]) -> bool,
    scratch: &mut Scratch,
) -> Result<Option<Vec<u8>>, TooComplex> {
    let tries: Vec<_> = std::iter::once(domain).chain(others.iter().copied()).collect();
    let mut alphabet: Vec<_> = tries.iter().flat_map(|trie| trie.words()).collect();
    alphabet.sort_unstable();
    alphabet.dedup();
    let unnamed = (0..).map(|n| if n == 0 { "x".into() } else { format!("x{n}") });
    let unnamed = unnamed
        .into_iter()
        .find(|word: &String| alphabet.binary_search(&word.as_bytes()).is_err())
        .unwrap_or_default();
    alphabet.insert(0, unnamed.as_bytes());

    let walk: &mut Walk = &mut scratch.trie;
    let start: Vec<Position> = tries.iter().map(|trie| trie.start(walk)).collect();
    let mut seen = std::collections::HashSet::from([start.clone()]);
    let (mut queue, mut steps) = (VecDeque::from([(start, Vec::<&[u8]>::new())]), 0);
    while let Some((positions, words)) = queue.pop_front() {
        let matched: Vec<_> =
            tries.iter().zip(&positions).map(|(trie, position)| trie.accepts(position)).collect();
        if is_key(&words) && matched[0] && is_wanted(&matched[1..]) {
            return Ok(Some(words.join(&b'.')));
        }
        for word in &alphabet {
            let in_domain = domain.advance(&positions[0], word, walk);
            steps += if in_domain.is_dead() { 1 } else { tries.len() };
            if steps > MAX_STEPS {
                return Err(TooComplex);
            }
            if !in_domain.is_dead() {
                let rest = others
                    .iter()
                    .zip(&positions[1..])
                    .map(|(trie, position)| trie.advance(position, word, walk));
                let (next, words) = (
                    std::iter::once(in_domain).chain(rest).collect::<Vec<_>>(),
                    [&words[..], &[word]].concat(),
                );
                if !is_key(&words) || seen.insert(next.clone()) {
                    queue.push_back((next, words));
                }
            }
        }
    }
    Ok(None)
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
        let found = find_key(
            &trie(&[pattern]),
            &[&trie(allowed), &trie(except)],
            is_outside,
            &mut Scratch::default(),
        )?;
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
