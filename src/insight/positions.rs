//! Folding the positions of a key that keep taking new values, such as a customer's name.

use std::collections::HashMap;
use std::sync::Arc;

use arc_swap::ArcSwap;

use super::labels::Labels;
use crate::key::{self, KeyBuf};

const PLACEHOLDER: &str = "{any}";
/// A position with more values than this is not a vocabulary.
const MOST_VALUES: usize = 100;
const MOST_FOLDED: usize = 40;
const MOST_WATCHED: usize = 4096;
/// A word with at least this share of a position's publishes stays as it is.
const KEPT_SHARE: f64 = 0.05;

/// An exchange, and the words of a shape before the position. The first word is never folded: it is the prefix.
type Place = Labels;

#[derive(Default)]
pub struct Positions {
    /// Each with the words that are frequent enough to keep.
    folded: ArcSwap<foldhash::HashMap<Place, Vec<KeyBuf>>>,
}

/// What the background thread has seen at the positions that are not folded.
#[derive(Default)]
pub struct Learner {
    /// The most publishes that each word has been seen with.
    watched: HashMap<Place, HashMap<KeyBuf, u64>>,
}

impl Positions {
    pub fn apply(&self, exchange: &[u8], shape: KeyBuf) -> KeyBuf {
        let places = self.folded.load();
        if places.is_empty() {
            return shape;
        }
        let (mut place, mut folded) = (Labels::new(&[exchange]), KeyBuf::from_slice(key::first_word(&shape)));
        for word in key::words(&shape).skip(1) {
            let is_kept = place.with(&folded, |place| {
                places.get(place).is_none_or(|kept| kept.iter().any(|kept| **kept == *word))
            });
            folded.push(b'.');
            folded.extend_from_slice(if is_kept { word } else { PLACEHOLDER.as_bytes() });
        }
        folded
    }

    /// Each as its exchange and the words before it.
    pub fn list(&self) -> Vec<[String; 2]> {
        self.folded.load().keys().map(Labels::array).collect()
    }
}

impl Learner {
    pub fn observe(&mut self, exchange: &[u8], shape: &[u8], publishes: u64) {
        if self.watched.len() >= MOST_WATCHED {
            self.watched.retain(|_, words| words.len() > 3);
        }
        for dot in memchr::memchr_iter(b'.', shape) {
            let (place, word) = (Labels::new(&[exchange, &shape[..dot]]), key::first_word(&shape[dot + 1..]));
            if self.watched.len() < MOST_WATCHED || self.watched.contains_key(&place) {
                let words = self.watched.entry(place).or_default();
                if words.len() <= MOST_VALUES || words.contains_key(word) {
                    words
                        .entry(word.into())
                        .and_modify(|most| *most = publishes.max(*most))
                        .or_insert(publishes);
                }
            }
        }
    }

    /// Folds the positions that have had too many values. True if there was a new one.
    pub fn conclude(&mut self, positions: &Positions) -> bool {
        let known = positions.folded.load_full();
        let mut folded = foldhash::HashMap::clone(&known);
        for (place, words) in self.watched.extract_if(|_, words| words.len() > MOST_VALUES) {
            let least = words.values().sum::<u64>() as f64 * KEPT_SHARE;
            let kept =
                words.into_iter().filter(|(_, publishes)| *publishes as f64 >= least).map(|(word, _)| word);
            if folded.len() < MOST_FOLDED {
                folded.entry(place).or_insert_with(|| kept.collect());
            }
        }
        let has_grown = folded.len() > known.len();
        if has_grown {
            positions.folded.store(Arc::new(folded));
        }
        has_grown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_with_ever_new_values_is_folded_and_its_frequent_words_stay() {
        let (positions, mut learner) = (Positions::default(), Learner::default());
        learner.observe(b"e", b"orders.all.paid", 500);
        for n in 0..200 {
            learner.observe(b"e", format!("orders.name-{n}.paid").as_bytes(), 1);
            learner.observe(b"e", format!("regions.name-{}.up", n % 30).as_bytes(), 1);
        }
        assert!(learner.conclude(&positions) && !learner.conclude(&positions));
        let fold = |shape: &str| key::text(&positions.apply(b"e", shape.as_bytes().into()));
        assert_eq!(
            ["orders.zoe.paid", "orders.all.paid", "regions.zoe.up"].map(fold),
            ["orders.{any}.paid", "orders.all.paid", "regions.zoe.up"]
        );
        assert_eq!(positions.list(), [["e", "orders"]]);
    }
}
