//! Reads keyway's budget whenever the peers have their turn, and holds it to the documented bounds.

use std::cell::OnceCell;
use std::sync::Arc;

use super::clock::Millis;
use super::history::{History, Promise};
use super::rules::{Limits, SMALL_BODY, SMALL_MESSAGE, Tenant};
use super::trace::note;
use crate::backend::{Budget, Purpose, Share};

/// What the formula for resident memory allows each connection.
pub const CONNECTION_BYTES: usize = 64 << 10;
/// For buffers and for channels, 4 MiB each. The formula has them in its fixed part.
const RESERVES: usize = 8 << 20;
/// Without those, a connection that is not yet frugal still fills its four buffers once.
const LEAST_RESERVES: usize = 1 << 20;
/// Optional copies may take so much of the formula's fixed part, however small the budget is.
const MIRROR_BYTES: usize = 1 << 20;
/// A message's headers and bookkeeping.
const MESSAGE_OVERHEAD: usize = 1 << 10;

pub struct Meter {
    budget: Arc<Budget>,
    /// Found when they are first needed, which in most runs is never.
    shares: OnceCell<Vec<(Tenant, Purpose, Arc<Share>)>>,
    limits: Limits,
    has_reserve: bool,
    has_failed: bool,
}

impl Meter {
    pub fn new(budget: Arc<Budget>, limits: Limits, has_reserve: bool) -> Self {
        Self { budget, shares: OnceCell::new(), limits, has_reserve, has_failed: false }
    }

    pub fn read(&mut self, connections: usize, history: &mut History, now: Millis) {
        let (used, last) = (self.budget.used(), history.charged.last().map_or(0, |last| last.1));
        history.charged.push((now, used));
        if used.abs_diff(last) > self.limits.buffered_bytes() / 64 {
            note!("BUDGET has {used}: {}", self.describe());
        }
        if used > self.limits.buffered_bytes()
            && used != last
            && !self.has_failed
            && let Err(text) = self.check(used, connections)
        {
            self.has_failed = true;
            history.fail(Promise::Bounded, format!("{text} at {now}"));
        }
    }

    fn held(&self) -> impl Iterator<Item = (Tenant, &Purpose, usize)> {
        let shares = self.shares.get_or_init(|| {
            let (main, far) = (|| "main".into(), || "far".into());
            let purposes = [
                Purpose::Upstream(main()),
                Purpose::Upstream(far()),
                Purpose::Mirror(far()),
                Purpose::Clients,
                Purpose::Buffers,
                Purpose::State,
            ];
            let of = |tenant: Tenant| {
                purposes.clone().map(|it| (tenant, it.clone(), self.budget.share(it, tenant.name())))
            };
            Tenant::ALL.into_iter().chain([Tenant::Calm]).flat_map(of).collect()
        });
        shares.iter().map(|(tenant, purpose, share)| (*tenant, purpose, share.used()))
    }

    fn describe(&self) -> String {
        let held = self.held().filter(|it| it.2 > 0);
        Vec::from_iter(held.map(|(tenant, purpose, bytes)| format!("{tenant:?} {purpose:?} {bytes}")))
            .join(", ")
    }

    fn check(&self, used: usize, connections: usize) -> Result<(), String> {
        let (limit, largest) = (self.limits.buffered_bytes(), self.limits.message_bytes() + MESSAGE_OVERHEAD);
        let (mut messages, mut bodies, mut mirrors) = (0, 0, 0);
        let small = largest.min(SMALL_MESSAGE + MESSAGE_OVERHEAD);
        for (_, purpose, bytes) in self.held() {
            match purpose {
                // Each share may have one small message, however full the budget is.
                Purpose::Upstream(_) => messages += bytes.saturating_sub(small),
                Purpose::Clients => bodies += bytes.saturating_sub(3 * small),
                Purpose::Mirror(_) => mirrors += bytes,
                Purpose::Buffers | Purpose::State | Purpose::Anonymous => {}
            }
        }
        messages += bodies - bodies.min(connections * SMALL_BODY);
        let most = limit + largest;
        if messages > most {
            return Err(format!("messages take too much of the budget: {messages} bytes, not {most}"));
        }

        let fixed = mirrors.min(MIRROR_BYTES) + if self.has_reserve { RESERVES } else { LEAST_RESERVES };
        let most = fixed + limit.max(4 * largest) * 3 / 2 + connections * CONNECTION_BYTES;
        match used > most {
            true => Err(format!("more is charged than the formula allows: {used} bytes, not {most}")),
            false => Ok(()),
        }
    }
}
