//! What becomes of a publish, whichever listener it came to.
//!
//! [`Pipeline::admit`] is the only way in, and takes its steps in one order. It gives a [`Plan`] for sending the
//! message, and a [`Merge`] that makes one [`Outcome`] of the brokers' answers.

mod cache;
mod copies;
mod decided;
mod merge;
mod plan;
mod planner;
mod rate;
mod request;
mod rewrite;
mod room;
mod stop;
mod vet;
mod worker;

use std::sync::Arc;

use crate::auth::Principal;
use crate::backend::{Budget, Probes};
use crate::metrics::Metrics;
use crate::policy::Refusal;
use crate::wire::content::ContentHeader;
use planner::Planner;
use rate::Rates;
use worker::LastBucket;

pub use copies::{Copies, Route};
pub use merge::{Merge, Outcome, Return};
pub use plan::{Admitted, Plan};
pub use request::{ClientChannel, Request, Urgency, Via};
pub use room::Room;
pub use stop::{Pause, Stop};
pub use worker::WorkerScratch;

pub struct Pipeline {
    metrics: Arc<Metrics>,
    budget: Arc<Budget>,
    probes: Arc<Probes>,
    rates: Rates,
}

impl Pipeline {
    pub fn new(metrics: Arc<Metrics>, budget: Arc<Budget>, probes: Arc<Probes>) -> Self {
        Self { metrics, budget, probes, rates: Rates::default() }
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
        let (WorkerScratch { cache, rewriter, last_bucket, .. }, metrics) = (worker, &*self.metrics);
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
        let planned = planner.plan(fingerprint, rewriter, &self.budget, &self.probes);
        let (plan, on_return) = planned.map_err(|stop| stop.map_refusal(&mut refuse))?;
        self.take_rate(&planner, last_bucket).map_err(|stop| stop.map_refusal(&mut refuse))?;

        let handle = decided.count_admitted(principal, metrics, newer.as_deref());
        let merge = Merge::new(plan.awaited(), handle, on_return);
        Ok(Admitted { plan, merge, body_size: header.body_size, decision: planner.decision })
    }

    /// Over its rate, an AMQP client waits and an HTTP caller is told when to come back.
    #[inline(always)]
    fn take_rate(&self, planner: &Planner<'_, '_>, last: &mut LastBucket) -> Result<(), Box<Stop>> {
        let Some(Err(wait)) = last.get(planner.principal, &self.rates).map(|bucket| bucket.take()) else {
            return Ok(());
        };
        match planner.request.via {
            _ if planner.request.urgency.skips_rate => Ok(()),
            Via::Amqp { .. } => Err(Pause::ForRate(wait).into()),
            Via::Http { .. } => Err(Refusal::RateLimited(wait).into()),
        }
    }
}
