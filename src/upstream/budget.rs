//! The bound on the bytes of all messages that keyway holds whole.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::sync::Notify;

/// Roughly what a message's bookkeeping takes, so that empty messages are bounded too.
const OVERHEAD: usize = 256;

#[derive(Debug)]
pub struct Budget {
    used: AtomicUsize,
    limit: AtomicUsize,
    freed: Notify,
}

/// A share of the budget, given back on drop.
#[derive(Debug)]
pub struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { used: AtomicUsize::new(0), limit: AtomicUsize::new(limit), freed: Notify::new() })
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
        self.used.load(SeqCst) < self.limit.load(SeqCst)
    }

    /// The bound for a client whose pause would keep its own messages from being finished.
    pub fn has_overdraft(&self) -> bool {
        self.used.load(SeqCst) / 2 < self.limit.load(SeqCst)
    }

    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        self.used.fetch_add(bytes + OVERHEAD, SeqCst);
        Charge { budget: self.clone(), bytes: bytes + OVERHEAD }
    }

    pub async fn room(self: Arc<Self>) {
        loop {
            let freed = self.freed.notified();
            if self.has_room() {
                return;
            }
            freed.await;
        }
    }
}

impl Charge {
    /// Whether the others leave room. A message that is larger than the whole budget can still pass alone.
    pub fn may_grow(&self) -> bool {
        self.budget.used.load(SeqCst) - self.bytes < self.budget.limit.load(SeqCst)
    }

    pub fn grow(&mut self, bytes: usize) {
        self.budget.used.fetch_add(bytes, SeqCst);
        self.bytes += bytes;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let before = self.budget.used.fetch_sub(self.bytes, SeqCst);
        if (before - self.bytes..before).contains(&(self.budget.limit.load(SeqCst) - 1)) {
            self.budget.freed.notify_waiters();
        }
    }
}
