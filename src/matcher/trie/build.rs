//! From patterns to a [`Trie`].

use std::sync::OnceLock;

use foldhash::HashMap;
use hashbrown::HashTable;
use smallvec::SmallVec;

use super::{Edge, Node, NodeId, ROOT, Trie, Values, WildId, edge_hash, filter_bit};
use crate::key::split::{Spelling, Word};
use crate::key::{self, Part};

/// A node, and whether the pattern ends there with a `#`.
type End = (NodeId, bool);

struct Builder {
    /// Each with its place in `spellings`, and its hash.
    words: HashMap<SmallVec<[u8; 16]>, (u32, u64)>,
    spellings: Vec<Spelling>,
    edges: HashMap<(NodeId, u32), NodeId>,
    nodes: Vec<Node>,
    wild: Vec<NodeId>,
}

impl Trie {
    /// Values must be below 2^31.
    pub fn new<P: AsRef<[u8]>>(patterns: impl IntoIterator<Item = (P, u32)>) -> Self {
        Builder::run(patterns, |builder, pattern| builder.insert(key::parts(pattern)))
    }

    /// With `*` and `#` as ordinary words.
    pub fn of_literals<P: AsRef<[u8]>>(keys: impl IntoIterator<Item = (P, u32)>) -> Self {
        Builder::run(keys, |builder, key| builder.insert(key::words(key).map(Part::Literal)))
    }
}

impl Builder {
    fn run<P: AsRef<[u8]>>(
        patterns: impl IntoIterator<Item = (P, u32)>,
        insert: fn(&mut Self, &[u8]) -> End,
    ) -> Trie {
        let mut builder = Self {
            words: HashMap::default(),
            spellings: Vec::new(),
            edges: HashMap::default(),
            nodes: vec![Node::default()],
            wild: vec![0],
        };
        let ends = patterns
            .into_iter()
            .map(|(pattern, value)| (insert(&mut builder, pattern.as_ref()), value))
            .collect();
        builder.finish(ends)
    }

    fn insert<'p>(&mut self, parts: impl Iterator<Item = Part<'p>>) -> End {
        let (mut at, mut is_after_many) = (0, false);
        for part in parts {
            if part != Part::Many && is_after_many {
                at = self.wild_child(at, |node| &mut node.many);
            }
            is_after_many = part == Part::Many;
            match part {
                Part::Many => {}
                Part::One => at = self.wild_child(at, |node| &mut node.one),
                Part::Literal(word) => at = self.literal_child(at, word),
            }
        }
        (at, is_after_many)
    }

    fn wild_child(&mut self, parent: NodeId, place: fn(&mut Node) -> &mut WildId) -> NodeId {
        if *place(&mut self.nodes[parent as usize]) == ROOT {
            *place(&mut self.nodes[parent as usize]) = self.wild.len() as WildId;
            self.wild.push(add_node(&mut self.nodes));
        }
        self.wild[*place(&mut self.nodes[parent as usize]) as usize]
    }

    fn literal_child(&mut self, parent: NodeId, text: &[u8]) -> NodeId {
        let (word, hash) = *self.words.entry(text.into()).or_insert_with(|| {
            self.spellings.push(Spelling::new(text));
            (self.spellings.len() as u32 - 1, Word::whole(text).hash)
        });
        self.nodes[parent as usize].word_filter |= filter_bit(hash);
        *self.edges.entry((parent, word)).or_insert_with(|| add_node(&mut self.nodes))
    }

    fn finish(self, mut ends: Vec<(End, u32)>) -> Trie {
        let Self { words, mut spellings, edges, mut nodes, wild } = self;
        ends.sort_unstable();
        ends.dedup();
        let mut lists = Vec::new();
        for group in ends.chunk_by(|a, b| a.0 == b.0) {
            let ((id, is_rest), first) = group[0];
            let values = if group.len() == 1 {
                first << 1 | 1
            } else {
                // Place 0 would read as no values.
                lists.resize(lists.len().max(1), 0);
                let place = lists.len() as u32;
                lists.push(group.len() as u32);
                lists.extend(group.iter().map(|end| end.1));
                place << 1
            };
            let node = &mut nodes[id as usize];
            *if is_rest { &mut node.rest } else { &mut node.here } = Values(values);
        }
        let mut hashes = vec![0; spellings.len()];
        words.into_values().for_each(|(word, hash)| hashes[word as usize] = hash);
        let hash = |edge: &Edge| edge_hash(edge.from, hashes[edge.word as usize]);
        let mut table = HashTable::with_capacity(edges.len());
        for ((from, word), to) in edges {
            let edge = Edge { from, word, to: nodes[to as usize] };
            table.insert_unique(hash(&edge), edge, hash);
        }
        spellings.shrink_to_fit();
        let wild = wild.into_iter().map(|id| nodes[id as usize]).collect();
        Trie { words: spellings, edges: table, wild, lists, search_tables: OnceLock::new() }
    }
}

fn add_node(nodes: &mut Vec<Node>) -> NodeId {
    let id = nodes.len() as NodeId;
    nodes.push(Node { id, ..Node::default() });
    id
}
