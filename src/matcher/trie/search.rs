//! Walking a trie one word at a time, for searches that try every word that could come next.

use smallvec::SmallVec;

use super::{Node, NodeId, ROOT, Trie, Values, WildId};
use crate::key::{self, split::Word};

/// Where a walk stands after some words, to be taken up again with any word.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Position {
    plain: SmallVec<[NodeId; 4]>,
    /// The `#` nodes reached so far. Each absorbs any word, so it stays for the rest of the key.
    absorbing: SmallVec<[WildId; 4]>,
    /// What matches whatever follows.
    accepted: SmallVec<[Values; 4]>,
}

/// The tables that only searches need, built for the first search.
#[derive(Debug)]
pub(super) struct SearchTables {
    nodes: Vec<Node>,
    /// By node: the word and the child of each literal edge, in the order of the words.
    branches: Vec<Vec<(u32, NodeId)>>,
    /// The places of all words, in their order.
    alphabet: Vec<u32>,
}

impl Position {
    pub fn is_dead(&self) -> bool {
        self.plain.is_empty() && self.absorbing.is_empty() && self.accepted.is_empty()
    }

    fn enter(&mut self, node: &Node) {
        self.plain.push(node.id);
        self.absorbing.extend(Some(node.many).filter(|&many| many != ROOT));
        self.accepted.extend(Some(node.rest).filter(|rest| rest.is_some()));
    }

    /// In one order and without repeats, so that equal positions compare equal.
    fn tidied(mut self) -> Self {
        self.plain.sort_unstable();
        self.absorbing.sort_unstable();
        self.absorbing.dedup();
        self.accepted.sort_unstable();
        self.accepted.dedup();
        self
    }
}

impl Trie {
    fn text(&self, word: u32) -> &[u8] {
        &self.words[word as usize].text
    }

    fn search_tables(&self) -> &SearchTables {
        self.search_tables.get_or_init(|| {
            let mut nodes: Vec<_> =
                self.edges.iter().map(|edge| edge.to).chain(self.wild.iter().copied()).collect();
            nodes.sort_unstable_by_key(|node| node.id);
            let mut branches = vec![Vec::new(); nodes.len()];
            self.edges.iter().for_each(|edge| branches[edge.from as usize].push((edge.word, edge.to.id)));
            branches
                .iter_mut()
                .for_each(|branches| branches.sort_unstable_by_key(|branch| self.text(branch.0)));
            let mut alphabet: Vec<_> = (0..self.words.len() as u32).collect();
            alphabet.sort_unstable_by_key(|&word| self.text(word));
            Box::new(SearchTables { nodes, branches, alphabet })
        })
    }

    fn plain_nodes(&self, position: &Position) -> impl Iterator<Item = &Node> {
        position.plain.iter().map(|&id| &self.search_tables().nodes[id as usize])
    }

    /// The words that have a literal edge from here.
    pub(in crate::matcher) fn words_at<'a>(&'a self, position: &Position) -> impl Iterator<Item = &'a [u8]> {
        let absorbing = position.absorbing.iter().map(|&id| self.wild[id as usize].id);
        let nodes = position.plain.iter().copied().chain(absorbing);
        nodes.flat_map(|id| &self.search_tables().branches[id as usize]).map(|branch| self.text(branch.0))
    }

    /// Whether any other word leads on too.
    pub(in crate::matcher) fn is_open_at(&self, position: &Position) -> bool {
        !(position.absorbing.is_empty() && position.accepted.is_empty())
            || self.plain_nodes(position).any(|node| node.one != ROOT)
    }

    pub(in crate::matcher) fn has_word(&self, text: &[u8]) -> bool {
        self.search_tables().alphabet.binary_search_by_key(&text, |&word| self.text(word)).is_ok()
    }

    /// A key that one of the patterns matches, with `x` for each wildcard.
    pub fn example(&self) -> Option<Vec<u8>> {
        let (mut at, mut words) = (&self.wild[ROOT as usize], Vec::<&[u8]>::new());
        while !at.here.is_some() {
            if at.rest.is_some() {
                words.push(b"x");
                break;
            }
            let wildcard = [at.one, at.many].into_iter().find(|&child| child != ROOT);
            let literal = || {
                let &(word, child) = self.search_tables().branches[at.id as usize].first()?;
                Some((self.text(word), &self.search_tables().nodes[child as usize]))
            };
            let (word, child) =
                wildcard.map(|child| (&b"x"[..], &self.wild[child as usize])).or_else(literal)?;
            words.push(word);
            at = child;
        }
        Some(words.join(&b'.'))
    }

    /// How many of the key's first words some pattern can start with.
    pub fn words_followed(&self, key: &[u8]) -> usize {
        let mut position = self.start();
        let is_followed = |word: &&[u8]| {
            position = self.advance(&position, word);
            !position.is_dead()
        };
        key::words(key).take_while(is_followed).count()
    }

    pub(in crate::matcher) fn start(&self) -> Position {
        let mut position = Position::default();
        position.enter(&self.wild[ROOT as usize]);
        position
    }

    pub(in crate::matcher) fn advance(&self, from: &Position, text: &[u8]) -> Position {
        let (absorbing, accepted) = (from.absorbing.clone(), from.accepted.clone());
        let (mut next, word) = (Position { plain: SmallVec::new(), absorbing, accepted }, Word::whole(text));
        for node in self.plain_nodes(from).chain(from.absorbing.iter().map(|&id| &self.wild[id as usize])) {
            let children = self.wild_node(node.one).into_iter().chain(self.child(node, &word, || text));
            children.for_each(|child| next.enter(child));
        }
        next.tidied()
    }

    pub(in crate::matcher) fn accepts(&self, position: &Position) -> bool {
        !position.accepted.is_empty() || self.plain_nodes(position).any(|node| node.here.is_some())
    }
}
