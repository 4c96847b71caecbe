//! The bound on all memory whose size a peer chooses, and its fair division.
//!
//! The budget has a *group* for each [`Purpose`], and a group has a [`Share`] for each tenant. [`levels`] says how much a
//! share may hold, and a [`Permit`] holds some of it.

mod level;
mod levels;
mod permit;

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::weak_map::WeakMap;
use level::Level;
use levels::{Levels, RESERVE};

pub use permit::{Claim, Permit, Turn};

/// Roughly what a message's bookkeeping takes, so that empty messages are bounded too.
pub const MESSAGE_OVERHEAD: usize = 320;
/// An unfinished message that arrives more slowly loses its part of the budget.
pub const LEAST_BYTES_PER_SECOND: usize = 16 << 10;
/// Only a share's own permits wake its waiters. This is how soon they notice room that others have made.
const RECHECK: Duration = Duration::from_millis(40);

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
    /// What HTTP connections hold before a login has held. They can wait for it.
    Anonymous,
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
    in_reserve: Level,
    level: Level,
    groups: WeakMap<Purpose, Group>,
    tenants: WeakMap<String, Level>,
    /// The last id that a permit was given. Turns are taken under this lock.
    last_id: Mutex<u64>,
    is_sick: OnceLock<IsSick>,
}

/// Says of an upstream whether it is down or blocked.
struct IsSick(Box<dyn Fn(&str) -> bool + Send + Sync>);

impl fmt::Debug for IsSick {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("IsSick")
    }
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

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit: limit.into(), reserve: RESERVE.into(), ..Self::default() })
    }

    /// Without this, every upstream counts as healthy.
    pub fn learn_of_sick_upstreams(&self, is_sick: impl Fn(&str) -> bool + Send + Sync + 'static) {
        self.is_sick.get_or_init(|| IsSick(Box::new(is_sick)));
    }

    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
    }

    /// So that a few connections are enough to run short of buffers.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn set_reserve(&self, bytes: usize) {
        self.reserve.store(bytes, Relaxed);
    }

    /// Up to 3% too high, since each share is rounded up.
    pub fn used(&self) -> usize {
        self.level.used()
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
        let [share, tenant, group, total] = self.all_levels().map(Level::used);
        let Budget { limit, reserve, in_reserve, .. } = &*self.group.budget;
        let in_reserve = in_reserve.used().min(reserve.load(Relaxed));
        let [tenant, total] = [tenant, total].map(|used| used.saturating_sub(in_reserve));
        Levels { limit: limit.load(Relaxed), total, group, tenant, share }
    }

    pub fn used(&self) -> usize {
        self.level.used()
    }

    #[cold]
    pub fn is_for_sick_upstream(&self) -> bool {
        let Purpose::Upstream(name) = &self.group.purpose else { return false };
        self.group.budget.is_sick.get().is_some_and(|IsSick(is_sick)| is_sick(name))
    }

    /// Whether less than a quarter of the budget is free.
    pub fn is_budget_tight(&self) -> bool {
        self.levels().is_tight(0)
    }

    /// Thousands of a sick upstream's tenants would otherwise fill the whole budget.
    #[cold]
    fn fits_as_newcomer(&self, levels: Levels, more: usize) -> bool {
        levels.fits_as_newcomer(more) && !(levels.is_group_full() && self.is_for_sick_upstream())
    }

    /// What counts against it: its own bytes, and its group's.
    #[inline]
    pub fn load(&self) -> usize {
        self.used() + self.group.level.used()
    }

    /// Whether so many bytes more are within the share.
    #[inline]
    pub fn fits(&self, more: usize) -> bool {
        let levels = self.levels();
        let is_in_reserve = || levels.group + more < self.group.budget.reserve.load(Relaxed);
        // A tenant's messages for a sick upstream must not cost it its connections or its copies for another.
        let by_itself = Levels { tenant: 0, ..levels };
        match self.group.purpose {
            Purpose::Upstream(_) | Purpose::Clients => {
                levels.fits(more, 1) || self.fits_as_newcomer(levels, more)
            }
            Purpose::Buffers => is_in_reserve() || by_itself.fits(more, 4),
            Purpose::Anonymous => levels.group + more < RESERVE / 4 || by_itself.fits(more, 8),
            // There can be many mirrors, so each has less.
            Purpose::Mirror(_) => levels.group + more < RESERVE / 4 || by_itself.fits(more, 1),
            Purpose::State => {
                is_in_reserve() || by_itself.fits(more, 1) || self.fits_as_newcomer(levels, more)
            }
        }
    }

    /// The levels above count it rounded, so that most small changes leave them, and their cache lines, alone.
    #[inline]
    fn add(&self, change: isize) {
        let before = self.level.add(change);
        let change = levels::rounded(before.wrapping_add_signed(change)) - levels::rounded(before);
        if change != 0 {
            let in_reserve = self.group.purpose.has_reserve().then_some(&self.group.budget.in_reserve);
            self.all_levels().into_iter().skip(1).chain(in_reserve).for_each(|level| _ = level.add(change));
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

#[cfg(test)]
mod tests;
