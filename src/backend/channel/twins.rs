//! Telling apart the publishes of one transaction that share a fingerprint.
//!
//! Their returns all wait for the commit, so no fence can go between them. What is left to go by is their other headers,
//! and the size of their bodies.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use foldhash::{HashMap, HashSet};

use super::fingerprint::{Fingerprint, HASHER, Origin, Watch};
use crate::wire::content::{BCC, ContentHeader};
use crate::wire::table::Table;

#[derive(Debug, Default)]
pub struct Twins {
    by_fingerprint: HashMap<u64, Group>,
    /// By fingerprint and by the headers that a return shows, each with its tags.
    by_headers: HashMap<(u64, u64), (Group, VecDeque<u64>)>,
    /// The hashes of all their headers' names. Any other header in a return is one that the broker has added.
    names: HashSet<u64>,
}

/// Each part is `None` once two of the group's publishes differ in it.
#[derive(Debug, Clone, Copy)]
struct Group {
    origin: Option<Origin>,
    headers: Option<u64>,
}

/// Which of the deliveries with a return's fingerprint the return is for.
pub enum Twin {
    First,
    Tag(u64),
    Unclear,
}

impl Group {
    fn join(&mut self, other: Self) {
        self.origin.take_if(|origin| Some(*origin) != other.origin);
        self.headers.take_if(|headers| Some(*headers) != other.headers);
    }

    /// With the same headers they share their fate, and come back in order. With one origin, any of them will do.
    fn is_first_right(self) -> bool {
        self.origin.is_some() || self.headers.is_some()
    }
}

impl Twins {
    pub fn insert(&mut self, tag: u64, Watch { fingerprint, origin }: Watch, header: &[u8]) {
        let headers = headers_of(header);
        self.names.extend(headers.entries().map(|(name, _)| HASHER.hash_one(name)));
        let origin = Some(origin).filter(|origin| *origin != Origin::ONE_OF_SEVERAL);
        let (alone, shown) =
            (Group { origin, headers: Some(HASHER.hash_one(headers.0)) }, self.hash_shown(header));
        self.by_fingerprint.entry(fingerprint.hash).or_insert(alone).join(alone);
        let (group, tags) =
            self.by_headers.entry((fingerprint.hash, shown)).or_insert((alone, VecDeque::new()));
        group.join(alone);
        tags.push_back(tag);
    }

    /// For a return with this fingerprint and header. The broker is past `last_returned`.
    pub fn identify(&mut self, returned: Fingerprint, header: &[u8], last_returned: u64) -> Twin {
        if self.by_fingerprint.get(&returned.hash).is_none_or(|group| group.is_first_right()) {
            return Twin::First;
        }
        match self.by_headers.get_mut(&(returned.hash, self.hash_shown(header))) {
            Some((group, tags)) if group.is_first_right() => std::iter::from_fn(|| tags.pop_front())
                .find(|tag| *tag > last_returned)
                .map_or(Twin::Unclear, Twin::Tag),
            _ => Twin::Unclear,
        }
    }

    /// Roughly the memory that it holds.
    pub fn held(&self) -> usize {
        48 * self.by_fingerprint.capacity() + 128 * self.by_headers.capacity() + 9 * self.names.capacity()
    }

    /// The broker sorts headers, drops `BCC`, and keeps the first of a repeated name.
    fn hash_shown(&self, header: &[u8]) -> u64 {
        let (headers, mut seen) = (headers_of(header), HashSet::default());
        let size = HASHER.hash_one(ContentHeader::body_size_of(header).ok());
        let shown = headers.entries().filter(|(name, _)| {
            *name != BCC && self.names.contains(&HASHER.hash_one(name)) && seen.insert(*name)
        });
        shown.map(|(name, value)| HASHER.hash_one((name, value.bytes))).fold(size, u64::wrapping_add)
    }
}

fn headers_of(header: &[u8]) -> Table<'_> {
    ContentHeader::parse(header).map_or(Table(&[]), |header| header.headers)
}
