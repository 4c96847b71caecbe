//! A publish that the rules have decided on, and its counting.

use crate::auth::Principal;
use crate::backend::channel::Fingerprint;
use crate::key;
use crate::metrics::tap::TapEvent;
use crate::metrics::{MetricHandle, Metrics, Recorder, Series};
use crate::policy::explain::Outcome;
use crate::policy::{Decision, Reason, Refusal};
use crate::wire::address::Address;

pub struct Decided<'a> {
    pub decision: &'a Decision,
    /// Of the first delivery's address.
    pub fingerprint: Fingerprint,
    pub(super) series: &'a Series,
    pub(super) recorder: &'a mut Recorder,
    pub(super) address: Address<'a>,
    pub(super) is_tapped: bool,
}

impl Decided<'_> {
    /// Gives the handle for counting what the brokers do with it. `newer` is the decision of the client's successor.
    #[inline(always)]
    pub fn count_admitted(
        &mut self,
        principal: &Principal,
        metrics: &Metrics,
        newer: Option<&Decision>,
    ) -> MetricHandle {
        let (handle, decision) = (self.count_publish(metrics), self.decision);
        if let Some(newer) = newer {
            let is_new = |reason: &Reason| decision.reported().all(|old| old.reason() != *reason);
            newer
                .reported()
                .map(Refusal::reason)
                .find(is_new)
                .inspect(|&it| metrics.count_reported(handle, it, &newer.key));
        }
        if !decision.used.is_empty() {
            self.recorder.count_rule_uses(metrics, principal.snapshot.generation, &decision.used);
        }
        if self.is_tapped {
            let details = || (None, principal.snapshot.explain_deliveries(decision));
            metrics.tap.show(&self.tap_event(principal, decision.outcome()), details);
        }
        if decision.deliveries.is_empty() {
            self.recorder.count_miss(self.series);
            metrics.note_unrouted(handle, &decision.key);
        }
        handle
    }

    #[cold]
    pub fn count_refused(
        &mut self,
        principal: &Principal,
        metrics: &Metrics,
        refusal: Box<Refusal>,
    ) -> Box<Refusal> {
        self.count_publish(metrics);
        // The series of the rules' own refusal are looked up already.
        match self.decision.refusal.as_ref() == Some(&refusal) {
            true => self.recorder.count_miss(self.series),
            false => metrics.count_refusal(self.series.handle, refusal.reason(), &self.decision.key),
        }
        metrics
            .tap
            .show(&self.tap_event(principal, Outcome::Refused), || (Some(refusal.to_string()), Vec::new()));
        tracing::debug!(
            tenant = principal.caller.name,
            shape = key::text(&key::shape::shape(&self.decision.key)),
            reason = refusal.reason().name(),
            "publish refused"
        );
        refusal
    }

    #[inline(always)]
    fn count_publish(&mut self, metrics: &Metrics) -> MetricHandle {
        self.recorder.count_publish(self.series);
        match self.decision.notes[..] {
            [] => self.series.handle,
            _ => metrics.follow_notes(self.series.handle, self.decision),
        }
    }

    #[inline(always)]
    fn tap_event<'s>(&'s self, principal: &'s Principal, outcome: Outcome) -> TapEvent<'s> {
        let (Address { exchange, key }, final_key) = (self.address, &self.decision.key);
        TapEvent {
            tenant: &principal.caller.name,
            exchange,
            key,
            final_key,
            outcome,
            decision: Some(self.decision),
        }
    }
}
