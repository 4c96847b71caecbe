//! Folding the positions of a key that keep taking new values, such as a customer's name.

use std::collections::HashMap;
use std::sync::Arc;

use arc_swap::{ArcSwap, Cache};

use super::labels::Labels;
use crate::key::{self, KeyBuf};

const PLACEHOLDER: &str = "{any}";
/// A position with more values than this is taken to hold ids or names, and is folded.
const MOST_VALUES: usize = 100;
const MOST_FOLDED: usize = 40;
const MOST_WATCHED: usize = 4096;
/// A word with at least this share of a position's publishes stays as it is.
const KEPT_SHARE: f64 = 0.05;

/// An exchange, and the words of a shape before the position. The first word is never folded: it is the prefix.
type Place = Labels;

/// By exchange, and then by the words before it: each folded position with the words that are frequent enough to keep.
type Folded = foldhash::HashMap<KeyBuf, foldhash::HashMap<KeyBuf, Vec<KeyBuf>>>;
pub(super) type FoldedView = Cache<Arc<ArcSwap<Folded>>, Arc<Folded>>;

#[derive(Default)]
pub struct Positions {
    pub(super) folded: Arc<ArcSwap<Folded>>,
}

/// What the background thread has seen at the positions that are not folded.
#[derive(Default)]
pub struct Learner {
    /// The most publishes that each word has been seen with.
    watched: HashMap<Place, HashMap<KeyBuf, u64>>,
}

/// `exchange` is as a label shows it.
pub(super) fn apply(folded: &Folded, exchange: &[u8], shape: &mut Vec<u8>) {
    let Some(places) = folded.get(exchange) else { return };
    let dot_from = |shape: &[u8], at: usize| memchr::memchr(b'.', &shape[at..]).map(|found| at + found);
    let mut next_dot = dot_from(shape, 0);
    while let Some(dot) = next_dot {
        next_dot = dot_from(shape, dot + 1);
        let word = dot + 1..next_dot.unwrap_or(shape.len());
        if places
            .get(&shape[..dot])
            .is_some_and(|kept| !kept.iter().any(|kept| **kept == shape[word.clone()]))
        {
            shape.splice(word, PLACEHOLDER.bytes());
            next_dot = next_dot.map(|_| dot + 1 + PLACEHOLDER.len());
        }
    }
}

impl Positions {
    pub(super) fn apply(&self, exchange: &[u8], mut shape: Vec<u8>) -> Vec<u8> {
        apply(&self.folded.load(), exchange, &mut shape);
        shape
    }

    /// The folded positions, each as its exchange and the words before it.
    pub fn list(&self) -> Vec<[String; 2]> {
        let folded = self.folded.load();
        let places =
            folded.iter().flat_map(|(exchange, places)| places.keys().map(move |words| [exchange, words]));
        places.map(|place| place.map(|part| key::text(part))).collect()
    }
}

impl Learner {
    pub fn observe(&mut self, exchange: &[u8], shape: &[u8], publishes: u64) {
        if self.watched.len() >= MOST_WATCHED {
            self.watched.retain(|_, words| words.len() > 3);
        }
        for dot in memchr::memchr_iter(b'.', shape) {
            let place = Labels::new(&[exchange, &shape[..dot]]);
            let word = key::first_word(&shape[dot + 1..]);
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
        let mut folded = Folded::clone(&positions.folded.load());
        let count = |folded: &Folded| folded.values().map(|places| places.len()).sum::<usize>();
        let known = count(&folded);
        for (place, words) in self.watched.extract_if(|_, words| words.len() > MOST_VALUES) {
            let least = words.values().sum::<u64>() as f64 * KEPT_SHARE;
            let kept =
                words.into_iter().filter(|(_, publishes)| *publishes as f64 >= least).map(|(word, _)| word);
            if count(&folded) < MOST_FOLDED {
                let places = folded.entry(place.value(0).into()).or_default();
                places.entry(place.value(1).into()).or_insert_with(|| kept.collect());
            }
        }
        let has_grown = count(&folded) > known;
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
