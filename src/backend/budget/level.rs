//! The count and the turn of one share, tenant or group, or of the whole budget.

use std::sync::atomic::{AtomicIsize, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{RECHECK, Share};

/// A share that still waits has asked again by then.
const PLACE_KEPT: Duration = RECHECK.saturating_add(Duration::from_millis(10));

/// A new tenant or share counts as served so long ago. With more, those that keep reconnecting would starve the rest.
const HEAD_START: Duration = Duration::from_secs(1);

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
    /// Of a tenant or a share: when it last got a turn that other shares can want too.
    served: Served,
}

#[derive(Debug)]
struct Served(Mutex<Instant>);

impl Default for Served {
    fn default() -> Self {
        let now = Instant::now();
        Self(now.checked_sub(HEAD_START).unwrap_or(now).into())
    }
}

/// The lowest goes first: tenants take turns, and so do each one's shares.
fn rank(share: &Share) -> [Instant; 2] {
    [&*share.tenant, &share.level].map(|level| *level.served.0.lock())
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
        self.next().filter(|next| rank(next) < rank(share))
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
        if !std::ptr::eq(self, &share.level) {
            [&*share.tenant, &share.level].iter().for_each(|level| *level.served.0.lock() = Instant::now());
        }
        self.next.lock().take_if(|(next, _)| next.as_ptr() == Arc::as_ptr(share));
    }
}
