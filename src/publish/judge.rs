//! Deciding and counting a publish, with a memo for the addresses that keep coming back.

use std::hash::{BuildHasher, Hasher};

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use smallvec::SmallVec;

use super::Identity;
use crate::insight::tap::Sighting;
use crate::insight::{Insight, Origin, Protocol, Recorder, Series, Tally};
use crate::key;
use crate::policy::explain::Outcome;
use crate::policy::{Decision, Refusal, Scratch};
use crate::upstream::Fingerprint;
use crate::wire::address::{Address, WireAddress};
use crate::wire::content::ContentHeader;

/// No client can make the memo larger than this.
const MEMO_ENTRIES: usize = 4096;
/// A full memo starts afresh after so many misses. Until then, keys that never repeat cost it nothing.
const MISSES_BEFORE_RESET: u32 = 1 << 16;
/// A decision with more deliveries is not worth its memory.
const MOST_REMEMBERED_DELIVERIES: usize = 8;

/// In place of an epoch, for an entry whose series have not been looked up.
const UNRESOLVED: u64 = u64::MAX;

pub struct Judge {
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

/// What the memo has for an address. It holds until the judge is next changed.
#[derive(Clone, Copy)]
pub struct Recalled<'a> {
    address: Address<'a>,
    bytes: &'a [u8],
    protocol: Protocol,
    asker: u64,
    hash: u64,
    /// Of the entry with that hash.
    place: Option<usize>,
    is_hit: bool,
}

/// A decision that has not been counted yet.
pub struct Verdict<'a> {
    pub decision: &'a Decision,
    /// Of the first delivery's address.
    pub fingerprint: Fingerprint,
    series: &'a Series,
    recorder: &'a mut Recorder,
    address: Address<'a>,
    is_tapped: bool,
}

impl Judge {
    pub(super) fn new(insight: &Insight) -> Self {
        let recorder = Recorder::new(insight);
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

    pub(super) fn begin_batch(&mut self, insight: &Insight) {
        self.recorder.begin_batch(insight);
        self.is_tapped = insight.tap.is_heard();
    }

    /// An address that is too long for the wire has no `wire_address`, and is never remembered.
    #[inline(always)]
    pub fn recall<'a>(
        &self,
        identity: &Identity,
        protocol: Protocol,
        address: Address<'a>,
        wire_address: Option<WireAddress<'a>>,
    ) -> Recalled<'a> {
        let asker = identity.caller.id << 1 | protocol as u64;
        let mut hasher = self.hasher.build_hasher();
        let bytes = wire_address.map_or(&[][..], WireAddress::bytes);
        hasher.write(bytes);
        hasher.write_u64(asker);
        let hash = hasher.finish();
        let place =
            self.index.find(hash, |&(_, check)| check == check_of(hash)).map(|found| usize::from(found.0));
        let is_hit = place.is_some_and(|place| self.entries[place].is_for(asker, bytes));
        Recalled { address, bytes, protocol, asker, hash, place, is_hit }
    }

    #[inline(always)]
    pub fn weigh<'a>(
        &'a mut self,
        recalled: Recalled<'a>,
        identity: &Identity,
        insight: &Insight,
        header: &ContentHeader<'_>,
    ) -> Verdict<'a> {
        let Recalled { address, protocol, place, is_hit, .. } = recalled;
        let place =
            if is_hit && !header.has_copies { place } else { self.decide(recalled, identity, header) };
        let entry = place.map_or(&mut self.fresh, |place| &mut self.entries[place]);
        if entry.epoch != self.recorder.epoch() || self.recorder.wants_resolving(&entry.series) {
            let origin = Origin { caller: &identity.caller, exchange: address.exchange, protocol };
            self.recorder.resolve(insight, origin, &entry.decision, &mut entry.series);
            entry.epoch = self.recorder.epoch();
        }
        Verdict {
            decision: &entry.decision,
            fingerprint: entry.fingerprint,
            series: &entry.series,
            recorder: &mut self.recorder,
            address,
            is_tapped: self.is_tapped,
        }
    }

    /// Gives the decision's place in the memo, if it got one.
    #[inline(never)]
    fn decide(
        &mut self,
        recalled: Recalled<'_>,
        identity: &Identity,
        header: &ContentHeader<'_>,
    ) -> Option<usize> {
        let (Recalled { address, bytes, asker, hash, place, .. }, fresh) = (recalled, &mut self.fresh);
        identity.snapshot.decide(&identity.caller, address, header, &mut self.scratch, &mut fresh.decision);
        (fresh.asker, fresh.hash, fresh.epoch) = (asker, hash, UNRESOLVED);
        let first = fresh.decision.deliveries.first();
        fresh.fingerprint =
            first.map(|first| Fingerprint::of_address(fresh.decision.address(first))).unwrap_or_default();
        // A second address with the same hash stays out, so no lookup has more than one to compare.
        let is_reusable = place.is_none()
            && !fresh.decision.depends_on_headers
            && fresh.decision.deliveries.len() <= MOST_REMEMBERED_DELIVERIES
            && !bytes.is_empty();
        (is_reusable && self.make_room(identity.snapshot.generation)).then(|| self.remember(bytes))
    }

    fn make_room(&mut self, generation: u64) -> bool {
        self.misses += 1;
        if generation > self.generation || self.misses > MISSES_BEFORE_RESET {
            self.index.clear();
            (self.misses, self.generation) = (0, generation.max(self.generation));
        }
        self.index.len() < MEMO_ENTRIES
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

impl Verdict<'_> {
    /// Counts the publish, and lets it pass unless the rules refuse it or its body is over `limit`.
    #[inline(always)]
    pub fn admit(
        &mut self,
        identity: &Identity,
        insight: &Insight,
        header: &ContentHeader<'_>,
        limit: usize,
    ) -> Result<Tally, Box<Refusal>> {
        self.recorder.count_publish(self.series);
        let tally = match self.decision.notes[..] {
            [] => self.series.tally,
            _ => insight.follow_notes(self.series.tally, self.decision),
        };
        if header.body_size > limit as u64 {
            return Err(self.refuse(identity, insight, Refusal::TooLarge { size: header.body_size, limit }));
        }
        if let Some(refusal) = &self.decision.refusal {
            self.recorder.count_miss(self.series);
            return Err(self.tell(identity, insight, Refusal::clone(refusal)));
        }
        // Under its own login the broker checks this, and knows who may impersonate.
        if let Some(claimed) = header.user_id
            && identity.borrows_logins()
            && !identity.is_called(claimed)
        {
            let refusal =
                Refusal::ForgedUser { claimed: key::text(claimed), login: identity.login.user.clone() };
            return Err(self.refuse(identity, insight, refusal));
        }
        if !self.decision.used.is_empty() {
            self.recorder.count_rule_uses(insight, identity.snapshot.generation, &self.decision.used);
        }
        if self.is_tapped {
            let details = || (None, identity.snapshot.explain_deliveries(self.decision));
            insight.tap.show(&self.sighting(identity, self.decision.outcome()), details);
        }
        if self.decision.deliveries.is_empty() {
            self.recorder.count_miss(self.series);
            insight.note_unrouted(tally, &self.decision.key);
        }
        Ok(tally)
    }

    fn sighting<'s>(&'s self, identity: &'s Identity, outcome: Outcome) -> Sighting<'s> {
        let Address { exchange, key } = self.address;
        Sighting {
            tenant: &identity.caller.name,
            exchange,
            key,
            final_key: &self.decision.key,
            outcome,
            decision: Some(self.decision),
        }
    }

    /// Counts a refusal of a publish that [`Verdict::admit`] has counted.
    #[cold]
    pub fn refuse(&self, identity: &Identity, insight: &Insight, refusal: Refusal) -> Box<Refusal> {
        insight.count_refusal(self.series.tally, refusal.reason(), &self.decision.key);
        self.tell(identity, insight, refusal)
    }

    #[cold]
    fn tell(&self, identity: &Identity, insight: &Insight, refusal: Refusal) -> Box<Refusal> {
        insight
            .tap
            .show(&self.sighting(identity, Outcome::Refused), || (Some(refusal.to_string()), Vec::new()));
        tracing::debug!(
            tenant = identity.caller.name,
            shape = key::text(&key::shape::shape(&self.decision.key)),
            reason = refusal.reason().name(),
            "publish refused"
        );
        refusal.into()
    }
}
