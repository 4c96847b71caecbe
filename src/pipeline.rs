//! What becomes of a publish, whichever listener it came to.
//!
//! [`Pipeline::admit`] is the only way in, and takes its steps in one order. It gives a [`Plan`] for sending the
//! message, and a [`Merge`] that makes one [`Outcome`] of the brokers' answers.

mod cache;
mod decided;
mod merge;
mod plan;
mod planner;
mod rate;
mod request;
mod rewrite;
mod vet;
mod worker;

use std::sync::Arc;

use crate::auth::Principal;
use crate::backend::{Backends, Budget, Probes};
use crate::metrics::Metrics;
use crate::policy::Refusal;
use crate::wire::content::ContentHeader;
use planner::{Planner, Way};
use rate::Rates;
use worker::Limits;

pub use merge::{Merge, Outcome};
pub use plan::{Admitted, Copies, Pause, Plan, Route, Stop};
pub use request::{ClientChannel, Request, Via, Waivers};
pub use worker::WorkerScratch;

pub struct Pipeline {
    metrics: Arc<Metrics>,
    budget: Arc<Budget>,
    backends: Arc<Backends>,
    probes: Arc<Probes>,
    rates: Rates,
}

impl Pipeline {
    pub fn new(
        metrics: Arc<Metrics>,
        budget: Arc<Budget>,
        backends: Arc<Backends>,
        probes: Arc<Probes>,
    ) -> Self {
        Self { metrics, budget, backends, probes, rates: Rates::default() }
    }

    /// A publish is counted once, when it is admitted or refused. A paused one leaves no trace, and is offered again.
    ///
    /// It is inlined so that each listener's copy loses the branches on [`Via`].
    #[inline(always)]
    pub fn admit<'a>(
        &self,
        worker: &'a mut WorkerScratch,
        principal: &Principal,
        request: Request<'a>,
    ) -> Result<Admitted<'a>, Box<Stop>> {
        let (WorkerScratch { cache, rewriter, limits, .. }, metrics) = (worker, &*self.metrics);
        let lookup = cache.lookup(principal, request.via.protocol(), request.address, request.wire_address);
        // The header is parsed while the cache's entry is on its way from memory.
        let header = &ContentHeader::parse(request.header)?;
        let mut decided = cache.evaluate(lookup, principal, metrics, header);
        let planner = Planner { principal, request, header, decision: decided.decision };
        let fingerprint = decided.fingerprint;
        let mut refuse =
            |refusal| Box::new(Stop::Refusal(decided.count_refused(principal, metrics, refusal)));

        let newer = request.via.successor().map(|next| next.decide(request.address, header));
        planner.authorize(newer.as_deref()).map_err(&mut refuse)?;
        let way = planner.way();
        self.find_room(&planner, way, limits).map_err(|stop| stop.map_refusal(&mut refuse))?;
        let (plan, on_return) =
            planner.plan(way, fingerprint, rewriter, &self.budget, &self.probes).map_err(&mut refuse)?;
        self.take_rate(&planner, limits).map_err(|stop| stop.map_refusal(&mut refuse))?;

        let handle = decided.count_admitted(principal, metrics, newer.as_deref());
        let merge = Merge::new(plan.awaited(), handle, on_return);
        Ok(Admitted { plan, merge, body_size: header.body_size, decision: planner.decision })
    }

    /// In the whole budget, and in the share of each upstream that it reaches over a link.
    #[inline(always)]
    fn find_room(
        &self,
        planner: &Planner<'_, '_>,
        way: Way<'_>,
        limits: &mut Limits,
    ) -> Result<(), Box<Stop>> {
        let Request { via, waivers, .. } = planner.request;
        // An HTTP body has found its room while it was read.
        if way.takes_budget() && matches!(via, Via::Amqp { .. }) && !self.budget.has_room() {
            if !waivers.budget {
                return Err(Pause::ForBudget(self.budget.clone()).into());
            }
            if !self.budget.has_overdraft() {
                let text = "the unfinished messages and transactions exceed max_buffered_bytes";
                return Err(Refusal::Unsupported(text).into());
            }
        }
        if matches!(way, Way::Buffer) && !waivers.share {
            let shares = limits.shares(&planner.principal.snapshot, &self.backends.shares);
            // A sole upstream has nobody to leave room for.
            let bounded = planner.link_deliveries().filter(|it| shares.len() > 1 && !it.is_optional);
            if let Some(full) =
                bounded.map(|it| &shares[it.upstream.index()].required).find(|it| !it.has_room())
            {
                return Err(Pause::ForShare(full.clone()).into());
            }
        }
        Ok(())
    }

    /// Over its rate, an AMQP client waits and an HTTP caller is told when to come back.
    #[inline(always)]
    fn take_rate(&self, planner: &Planner<'_, '_>, limits: &mut Limits) -> Result<(), Box<Stop>> {
        let Some(Err(wait)) = limits.bucket(planner.principal, &self.rates).map(|bucket| bucket.take())
        else {
            return Ok(());
        };
        match planner.request.via {
            _ if planner.request.waivers.rate => Ok(()),
            Via::Amqp { .. } => Err(Pause::ForRate(wait).into()),
            Via::Http { .. } => Err(Refusal::RateLimited(wait).into()),
        }
    }
}
