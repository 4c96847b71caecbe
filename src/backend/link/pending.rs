//! A link's unsettled batches. Confirms are collected here, so that each publisher is woken once for many.

use std::sync::Arc;

use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::batch::{Batch, Confirm, Confirms, OutboundMessage, Reply};
use crate::backend::channel::{Observer, Precision};
use crate::backend::{Failure, Permit, TagMap};
use crate::metrics::{Delivered, UpstreamMetrics};
use crate::policy::Caller;
use crate::wire::message::Message;

/// A message that a link has accepted and not yet settled.
pub struct PendingMessage {
    pub outbound: Box<OutboundMessage>,
    pub deadline: Instant,
    /// Whether an earlier connection carried it, so that the broker may have it already.
    pub was_sent: bool,
    was_returned: WasReturned,
    batch: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WasReturned {
    No,
    Yes,
    Perhaps,
}

struct PendingBatch {
    caller: Arc<Caller>,
    period: u64,
    accepted: Instant,
    reply: Reply,
    unsettled: usize,
    share: Permit,
    _token: TaskTrackerToken,
    /// These two are since the last [`PendingBatches::send_confirms`].
    confirms: Confirms,
    freed: usize,
    is_listed: bool,
}

pub struct PendingBatches {
    pub metrics: Arc<UpstreamMetrics>,
    open: TagMap<PendingBatch>,
    /// The batches with a message that was settled since the last [`PendingBatches::send_confirms`].
    listed: Vec<u64>,
    /// When the first message that the broker has acked since then was accepted.
    timed: Option<Instant>,
}

impl PendingMessage {
    pub fn for_resending(self) -> Self {
        Self { was_sent: true, was_returned: WasReturned::No, ..self }
    }
}

impl PendingBatches {
    pub fn new(metrics: Arc<UpstreamMetrics>) -> Self {
        Self { metrics, open: TagMap::default(), listed: Vec::new(), timed: None }
    }

    pub fn accept(
        &mut self,
        Batch { caller, period, timeout, reply, messages, unsettled: _token }: Batch,
        share: Permit,
        now: Instant,
    ) -> impl Iterator<Item = PendingMessage> + use<> {
        debug_assert!(!messages.is_empty(), "an empty batch would never be settled");
        let batch = self.open.push(|| PendingBatch {
            caller,
            period,
            accepted: now,
            reply,
            unsettled: messages.len(),
            share,
            _token,
            confirms: Confirms::new(),
            freed: 0,
            is_listed: false,
        });
        let (deadline, was_returned) = (now + timeout, WasReturned::No);
        let pending =
            move |outbound| PendingMessage { outbound, deadline, was_sent: false, was_returned, batch };
        messages.into_iter().map(pending)
    }

    /// As of the last [`PendingBatches::send_confirms`].
    pub fn has_unsettled(&self) -> bool {
        !self.open.is_empty()
    }

    #[inline]
    pub fn tenant_and_period(&mut self, pending: &PendingMessage) -> (&str, u64) {
        self.open.get_mut(pending.batch).map_or(("", 0), |open| (&open.caller.name, open.period))
    }

    /// For a message that was sent on an earlier connection, any failure becomes "it may have arrived".
    pub fn fail(&mut self, pending: PendingMessage, failure: Failure) {
        self.metrics.deliveries.add(Delivered::Failed, 1);
        let failure = if pending.was_sent { Failure::Unknown(failure.to_string()) } else { failure };
        self.settle(pending, |outbound| outbound.failed(failure));
    }

    #[inline]
    fn settle(&mut self, pending: PendingMessage, confirm: impl FnOnce(OutboundMessage) -> Confirm) {
        debug_assert!(self.open.contains(pending.batch), "a message has outlived its batch");
        let Some(open) = self.open.get_mut(pending.batch) else { return };
        open.unsettled -= 1;
        open.freed += pending.outbound.share_of_budget();
        if let Some(id) = pending.outbound.publish_id {
            open.confirms.push((id, confirm(*pending.outbound)));
        }
        if !std::mem::replace(&mut open.is_listed, true) {
            self.listed.push(pending.batch);
        }
    }

    /// Passes on what has been settled since the last call.
    pub fn send_confirms(&mut self, now: Instant) {
        if let Some(accepted) = self.timed.take() {
            self.metrics.confirm_seconds.observe((now - accepted).as_secs_f64());
        }
        for batch in self.listed.drain(..) {
            let Some(open) = self.open.get_mut(batch) else { continue };
            open.is_listed = false;
            open.share.shrink(std::mem::take(&mut open.freed));
            open.reply.send(std::mem::take(&mut open.confirms));
            if open.unsettled == 0 {
                self.open.take(batch);
            }
        }
    }
}

impl Observer<PendingMessage> for PendingBatches {
    #[inline]
    fn settled(&mut self, pending: PendingMessage, is_ack: bool) {
        if self.timed.is_none() {
            self.timed = self.open.get_mut(pending.batch).map(|open| open.accepted);
        }
        let failure = match pending.was_returned {
            _ if !is_ack => Failure::Nacked,
            WasReturned::No => return self.settle(pending, |_| Confirm::Acked),
            WasReturned::Yes if pending.was_sent && pending.outbound.precision == Some(Precision::Body) => {
                Failure::Unknown(
                    "it reached no queue when it was sent again, but may have the first time".into(),
                )
            }
            WasReturned::Yes => return self.settle(pending, |it| Confirm::Returned(it.message.into())),
            WasReturned::Perhaps => Failure::unclear_return(),
        };
        self.settle(pending, |outbound| outbound.failed(failure));
    }

    fn returned(&mut self, pending: &mut PendingMessage, _: Message) {
        pending.was_returned = WasReturned::Yes;
    }

    fn perhaps_returned(&mut self, pending: &mut PendingMessage) {
        pending.was_returned = WasReturned::Perhaps;
    }
}
