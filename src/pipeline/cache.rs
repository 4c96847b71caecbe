//! The decisions for the addresses that keep coming back, each with the series that count it.

use std::hash::{BuildHasher, Hasher};

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use smallvec::SmallVec;

use super::decided::Decided;
use crate::auth::Principal;
use crate::backend::channel::Fingerprint;
use crate::metrics::{Metrics, Protocol, Publisher, Recorder, Series};
use crate::policy::{Decision, Scratch};
use crate::wire::address::{Address, WireAddress};
use crate::wire::content::ContentHeader;

/// No client can make the cache larger than this.
const MAX_ENTRIES: usize = 4096;
/// A full cache starts afresh after so many misses. Until then, keys that never repeat cost it nothing.
const MISSES_BEFORE_RESET: u32 = 1 << 16;
/// A decision with more deliveries is not worth its memory.
const MOST_REMEMBERED_DELIVERIES: usize = 8;

/// In place of an epoch, for an entry whose series have not been looked up.
const UNRESOLVED: u64 = u64::MAX;

pub struct DecisionCache {
    hasher: RandomState,
    /// Places in `entries`, each with some bits of its hash so that a miss seldom touches an entry.
    index: HashTable<(u16, u16)>,
    /// Those past the index's length are left from before a reset, and keep their memory for the next.
    entries: Vec<Entry>,
    /// Where a decision is made, and stays if it is not remembered.
    fresh: Entry,
    misses: u32,
    generation: u64,
    recorder: Recorder,
    is_tapped: bool,
    pub scratch: Scratch,
}

/// What a hit reads comes first, in as few cache lines as can be.
#[derive(Default)]
#[repr(C, align(64))]
struct Entry {
    /// The caller's id and the protocol.
    asker: u64,
    /// As on the wire. It is compared in full, so a hash collision changes nothing.
    address: SmallVec<[u8; 56]>,
    /// Of the first delivery's address.
    fingerprint: Fingerprint,
    epoch: u64,
    series: Series,
    decision: Decision,
    hash: u64,
}

/// What the cache has for an address. It is valid until the cache is next changed.
#[derive(Clone, Copy)]
pub struct Lookup<'a> {
    address: Address<'a>,
    bytes: &'a [u8],
    protocol: Protocol,
    asker: u64,
    hash: u64,
    /// Of the entry with that hash.
    place: Option<usize>,
    is_hit: bool,
}

impl DecisionCache {
    pub(super) fn new(metrics: &Metrics) -> Self {
        let recorder = Recorder::new(metrics);
        Self {
            hasher: RandomState::default(),
            index: HashTable::new(),
            entries: Vec::new(),
            fresh: Entry::default(),
            scratch: Scratch::default(),
            recorder,
            is_tapped: false,
            misses: 0,
            generation: 0,
        }
    }

    pub(super) fn begin_batch(&mut self, metrics: &Metrics) {
        self.recorder.begin_batch(metrics);
        self.is_tapped = metrics.tap.is_heard();
    }

    /// An address that is too long for the wire has no `wire_address`, and is never remembered.
    #[inline(always)]
    pub fn lookup<'a>(
        &self,
        principal: &Principal,
        protocol: Protocol,
        address: Address<'a>,
        wire_address: Option<WireAddress<'a>>,
    ) -> Lookup<'a> {
        let asker = principal.caller.id << 1 | protocol as u64;
        let mut hasher = self.hasher.build_hasher();
        let bytes = wire_address.map_or(&[][..], WireAddress::bytes);
        hasher.write(bytes);
        hasher.write_u64(asker);
        let hash = hasher.finish();
        let place =
            self.index.find(hash, |&(_, check)| check == check_of(hash)).map(|found| usize::from(found.0));
        let is_hit = place.is_some_and(|place| self.entries[place].is_for(asker, bytes));
        Lookup { address, bytes, protocol, asker, hash, place, is_hit }
    }

    #[inline(always)]
    pub fn evaluate<'a>(
        &'a mut self,
        lookup: Lookup<'a>,
        principal: &Principal,
        metrics: &Metrics,
        header: &ContentHeader<'_>,
    ) -> Decided<'a> {
        let Lookup { address, protocol, place, is_hit, .. } = lookup;
        let place = if is_hit && !header.has_copies { place } else { self.decide(lookup, principal, header) };
        let entry = place.map_or(&mut self.fresh, |place| &mut self.entries[place]);
        if entry.epoch != self.recorder.epoch() || self.recorder.wants_resolving(&entry.series) {
            let publisher = Publisher { caller: &principal.caller, exchange: address.exchange, protocol };
            self.recorder.resolve(metrics, publisher, &entry.decision, &mut entry.series);
            entry.epoch = self.recorder.epoch();
        }
        Decided {
            decision: &entry.decision,
            fingerprint: entry.fingerprint,
            series: &entry.series,
            recorder: &mut self.recorder,
            address,
            is_tapped: self.is_tapped,
        }
    }

    /// Gives the decision's place in the cache, if it got one.
    #[inline(never)]
    fn decide(
        &mut self,
        lookup: Lookup<'_>,
        principal: &Principal,
        header: &ContentHeader<'_>,
    ) -> Option<usize> {
        let (Lookup { address, bytes, asker, hash, place, .. }, fresh) = (lookup, &mut self.fresh);
        principal.snapshot.decide(&principal.caller, address, header, &mut self.scratch, &mut fresh.decision);
        (fresh.asker, fresh.hash, fresh.epoch) = (asker, hash, UNRESOLVED);
        let first = fresh.decision.deliveries.first();
        fresh.fingerprint =
            first.map(|first| Fingerprint::of_address(fresh.decision.address(first))).unwrap_or_default();
        // A second address with the same hash stays out, so no lookup has more than one to compare.
        let is_reusable = place.is_none()
            && !fresh.decision.depends_on_headers
            && fresh.decision.deliveries.len() <= MOST_REMEMBERED_DELIVERIES
            && !bytes.is_empty();
        (is_reusable && self.make_room(principal.snapshot.generation)).then(|| self.remember(bytes))
    }

    fn make_room(&mut self, generation: u64) -> bool {
        self.misses += 1;
        if generation > self.generation || self.misses > MISSES_BEFORE_RESET {
            self.index.clear();
            (self.misses, self.generation) = (0, generation.max(self.generation));
        }
        self.index.len() < MAX_ENTRIES
    }

    fn remember(&mut self, address: &[u8]) -> usize {
        let place = self.index.len();
        self.entries.resize_with(self.entries.len().max(place + 1), Entry::default);
        let entry = &mut self.entries[place];
        std::mem::swap(entry, &mut self.fresh);
        entry.decision.shrink();
        entry.address.clear();
        entry.address.extend_from_slice(address);
        let (hash, hash_at) = (entry.hash, |&(place, _): &(u16, u16)| self.entries[usize::from(place)].hash);
        self.index.insert_unique(hash, (place as u16, check_of(hash)), hash_at);
        place
    }
}

/// The table itself goes by the lowest bits and the highest.
#[inline]
fn check_of(hash: u64) -> u16 {
    (hash >> 32) as u16
}

impl Entry {
    #[inline(always)]
    fn is_for(&self, asker: u64, address: &[u8]) -> bool {
        self.asker == asker && *self.address == *address
    }
}
