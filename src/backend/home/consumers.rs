//! A channel's consumers and unacked deliveries, so that keyway can end them without closing the channel.
//!
//! A consumer is forgotten only once the broker has confirmed its end.

mod table;

use std::collections::VecDeque;

use tokio::time::Instant;

use crate::policy::Refusal;
use crate::wire::Malformed;
use crate::wire::command::Command;
use crate::wire::method::{self, Ack, Method, MethodId};
use table::{Consumer, State, Table};

const MAX_CONSUMERS: usize = 65_536;

#[derive(Default)]
pub struct Consumers {
    table: Table,
    last_serial: u64,
    /// The serials of the unanswered `basic.consume`.
    awaited: VecDeque<u64>,
    /// The serials of those that keyway may have to cancel.
    unwanted: Vec<u64>,
    /// Whether a cancel or the requeue may be waiting to be sent.
    has_work: bool,
    unacked: Unacked,
    /// Set while consumers are being ended, since their deliveries may have to be withheld.
    stopping: Option<Stopping>,
}

/// An upper bound on the deliveries that the client has not settled.
#[derive(Default)]
struct Unacked {
    is_counted: bool,
    /// A stream keeps its messages anyway, and before 3.13 RabbitMQ drops a connection that asks to requeue them.
    is_from_stream: bool,
    count: u64,
    last_tag: u64,
    /// Whether the open transaction has settled some. A requeue leaves those where they are.
    are_in_transaction: bool,
}

#[derive(Default)]
struct Stopping {
    /// If not, only consumers that were ending anyway have lost their grant.
    is_for_all: bool,
    requeue: Requeue,
    revoked_at: Option<Instant>,
    /// Whether a delivery that cannot be requeued has come since the last check.
    has_no_ack_delivery: bool,
}

#[derive(Default, PartialEq, Eq)]
enum Requeue {
    #[default]
    NotWanted,
    Wanted,
    Sent,
}

impl Unacked {
    fn can_be_requeued(&self) -> bool {
        self.count > 0 && !self.is_from_stream
    }
}

impl Consumers {
    /// None is left, and the broker has taken back all that they held.
    pub fn requeued() -> Self {
        let stopping = Stopping { is_for_all: true, requeue: Requeue::Sent, ..Stopping::default() };
        Self { stopping: Some(stopping), ..Self::default() }
    }

    /// For a `basic.consume`, which is given a tag if it has none and `nowait` would hide the broker's.
    pub fn add(&mut self, consume: &mut Command) -> Result<(), Refusal> {
        if self.table.len() == MAX_CONSUMERS {
            return Err(Refusal::Unsupported("a channel can have at most 65536 consumers"));
        }
        self.last_serial += 1;
        if consume.expects_reply() {
            self.awaited.push_back(self.last_serial);
        } else if consume.names[1].is_empty() {
            consume.names[1] = format!("keyway.ctag-{}", self.last_serial).as_bytes().into();
        }
        let (queue, tag, is_no_ack) =
            (consume.names[0][..].into(), consume.names[1][..].into(), consume.is_no_ack());
        let consumer = Consumer { tag, queue, is_no_ack, is_revoked: false, state: State::Active };
        self.table.insert(self.last_serial, consumer);
        self.unacked.is_counted |= !is_no_ack;
        self.unacked.is_from_stream |= consume.arguments().get(b"x-stream-offset").is_some();
        Ok(())
    }

    pub fn note_get(&mut self, get: &Command) {
        self.unacked.is_counted |= !get.is_no_ack();
    }

    pub fn handle_consume_ok(&mut self, tag: &[u8]) {
        let Some(serial) = self.awaited.pop_front() else { return };
        if self
            .table
            .update(serial, |consumer| consumer.tag = tag.into())
            .is_some_and(|it| it.state == State::Unwanted)
        {
            self.unwanted.push(serial);
            self.has_work = true;
        }
    }

    /// Passes the client's `basic.cancel` on. It asks for the broker's answer even where the client does not.
    pub fn handle_client_cancel(
        &mut self,
        cancel: Method<'_>,
        out: &mut Vec<u8>,
        channel: u16,
    ) -> Result<(), Malformed> {
        let (tag, is_awaited) = method::parse_cancel(cancel.arguments)?;
        let running = self.running(tag).next();
        running.and_then(|serial| self.table.update(serial, |it| it.state = State::Cancelled { is_awaited }));
        method::put_cancel(out, channel, tag, is_awaited || running.is_some());
        Ok(())
    }

    /// After a consumer timeout RabbitMQ 4.3 sends this but keeps the consumer, so keyway cancels it for good.
    pub fn handle_broker_cancel(&mut self, tag: &[u8]) {
        let mut running = self.running(tag);
        let (Some(serial), successor) = (running.next(), running.next()) else { return };
        drop(running);
        // The client has used the tag again, so a cancel would end the wrong consumer.
        if successor.is_some() {
            drop(self.table.remove(serial))
        } else {
            self.mark_unwanted(serial)
        }
        self.has_work = true;
    }

    fn mark_unwanted(&mut self, serial: u64) {
        self.table.update(serial, |consumer| consumer.state = State::Unwanted);
        self.unwanted.push(serial);
    }

    fn running(&self, tag: &[u8]) -> impl Iterator<Item = u64> {
        self.table.with_tag(tag, false).map(|(serial, _)| serial)
    }

    /// Whether the client gets it too.
    pub fn handle_cancel_ok(&mut self, tag: &[u8]) -> bool {
        let cancelled = self.table.with_tag(tag, true).next().map(|(serial, _)| serial);
        let Some(ended) = cancelled.and_then(|serial| self.table.remove(serial)) else { return true };
        self.stopping.take_if(|it| !it.is_for_all && self.table.counts().revoked == 0);
        self.has_work |= self.stopping.is_some();
        ended.state == State::Cancelled { is_awaited: true }
    }

    /// Whether the client gets it too.
    pub fn handle_recover_ok(&mut self) -> bool {
        self.unacked.count = 0;
        !self.has_requeued()
    }

    /// For a `basic.deliver` or `basic.get-ok`. False if the client must not get the message.
    #[inline]
    pub fn handle_delivery(&mut self, delivery: Method<'_>) -> bool {
        self.unacked.last_tag += 1;
        self.unacked.count += u64::from(self.unacked.is_counted);
        self.stopping.is_none() || delivery.id == MethodId::GET_OK || self.handle_late_delivery(delivery)
    }

    /// A delivery that needs no ack has left its queue for good, so even a revoked consumer gets it.
    #[cold]
    fn handle_late_delivery(&mut self, delivery: Method<'_>) -> bool {
        let tag = delivery.leading_name().unwrap_or_default();
        let mut with_tag =
            self.table.with_tag(tag, true).take(1).chain(self.table.with_tag(tag, false).take(1));
        let consumer = with_tag.find_map(|(_, it)| it.takes_from_queue().then_some(it));
        let (Some(consumer), Some(stopping)) = (consumer, &mut self.stopping) else { return true };
        stopping.has_no_ack_delivery |= consumer.is_no_ack;
        consumer.is_no_ack || !consumer.is_revoked
    }

    /// For the client's ack, nack or reject. False if the broker has taken the delivery back.
    #[inline]
    pub fn handle_settlement(&mut self, settlement: Method<'_>, is_final: bool) -> bool {
        if let (Ok(Ack { tag, multiple, .. }), true) = (Ack::parse(settlement), is_final) {
            let is_for_all =
                multiple && settlement.id != MethodId::REJECT && [0, self.unacked.last_tag].contains(&tag);
            self.unacked.count = if is_for_all { 0 } else { self.unacked.count.saturating_sub(1) };
        }
        self.unacked.are_in_transaction |= !is_final && !self.has_requeued();
        !self.has_requeued()
    }

    /// A rollback leaves its deliveries unacked, and after the requeue nothing else would free them.
    pub fn end_transaction(&mut self, is_committed: bool) {
        self.unacked.are_in_transaction &= !is_committed && self.has_requeued();
    }

    /// Whether it holds deliveries that only a commit or the end of the channel frees.
    pub fn awaits_commit(&self) -> bool {
        self.unacked.are_in_transaction
    }

    #[inline]
    fn has_requeued(&self) -> bool {
        self.stopping.as_ref().is_some_and(|stopping| stopping.requeue == Requeue::Sent)
    }

    /// Ends every consumer. With `requeue`, the unacked deliveries then go back to their queues.
    pub fn stop(&mut self, requeue: bool) {
        let stopping = self.stopping.get_or_insert_default();
        stopping.is_for_all = true;
        if requeue && stopping.requeue == Requeue::NotWanted {
            stopping.requeue = Requeue::Wanted;
        }
        if self.table.counts().active > 0 {
            let active =
                self.table.iter().filter(|(_, it)| it.state == State::Active && it.takes_from_queue());
            Vec::from_iter(active.map(|(serial, _)| serial))
                .into_iter()
                .for_each(|serial| self.mark_unwanted(serial));
        }
        self.has_work = true;
    }

    /// If `permit` refuses the queue of any consumer, all are stopped. Gives the first refusal.
    pub fn review<E>(
        &mut self,
        now: Instant,
        mut permit: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut first, mut revoked) = (Ok(()), Vec::new());
        for (serial, consumer) in self.table.iter().filter(|(_, it)| it.takes_from_queue()) {
            let permitted = permit(&consumer.queue);
            revoked.extend(permitted.is_err().then_some(serial));
            // One that is ending by itself is no reason to close the channel.
            if consumer.state == State::Active {
                first = first.and(permitted);
            }
        }
        revoked.into_iter().for_each(|serial| _ = self.table.update(serial, |it| it.is_revoked = true));
        if self.table.counts().revoked > 0 {
            self.stopping.get_or_insert_default().revoked_at.get_or_insert(now);
        }
        first.inspect_err(|_| self.stop(false))
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.has_work
    }

    /// Call only between two messages to the broker.
    pub fn write(&mut self, out: &mut Vec<u8>, channel: u16) {
        if !std::mem::take(&mut self.has_work) {
            return;
        }
        for serial in std::mem::take(&mut self.unwanted) {
            self.table.update(serial, |consumer| {
                if consumer.state == State::Unwanted && !consumer.tag.is_empty() {
                    method::put_cancel(out, channel, &consumer.tag, true);
                    consumer.state = State::Cancelled { is_awaited: false };
                }
            });
        }
        // The requeue waits for the last cancel, or a consumer would be given the messages again.
        let is_due = !self.is_consuming() && self.unacked.can_be_requeued();
        if let Some(stopping) = self.stopping.as_mut().filter(|it| is_due && it.requeue == Requeue::Wanted) {
            method::put(out, channel, MethodId::RECOVER, &[1]);
            stopping.requeue = Requeue::Sent;
        }
    }

    /// The channel is gone from the broker.
    pub fn clear(&mut self) {
        *self = Self::default();
    }

    pub fn is_consuming(&self) -> bool {
        self.table.counts().on_queues > 0
    }

    /// Whether a message that is on its way would be lost if the client heard no more.
    pub fn has_no_ack_consumer(&self) -> bool {
        self.table.counts().no_ack > 0
    }

    /// Whether it keeps messages from other consumers.
    pub fn holds_messages(&self) -> bool {
        self.is_consuming() || self.unacked.can_be_requeued() || self.awaits_commit()
    }

    /// Since when a consumer has been running without its grant, and whether it needs no acks.
    pub fn revoked(&self) -> Option<(Instant, bool)> {
        let counts = self.table.counts();
        Some((self.stopping.as_ref()?.revoked_at.filter(|_| counts.revoked > 0)?, counts.revoked_no_ack > 0))
    }

    /// Roughly the memory that it holds.
    #[inline]
    pub fn held(&self) -> usize {
        self.table.counts().bytes + 8 * (self.awaited.capacity() + self.unwanted.capacity())
    }

    /// Whether a consumer that should have ended has got a message without an ack, since the last call.
    pub fn take_no_ack_delivery(&mut self) -> bool {
        self.stopping.as_mut().is_some_and(|stopping| std::mem::take(&mut stopping.has_no_ack_delivery))
    }
}
