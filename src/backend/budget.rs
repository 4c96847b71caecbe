//! The bound on the bytes of all messages that keyway holds whole.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use tokio::sync::Notify;

/// Roughly what a message's bookkeeping takes, so that empty messages are bounded too.
pub(super) const OVERHEAD: usize = 256;

#[derive(Debug, Default)]
pub struct Budget {
    used: AtomicUsize,
    limit: AtomicUsize,
    /// For a share. That has no limit of its own: it may hold as much as is still free in the whole.
    whole: Option<Arc<Budget>>,
    freed: Notify,
    is_awaited: AtomicBool,
}

/// Some of a budget, given back on drop.
#[derive(Debug)]
pub struct Permit {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit: AtomicUsize::new(limit), ..Self::default() })
    }

    /// However many shares are full, they leave room for the next: one alone takes half, another half of the rest.
    pub fn share(self: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { whole: Some(self.clone()), ..Self::default() })
    }

    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, SeqCst);
        self.freed.notify_waiters();
    }

    /// Whether another message may be taken in. One of any size may, so none is starved by smaller ones.
    pub fn has_room(&self) -> bool {
        match (self.used(), &self.whole) {
            (used, None) => used < self.limit.load(SeqCst),
            (used, Some(whole)) => used == 0 || used + whole.used() < whole.limit.load(SeqCst),
        }
    }

    /// The bound for a client whose pause would keep its own messages from being finished.
    pub fn has_overdraft(&self) -> bool {
        self.used.load(SeqCst) / 2 < self.limit.load(SeqCst)
    }

    pub fn acquire(self: &Arc<Self>, bytes: usize) -> Permit {
        self.used.fetch_add(bytes + OVERHEAD, SeqCst);
        Permit { budget: self.clone(), bytes: bytes + OVERHEAD }
    }

    pub async fn room(self: Arc<Self>) {
        loop {
            let freed = self.freed.notified();
            self.is_awaited.store(true, SeqCst);
            if self.has_room() {
                return;
            }
            freed.await;
        }
    }
}

impl Permit {
    /// Whether the others leave room. A message that is larger than the whole budget can still pass alone.
    pub fn may_grow(&self) -> bool {
        self.budget.used.load(SeqCst) - self.bytes < self.budget.limit.load(SeqCst)
    }

    pub fn grow(&mut self, bytes: usize) {
        self.budget.used.fetch_add(bytes, SeqCst);
        self.bytes += bytes;
    }

    #[inline]
    pub fn shrink(&mut self, bytes: usize) {
        let budget = &self.budget;
        self.bytes -= bytes;
        budget.used.fetch_sub(bytes, SeqCst);
        if budget.is_awaited.load(SeqCst) && budget.has_room() {
            budget.is_awaited.store(false, SeqCst);
            budget.freed.notify_waiters();
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_shares_leave_room_for_another() {
        let (whole, mut held) = (Budget::new(64 << 20), Vec::new());
        let taken = [(); 3].map(|()| {
            let share = whole.share();
            while share.has_room() {
                held.push([&whole, &share].map(|budget| budget.acquire(4096 - OVERHEAD)));
            }
            share.used() >> 20
        });
        assert_eq!(taken, [32, 16, 8]);
        assert!(whole.has_room() && whole.share().has_room());
    }
}
