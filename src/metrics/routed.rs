//! The prefixes that were seen to route, for exchanges whose rules name none.

use std::hash::BuildHasher;
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use foldhash::quality::RandomState;

const BUCKETS: usize = 2048;
const WAYS: usize = 4;

/// A hash of an exchange and a prefix.
#[derive(Debug, Clone, Copy)]
pub struct PrefixId(NonZeroU32);

/// A flood can push a prefix out; it is back as soon as it routes again.
pub struct RoutedPrefixes {
    hasher: RandomState,
    buckets: Box<[[AtomicU32; WAYS]]>,
}

impl Default for RoutedPrefixes {
    fn default() -> Self {
        Self { hasher: RandomState::default(), buckets: (0..BUCKETS).map(|_| Default::default()).collect() }
    }
}

impl RoutedPrefixes {
    pub fn id(&self, exchange: &[u8], prefix: &[u8]) -> PrefixId {
        PrefixId(NonZeroU32::new(self.hasher.hash_one((exchange, prefix)) as u32).unwrap_or(NonZeroU32::MIN))
    }

    #[inline]
    fn bucket(&self, id: PrefixId) -> &[AtomicU32; WAYS] {
        &self.buckets[id.0.get() as usize % BUCKETS]
    }

    #[inline]
    pub fn contains(&self, id: PrefixId) -> bool {
        self.bucket(id).iter().any(|way| way.load(Relaxed) == id.0.get())
    }

    /// Writes only if the prefix is missing, so threads do not contend for the cache line.
    #[inline]
    pub fn insert(&self, id: PrefixId) {
        if !self.contains(id) {
            let bucket = self.bucket(id);
            let empty = bucket.iter().find(|way| way.load(Relaxed) == 0);
            empty.unwrap_or_else(|| &bucket[fastrand::usize(..WAYS)]).store(id.0.get(), Relaxed);
        }
    }
}
