//! What the targets in `fuzz/` run. Each `check` panics when a property fails, and says how far its input got.

pub mod batch;
pub mod frames;
pub mod tables;
#[cfg(test)]
mod tests;

use serde_json::Value as Json;

pub use crate::simulator::check as connection;

/// Cuts `bytes` into pieces of changing length. The cuts follow from the bytes, so seeds need no preamble.
fn pieces(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let salt = bytes.len();
    std::iter::from_fn(move || {
        let len = 1 + (usize::from(*bytes.first()?) + salt) % 23;
        bytes.split_off(..len.min(bytes.len()))
    })
}

/// `serde_json`'s own tree, as an oracle. `None` also where it would take a name for a marker of its own.
fn json_tree(text: &[u8]) -> Option<Json> {
    serde_json::from_slice(text).ok().filter(|_| memchr::memmem::find(text, b"serde_json").is_none())
}

fn written(write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    write(&mut out);
    out
}
