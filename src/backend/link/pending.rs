//! A link's unsettled batches. Confirms are collected here, so that each publisher is woken once for many.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::batch::{Batch, Confirm, Confirms, OutboundMessage, OutboundMessages, Reply};
use crate::backend::channel::{Observer, Precision};
use crate::backend::{Failure, TagMap};
use crate::metrics::{Delivered, UpstreamMetrics};
use crate::policy::Caller;
use crate::wire::message::Head;

/// A message that a link has accepted and not yet settled.
pub struct PendingMessage {
    pub outbound: Box<OutboundMessage>,
    pub deadline: Instant,
    /// Whether it may be what made the broker close the last connection. It is then sent alone.
    pub is_suspect: bool,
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
    is_shared: bool,
    token: TaskTrackerToken,
    /// Since the last [`PendingBatches::send_confirms`].
    confirms: Confirms,
    is_listed: bool,
}

/// Of a message's batch.
#[derive(Default)]
pub struct Sender<'a> {
    pub tenant: &'a str,
    pub period: u64,
    pub is_shared: bool,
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
    pub fn for_resending(mut self) -> Self {
        self.outbound.was_sent = true;
        Self { was_returned: WasReturned::No, ..self }
    }
}

impl PendingBatches {
    pub fn new(metrics: Arc<UpstreamMetrics>) -> Self {
        Self { metrics, open: TagMap::default(), listed: Vec::new(), timed: None }
    }

    pub fn accept(
        &mut self,
        Batch { caller, period, is_shared, timeout, reply, messages, unsettled: token }: Batch,
        now: Instant,
    ) -> impl Iterator<Item = PendingMessage> + use<> {
        debug_assert!(!messages.is_empty(), "an empty batch would never be settled");
        let batch = self.open.push(|| PendingBatch {
            caller,
            period,
            accepted: now,
            reply,
            unsettled: messages.len(),
            is_shared,
            token,
            confirms: Confirms::new(),
            is_listed: false,
        });
        let (deadline, was_returned) = (now + timeout, WasReturned::No);
        let pending =
            move |outbound| PendingMessage { outbound, deadline, is_suspect: false, was_returned, batch };
        messages.into_iter().map(pending)
    }

    /// As of the last [`PendingBatches::send_confirms`].
    pub fn has_unsettled(&self) -> bool {
        !self.open.is_empty()
    }

    #[inline]
    pub fn sender_of(&mut self, pending: &PendingMessage) -> Sender<'_> {
        let open = self.open.get_mut(pending.batch);
        open.map_or(Sender::default(), |it| Sender {
            tenant: &it.caller.name,
            period: it.period,
            is_shared: it.is_shared,
        })
    }

    /// Makes batches again of all that is left of some, in their order, for another link.
    pub fn take_back(&mut self, messages: Vec<PendingMessage>, now: Instant) -> Vec<Batch> {
        self.send_confirms(now);
        let mut by_batch = BTreeMap::<_, OutboundMessages>::new();
        messages
            .into_iter()
            .for_each(|it| by_batch.entry((it.batch, it.deadline)).or_default().push(it.outbound));
        let rebuild = |((batch, deadline), messages): ((u64, Instant), OutboundMessages)| {
            let PendingBatch { caller, period, reply, token, unsettled, .. } = self.open.take(batch)?;
            debug_assert_eq!(unsettled, messages.len(), "a batch is split between two links");
            Some(Batch {
                caller,
                period,
                is_shared: false,
                timeout: deadline - now,
                reply,
                messages,
                unsettled: token,
            })
        };
        by_batch.into_iter().filter_map(rebuild).collect()
    }

    /// For a message that was sent on an earlier connection, any failure becomes "it may have arrived".
    pub fn fail(&mut self, pending: PendingMessage, failure: Failure) {
        self.metrics.deliveries.add(Delivered::Failed, 1);
        let failure = if pending.outbound.was_sent { Failure::Unknown(failure.to_string()) } else { failure };
        self.settle(pending, |outbound| outbound.failed(failure));
    }

    #[inline]
    fn settle(&mut self, pending: PendingMessage, confirm: impl FnOnce(OutboundMessage) -> Confirm) {
        debug_assert!(self.open.contains(pending.batch), "a message has outlived its batch");
        let Some(open) = self.open.get_mut(pending.batch) else { return };
        open.unsettled -= 1;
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
            WasReturned::Yes
                if pending.outbound.was_sent && pending.outbound.precision == Some(Precision::Body) =>
            {
                Failure::Unknown(
                    "it reached no queue when it was sent again, but may have the first time".into(),
                )
            }
            WasReturned::Yes => return self.settle(pending, |it| Confirm::Returned(it.message.head.into())),
            WasReturned::Perhaps => Failure::unclear_return(),
        };
        self.settle(pending, |outbound| outbound.failed(failure));
    }

    fn returned(&mut self, pending: &mut PendingMessage, _: &Head) -> Option<Head> {
        pending.was_returned = WasReturned::Yes;
        None
    }

    fn perhaps_returned(&mut self, pending: &mut PendingMessage) {
        pending.was_returned = WasReturned::Perhaps;
    }
}
