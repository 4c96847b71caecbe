//! Compiled, immutable indexes that answer "which bindings match?".

mod headers;
mod inclusion;
mod trie;

pub use headers::{Condition, HeaderIndex};
pub use inclusion::{Search, TooComplex, find_key};
pub use trie::Trie;

/// Working memory for matching. One can serve any number of indexes in turn.
#[derive(Debug, Default)]
pub struct Scratch {
    trie: trie::Walk,
    headers: headers::Scratch,
}
