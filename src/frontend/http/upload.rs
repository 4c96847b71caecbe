//! Charging a body, or a line of a batch, while it arrives.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::authentication::Caller;
use super::problem::Problem;
use crate::backend::{Claim, Permit, Share};

/// So much is covered by the request itself, so a small message never waits for other uploads.
pub const UNCHARGED: usize = 16 << 10;

#[derive(Default)]
pub struct Upload {
    pub permit: Option<Permit>,
    /// How long it has waited for room, in all.
    pub waited: Duration,
}

impl Upload {
    /// Makes room for `more` bytes in a buffer that will have `most` at the end.
    #[inline]
    pub async fn reserve(
        &mut self,
        buffer: &mut Vec<u8>,
        more: usize,
        most: usize,
        caller: &mut Caller<'_>,
    ) -> Result<(), Problem> {
        while buffer.len() + more > UNCHARGED {
            let permit = self.permit.get_or_insert_with(|| Permit::new(clients_share(caller)));
            if permit.try_reserve(buffer, more, most, Claim::Usual) {
                break;
            }
            let changed = permit.share().clone().changed();
            Box::pin(self.wait(changed, caller)).await?;
        }
        Ok(())
    }

    /// For a message that is held already, whether or not there is room. False if it has outgrown its request's text
    /// by more than there is room for, and so must not wait.
    pub fn cover(&mut self, bytes: usize, caller: &Caller<'_>) -> bool {
        if bytes <= UNCHARGED && self.permit.is_none() {
            return true;
        }
        let permit = self.permit.get_or_insert_with(|| Permit::new(clients_share(caller)));
        let more = bytes.saturating_sub(permit.bytes());
        let may_wait = more <= 2 * UNCHARGED || permit.try_grow(more, Claim::Usual);
        permit.resize(bytes);
        may_wait
    }

    /// Whether other bodies would wait behind this one for as long as its `destination` is sick.
    pub fn is_in_the_way(&self, destination: &Share) -> bool {
        let is_short = |it: &Permit| it.has_turn() || !it.share().fits(0) || it.share().is_budget_tight();
        self.permit.as_ref().is_some_and(is_short) && destination.is_for_sick_upstream()
    }

    /// One wait for room. All of a message's together may take `publish_timeout`.
    pub async fn wait(
        &mut self,
        room: impl Future<Output = ()>,
        caller: &mut Caller<'_>,
    ) -> Result<(), Problem> {
        if self.waited >= caller.principal.snapshot.limits.publish_timeout {
            return Err(Problem::buffer_full());
        }
        if caller.app().is_closing() {
            return Err(Problem::shutting_down());
        }
        // Its unread frames may be what keeps the body that could finish from being read.
        if caller.account.as_ref().is_some_and(|account| account.is_clogged()) {
            return Err(Problem::too_many_streams());
        }
        let started = Instant::now();
        room.await;
        self.waited += started.elapsed();
        caller.renew().await
    }
}

fn clients_share(caller: &Caller<'_>) -> Arc<Share> {
    caller.principal.clients_share(&caller.app().budget).clone()
}
