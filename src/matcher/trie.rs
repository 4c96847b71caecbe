//! Topic patterns as a trie over words.
//!
//! A match goes depth first, and tries no node twice at the same word, so it costs at most words times
//! nodes. The trie is not determinized: inner `#` would multiply its states.
//!
//! A large trie's time goes to cache misses. So an edge holds the node that it leads to, and a node holds
//! its value and that of a final `#`.

mod build;
mod search;

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::OnceLock;

use hashbrown::HashTable;

use super::Scratch;
use crate::key::split::{Spelling, Split, Word};

pub(super) use search::Position;

type NodeId = u32;
/// A place in [`Trie::wild`].
type WildId = u32;

/// No wildcard leads to the root, so its place also means "no such child".
const ROOT: WildId = 0;

#[derive(Debug, Clone, Copy, Default)]
struct Node {
    id: NodeId,
    /// Which words may have an edge here, by five bits of their hash. It spares most failing lookups.
    word_filter: u32,
    one: WildId,
    /// The child for a `#` that is not the pattern's last word.
    many: WildId,
    /// The values of the patterns that end here.
    here: Values,
    /// The values of the patterns that end here with a `#`.
    rest: Values,
}

/// 0 for none. If the lowest bit is set, the others are the one value; if not, a place in [`Trie::lists`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Values(u32);

/// Aligned so that it lies in one cache line.
#[derive(Debug)]
#[repr(align(32))]
struct Edge {
    from: NodeId,
    /// A place in [`Trie::words`].
    word: u32,
    to: Node,
}

#[derive(Debug)]
pub struct Trie {
    words: Vec<Spelling>,
    edges: HashTable<Edge>,
    /// The root, and the nodes that a wildcard leads to.
    wild: Vec<Node>,
    /// Lists of values, each preceded by its length.
    lists: Vec<u32>,
    search_tables: OnceLock<Box<search::SearchTables>>,
}

/// Working memory for a match.
#[derive(Debug, Default)]
pub struct Walk {
    /// By wild node, for a `#` behind another: before how many of the key's last words it has been tried.
    tried: Vec<u32>,
    /// Where `tried` is not zero.
    marked: Vec<WildId>,
    accepted: Vec<Values>,
}

/// One key on its way down a trie.
struct Descent<'a, const WANTS_ALL: bool> {
    trie: &'a Trie,
    key: &'a Split,
    walk: &'a mut Walk,
}

impl Trie {
    /// The value of every pattern that `key` matches. Patterns that share a value may repeat it.
    pub fn matches<'a>(
        &'a self,
        key: &[u8],
        scratch: &'a mut Scratch,
    ) -> impl Iterator<Item = u32> + use<'a> {
        let Scratch { key: split, walk, found, .. } = scratch;
        split.load(key);
        found.clear();
        self.visit_matches(split, walk, |value| found.push(value));
        found.iter().copied()
    }

    pub fn is_match(&self, key: &[u8], scratch: &mut Scratch) -> bool {
        scratch.key.load(key);
        self.takes(&scratch.key, &mut scratch.walk)
    }

    /// [`Trie::matches`], for a key that is split already.
    #[inline]
    pub fn visit_matches(&self, key: &Split, walk: &mut Walk, mut visit: impl FnMut(u32)) {
        walk.accepted.clear();
        let _never_breaks = Descent::<true> { trie: self, key, walk }.run();
        // A node behind a `#` can be reached at more than one word.
        if walk.accepted.len() > 1 {
            walk.accepted.sort_unstable();
            walk.accepted.dedup();
        }
        for &Values(values) in &walk.accepted {
            let place = (values >> 1) as usize;
            match values & 1 {
                1 => visit(values >> 1),
                _ => {
                    self.lists[place + 1..][..self.lists[place] as usize].iter().copied().for_each(&mut visit)
                }
            }
        }
    }

    /// [`Trie::is_match`], for a key that is split already.
    #[inline]
    pub fn takes(&self, key: &Split, walk: &mut Walk) -> bool {
        Descent::<false> { trie: self, key, walk }.run().is_break()
    }

    /// Where the literal edge for `word` leads.
    #[inline(always)]
    fn child<'t>(&self, from: &Node, word: &Word, text: impl Fn() -> &'t [u8]) -> Option<&Node> {
        if from.word_filter & filter_bit(word.hash) == 0 {
            return None;
        }
        let mut candidates = self.edges.iter_hash(edge_hash(from.id, word.hash));
        let edge =
            candidates.find(|edge| edge.from == from.id && self.words[edge.word as usize].is(word, &text));
        edge.map(|edge| &edge.to)
    }

    #[inline(always)]
    fn wild_node(&self, id: WildId) -> Option<&Node> {
        (id != ROOT).then(|| &self.wild[id as usize])
    }
}

/// Breaks at the first match, if the caller needs only one.
impl<'a, const WANTS_ALL: bool> Descent<'a, WANTS_ALL> {
    #[inline(always)]
    fn run(mut self) -> ControlFlow<()> {
        let flow = self.descend(&self.trie.wild[ROOT as usize], self.key.words(), false);
        while let Some(id) = self.walk.marked.pop() {
            self.walk.tried[id as usize] = 0;
        }
        flow
    }

    fn descend(
        &mut self,
        mut node: &'a Node,
        mut words: &'a [Word],
        is_behind_many: bool,
    ) -> ControlFlow<()> {
        let (trie, key) = (self.trie, self.key);
        loop {
            self.accept(node.rest)?;
            let [word, rest @ ..] = words else { return self.accept(node.here) };
            if node.many != ROOT {
                self.absorb(node.many, words, is_behind_many)?;
            }
            node = match (trie.child(node, word, || key.text(word)), trie.wild_node(node.one)) {
                (None, None) => return Continue(()),
                (Some(only), None) | (None, Some(only)) => only,
                (Some(literal), Some(one)) => {
                    self.descend(one, rest, is_behind_many)?;
                    literal
                }
            };
            words = rest;
        }
    }

    /// Lets a `#` take none of `words`, then one, and so on.
    #[inline(never)]
    fn absorb(&mut self, id: WildId, mut words: &'a [Word], is_behind_many: bool) -> ControlFlow<()> {
        let (trie, key) = (self.trie, self.key);
        let node = &trie.wild[id as usize];
        let tried = if is_behind_many { self.walk.mark(id, words.len()) } else { 0 };
        while words.len() > tried
            && let [word, rest @ ..] = words
        {
            if let Some(one) = trie.wild_node(node.one) {
                self.descend(one, rest, true)?;
            }
            if let Some(literal) = trie.child(node, word, || key.text(word)) {
                self.descend(literal, rest, true)?;
            }
            words = rest;
        }
        Continue(())
    }

    #[inline(always)]
    fn accept(&mut self, values: Values) -> ControlFlow<()> {
        match values.is_some() {
            true if WANTS_ALL => self.walk.accepted.push(values),
            true => return Break(()),
            false => {}
        }
        Continue(())
    }
}

impl Walk {
    /// Gives what [`Walk::tried`] held.
    #[inline(never)]
    fn mark(&mut self, id: WildId, words: usize) -> usize {
        if self.tried.len() <= id as usize {
            self.tried.resize(id as usize + 1, 0);
        }
        let before = self.tried[id as usize];
        self.tried[id as usize] = before.max(words as u32);
        self.marked.extend((before == 0).then_some(id));
        before as usize
    }
}

#[inline]
fn filter_bit(word_hash: u64) -> u32 {
    1 << ((word_hash >> 32) % 32)
}

#[inline]
fn edge_hash(from: NodeId, word_hash: u64) -> u64 {
    word_hash ^ u64::from(from).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

impl Values {
    #[inline]
    fn is_some(self) -> bool {
        self.0 != 0
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{dotted, naive_match, seeded};

    fn matched(patterns: &[impl AsRef<[u8]>], key: &str, scratch: &mut Scratch) -> Vec<u32> {
        let mut found: Vec<_> =
            Trie::new(patterns.iter().zip(0..)).matches(key.as_bytes(), scratch).collect();
        found.sort_unstable();
        found
    }

    #[test]
    fn words_are_counted_as_rabbitmq_counts_them() {
        let patterns = ["", "#", "#.#", "*", "*.*", "#.*", "*.#.*", "a*"];
        let scratch = &mut Scratch::default();
        assert_eq!(matched(&patterns, "", scratch), [0, 1, 2]);
        assert_eq!(matched(&patterns, ".", scratch), [1, 2, 4, 5, 6]);
        assert_eq!(matched(&patterns, "ab", scratch), [1, 2, 3, 5]);
        assert_eq!(matched(&patterns, "a*", scratch), [1, 2, 3, 5, 7]);
    }

    /// Plain backtracking would take some 10^20 steps.
    #[test]
    fn many_hashes_do_not_multiply_the_work() {
        let patterns = ["b", "a"].map(|last| "#.a.".repeat(16) + last);
        assert_eq!(matched(&patterns, &["a"; 127].join("."), &mut Scratch::default()), [1]);
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn the_trie_agrees_with_naive_matching(
            patterns in prop::collection::vec(dotted(&["a", "b", "c", "", "*", "#"], 5), 0..24),
            keys in prop::collection::vec(dotted(&["a", "b", "c", "d", "", "*", "#"], 6), 8),
        ) {
            let scratch = &mut Scratch::default();
            for key in keys {
                let expected: Vec<u32> =
                    (0..).zip(&patterns).filter(|(_, pattern)| naive_match(pattern, &key)).map(|p| p.0).collect();
                prop_assert_eq!(matched(&patterns, &key, scratch), expected);
            }
        }
    }
}
