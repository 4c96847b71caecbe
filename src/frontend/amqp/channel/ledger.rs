//! The confirm ledger of one client channel: the answers of several brokers, as one sequence of tags.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::backend::channel::Observer;
use crate::backend::link::{Confirm, PublishId};
use crate::backend::{Failure, TagMap};
use crate::metrics::Metrics;
use crate::pipeline::{Merge, Outcome, Return};
use crate::wire::message::{Head, Message};
use crate::wire::method::Ack;
use crate::wire::output::Output;

const CONFIRM_BYTES: usize = 21;

pub struct Ledger {
    channel: u16,
    incarnation: u32,
    metrics: Arc<Metrics>,
    /// By publish number.
    open: TagMap<Merge>,
    /// How many confirms the links owe.
    pub on_links: usize,
    /// With confirms on: the number of the last publish before them. The client's tags count from there.
    tag_base: Option<u64>,
    /// The first publish that will get no answer, because its channel closes over it.
    abandoned: Option<u64>,
    has_wanted_returns: bool,
    /// The last publish before the last tick.
    last_at_tick: u64,
    /// Returns for what the rules could not route in the open transaction.
    uncommitted_returns: Vec<Message>,
    /// What the open transaction holds of the budget.
    pub held_until_commit: usize,
    /// Those that only closing the channel can tell the client.
    failures: VecDeque<Arc<Failure>>,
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
        // A gap is not acked, so no run reaches across it.
        let range =
            self.0.extract_if(.., |run| run.0 < first_gap).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        if let Some((first, last)) = range {
            Ack { tag: last, multiple: first != last, positive: true }.put(out, channel);
        }
        self.0.sort_unstable();
        for tag in self.0.iter().flat_map(|&(first, last)| first..=last) {
            Ack { tag, multiple: false, positive: true }.put(out, channel);
        }
        self.0.clear();
    }
}

impl Ledger {
    pub fn new(channel: u16, incarnation: u32, metrics: Arc<Metrics>) -> Self {
        Self {
            channel,
            incarnation,
            metrics,
            open: TagMap::default(),
            on_links: 0,
            tag_base: None,
            abandoned: None,
            has_wanted_returns: false,
            last_at_tick: 0,
            uncommitted_returns: Vec::new(),
            held_until_commit: 0,
            failures: VecDeque::new(),
            returns: Vec::new(),
            return_bytes: 0,
            acks: Acks::default(),
            nacks: Vec::new(),
        }
    }

    pub fn select_confirms(&mut self) {
        self.tag_base.get_or_insert(self.open.last_tag());
    }

    /// Enters a publish with at least one delivery, and gives its number.
    #[inline(always)]
    pub fn open(&mut self, merge: Merge) -> u64 {
        self.has_wanted_returns |= merge.wants_return();
        self.open.push(|| merge)
    }

    /// Enters a publish that awaits nothing.
    pub fn open_settled(&mut self) -> u64 {
        let publish = self.open.push(Merge::default);
        self.open.take(publish);
        self.acks.add(self.tag_of(publish));
        publish
    }

    #[inline]
    pub fn id_of(&self, publish: u64) -> PublishId {
        PublishId { channel: self.channel, incarnation: self.incarnation, publish }
    }

    pub fn queue_return(&mut self, message: Message) {
        self.return_bytes += message.size();
        self.returns.push(message);
    }

    pub fn queue_return_at_commit(&mut self, message: Message) {
        self.held_until_commit += message.size();
        self.uncommitted_returns.push(message);
    }

    pub fn end_transaction(&mut self, is_committed: bool) {
        self.held_until_commit = 0;
        for message in std::mem::take(&mut self.uncommitted_returns).into_iter().filter(|_| is_committed) {
            self.queue_return(message);
        }
    }

    /// Gives a head if the client is to get the broker's body under that.
    fn note_return(&mut self, publish: u64, head: &Head) -> Option<Head> {
        match self.open.get_mut(publish)?.note_return(head, None, &self.metrics)? {
            Return::Head(head) => return Some(head),
            Return::Whole(message) => self.queue_return(message),
        }
        None
    }

    #[inline]
    pub fn handle_link_confirm(&mut self, id: PublishId, confirm: Confirm) {
        let (returned, result) = confirm.into_parts();
        self.on_links -= 1;
        let relayed = returned.and_then(|head| self.note_return(id.publish, &head));
        debug_assert!(relayed.is_none(), "a link has no body to relay");
        self.settle(id.publish, result);
    }

    /// One delivery is over.
    #[inline(always)]
    pub fn settle(&mut self, publish: u64, result: Result<(), Arc<Failure>>) {
        match self.open.conclude(publish, |merge| merge.settle(result).then(|| merge.outcome(&self.metrics)))
        {
            None => {}
            Some(Outcome::Routed | Outcome::Unroutable) => self.acks.add(self.tag_of(publish)),
            Some(Outcome::Failed(failure)) => self.fail(publish, failure.is_refusal(), failure),
            Some(Outcome::Partial(failure)) => self.fail(publish, false, failure),
        }
    }

    /// A broker does not nack a publish that it refuses, but closes the channel. Without confirms, that is the only way
    /// to tell of any failure.
    #[cold]
    fn fail(&mut self, publish: u64, is_refused: bool, failure: Arc<Failure>) {
        match self.tag_of(publish) {
            Some(tag) if !is_refused => return self.nacks.push(tag),
            Some(_) => self.abandon(publish),
            None => {}
        }
        self.failures.push_back(failure);
    }

    #[inline(always)]
    pub fn has_failure(&self) -> bool {
        !self.failures.is_empty()
    }

    /// The next failure that the channel must close over.
    #[inline(always)]
    pub fn take_failure(&mut self) -> Option<Arc<Failure>> {
        self.failures.pop_front()
    }

    /// Nacks each publish of which a delivery has failed, without waiting for its other deliveries.
    pub fn nack_failed(&mut self) {
        let failed = self.open.after(0).filter(|(_, merge)| merge.has_failed());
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

    #[inline]
    fn tag_of(&self, publish: u64) -> Option<u64> {
        publish.checked_sub(self.tag_base?).filter(|tag| *tag > 0)
    }

    #[inline(always)]
    pub fn has_unwritten(&self) -> bool {
        !(self.acks.0.is_empty() && self.returns.is_empty() && self.nacks.is_empty())
    }

    /// Roughly how many bytes wait for [`Ledger::write`].
    pub fn unwritten_bytes(&self) -> usize {
        self.return_bytes + CONFIRM_BYTES * (self.returns.len() + self.acks.0.len() + self.nacks.len())
    }

    /// Appends the returns, then the nacks, then the acks, as one range wherever no gap is in the way.
    pub fn write(&mut self, out: &mut Output, frame_max: usize) {
        let channel = self.channel;
        self.returns.drain(..).for_each(|message| message.put_return(out, channel, frame_max));
        self.return_bytes = 0;
        self.nacks.drain(..).for_each(|tag| Ack { tag, multiple: false, positive: false }.put(out, channel));
        let first_gap = self.oldest().into_iter().chain(self.abandoned).min();
        let first_gap = first_gap.map_or(u64::MAX, |publish| self.tag_of(publish).unwrap_or(0));
        self.acks.write(first_gap, out, channel);
    }

    /// Whether nothing was published since the last call.
    pub fn take_is_quiet(&mut self) -> bool {
        std::mem::replace(&mut self.last_at_tick, self.open.last_tag()) == self.open.last_tag()
    }

    pub fn shrink_to_fit(&mut self) {
        self.open.shrink_to_fit();
        self.returns.shrink_to_fit();
        self.acks.0.shrink_to_fit();
        self.nacks.shrink_to_fit();
    }

    /// The memory that it holds, apart from messages that are charged by themselves.
    #[inline]
    pub fn held(&self) -> usize {
        self.open.held()
            + size_of::<Message>() * self.returns.capacity()
            + 16 * self.acks.0.capacity()
            + 8 * self.nacks.capacity()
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

    /// Whether the client has ever asked for the return of a publish that went to a broker.
    pub fn has_wanted_returns(&self) -> bool {
        self.has_wanted_returns
    }
}

/// For the deliveries on the home channel, each of which carries its publish's number.
impl Observer<u64> for Ledger {
    #[inline(always)]
    fn settled(&mut self, publish: u64, is_ack: bool) {
        self.settle(publish, if is_ack { Ok(()) } else { Err(Failure::Nacked.into()) });
    }

    fn returned(&mut self, publish: &mut u64, head: &Head) -> Option<Head> {
        self.note_return(*publish, head)
    }

    fn perhaps_returned(&mut self, publish: &mut u64) {
        self.open
            .get_mut(*publish)
            .into_iter()
            .for_each(|it| it.note_failure(Failure::unclear_return().into()));
    }

    fn queued(&mut self, publish: &u64) {
        self.open.get_mut(*publish).into_iter().for_each(|merge| merge.note_queued(&self.metrics));
    }
}

#[cfg(test)]
mod tests;
