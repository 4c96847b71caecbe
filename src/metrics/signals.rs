//! What every thread checks before a batch of publishes. It is one cache line, and seldom written.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub struct Signals {
    epoch: AtomicU64,
    has_enough_samples: AtomicBool,
}

impl Signals {
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Relaxed)
    }

    /// Makes every thread resolve its cached series again: a slot may be out of date, or distinct keys are counted
    /// anew.
    pub fn begin_epoch(&self) {
        self.epoch.fetch_add(1, Relaxed);
    }

    /// False from when a counter's queue of samples is full until the queues have been emptied.
    #[inline]
    pub fn wants_samples(&self) -> bool {
        !self.has_enough_samples.load(Relaxed)
    }

    pub fn set_wants_samples(&self, wants: bool) {
        self.has_enough_samples.store(!wants, Relaxed);
    }
}
