//! The confirm ledger of one client channel: the answers of several brokers, as one sequence of tags.

use std::sync::Arc;

use crate::backend::{Confirm, Failure, Permit, TagMap};
use crate::metrics::{MetricHandle, Metrics};
use crate::pipeline::restore;
use crate::pipeline::{Merge, Outcome};
use crate::wire::message::{Head, Message};
use crate::wire::method::Ack;

const CONFIRM_BYTES: usize = 21;

/// What the client gets if its publish reaches no queue.
#[derive(Debug)]
pub enum OnReturn {
    /// It did not set `mandatory`.
    Nothing,
    /// The broker's return, which shows the message as it was published.
    AsIs,
    /// The broker's return, with keyway's rewriting undone by the head that the client sent.
    Restore(Box<(Head, Permit)>),
}

#[derive(Debug)]
struct Entry {
    merge: Merge,
    handle: MetricHandle,
    on_return: OnReturn,
}

#[derive(Debug, Default)]
pub struct Ledger {
    /// By publish number.
    open: TagMap<Entry>,
    /// With confirms on: the number of the last publish before them. The client's tags count from there.
    tag_base: Option<u64>,
    /// The first publish that will get no answer, because its channel closes over it.
    abandoned: Option<u64>,
    returns: Vec<Message>,
    return_bytes: usize,
    acks: Acks,
    nacks: Vec<u64>,
}

/// Runs of consecutive tags, each as its first and its last.
#[derive(Debug, Default)]
struct Acks(Vec<(u64, u64)>);

impl Acks {
    #[inline(always)]
    fn add(&mut self, tag: Option<u64>) {
        match (self.0.last_mut(), tag) {
            (Some((_, last)), Some(tag)) if *last + 1 == tag => *last = tag,
            (_, tag) => self.0.extend(tag.map(|tag| (tag, tag))),
        }
    }

    /// As one range up to `first_gap`, and singly from there.
    fn write(&mut self, first_gap: u64, out: &mut Vec<u8>, channel: u16) {
        self.0.sort_unstable();
        // A gap is not acked, so no run reaches across it.
        let (range, singles) = self.0.split_at(self.0.partition_point(|run| run.0 < first_gap));
        if let Some((&(first, _), &(_, last))) = range.first().zip(range.last()) {
            Ack { tag: last, multiple: first != last, positive: true }.put(out, channel);
        }
        for tag in singles.iter().flat_map(|&(first, last)| first..=last) {
            Ack { tag, multiple: false, positive: true }.put(out, channel);
        }
        self.0.clear();
    }
}

impl Ledger {
    pub fn select_confirms(&mut self) {
        self.tag_base.get_or_insert(self.open.last_tag());
    }

    /// How many publishes await a broker.
    pub fn unsettled(&self) -> usize {
        self.open.len()
    }

    /// The number of the first publish that awaits a broker.
    pub fn oldest(&self) -> Option<u64> {
        self.open.oldest().map(|(publish, _)| publish)
    }

    pub fn last_number(&self) -> u64 {
        self.open.last_tag()
    }

    pub fn shrink_to_fit(&mut self) {
        self.open.shrink_to_fit();
        self.returns.shrink_to_fit();
        self.acks.0.shrink_to_fit();
        self.nacks.shrink_to_fit();
    }

    /// Enters a publish with at least one delivery, and gives its number.
    #[inline(always)]
    pub fn open(&mut self, merge: Merge, handle: MetricHandle, on_return: OnReturn) -> u64 {
        self.open.push(|| Entry { merge, handle, on_return })
    }

    /// Enters a publish that awaits nothing.
    pub fn open_settled(&mut self) -> u64 {
        let publish = self.open(Merge::new(0, false), MetricHandle::default(), OnReturn::Nothing);
        self.open.take(publish);
        self.acks.add(self.tag_of(publish));
        publish
    }

    /// Roughly how many bytes wait for [`Ledger::write`].
    pub fn unwritten_bytes(&self) -> usize {
        self.return_bytes + CONFIRM_BYTES * (self.returns.len() + self.acks.0.len() + self.nacks.len())
    }

    pub fn queue_return(&mut self, message: Message) {
        self.return_bytes += message.size();
        self.returns.push(message);
    }

    /// One delivery reached a queue, although it is not confirmed yet.
    pub fn note_queued(&mut self, publish: u64, metrics: &Metrics) {
        self.open.get_mut(publish).into_iter().for_each(|entry| metrics.note_routed(entry.handle));
    }

    /// One delivery came back. It must still be settled.
    pub fn note_return(&mut self, publish: u64, mut message: Message, metrics: &Metrics) {
        let Some(entry) = self.open.get_mut(publish) else { return };
        if entry.merge.note_return() {
            metrics.count_returned(entry.handle, message.head.address().parts().key);
            match std::mem::replace(&mut entry.on_return, OnReturn::Nothing) {
                OnReturn::Nothing => return,
                OnReturn::AsIs => {}
                OnReturn::Restore(kept) => message.head = restore(&kept.0, &message.head),
            }
            self.queue_return(message);
        }
    }

    /// One delivery may have come back, so the publish cannot be acked. It must still be settled.
    pub fn note_unclear_return(&mut self, publish: u64) {
        self.open
            .get_mut(publish)
            .into_iter()
            .for_each(|entry| entry.merge.note_failure(Failure::unclear_return().into()));
    }

    /// One delivery is over. An error is one that only closing the channel can tell the client.
    #[inline(always)]
    pub fn settle(
        &mut self,
        publish: u64,
        result: Result<(), Arc<Failure>>,
        metrics: &Metrics,
    ) -> Result<(), Arc<Failure>> {
        let conclude =
            |entry: &mut Entry| entry.merge.settle(result).then(|| (entry.merge.outcome(), entry.handle));
        let Some((outcome, handle)) = self.open.conclude(publish, conclude) else { return Ok(()) };
        match (outcome, self.tag_of(publish)) {
            (Outcome::Routed, tag) => {
                metrics.note_routed(handle);
                self.acks.add(tag);
            }
            (Outcome::Unroutable, tag) => self.acks.add(tag),
            (Outcome::Failed(failure), Some(_))
                if matches!(*failure, Failure::Refused(_) | Failure::Login(_)) =>
            {
                self.abandon(publish);
                return Err(failure);
            }
            (Outcome::Failed(_) | Outcome::Partial(_), Some(tag)) => self.nacks.push(tag),
            (Outcome::Failed(failure) | Outcome::Partial(failure), None) => return Err(failure),
        }
        Ok(())
    }

    /// Nacks each publish of which a delivery has failed, without waiting for its other deliveries.
    pub fn nack_failed(&mut self) {
        let failed = self.open.after(0).filter(|(_, entry)| entry.merge.has_failed());
        for (publish, tag) in
            Vec::from_iter(failed.filter_map(|(publish, _)| Some((publish, self.tag_of(publish)?))))
        {
            self.open.take(publish);
            self.nacks.push(tag);
        }
    }

    /// The publish will get no answer, and holds nothing from now on.
    pub fn abandon(&mut self, publish: u64) {
        self.open.take(publish);
        self.abandoned = Some(self.abandoned.map_or(publish, |first| first.min(publish)));
    }

    /// [`Ledger::settle`], for a delivery that went over a link.
    pub fn settle_answer(
        &mut self,
        publish: u64,
        answer: Confirm,
        metrics: &Metrics,
    ) -> Result<(), Arc<Failure>> {
        let result = match answer {
            Confirm::Confirmed => Ok(()),
            Confirm::Returned(message) => {
                self.note_return(publish, *message, metrics);
                Ok(())
            }
            Confirm::Failed(failure) => Err(failure),
        };
        self.settle(publish, result, metrics)
    }

    #[inline]
    fn tag_of(&self, publish: u64) -> Option<u64> {
        publish.checked_sub(self.tag_base?).filter(|tag| *tag > 0)
    }

    /// Appends the returns, then the nacks, then the acks, as one range wherever no gap is in the way.
    #[inline]
    pub fn write(&mut self, out: &mut Vec<u8>, channel: u16, frame_max: usize) {
        if self.returns.is_empty() && self.nacks.is_empty() && self.acks.0.is_empty() {
            return;
        }
        self.returns.drain(..).for_each(|message| message.put_return(out, channel, frame_max));
        self.return_bytes = 0;
        self.nacks.drain(..).for_each(|tag| Ack { tag, multiple: false, positive: false }.put(out, channel));
        let first_gap = self.oldest().into_iter().chain(self.abandoned).min();
        let first_gap = first_gap.map_or(u64::MAX, |publish| self.tag_of(publish).unwrap_or(0));
        self.acks.write(first_gap, out, channel);
    }
}

#[cfg(test)]
mod tests;
