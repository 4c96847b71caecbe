//! One outcome for a publish, from the answers to each of its deliveries.

use std::sync::Arc;

use super::rewrite::restore;
use crate::backend::{Failure, Permit};
use crate::metrics::{MetricHandle, Metrics};
use crate::wire::content::ContentHeader;
use crate::wire::message::{Head, Message};

#[derive(Debug, Default)]
pub struct Merge {
    unsettled: u32,
    unreturned: u32,
    /// Those that have neither come back nor failed. Once all are settled, each of them is in a queue.
    maybe_queued: u32,
    needs_only_one: bool,
    failure: Option<Arc<Failure>>,
    handle: MetricHandle,
    on_return: OnReturn,
}

/// How many deliveries the publisher's answer waits for.
pub enum Awaited {
    All(u32),
    /// They are optional, so one in a queue makes up for the failure of the others.
    Any(u32),
}

/// What the publisher gets if its publish reaches no queue.
#[derive(Debug, Default)]
pub enum OnReturn {
    #[default]
    Nothing,
    /// The broker's return, which shows the message as it was published.
    AsIs,
    /// The broker's return, with keyway's rewriting undone by the head that the client sent.
    Restore(Box<(Head, Permit)>),
    /// The message as it was published, with what the broker did to its properties.
    Whole(Box<Message>),
}

/// A return for the publisher.
pub enum Return {
    /// The broker's body goes with it.
    Head(Head),
    Whole(Message),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Routed,
    Unroutable,
    /// No destination is known to have queued it.
    Failed(Arc<Failure>),
    /// Some destinations queued it, and another failed like this.
    Partial(Arc<Failure>),
}

impl Merge {
    #[inline(always)]
    pub(super) fn new(awaited: Awaited, handle: MetricHandle, on_return: OnReturn) -> Self {
        let (Awaited::All(count) | Awaited::Any(count)) = awaited;
        let needs_only_one = matches!(awaited, Awaited::Any(_));
        Self {
            unsettled: count,
            unreturned: count,
            maybe_queued: count,
            needs_only_one,
            failure: None,
            handle,
            on_return,
        }
    }

    #[cfg(test)]
    pub fn of(deliveries: u32) -> Self {
        Self::new(Awaited::All(deliveries), MetricHandle::default(), OnReturn::Nothing)
    }

    pub fn is_settled(&self) -> bool {
        self.unsettled == 0
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    #[inline(always)]
    pub fn wants_return(&self) -> bool {
        !matches!(self.on_return, OnReturn::Nothing)
    }

    #[inline(always)]
    pub fn holds_budget(&self) -> bool {
        matches!(self.on_return, OnReturn::Restore(_) | OnReturn::Whole(_))
    }

    /// Roughly the bytes that it keeps for a return.
    #[inline(always)]
    pub fn held(&self) -> usize {
        match &self.on_return {
            OnReturn::Nothing | OnReturn::AsIs => 0,
            OnReturn::Restore(kept) => kept.1.bytes(),
            OnReturn::Whole(message) => message.size(),
        }
    }

    /// For a message that is held whole, whose publisher wants it back if no queue takes it.
    pub fn keep_for_return(&mut self, original: Message) {
        self.on_return = OnReturn::Whole(original.into());
    }

    /// A delivery reached a queue, although it is not confirmed yet.
    pub fn note_queued(&self, metrics: &Metrics) {
        metrics.note_routed(self.handle);
    }

    /// A delivery reached no queue. Once none has, this counts that and gives the publisher's return, if it wants one.
    /// `key` is the final key, for a caller that has kept it.
    pub fn note_return(&mut self, head: &Head, key: Option<&[u8]>, metrics: &Metrics) -> Option<Return> {
        debug_assert!(self.unreturned > 0, "a delivery has come back twice");
        self.maybe_queued = self.maybe_queued.saturating_sub(1);
        self.unreturned -= 1;
        if self.unreturned > 0 {
            return None;
        }
        metrics.count_returned(self.handle, key.unwrap_or(head.address().parts().key));
        Some(match std::mem::take(&mut self.on_return) {
            OnReturn::Nothing => return None,
            OnReturn::AsIs => Return::Head(head.clone()),
            OnReturn::Restore(kept) => {
                Return::Head(restore(&kept.0, head, ContentHeader::body_size_of(head.header()).ok()?))
            }
            OnReturn::Whole(kept) => Return::Whole(Message {
                head: restore(&kept.head, head, kept.body.len() as u64),
                body: kept.body,
            }),
        })
    }

    #[cold]
    pub fn note_failure(&mut self, failure: Arc<Failure>) {
        self.maybe_queued = self.maybe_queued.saturating_sub(1);
        // "It may have arrived" must not hide behind "it did not".
        if self.failure.is_none() || matches!(*failure, Failure::Unknown(_)) {
            self.failure = Some(failure);
        }
    }

    /// For each delivery, after its return if it has one. True once all are settled.
    #[inline(always)]
    pub fn settle(&mut self, result: Result<(), Arc<Failure>>) -> bool {
        debug_assert!(!self.is_settled(), "a delivery is settled twice");
        if let Err(failure) = result {
            self.note_failure(failure);
        }
        self.unsettled -= 1;
        self.is_settled()
    }

    #[inline(always)]
    pub fn outcome(&mut self, metrics: &Metrics) -> Outcome {
        debug_assert!(self.is_settled(), "a publish is answered before its deliveries are");
        match self.failure.take() {
            None if self.unreturned == 0 => Outcome::Unroutable,
            Some(failure) if self.maybe_queued == 0 => Outcome::Failed(failure),
            Some(failure) if !self.needs_only_one => Outcome::Partial(failure),
            _ => {
                self.note_queued(metrics);
                Outcome::Routed
            }
        }
    }
}
