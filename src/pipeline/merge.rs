//! One outcome for a publish, from the answers to each of its deliveries.

use std::sync::Arc;

use crate::backend::Failure;

#[derive(Debug)]
pub struct Merge {
    unsettled: u32,
    unreturned: u32,
    /// Those that have neither come back nor failed. Once all are settled, each of them is in a queue.
    promising: u32,
    /// Whether the deliveries are optional, so that one in a queue makes up for the failure of the others.
    needs_only_one: bool,
    failure: Option<Arc<Failure>>,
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
    #[inline]
    pub fn new(deliveries: usize, needs_only_one: bool) -> Self {
        let count = deliveries as u32;
        Self { unsettled: count, unreturned: count, promising: count, needs_only_one, failure: None }
    }

    pub fn is_settled(&self) -> bool {
        self.unsettled == 0
    }

    /// A delivery reached no queue. True once none of them has.
    pub fn note_return(&mut self) -> bool {
        self.promising = self.promising.saturating_sub(1);
        self.unreturned -= 1;
        self.unreturned == 0
    }

    #[cold]
    pub fn note_failure(&mut self, failure: Arc<Failure>) {
        self.promising = self.promising.saturating_sub(1);
        // "It may have arrived" must not hide behind "it did not".
        if self.failure.is_none() || matches!(*failure, Failure::Unknown(_)) {
            self.failure = Some(failure);
        }
    }

    /// True once every delivery is settled.
    #[inline]
    pub fn settle(&mut self, result: Result<(), Arc<Failure>>) -> bool {
        if let Err(failure) = result {
            self.note_failure(failure);
        }
        self.unsettled -= 1;
        self.is_settled()
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    #[inline]
    pub fn outcome(&mut self) -> Outcome {
        match self.failure.take() {
            None if self.unreturned == 0 => Outcome::Unroutable,
            None => Outcome::Routed,
            Some(failure) if self.promising == 0 => Outcome::Failed(failure),
            Some(_) if self.needs_only_one => Outcome::Routed,
            Some(failure) => Outcome::Partial(failure),
        }
    }
}
