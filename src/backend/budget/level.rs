//! The count and the turn of one share, tenant or group, or of the whole budget.

use std::sync::atomic::{AtomicIsize, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{RECHECK, Share};

/// A share that still waits has asked again by then.
const PLACE_KEPT: Duration = RECHECK.saturating_add(Duration::from_millis(10));

/// Shares that have waited so long go in the order that they came. Before that, the one that holds least goes first.
const LONG_WAIT: Duration = Duration::from_millis(200);

/// Since when a share has been waiting for a turn, and when it last asked.
#[derive(Debug, Default)]
pub struct Waiting(Mutex<Option<(Instant, Instant)>>);

#[derive(Debug, Default)]
pub struct Level {
    /// It can be negative for a moment, when two threads' changes overtake each other.
    used: AtomicIsize,
    /// The id of the permit that has the turn, or 0.
    pub turn: AtomicU64,
    /// The share of the permit that was given it last.
    holder: Mutex<Weak<Share>>,
    /// Of the shares that wait for the turn, the one that goes first, and when it last asked.
    next: Mutex<Option<(Weak<Share>, Instant)>>,
}

impl Waiting {
    fn since(&self, now: Instant) -> Option<Instant> {
        self.0.lock().filter(|(_, asked)| now - *asked < LONG_WAIT).map(|(since, _)| since)
    }
}

/// The lowest goes first.
fn rank(share: &Share, now: Instant) -> (Instant, usize) {
    (share.waiting.since(now).filter(|since| now - *since >= LONG_WAIT).unwrap_or(now), share.used())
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
        if self.turn.compare_exchange(id, 0, Relaxed, Relaxed).is_ok() {
            self.next().into_iter().for_each(|next| next.wake());
        }
    }

    pub fn holder(&self) -> Option<Arc<Share>> {
        self.holder.lock().upgrade()
    }

    pub fn next(&self) -> Option<Arc<Share>> {
        self.next.lock().as_ref().filter(|(_, asked)| asked.elapsed() < PLACE_KEPT)?.0.upgrade()
    }

    /// A share that waits for the turn and goes before `share`. Without that, a busy share would never let go.
    pub fn ahead_of(&self, share: &Share) -> Option<Arc<Share>> {
        let now = Instant::now();
        self.next().filter(|next| !std::ptr::eq(&**next, share) && rank(next, now) < rank(share, now))
    }

    pub fn wait_for_turn(&self, share: &Arc<Share>) {
        let now = Instant::now();
        let since = share.waiting.since(now).unwrap_or(now);
        *share.waiting.0.lock() = Some((since, now));
        match self.ahead_of(share) {
            Some(next) if self.turn.load(Relaxed) == 0 => next.wake(),
            Some(_) => {}
            None => *self.next.lock() = Some((Arc::downgrade(share), now)),
        }
    }

    pub fn take_turn(&self, id: u64, share: &Arc<Share>) {
        self.turn.store(id, Relaxed);
        (*self.holder.lock(), *share.waiting.0.lock()) = (Arc::downgrade(share), None);
        self.next.lock().take_if(|(next, _)| next.as_ptr() == Arc::as_ptr(share));
    }
}
