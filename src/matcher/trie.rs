//! Topic patterns as a trie over interned words.
//!
//! The walk keeps every node that could still match and never backtracks, so a match costs at most
//! words times nodes. The trie is not determinized: inner `#` would multiply its states.

use std::sync::OnceLock;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::Scratch;
use crate::key::{self, Part};

type NodeId = u32;
type WordId = u32;
type Word = SmallVec<[u8; 16]>;

/// Nothing points at the root, so its id also means "no such child".
const ROOT: NodeId = 0;

#[derive(Debug, Clone, Copy, Default)]
struct Node {
    one: NodeId,
    many: NodeId,
    /// Which words may have an edge here, by their id modulo 32. It spares most failing lookups.
    word_filter: u32,
    /// Where this node's values start in `Trie::values`. They end where the next node's start.
    first_value: u32,
}

#[derive(Debug)]
pub struct Trie {
    words: HashMap<Word, WordId>,
    edges: HashMap<(NodeId, WordId), NodeId>,
    /// Ends with a sentinel that only closes the last node's values.
    nodes: Vec<Node>,
    values: Vec<u32>,
    /// By node: its literal edges, in the order of their words. Only searches need them.
    branches: OnceLock<Vec<Vec<(Word, NodeId)>>>,
}

#[derive(Debug, Default)]
pub(super) struct Walk {
    current: Vec<NodeId>,
    next: Vec<NodeId>,
    /// The `#` nodes reached so far. Each absorbs any word, so it stays for the rest of the key.
    absorbing: Vec<NodeId>,
    /// One bit for each node, set for those in `absorbing`.
    is_absorbing: Vec<u64>,
}

/// Where a walk stands after some words, to be taken up again with any word.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Position {
    plain: SmallVec<[NodeId; 4]>,
    absorbing: SmallVec<[NodeId; 4]>,
}

impl Trie {
    pub fn new<P: AsRef<[u8]>>(patterns: impl IntoIterator<Item = (P, u32)>) -> Self {
        Self::build(patterns, |trie, pattern| trie.insert(key::parts(pattern)))
    }

    /// With `*` and `#` as ordinary words.
    pub fn of_literals<P: AsRef<[u8]>>(keys: impl IntoIterator<Item = (P, u32)>) -> Self {
        Self::build(keys, |trie, key| trie.insert(key::words(key).map(Part::Literal)))
    }

    fn build<P: AsRef<[u8]>>(
        patterns: impl IntoIterator<Item = (P, u32)>,
        insert: fn(&mut Self, &[u8]) -> NodeId,
    ) -> Self {
        let (words, edges) = Default::default();
        let mut trie = Self {
            words,
            edges,
            nodes: vec![Node::default()],
            values: Vec::new(),
            branches: OnceLock::new(),
        };
        let mut ends: Vec<_> =
            patterns.into_iter().map(|(p, value)| (insert(&mut trie, p.as_ref()), value)).collect();
        ends.sort_unstable();
        ends.dedup();
        trie.nodes.push(Node::default());
        let mut first_value = 0;
        for (id, node) in (0..).zip(&mut trie.nodes) {
            node.first_value = first_value as u32;
            first_value += ends[first_value..].iter().take_while(|end| end.0 == id).count();
        }
        trie.values = ends.into_iter().map(|end| end.1).collect();
        trie
    }

    fn insert<'p>(&mut self, parts: impl Iterator<Item = Part<'p>>) -> NodeId {
        let (mut at, mut previous) = (ROOT, None);
        for part in parts {
            if previous.replace(part) == Some(Part::Many) && part == Part::Many {
                continue;
            }
            let fresh = self.nodes.len() as NodeId;
            let node = &mut self.nodes[at as usize];
            let child = match part {
                Part::One => &mut node.one,
                Part::Many => &mut node.many,
                Part::Literal(word) => {
                    let unused = self.words.len() as WordId;
                    let word = *self.words.entry(word.into()).or_insert(unused);
                    node.word_filter |= filter_bit(word);
                    self.edges.entry((at, word)).or_insert(ROOT)
                }
            };
            if *child == ROOT {
                *child = fresh;
            }
            at = *child;
            if at == fresh {
                self.nodes.push(Node::default());
            }
        }
        at
    }

    /// The value of every pattern that `key` matches. Patterns that share a value repeat it.
    pub fn matches<'a>(
        &'a self,
        key: &[u8],
        scratch: &'a mut Scratch,
    ) -> impl Iterator<Item = u32> + use<'a> {
        self.words_followed(key, scratch);
        scratch.trie.next.iter().chain(&scratch.trie.absorbing).flat_map(|&id| self.values_of(id)).copied()
    }

    pub fn is_match(&self, key: &[u8], scratch: &mut Scratch) -> bool {
        !self.values.is_empty() && self.matches(key, scratch).next().is_some()
    }

    /// How many of the key's first words some pattern can start with.
    pub fn words_followed(&self, key: &[u8], scratch: &mut Scratch) -> usize {
        let walk = &mut scratch.trie;
        walk.reset(self.nodes.len());
        self.enter(ROOT, walk);
        key::words(key).take_while(|word| self.follow(word, walk)).count()
    }

    fn values_of(&self, id: NodeId) -> &[u32] {
        &self.values
            [self.nodes[id as usize].first_value as usize..self.nodes[id as usize + 1].first_value as usize]
    }

    /// False once no pattern can match, whatever follows.
    #[inline]
    fn follow(&self, word: &[u8], walk: &mut Walk) -> bool {
        std::mem::swap(&mut walk.current, &mut walk.next);
        walk.next.clear();
        let (mut word_id, absorbing) = (None, walk.absorbing.len());
        for index in 0..walk.current.len() {
            self.step(walk.current[index], word, &mut word_id, walk);
        }
        for index in 0..absorbing {
            self.step(walk.absorbing[index], word, &mut word_id, walk);
        }
        !(walk.next.is_empty() && walk.absorbing.is_empty())
    }

    fn branches(&self, id: NodeId) -> &[(Word, NodeId)] {
        &self.branches.get_or_init(|| {
            let words: HashMap<_, _> = self.words.iter().map(|(word, id)| (*id, word)).collect();
            let mut branches = vec![Vec::new(); self.nodes.len()];
            self.edges
                .iter()
                .for_each(|(&(from, word), &to)| branches[from as usize].push((words[&word].clone(), to)));
            branches.iter_mut().for_each(|branches| branches.sort_unstable());
            branches
        })[id as usize]
    }

    /// The words that lead somewhere of their own from here.
    pub(super) fn words_at<'a>(&'a self, position: &Position) -> impl Iterator<Item = &'a [u8]> {
        position
            .plain
            .iter()
            .chain(&position.absorbing)
            .flat_map(|&id| self.branches(id))
            .map(|(word, _)| &word[..])
    }

    /// Whether any other word leads on too.
    pub(super) fn is_open_at(&self, position: &Position) -> bool {
        !position.absorbing.is_empty() || position.plain.iter().any(|&id| self.nodes[id as usize].one != ROOT)
    }

    pub(super) fn has_word(&self, word: &[u8]) -> bool {
        self.words.contains_key(word)
    }

    /// A key that one of the patterns matches, with `x` for each wildcard.
    pub fn example(&self) -> Option<Vec<u8>> {
        let (mut at, mut words) = (ROOT, Vec::<&[u8]>::new());
        while self.values_of(at).is_empty() {
            let Node { one, many, .. } = self.nodes[at as usize];
            let wildcard =
                [one, many].into_iter().find(|&child| child != ROOT).map(|child| (&b"x"[..], child));
            let (word, child) =
                wildcard.or_else(|| self.branches(at).first().map(|(word, child)| (&word[..], *child)))?;
            words.push(word);
            at = child;
        }
        Some(words.join(&b'.'))
    }

    pub(super) fn start(&self, walk: &mut Walk) -> Position {
        walk.reset(self.nodes.len());
        self.enter(ROOT, walk);
        walk.position()
    }

    pub(super) fn advance(&self, from: &Position, word: &[u8], walk: &mut Walk) -> Position {
        walk.reset(self.nodes.len());
        walk.next.extend(&from.plain);
        from.absorbing.iter().for_each(|&id| walk.absorb(id));
        self.follow(word, walk);
        walk.position()
    }

    pub(super) fn accepts(&self, position: &Position) -> bool {
        position.plain.iter().chain(&position.absorbing).any(|&id| !self.values_of(id).is_empty())
    }

    /// `word_id` is looked up when the first node with literal edges needs it.
    #[inline]
    fn step(&self, from: NodeId, word: &[u8], word_id: &mut Option<Option<WordId>>, walk: &mut Walk) {
        let node = self.nodes[from as usize];
        if node.one != ROOT {
            self.enter(node.one, walk);
        }
        if node.word_filter != 0
            && let Some(word) = *word_id.get_or_insert_with(|| self.words.get(word).copied())
            && node.word_filter & filter_bit(word) != 0
            && let Some(&child) = self.edges.get(&(from, word))
        {
            self.enter(child, walk);
        }
    }

    /// A node has one parent, so only `#` nodes can be entered twice.
    #[inline]
    fn enter(&self, id: NodeId, walk: &mut Walk) {
        walk.next.push(id);
        let many = self.nodes[id as usize].many;
        if many != ROOT {
            walk.absorb(many);
        }
    }
}

fn filter_bit(word: WordId) -> u32 {
    1 << (word % 32)
}

impl Position {
    pub fn is_dead(&self) -> bool {
        self.plain.is_empty() && self.absorbing.is_empty()
    }
}

impl Walk {
    #[inline]
    fn absorb(&mut self, id: NodeId) {
        let (bits, bit) = (&mut self.is_absorbing[id as usize / 64], 1 << (id % 64));
        if *bits & bit == 0 {
            *bits |= bit;
            self.absorbing.push(id);
        }
    }

    fn position(&mut self) -> Position {
        self.next.sort_unstable();
        self.absorbing.sort_unstable();
        Position { plain: self.next[..].into(), absorbing: self.absorbing[..].into() }
    }

    fn reset(&mut self, nodes: usize) {
        self.next.clear();
        for id in self.absorbing.drain(..) {
            self.is_absorbing[id as usize / 64] = 0;
        }
        if self.is_absorbing.len() <= nodes / 64 {
            self.is_absorbing.resize(nodes / 64 + 1, 0);
        }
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

    #[test]
    fn many_hashes_keep_few_nodes_alive() {
        let scratch = &mut Scratch::default();
        assert_eq!(matched(&["#.a.#.a.#.a.#.a.#.b"], &["a"; 127].join("."), scratch), [0u32; 0]);
        assert_eq!((scratch.trie.absorbing.len(), scratch.trie.next.len()), (5, 4));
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
