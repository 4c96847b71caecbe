//! The count and the turn of one share, tenant or group, or of the whole budget.

use std::sync::atomic::{AtomicIsize, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{RECHECK, Share};

/// A share that still waits has asked again by then.
const PLACE_KEPT: Duration = RECHECK.saturating_add(Duration::from_millis(10));

#[derive(Debug, Default)]
pub struct Level {
    /// It can be negative for a moment, when two threads' changes overtake each other.
    used: AtomicIsize,
    /// The id of the permit that has the turn, or 0.
    pub turn: AtomicU64,
    /// The share of the permit that was given it last.
    holder: Mutex<Weak<Share>>,
    /// Of the shares that wait for the turn, the one that holds least, and when it last asked.
    next: Mutex<Option<(Weak<Share>, Instant)>>,
}

impl Level {
    #[inline]
    pub fn used(&self) -> usize {
        self.used.load(Relaxed).max(0) as usize
    }

    /// Gives the count before.
    #[inline]
    pub fn add(&self, change: isize) -> usize {
        self.used.fetch_add(change, Relaxed) as usize
    }

    /// Does nothing if another permit has taken the turn meanwhile.
    pub fn end_turn(&self, id: u64) {
        let _perhaps_taken = self.turn.compare_exchange(id, 0, Relaxed, Relaxed);
    }

    pub fn holder(&self) -> Option<Arc<Share>> {
        self.holder.lock().upgrade()
    }

    pub fn next(&self) -> Option<Arc<Share>> {
        self.next.lock().as_ref().filter(|(_, asked)| asked.elapsed() < PLACE_KEPT)?.0.upgrade()
    }

    /// A share that waits for the turn and holds less than `share`. It goes first, or a busy share would never let go.
    pub fn ahead_of(&self, share: &Share) -> Option<Arc<Share>> {
        self.next().filter(|next| !std::ptr::eq(&**next, share) && next.used() < share.used())
    }

    pub fn wait_for_turn(&self, share: &Arc<Share>) {
        match self.ahead_of(share) {
            Some(next) if self.turn.load(Relaxed) == 0 => next.wake(),
            Some(_) => {}
            None => *self.next.lock() = Some((Arc::downgrade(share), Instant::now())),
        }
    }

    pub fn take_turn(&self, id: u64, share: &Arc<Share>) {
        self.turn.store(id, Relaxed);
        *self.holder.lock() = Arc::downgrade(share);
        self.next.lock().take_if(|(next, _)| next.as_ptr() == Arc::as_ptr(share));
    }
}
