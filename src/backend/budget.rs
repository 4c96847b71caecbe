//! The bound on all memory whose size a peer chooses, and its fair division.
//!
//! The budget has a *group* for each [`Purpose`], and a group has a [`Share`] for each tenant. Bytes are charged as they
//! arrive, so unfinished messages could fill a share and wait for each other. To get past that, there are four levels,
//! each with one *turn*: the share, the tenant, the group and the whole budget. Only the [`Permit`] with a level's turn
//! grows past that level's bound, and it keeps the turn until its message is gone. It needs no turn below one that it
//! has, so whoever has the highest can always finish.

mod levels;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::weak_map::WeakMap;
use levels::{Height, Levels, RESERVE};

/// Roughly what a message's bookkeeping takes, so that empty messages are bounded too.
pub const MESSAGE_OVERHEAD: usize = 320;
/// An unfinished message that arrives more slowly loses its part of the budget.
pub const LEAST_BYTES_PER_SECOND: usize = 16 << 10;
/// Only a share's own permits wake its waiters. This is how soon they notice room that others have made.
const RECHECK: Duration = Duration::from_millis(40);

// Places in `Share::all_levels`.
const TENANT: usize = 1;
const GROUP: usize = 2;
const TOTAL: usize = 3;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Purpose {
    /// Messages on their way to this upstream, and what is kept until it has answered.
    Upstream(String),
    /// Optional copies for this upstream.
    Mirror(String),
    /// What only the client can free: HTTP bodies while they are read, and results and returns until they are.
    Clients,
    /// Socket buffers and ledgers. A connection can do with little of these, only more slowly.
    Buffers,
    /// Channels, consumers, open transactions and concurrent HTTP requests.
    State,
}

impl Purpose {
    /// Whether it has a reserve. What these hold cannot wait for room, so a small budget must not leave them none.
    fn has_reserve(&self) -> bool {
        !matches!(self, Self::Upstream(_) | Self::Clients)
    }
}

#[derive(Debug, Default)]
pub struct Budget {
    limit: AtomicUsize,
    /// What each group with a reserve may hold, however small or full the budget is.
    reserve: AtomicUsize,
    /// What those groups hold. As far as that is within one reserve, it takes no room from messages.
    in_reserve: AtomicUsize,
    level: Level,
    groups: WeakMap<Purpose, Group>,
    tenants: WeakMap<String, Level>,
    /// The last id that a permit was given. Turns are taken under this lock.
    last_id: Mutex<u64>,
}

#[derive(Debug)]
struct Group {
    budget: Arc<Budget>,
    purpose: Purpose,
    level: Level,
    shares: WeakMap<String, Share>,
}

#[derive(Debug)]
pub struct Share {
    group: Arc<Group>,
    tenant: Arc<Level>,
    level: Level,
    is_awaited: AtomicBool,
    freed: Notify,
}

#[derive(Debug, Default)]
struct Level {
    used: AtomicUsize,
    /// The id of the permit that has the turn, or 0.
    turn: AtomicU64,
}

/// Some of a share, given back on drop.
#[derive(Debug)]
pub struct Permit {
    share: Arc<Share>,
    bytes: usize,
    /// 0 until it takes a turn.
    id: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    /// Within the share, or not at all.
    Optional,
    /// Within the share, or with its turn.
    Usual,
    /// The bytes are charged to another share already, so the whole budget does not grow.
    Moved,
    /// Past the share without its turn, for a client whose pause would keep it from giving back what it holds.
    Overdraft,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit: limit.into(), reserve: RESERVE.into(), ..Self::default() })
    }

    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
    }

    /// So that a few connections are enough to run short of buffers.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn set_reserve(&self, bytes: usize) {
        self.reserve.store(bytes, Relaxed);
    }

    pub fn used(&self) -> usize {
        self.level.used.load(Relaxed)
    }

    /// No [`Claim::Overdraft`] gets past this.
    pub fn overdraft_limit(&self) -> usize {
        levels::most_for_one(self.limit.load(Relaxed))
    }

    pub fn share(self: &Arc<Self>, purpose: Purpose, tenant: &str) -> Arc<Share> {
        let new_group = || Group {
            budget: self.clone(),
            purpose: purpose.clone(),
            level: Level::default(),
            shares: WeakMap::default(),
        };
        let group = self.groups.get_or_insert_with(purpose.clone(), new_group);
        let new_share = || Share {
            group: group.clone(),
            tenant: self.tenants.get_or_insert_with(tenant.to_owned(), Level::default),
            level: Level::default(),
            is_awaited: false.into(),
            freed: Notify::new(),
        };
        group.shares.get_or_insert_with(tenant.to_owned(), new_share)
    }
}

impl Share {
    #[inline]
    fn all_levels(&self) -> [&Level; 4] {
        [&self.level, &self.tenant, &self.group.level, &self.group.budget.level]
    }

    #[inline]
    fn levels(&self) -> Levels {
        let [share, tenant, group, total] = self.all_levels().map(|level| level.used.load(Relaxed));
        let Budget { limit, reserve, in_reserve, .. } = &*self.group.budget;
        let in_reserve = in_reserve.load(Relaxed).min(reserve.load(Relaxed));
        let [tenant, total] = [tenant, total].map(|used| used.saturating_sub(in_reserve));
        Levels { limit: limit.load(Relaxed), total, group, tenant, share }
    }

    pub fn used(&self) -> usize {
        self.level.used.load(Relaxed)
    }

    /// What counts against it: its own bytes, and its group's.
    #[inline]
    pub fn load(&self) -> usize {
        self.used() + self.group.level.used.load(Relaxed)
    }

    /// Whether so many bytes more are within the share.
    #[inline]
    pub fn fits(&self, more: usize) -> bool {
        let levels = self.levels();
        let is_in_reserve = || levels.group + more < self.group.budget.reserve.load(Relaxed);
        // A tenant's messages for a sick upstream must not cost it its connections or its copies for another.
        let by_itself = Levels { tenant: 0, ..levels };
        match self.group.purpose {
            Purpose::Upstream(_) | Purpose::Clients => levels.fits(more, 1) || levels.fits_as_newcomer(more),
            Purpose::Buffers => is_in_reserve() || by_itself.fits(more, 4),
            // There can be many mirrors, so each has less.
            Purpose::Mirror(_) => levels.group + more < RESERVE / 4 || by_itself.fits(more, 1),
            Purpose::State => is_in_reserve() || by_itself.fits(more, 1) || levels.fits_as_newcomer(more),
        }
    }

    /// Ends when a claim that has failed is worth trying again.
    pub async fn changed(self: Arc<Self>) {
        let freed = self.freed.notified();
        self.is_awaited.store(true, Relaxed);
        let _either_way = tokio::time::timeout(RECHECK, freed).await;
    }

    #[cold]
    fn wake(&self) {
        self.is_awaited.store(false, Relaxed);
        self.freed.notify_waiters();
    }
}

impl Permit {
    #[inline]
    pub fn new(share: Arc<Share>) -> Self {
        Self { share, bytes: 0, id: 0 }
    }

    /// For bytes that are held already, whether or not there is room.
    pub fn of(share: Arc<Share>, bytes: usize) -> Self {
        let mut permit = Self::new(share);
        permit.resize(bytes);
        permit
    }

    pub fn share(&self) -> &Arc<Share> {
        &self.share
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn has_turn(&self) -> bool {
        self.highest_turn().is_some()
    }

    #[inline]
    fn highest_turn(&self) -> Option<usize> {
        (self.id != 0)
            .then(|| self.share.all_levels().iter().rposition(|level| level.turn.load(Relaxed) == self.id))?
    }

    #[inline]
    #[must_use]
    pub fn try_grow(&mut self, more: usize, claim: Claim) -> bool {
        let may_grow = self.share.fits(more) || self.may_exceed_share(more, claim);
        if may_grow {
            self.resize(self.bytes + more);
        }
        may_grow
    }

    #[cold]
    fn may_exceed_share(&mut self, more: usize, claim: Claim) -> bool {
        let levels = self.share.levels();
        if claim == Claim::Optional || (claim == Claim::Overdraft && levels.fits_as_overdraft(more)) {
            return claim == Claim::Overdraft;
        }
        let (mut last_id, mut heights) = (self.share.group.budget.last_id.lock(), levels.heights(more));
        if claim == Claim::Moved {
            (heights[TENANT], heights[TOTAL]) = (Height::Within, Height::Within);
        }
        // Nobody waits for a broker there, so the tenants' own bounds are enough.
        if self.share.group.purpose == Purpose::Clients {
            heights[GROUP] = Height::Within;
        }
        let above =
            self.share.all_levels().into_iter().zip(heights).skip(self.highest_turn().map_or(0, |it| it + 1));
        let needed = above.filter(|(_, height)| *height != Height::Within);
        // Whoever has a turn at a level that is within its bound again no longer needs it.
        let are_free =
            needed.clone().all(|(level, height)| height == Height::Crossing || level.turn.load(Relaxed) == 0);
        if are_free {
            self.id = id_for(self.id, &mut last_id);
            needed.for_each(|(level, _)| level.turn.store(self.id, Relaxed));
        }
        are_free
    }

    /// Whether or not there is room.
    #[inline]
    pub fn resize(&mut self, bytes: usize) {
        let (before, share) = (std::mem::replace(&mut self.bytes, bytes), &*self.share);
        if bytes != before {
            let counts = share.all_levels().map(|level| &level.used).into_iter();
            for count in
                counts.chain(share.group.purpose.has_reserve().then_some(&share.group.budget.in_reserve))
            {
                count.fetch_add(bytes.wrapping_sub(before), Relaxed);
            }
        }
        if bytes < before && share.is_awaited.load(Relaxed) && share.fits(0) {
            share.wake();
        }
    }

    /// For a permit that outlives what it took the turns for.
    #[inline]
    pub fn end_turns(&mut self) {
        if self.id != 0 {
            self.share.all_levels().iter().for_each(|level| level.pass_turn(self.id, 0));
            self.id = 0;
            self.share.wake();
        }
    }

    /// After a [`Claim::Moved`]. The turns that the bytes took at the levels which both shares have go with them.
    pub fn take_over(&mut self, from: &Self) {
        if from.id != 0 {
            let mut last_id = self.share.group.budget.last_id.lock();
            self.id = id_for(self.id, &mut last_id);
            [TENANT, TOTAL]
                .iter()
                .for_each(|&level| self.share.all_levels()[level].pass_turn(from.id, self.id));
        }
    }

    /// The permit lasts for as long as any clone or slice of the result.
    #[inline]
    pub fn cover(self, bytes: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        struct Covered<T> {
            bytes: T,
            _permit: Permit,
        }
        impl<T: AsRef<[u8]>> AsRef<[u8]> for Covered<T> {
            fn as_ref(&self) -> &[u8] {
                self.bytes.as_ref()
            }
        }
        Bytes::from_owner(Covered { bytes, _permit: self })
    }

    /// Makes room in `buffer` for `more` bytes, and charges what that takes. It never grows past `most`.
    #[inline]
    #[must_use]
    pub fn try_reserve(&mut self, buffer: &mut Vec<u8>, more: usize, most: usize, claim: Claim) -> bool {
        let (capacity, needed) = (buffer.capacity(), buffer.len() + more);
        if needed > capacity {
            let wanted = (2 * capacity).min(most).max(needed);
            if !self.try_grow(wanted - capacity, claim) {
                return false;
            }
            buffer.reserve_exact(wanted - buffer.len());
        }
        true
    }
}

fn id_for(own: u64, last: &mut u64) -> u64 {
    *last += 1;
    if own == 0 { *last } else { own }
}

impl Level {
    /// Does nothing if another permit has taken the turn meanwhile.
    fn pass_turn(&self, from: u64, to: u64) {
        let _perhaps_taken = self.turn.compare_exchange(from, to, Relaxed, Relaxed);
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        self.resize(0);
        self.end_turns();
    }
}

#[cfg(test)]
mod tests;
