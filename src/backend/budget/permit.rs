//! Holding a part of a share, and growing past it.
//!
//! Bytes are charged as they arrive, so unfinished messages could fill a share and wait for each other. To get past that,
//! there are four levels, each with one *turn*: the share, the tenant, the group and the whole budget. Only the permit with
//! a level's turn grows past that level's bound, and it keeps the turn until its message is gone. It needs no turn below
//! one that it has, so whoever has the highest can always finish. For that, nothing that waits for a message's room may
//! keep a turn from it: a body that moves to another share brings its turn along, and buffers take none that messages need.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::levels::{Height, Levels};
use super::{MESSAGE_OVERHEAD, Purpose, Share};

// Places in `Share::all_levels`.
const TENANT: usize = 1;
const GROUP: usize = 2;
const TOTAL: usize = 3;

const LARGE_BUFFER: usize = 2 << 20;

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
    /// The bytes are charged to another share already, so the whole budget does not grow. They may have a turn there.
    Moved(Option<Turn>),
    /// Past the share without its turn, for a client whose pause would keep it from giving back what it holds.
    Overdraft,
}

/// The highest level whose turn a permit has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Turn(u8);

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

    /// One that a message in another share is waiting for.
    pub fn awaited_turn(&self) -> Option<Turn> {
        let is_awaited = |&level: &usize| self.share.all_levels()[level].next().is_some();
        let level = self.highest_turn().filter(|level| [TENANT, TOTAL].contains(level)).filter(is_awaited)?;
        Some(Turn(level as u8))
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
        // A newcomer's message comes in pieces, and the first must not use up its room.
        let is_alone = claim != Claim::Optional && levels.share == self.bytes;
        let body = (self.bytes + more).saturating_sub(2 * MESSAGE_OVERHEAD);
        // An upload can be base64, in a buffer that has just doubled.
        let body = if self.share.group.purpose == Purpose::Clients { body / 3 } else { body };
        if is_alone && self.share.fits_as_newcomer(Levels { share: 0, ..levels }, body) {
            return true;
        }
        if claim == Claim::Optional || (claim == Claim::Overdraft && levels.fits_as_overdraft(more)) {
            return claim == Claim::Overdraft;
        }
        let (mut last_id, mut heights) = (self.share.group.budget.last_id.lock(), levels.heights(more));
        let added = if matches!(claim, Claim::Moved(_)) { 0 } else { more };
        if levels.heights(added)[TOTAL] != Height::Within && !self.may_ask_for_highest_turn(more, levels) {
            return false;
        }
        let mut own_turn = self.highest_turn();
        if let Claim::Moved(turn) = claim {
            (heights[TENANT], heights[TOTAL]) = (Height::Within, Height::Within);
            own_turn = own_turn.max(turn.map(|Turn(level)| level.into()));
        }
        match self.share.group.purpose {
            // Nobody waits for a broker there, so the tenants' own bounds are enough.
            Purpose::Clients => heights[GROUP] = Height::Within,
            // Their own group's turn stands in for that of the whole budget.
            Purpose::Buffers => {
                let group = if heights[TOTAL] == Height::Within { heights[GROUP] } else { Height::Past };
                heights = [Height::Past, Height::Within, group, Height::Within];
            }
            // One tenant can take its group past the bound and keep the turn. The others then have room for a message.
            _ if let Some(holder) = self.share.group.level.holder()
                && !Arc::ptr_eq(&holder, &self.share)
                && levels.fits_beside(holder.used(), more) =>
            {
                heights[GROUP] = Height::Within
            }
            _ => {}
        }
        let above = self.share.all_levels().into_iter().zip(heights).skip(own_turn.map_or(0, |it| it + 1));
        let needed = above.filter(|(_, height)| *height != Height::Within);
        // Whoever has a turn at a level that is within its bound again no longer needs it.
        let taken = needed.clone().find(|(level, height)| {
            (*height == Height::Past && level.turn.load(Relaxed) != 0)
                || level.ahead_of(&self.share).is_some()
        });
        match taken {
            Some((level, _)) => level.wait_for_turn(&self.share),
            None => {
                self.id = id_for(self.id, &mut last_id);
                needed.for_each(|(level, _)| level.take_turn(self.id, &self.share));
            }
        }
        taken.is_none()
    }

    /// A sick upstream would keep the whole budget's turn for long. So it gets none, and loses one that it has.
    fn may_ask_for_highest_turn(&self, more: usize, levels: Levels) -> bool {
        if self.share.is_for_sick_upstream() {
            // Under a budget that is too small for it, a message must still get as far as its timeout.
            return self.bytes + more > levels.limit / 2;
        }
        let whole = self.share.all_levels()[TOTAL];
        if whole.holder().is_some_and(|holder| holder.is_for_sick_upstream()) {
            whole.turn.store(0, Relaxed);
        }
        true
    }

    /// Whether or not there is room.
    #[inline]
    pub fn resize(&mut self, bytes: usize) {
        let (before, share) = (std::mem::replace(&mut self.bytes, bytes), &*self.share);
        if bytes != before {
            share.add(bytes.wrapping_sub(before) as isize);
        }
        if bytes < before && share.is_awaited.load(Relaxed) && share.fits(0) {
            share.wake();
        }
    }

    /// For a permit that outlives what it took the turns for.
    #[inline]
    pub fn end_turns(&mut self) {
        if self.id != 0 {
            self.share.all_levels().iter().for_each(|level| level.end_turn(self.id));
            self.id = 0;
            self.share.wake();
        }
    }

    /// After a [`Claim::Moved`]. The turns that the bytes took at the levels which both shares have go with them.
    pub fn take_over(&mut self, from: &Self) {
        if from.id != 0 {
            let mut last_id = self.share.group.budget.last_id.lock();
            self.id = id_for(self.id, &mut last_id);
            let levels = [TENANT, TOTAL].map(|level| self.share.all_levels()[level]).into_iter();
            levels
                .filter(|it| it.turn.load(Relaxed) == from.id)
                .for_each(|it| it.take_turn(self.id, &self.share));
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
            // Halves of `most`, so that the last and largest copy is of no more than half.
            let wanted = (most >> (most / needed).max(1).ilog2()).max(needed);
            if !self.try_grow(wanted - capacity, claim) {
                return false;
            }
            buffer.reserve_exact(wanted - buffer.len());
            // A large buffer has pages of its own, so it would come on top of what the allocator keeps of smaller ones.
            if wanted >= LARGE_BUFFER {
                mimalloc::collect(true);
            }
        }
        true
    }
}

fn id_for(own: u64, last: &mut u64) -> u64 {
    *last += 1;
    if own == 0 { *last } else { own }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        self.resize(0);
        self.end_turns();
    }
}
