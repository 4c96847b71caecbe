//! Reads keyway's budget whenever the peers have their turn, and holds it to the documented bounds.

use std::sync::Arc;

use super::clock::Millis;
use super::history::{History, Promise};
use super::rules::{Limits, SMALL_MESSAGE, Tenant};
use crate::backend::{Budget, Purpose};

/// What the formula for resident memory allows each connection.
pub const CONNECTION_BYTES: usize = 64 << 10;
/// For buffers and for channels, 4 MiB each. The formula has them in its fixed part.
const RESERVES: usize = 8 << 20;
/// Optional copies may take so much of the formula's fixed part, however small the budget is.
const MIRROR_BYTES: usize = 1 << 20;
/// A message's headers and bookkeeping.
const MESSAGE_OVERHEAD: usize = 1 << 10;

pub struct Meter {
    budget: Arc<Budget>,
    limits: Limits,
    has_reserve: bool,
    has_failed: bool,
}

impl Meter {
    pub fn new(budget: Arc<Budget>, limits: Limits, has_reserve: bool) -> Self {
        Self { budget, limits, has_reserve, has_failed: false }
    }

    pub fn read(&mut self, connections: usize, history: &mut History, now: Millis) {
        let used = self.budget.used();
        history.charged.push((now, used));
        if used > self.limits.buffered_bytes()
            && !self.has_failed
            && let Err(text) = self.check(used, connections)
        {
            self.has_failed = true;
            history.fail(Promise::Bounded, format!("{text} at {now}"));
        }
    }

    fn check(&self, used: usize, connections: usize) -> Result<(), String> {
        let (limit, largest) = (self.limits.buffered_bytes(), self.limits.message_bytes() + MESSAGE_OVERHEAD);
        let held = |purpose: Purpose, tenant: Tenant| self.budget.share(purpose, tenant.name()).used();
        let tenants = || Tenant::ALL.into_iter().chain([Tenant::Calm]);

        // Each share may have one small message, however full the budget is.
        let purposes = [Purpose::Upstream("main".into()), Purpose::Upstream("far".into()), Purpose::Clients];
        let shares = purposes.iter().flat_map(|purpose| tenants().map(|it| held(purpose.clone(), it)));
        let messages: usize = shares.map(|bytes| bytes.saturating_sub(largest.min(SMALL_MESSAGE))).sum();
        let most = limit + limit / 8 + largest;
        if messages > most {
            return Err(format!("messages take too much of the budget: {messages} bytes, not {most}"));
        }

        let mirrors: usize = tenants().map(|it| held(Purpose::Mirror("far".into()), it)).sum();
        let fixed = mirrors.min(MIRROR_BYTES) + if self.has_reserve { RESERVES } else { 0 };
        let most = fixed + limit.max(4 * largest) * 3 / 2 + connections * CONNECTION_BYTES;
        match used > most {
            true => Err(format!("more is charged than the formula allows: {used} bytes, not {most}")),
            false => Ok(()),
        }
    }
}
