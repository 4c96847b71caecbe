//! What became of one upstream's deliveries. Threads count in cache lines of their own.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use crossbeam::utils::CachePadded;

const STRIPES: usize = 16;

#[derive(Debug, Clone, Copy)]
pub enum Delivered {
    Confirmed,
    /// Sent without asking the broker for a confirm.
    Sent,
    Nacked,
    Returned,
    Failed,
    Dropped,
}

impl Delivered {
    pub(super) const NAMES: [(Self, &str); 6] = [
        (Self::Confirmed, "confirmed"),
        (Self::Sent, "sent"),
        (Self::Nacked, "nacked"),
        (Self::Returned, "returned"),
        (Self::Failed, "failed"),
        (Self::Dropped, "dropped"),
    ];
}

#[derive(Default)]
pub struct Deliveries([CachePadded<[AtomicU64; Delivered::NAMES.len()]>; STRIPES]);

impl Deliveries {
    #[inline]
    pub fn add(&self, result: Delivered, count: usize) {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static STRIPE: usize = THREADS.fetch_add(1, Relaxed) % STRIPES);
        self.0[STRIPE.with(|stripe| *stripe)][result as usize].fetch_add(count as u64, Relaxed);
    }

    pub fn total(&self, results: &[Delivered]) -> u64 {
        let counts = self.0.iter().flat_map(|stripe| results.iter().map(|&result| &stripe[result as usize]));
        counts.map(|count| count.load(Relaxed)).sum()
    }
}
