//! One channel of a home connection. To a [`BrokerChannel`] it adds what a client does besides publishing.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::connection::HomeConnection;
use super::consumers::Consumers;
use super::last_queue::LastQueue;
use crate::backend::channel::{BrokerChannel, Event, Mode, Observer, ReturnPart};
use crate::metrics::{Delivered, UpstreamMetrics};
use crate::policy::Refusal;
use crate::wire::Malformed;
use crate::wire::command::Command;
use crate::wire::content::ContentHeader;
use crate::wire::frame::{Frame, Kind};
use crate::wire::message::Head;
use crate::wire::method::{Close, Method, MethodId};

/// Without confirms, deliveries are settled by a fence after so many of them.
pub const FENCE_EVERY: usize = 256;
/// All threads write to the one histogram, so a channel adds to it at most this often.
const TIMING_INTERVAL: Duration = Duration::from_millis(10);

pub struct HomeChannel {
    /// Each delivery carries the number of its publish in the client's ledger.
    pub broker: BrokerChannel<u64, Fence>,
    pub consumers: Consumers,
    pub last_queue: LastQueue,
    incoming: BrokerFrameState,
    /// Unanswered `channel.open` and `confirm.select`.
    awaited_replies: u32,
    /// For each unanswered unbind: whether it is the client's own.
    awaited_unbinds: VecDeque<bool>,
    /// Whether deliveries without confirms hold budget, or hold up a close, until the next fence.
    wants_fence: bool,
    /// Unanswered `tx.commit`. Meanwhile RabbitMQ closes the whole connection over any method but a close.
    open_commits: u32,
    timing: Timing,
}

/// The frame that the broker must send next. A message for a consumer streams through, unless it is withheld.
#[derive(Clone, Copy)]
enum BrokerFrameState {
    Method,
    Header { is_relayed: bool },
    Body { left: u64, is_relayed: bool },
}

/// The sampling for `keyway_confirm_seconds`.
#[derive(Clone, Copy)]
enum Timing {
    Due,
    Running { tag: u64, sent: Instant },
    Resting { until: Instant },
}

/// Whose request a fence is, and so whether the client gets its answer.
#[derive(Debug, Default, PartialEq, Eq)]
pub enum Fence {
    #[default]
    Ours,
    Clients,
    /// keyway answers a request itself, with this reply. The fence makes the reply wait for its turn.
    Reply(MethodId),
}

/// What a frame from the broker leaves for the client's side to do.
pub enum ChannelEvent {
    Handled,
    /// The client gets the frame.
    Relay,
    /// The client gets this method, which has no arguments.
    Reply(MethodId),
    /// The client gets a return with this head. The frames of its body are relayed.
    Return(Box<Head>),
    /// The broker closed the channel.
    Failed(Box<Close>),
    /// The broker has answered our close.
    Closed,
}

impl HomeChannel {
    pub fn open(number: u16, out: &mut Vec<u8>) -> Self {
        Self {
            broker: BrokerChannel::open(number, out),
            consumers: Consumers::default(),
            last_queue: LastQueue::default(),
            incoming: BrokerFrameState::Method,
            awaited_replies: 1,
            awaited_unbinds: VecDeque::new(),
            wants_fence: false,
            open_commits: 0,
            timing: Timing::Due,
        }
    }

    /// After the broker has closed it. The client's acks are dropped from now on, since their tags mean nothing here.
    pub fn reopen(&mut self, out: &mut Vec<u8>) {
        debug_assert!(self.broker.is_closed(), "a channel is opened twice");
        *self = Self { consumers: Consumers::requeued(), ..Self::open(self.broker.number(), out) };
    }

    /// For the client's `confirm.select` or `tx.select`. False if the channel has a mode already.
    pub fn select(&mut self, select: Method<'_>, out: &mut Vec<u8>) -> Result<bool, Malformed> {
        let is_answered = select.id == MethodId::CONFIRM_SELECT && !select.flag()?;
        self.awaited_replies = self.awaited_replies.saturating_add(is_answered.into());
        Ok(self.broker.select(select, out))
    }

    /// For the client's `tx.commit` or `tx.rollback`.
    pub fn end_transaction(&mut self, method: Method<'_>, out: &mut Vec<u8>) {
        self.open_commits = self.open_commits.saturating_add((method.id == MethodId::TX_COMMIT).into());
        self.consumers.end_transaction(method.id == MethodId::TX_COMMIT);
        self.broker.send_as_fence(method, Fence::Clients, out);
    }

    pub fn send_command(
        &mut self,
        mut command: Command,
        connection: &mut HomeConnection,
        out: &mut Vec<u8>,
    ) -> Result<(), Refusal> {
        debug_assert!(self.broker.is_open(), "a command is sent on a channel that is not open");
        if command.is_exclusive_declare() {
            connection.forbid_reuse();
        }
        match command.id {
            MethodId::CONSUME => self.consumers.add(&mut command)?,
            MethodId::GET => self.consumers.note_get(&command),
            MethodId::QUEUE_DECLARE => self.last_queue.note_declare(&command),
            MethodId::QUEUE_DELETE => connection.generated_queues.remove(&command.names[0]),
            MethodId::QUEUE_UNBIND | MethodId::EXCHANGE_UNBIND => {
                self.awaited_unbinds.extend(command.expects_reply().then_some(true));
            }
            _ => {}
        }
        command.put(out, self.broker.number());
        Ok(())
    }

    /// The client does not get the broker's answer.
    pub fn send_own_unbind(&mut self, unbind: &Command, out: &mut Vec<u8>) {
        self.awaited_unbinds.extend(unbind.expects_reply().then_some(false));
        unbind.put(out, self.broker.number());
    }

    /// Roughly the memory that it holds for what the client has set up or asked for, apart from publishes.
    #[inline]
    pub fn held(&self) -> usize {
        self.consumers.held() + self.last_queue.held() + self.awaited_unbinds.capacity()
    }

    /// Sends what could not be sent in the middle of a message. A pause in reading must not keep it back.
    #[inline(always)]
    pub fn after_message(&mut self, out: &mut Vec<u8>) {
        if self.broker.mode() == Mode::Plain && self.broker.in_flight().unfenced() >= FENCE_EVERY as u64 {
            self.fence_unconfirmed(out);
        }
        self.write_cancels(out);
    }

    /// Without confirms, only a fence shows that the broker is past what it has been sent. The next flush sends one.
    pub fn request_fence(&mut self) {
        self.wants_fence = true;
    }

    /// Whether a fence is requested and not yet sent.
    pub fn owes_fence(&self) -> bool {
        self.wants_fence && self.broker.mode() == Mode::Plain
    }

    fn fence_unconfirmed(&mut self, out: &mut Vec<u8>) {
        if self.broker.is_open() {
            self.broker.fence(Fence::Ours, out);
            self.wants_fence = false;
        }
    }

    #[inline]
    pub fn write_cancels(&mut self, out: &mut Vec<u8>) {
        if self.consumers.has_work() && self.broker.is_open() && self.open_commits == 0 {
            self.consumers.write(out, self.broker.number());
        }
    }

    /// Sends the requested fence, and picks a delivery to time.
    #[inline]
    pub fn flush(&mut self, now: Instant, out: &mut Vec<u8>) {
        if self.owes_fence() && self.broker.in_flight().open_fences() == 0 {
            self.fence_unconfirmed(out);
        }
        let is_due = match self.timing {
            Timing::Due => true,
            Timing::Running { .. } => false,
            Timing::Resting { until } => now >= until,
        };
        let tag = self.broker.in_flight().last_tag();
        if is_due && self.awaits_confirms() && self.broker.in_flight().holds(tag) {
            self.timing = Timing::Running { tag, sent: now };
        }
    }

    /// Whether the client gets the frame. `None` unless it is of a message for a consumer: [`HomeChannel::handle_answer`]
    /// takes all others.
    #[inline(always)]
    pub fn handle_delivery(&mut self, frame: Frame<'_>) -> Result<Option<bool>, Malformed> {
        let (left, is_relayed) = match (frame.kind, self.incoming) {
            (Kind::Method, BrokerFrameState::Method) => {
                let method = Method::parse(frame.payload())?;
                if !matches!(method.id, MethodId::DELIVER | MethodId::GET_OK) {
                    return Ok(None);
                }
                let is_relayed = self.consumers.handle_delivery(method);
                self.incoming = BrokerFrameState::Header { is_relayed };
                return Ok(Some(is_relayed));
            }
            (Kind::Header, BrokerFrameState::Header { is_relayed }) => {
                (ContentHeader::body_size_of(frame.payload())?, is_relayed)
            }
            (Kind::Body, BrokerFrameState::Body { left, is_relayed }) => {
                (left.checked_sub(frame.payload().len() as u64).ok_or(Malformed::OUT_OF_ORDER)?, is_relayed)
            }
            (_, BrokerFrameState::Method) => return Ok(None),
            _ => return Err(Malformed::OUT_OF_ORDER),
        };
        self.incoming =
            if left == 0 { BrokerFrameState::Method } else { BrokerFrameState::Body { left, is_relayed } };
        Ok(Some(is_relayed))
    }

    #[inline]
    pub fn handle_answer(
        &mut self,
        frame: Frame<'_>,
        observer: &mut impl Observer<u64>,
        connection: &mut HomeConnection,
        now: Instant,
        out: &mut Vec<u8>,
    ) -> Result<ChannelEvent, Malformed> {
        if frame.kind != Kind::Method {
            return Ok(match self.broker.handle_content(frame, observer, &connection.metrics)? {
                ReturnPart::Nothing => ChannelEvent::Handled,
                ReturnPart::Head(head) => ChannelEvent::Return(head),
                ReturnPart::Body => ChannelEvent::Relay,
            });
        }
        let method = Method::parse(frame.payload())?;
        self.open_commits = self.open_commits.saturating_sub((method.id == MethodId::TX_COMMIT_OK).into());
        Ok(match self.broker.handle_method(method, observer, &connection.metrics, out)? {
            Event::Handled => {
                if let Timing::Running { tag, sent } = self.timing
                    && !self.broker.in_flight().holds(tag)
                {
                    connection.metrics.confirm_seconds.observe((now - sent).as_secs_f64());
                    self.timing = Timing::Resting { until: sent + TIMING_INTERVAL };
                }
                ChannelEvent::Handled
            }
            Event::FenceAnswered(Fence::Reply(reply)) => ChannelEvent::Reply(reply),
            Event::FenceAnswered(purpose) => ChannelEvent::relay_if(purpose == Fence::Clients),
            Event::Failed(close) => {
                self.awaited_replies = 0;
                ChannelEvent::Failed(close)
            }
            Event::Closed => ChannelEvent::Closed,
            Event::Other => ChannelEvent::relay_if(self.handle_reply(method, connection)?),
        })
    }

    /// Whether the client gets it too.
    fn handle_reply(
        &mut self,
        reply: Method<'_>,
        connection: &mut HomeConnection,
    ) -> Result<bool, Malformed> {
        match reply.id {
            MethodId::CHANNEL_OPEN_OK | MethodId::CONFIRM_SELECT_OK => {
                self.awaited_replies = self.awaited_replies.saturating_sub(1);
            }
            MethodId::QUEUE_DECLARE_OK => {
                let name = reply.leading_name()?;
                if self.last_queue.handle_declare_ok(name) {
                    connection.generated_queues.insert(name);
                }
            }
            MethodId::QUEUE_UNBIND_OK | MethodId::EXCHANGE_UNBIND_OK => {
                return Ok(self.awaited_unbinds.pop_front() != Some(false));
            }
            MethodId::CONSUME_OK => self.consumers.handle_consume_ok(reply.leading_name()?),
            MethodId::CANCEL => self.consumers.handle_broker_cancel(reply.leading_name()?),
            MethodId::CANCEL_OK => return Ok(self.consumers.handle_cancel_ok(reply.leading_name()?)),
            MethodId::RECOVER_OK => return Ok(self.consumers.handle_recover_ok()),
            _ => {}
        }
        Ok(true)
    }

    /// The broker will say no more. Gives the publishes that it has not settled, any of which may be lost.
    pub fn abandon(&mut self, metrics: &UpstreamMetrics) -> impl Iterator<Item = u64> {
        self.consumers.clear();
        metrics.deliveries.add(Delivered::Failed, self.broker.in_flight().len());
        self.broker.take_unsettled()
    }

    /// Whether a confirm or a return of keyway's can go to the client now: it has its `open-ok` and `select-ok`, and
    /// no part of a message.
    #[inline]
    pub fn can_insert_answers(&self) -> bool {
        use BrokerFrameState::{Body, Header};
        self.awaited_replies == 0
            && !self.broker.is_relaying_return()
            && !matches!(self.incoming, Header { is_relayed: true } | Body { is_relayed: true, .. })
    }

    /// Whether the broker owes a confirm. It owes none for a message that it has only a part of.
    pub fn awaits_confirms(&self) -> bool {
        let is_publishing = self.broker.is_publishing();
        matches!(self.broker.mode(), Mode::Confirm { .. })
            && self.broker.in_flight().len() > is_publishing.into()
            && (is_publishing || self.broker.is_open())
    }

    /// Whether no confirm, fence or message without an ack is on its way, as far as that needs no more input.
    pub fn is_quiet(&self) -> bool {
        let awaits_fence = self.broker.in_flight().open_fences() > 0 || self.owes_fence();
        let awaits_more = self.broker.is_open() && (awaits_fence || self.consumers.has_no_ack_consumer());
        !(self.awaits_confirms() || awaits_more)
    }

    /// Whether a cancel waits for the rest of a message.
    pub fn withholds_cancel(&self) -> bool {
        self.broker.is_publishing() && self.consumers.has_work() && self.consumers.holds_messages()
    }
}

impl ChannelEvent {
    #[inline]
    fn relay_if(is_relayed: bool) -> Self {
        if is_relayed { Self::Relay } else { Self::Handled }
    }
}
