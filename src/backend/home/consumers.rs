//! A channel's consumers and unacked deliveries, so that keyway can end them without closing the channel.
//!
//! A consumer is forgotten only once the broker has confirmed its end.

use std::collections::VecDeque;

use tokio::time::Instant;

use crate::key::{KeyBuf, REPLY_QUEUE};
use crate::policy::Refusal;
use crate::wire::Malformed;
use crate::wire::command::Command;
use crate::wire::method::{self, Ack, Method, MethodId};

const MAX_CONSUMERS: usize = 65_536;

#[derive(Default)]
pub struct Consumers {
    list: Vec<Consumer>,
    last_serial: u64,
    /// The serials of the unanswered `basic.consume`.
    awaited: VecDeque<u64>,
    /// Whether a cancel or the requeue may be waiting to be sent.
    has_work: bool,
    unacked: Unacked,
    /// Set while consumers are being ended, since their deliveries may have to be withheld.
    stopping: Option<Stopping>,
}

struct Consumer {
    serial: u64,
    /// Empty until the broker has chosen one.
    tag: KeyBuf,
    queue: KeyBuf,
    is_no_ack: bool,
    is_revoked: bool,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Active,
    /// keyway has yet to send its cancel.
    Unwanted,
    /// `is_awaited` says whether the client gets the `cancel-ok`.
    Cancelled {
        is_awaited: bool,
    },
}

/// An upper bound on the deliveries that the client has not settled.
#[derive(Default)]
struct Unacked {
    is_counted: bool,
    /// A stream keeps its messages anyway, and before 3.13 RabbitMQ drops a connection that asks to requeue them.
    is_from_stream: bool,
    count: u64,
    last_tag: u64,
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

impl Consumer {
    /// Later publishes may need a direct reply-to consumer, and it takes nothing from a queue.
    fn takes_from_queue(&self) -> bool {
        *self.queue != *REPLY_QUEUE
    }
}

impl Consumers {
    /// None is left, and the broker has taken back all that they held.
    pub fn requeued() -> Self {
        let stopping = Stopping { is_for_all: true, requeue: Requeue::Sent, ..Stopping::default() };
        Self { stopping: Some(stopping), ..Self::default() }
    }

    pub fn open_requests(&self) -> usize {
        self.awaited.len()
    }

    /// For a `basic.consume`, which is given a tag if it has none and `nowait` would hide the broker's.
    pub fn add(&mut self, consume: &mut Command) -> Result<(), Refusal> {
        if self.list.len() == MAX_CONSUMERS {
            return Err(Refusal::Unsupported("a channel can have at most 65536 consumers"));
        }
        self.last_serial += 1;
        if consume.expects_reply() {
            self.awaited.push_back(self.last_serial);
        } else if consume.names[1].is_empty() {
            consume.names[1] = format!("keyway.ctag-{}", self.last_serial).as_bytes().into();
        }
        let ([queue, tag, _], is_no_ack) = (consume.names.clone(), consume.is_no_ack());
        let (serial, state) = (self.last_serial, State::Active);
        self.list.push(Consumer { serial, tag, queue, is_no_ack, is_revoked: false, state });
        self.unacked.is_counted |= !is_no_ack;
        self.unacked.is_from_stream |= consume.arguments().get(b"x-stream-offset").is_some();
        Ok(())
    }

    pub fn note_get(&mut self, get: &Command) {
        self.unacked.is_counted |= !get.is_no_ack();
    }

    pub fn handle_consume_ok(&mut self, tag: &[u8]) {
        let serial = self.awaited.pop_front();
        if let Some(consumer) = self.list.iter_mut().rev().find(|it| Some(it.serial) == serial) {
            consumer.tag = tag.into();
            self.has_work |= consumer.state == State::Unwanted;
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
        let running = self.running(tag).next().map(|it| it.state = State::Cancelled { is_awaited });
        method::put_cancel(out, channel, tag, is_awaited || running.is_some());
        Ok(())
    }

    /// After a consumer timeout RabbitMQ 4.3 sends this but keeps the consumer, so keyway cancels it for good.
    pub fn handle_broker_cancel(&mut self, tag: &[u8]) {
        let mut running = self.running(tag);
        let (Some(consumer), successor) = (running.next(), running.next()) else { return };
        let (serial, has_successor) = (consumer.serial, successor.is_some());
        consumer.state = State::Unwanted;
        drop(running);
        self.has_work = true;
        // The client has used the tag again, so a cancel would end the wrong consumer.
        self.list.retain(|it| !(has_successor && it.serial == serial));
    }

    /// An empty tag names no consumer: it would stand for those that are still waiting for theirs.
    fn running(&mut self, tag: &[u8]) -> impl Iterator<Item = &mut Consumer> {
        let is_running = move |it: &&mut Consumer| {
            !tag.is_empty() && *it.tag == *tag && !matches!(it.state, State::Cancelled { .. })
        };
        self.list.iter_mut().filter(is_running)
    }

    /// Whether the client gets it too.
    pub fn handle_cancel_ok(&mut self, tag: &[u8]) -> bool {
        let is_cancelled = |it: &Consumer| *it.tag == *tag && matches!(it.state, State::Cancelled { .. });
        let Some(index) = self.list.iter().position(is_cancelled) else { return true };
        let ended = self.list.remove(index);
        self.stopping.take_if(|it| !it.is_for_all && !self.list.iter().any(|consumer| consumer.is_revoked));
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
        let consumer = self.list.iter().find(|it| *it.tag == *tag && it.takes_from_queue());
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
        !self.has_requeued()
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
        let active = self.list.iter_mut().filter(|it| it.state == State::Active && it.takes_from_queue());
        active.for_each(|consumer| consumer.state = State::Unwanted);
        self.has_work = true;
    }

    /// If `permit` refuses the queue of any consumer, all are stopped. Gives the first refusal.
    pub fn review<E>(
        &mut self,
        now: Instant,
        mut permit: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut first = Ok(());
        for consumer in self.list.iter_mut().filter(|it| it.takes_from_queue()) {
            let permitted = permit(&consumer.queue);
            consumer.is_revoked |= permitted.is_err();
            // One that is ending by itself is no reason to close the channel.
            if consumer.state == State::Active {
                first = first.and(permitted);
            }
        }
        if self.list.iter().any(|consumer| consumer.is_revoked) {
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
        for consumer in self.list.iter_mut().filter(|it| it.state == State::Unwanted && !it.tag.is_empty()) {
            method::put_cancel(out, channel, &consumer.tag, true);
            consumer.state = State::Cancelled { is_awaited: false };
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
        self.list.iter().any(Consumer::takes_from_queue)
    }

    /// Whether a message that is on its way would be lost if the client heard no more.
    pub fn has_no_ack_consumer(&self) -> bool {
        self.list.iter().any(|it| it.is_no_ack && it.takes_from_queue())
    }

    /// Whether it keeps messages from other consumers.
    pub fn holds_messages(&self) -> bool {
        self.is_consuming() || self.unacked.can_be_requeued()
    }

    /// Since when a consumer has been running without its grant, and whether it needs no acks.
    pub fn revoked(&self) -> Option<(Instant, bool)> {
        let mut revoked = self.list.iter().filter(|it| it.is_revoked).peekable();
        revoked.peek()?;
        Some((self.stopping.as_ref()?.revoked_at?, revoked.any(|it| it.is_no_ack)))
    }

    /// Whether a consumer that should have ended has got a message without an ack, since the last call.
    pub fn take_no_ack_delivery(&mut self) -> bool {
        self.stopping.as_mut().is_some_and(|stopping| std::mem::take(&mut stopping.has_no_ack_delivery))
    }
}
