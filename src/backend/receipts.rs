//! A link's open batches. Confirms are collected here, so that each publisher is woken once for many.

use std::sync::Arc;

use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::delivery::{Batch, Confirms, Reply};
use super::{Confirm, Failure, OutboundMessage, Permit, Precision, TagMap};
use crate::metrics::{Delivered, UpstreamMetrics};
use crate::policy::Caller;

/// A parcel that a link has taken on.
pub struct Pending {
    pub parcel: Box<OutboundMessage>,
    pub deadline: Instant,
    pub was_sent: bool,
    pub was_returned: WasReturned,
    batch: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WasReturned {
    No,
    Yes,
    Perhaps,
}

struct Open {
    caller: Arc<Caller>,
    period: u64,
    accepted: Instant,
    reply: Reply,
    unsettled: usize,
    share: Permit,
    _token: TaskTrackerToken,
    /// Since the last [`Receipts::send`].
    answers: Confirms,
    freed: usize,
    is_listed: bool,
}

pub struct Receipts {
    pub metrics: Arc<UpstreamMetrics>,
    open: TagMap<Open>,
    /// The batches that have news.
    listed: Vec<u64>,
    confirmed: usize,
    /// When the first of those was accepted.
    timed: Option<Instant>,
}

impl Receipts {
    pub fn new(metrics: Arc<UpstreamMetrics>) -> Self {
        Self { metrics, open: TagMap::default(), listed: Vec::new(), confirmed: 0, timed: None }
    }

    pub fn accept(
        &mut self,
        Batch { caller, period, timeout, reply, parcels, unsettled: _token }: Batch,
        share: Permit,
        now: Instant,
    ) -> impl Iterator<Item = Pending> + use<> {
        let (unsettled, answers, deadline) = (parcels.len(), Confirms::new(), now + timeout);
        let open = Open {
            caller,
            period,
            accepted: now,
            reply,
            unsettled,
            share,
            _token,
            answers,
            freed: 0,
            is_listed: false,
        };
        let batch = self.open.push(|| open);
        let pending =
            move |parcel| Pending { parcel, deadline, was_sent: false, was_returned: WasReturned::No, batch };
        parcels.into_iter().map(pending)
    }

    /// As of the last [`Receipts::send`].
    pub fn has_unsettled(&self) -> bool {
        !self.open.is_empty()
    }

    #[inline]
    pub fn tenant_and_period(&mut self, pending: &Pending) -> (&str, u64) {
        self.open.get_mut(pending.batch).map_or(("", 0), |open| (&open.caller.name, open.period))
    }

    #[inline]
    pub fn confirm(&mut self, pending: Pending, positive: bool) {
        if self.timed.is_none() {
            self.timed = self.open.get_mut(pending.batch).map(|open| open.accepted);
        }
        if !positive {
            self.metrics.deliveries.add(Delivered::Nacked, 1);
            return self.settle(pending, |parcel| parcel.failed(Failure::Nacked));
        }
        self.confirmed += 1;
        match pending.was_returned {
            WasReturned::No => self.settle(pending, |_| Confirm::Confirmed),
            WasReturned::Yes if pending.was_sent && pending.parcel.on_return == Some(Precision::Body) => {
                let cause = "it reached no queue when it was sent again, but may have the first time";
                self.settle(pending, |parcel| parcel.failed(Failure::Unknown(cause.into())));
            }
            WasReturned::Yes => {
                self.metrics.deliveries.add(Delivered::Returned, 1);
                self.settle(pending, |parcel| Confirm::Returned(parcel.message.into()));
            }
            WasReturned::Perhaps => self.settle(pending, |parcel| parcel.failed(Failure::unclear_return())),
        }
    }

    /// For a parcel that the broker cannot have, unless an earlier connection carried it.
    pub fn fail(&mut self, pending: Pending, failure: Failure) {
        self.metrics.deliveries.add(Delivered::Failed, 1);
        let failure = if pending.was_sent { Failure::Unknown(failure.to_string()) } else { failure };
        self.settle(pending, |parcel| parcel.failed(failure));
    }

    #[inline]
    fn settle(&mut self, pending: Pending, answer: impl FnOnce(OutboundMessage) -> Confirm) {
        let Some(open) = self.open.get_mut(pending.batch) else { return };
        open.unsettled -= 1;
        open.freed += pending.parcel.share_of_budget();
        if let Some(publish_id) = pending.parcel.publish_id {
            open.answers.push((publish_id, answer(*pending.parcel)));
        }
        if !std::mem::replace(&mut open.is_listed, true) {
            self.listed.push(pending.batch);
        }
    }

    /// Passes on what has been settled since the last call.
    pub fn send(&mut self, now: Instant) {
        if let Some(accepted) = self.timed.take() {
            self.metrics.deliveries.add(Delivered::Confirmed, std::mem::take(&mut self.confirmed));
            self.metrics.confirm_seconds.observe((now - accepted).as_secs_f64());
        }
        for batch in self.listed.drain(..) {
            let Some(open) = self.open.get_mut(batch) else { continue };
            open.is_listed = false;
            open.share.shrink(std::mem::take(&mut open.freed));
            open.reply.send(std::mem::take(&mut open.answers));
            if open.unsettled == 0 {
                self.open.take(batch);
            }
        }
    }
}
