//! Compiled, immutable indexes that answer "which patterns match?".

mod trie;

pub use trie::{Scratch, Trie};
