//! Finding room in the budget for what a publish holds.

use std::sync::Arc;

use super::stop::{Pause, Stop};
use crate::backend::{Claim, Permit, Share, Turn};
use crate::policy::Refusal;

/// What a publish does when its share has no room.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Room {
    #[default]
    Wait,
    /// It waits too, and its body is charged to another share already, perhaps with a turn.
    Move(Option<Turn>),
    /// Its client holds memory that only its later frames can free, so it goes past its share before it waits.
    Overdraw,
    /// The same, but waiting has not helped or cannot.
    Refuse,
}

impl Room {
    #[inline]
    pub(super) fn take(self, permit: &mut Permit, bytes: usize) -> Result<(), Box<Stop>> {
        if permit.try_grow(bytes, self.claim()) { Ok(()) } else { Err(self.stop(permit.share(), bytes)) }
    }

    #[inline]
    pub(super) fn claim(self) -> Claim {
        match self {
            Self::Wait => Claim::Usual,
            Self::Move(turn) => Claim::Moved(turn),
            Self::Overdraw | Self::Refuse => Claim::Overdraft,
        }
    }

    #[cold]
    pub(super) fn stop(self, share: &Arc<Share>, bytes: usize) -> Box<Stop> {
        match self {
            Self::Refuse => {
                Refusal::Unsupported("the unfinished messages and transactions exceed max_buffered_bytes")
                    .into()
            }
            _ => Pause::ForRoom { share: share.clone(), bytes }.into(),
        }
    }
}
