//! Who may take more of the budget, as plain arithmetic.

/// A share that holds nothing finds room for so much, whatever the others hold.
const SMALL_MESSAGE: usize = 64 << 10;
/// What a group may hold for small things when the budget has no room.
pub const RESERVE: usize = 4 << 20;

/// What is held at one moment: in the whole budget, in one group of it, in one share of that group, and in all the
/// shares of that share's tenant.
#[derive(Debug, Clone, Copy)]
pub struct Levels {
    pub limit: usize,
    pub total: usize,
    pub group: usize,
    pub tenant: usize,
    pub share: usize,
}

/// Where more bytes would put a level.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Height {
    Within,
    /// These bytes are the first past its bound.
    Crossing,
    Past,
}

impl Levels {
    /// A tenant and a group together may hold as much as is still free, divided by `weight`. So one tenant alone takes a
    /// third of the budget, and a whole group a half, and each leaves room for the next.
    #[inline]
    pub fn fits(self, more: usize, weight: usize) -> bool {
        let free = self.limit.saturating_sub(self.total + more);
        // The second is for a tenant whose group others have filled, or that holds much elsewhere.
        (self.tenant.max(self.share) + self.group + 2 * more) * weight <= free
            || 32 * (self.share + more) < free
    }

    pub fn fits_as_newcomer(self, more: usize) -> bool {
        let is_small = self.share + more <= self.limit / 256 || (self.share == 0 && more <= SMALL_MESSAGE);
        is_small && (self.total < self.limit + self.limit / 4 || self.group < RESERVE)
    }

    /// For a client whose pause would keep it from giving back what it holds. It still leaves the others a quarter.
    pub fn fits_as_overdraft(self, more: usize) -> bool {
        self.tenant + more <= most_for_one(self.limit) && !self.is_tight(more)
    }

    /// Whether the rest of the group, beside a share that holds so much, has little more than the usual largest message.
    pub fn fits_beside(self, other: usize, more: usize) -> bool {
        self.group.saturating_sub(other) + more <= self.limit / 16 * 5
    }

    pub fn is_tight(self, more: usize) -> bool {
        self.total + more > self.limit / 4 * 3
    }

    pub fn is_group_full(self) -> bool {
        self.group > self.limit / 2
    }

    /// For bytes that do not fit: of the share, the tenant, the group and the whole budget.
    pub fn heights(self, more: usize) -> [Height; 4] {
        let height = |used: usize, bound: usize| match used {
            _ if used + more <= bound => Height::Within,
            _ if used <= bound => Height::Crossing,
            _ => Height::Past,
        };
        let one = most_for_one(self.limit);
        [Height::Past, height(self.tenant, one), height(self.group, one), height(self.total, self.limit)]
    }
}

/// For one tenant, and for one group. With one more message of the usual largest size, in base64, it stays within the
/// whole budget.
pub fn most_for_one(limit: usize) -> usize {
    limit / 5 * 3
}

/// Up to the next of 32 steps between two powers of two.
#[inline]
pub fn rounded(bytes: usize) -> isize {
    let below_step = (1 << (bytes | 32).ilog2() >> 5) - 1;
    ((bytes + below_step) & !below_step) as isize
}
