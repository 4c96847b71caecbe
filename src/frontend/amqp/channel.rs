//! One client channel, and the channel of the same number on its home broker.

mod consumers;
mod publishing;
mod replies;
mod requests;

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::time::Instant;

use super::closing::Closing;
use super::context::{Context, Intake, OutBuffers, close_for_failure};
use crate::backend::{Confirm, Failure, InFlight, Permit};
use crate::frontend::amqp::ledger::Ledger;
use crate::key::KeyBuf;
use crate::pipeline::WorkerScratch;
use crate::wire::frame::{Frame, Kind};
use crate::wire::message::Message;
use crate::wire::method::{Close, Code, Method, MethodId};
use consumers::Consumers;
use publishing::ClientFrameState;
use replies::BrokerFrameState;

/// Without confirms, deliveries are settled by a fence after so many of them.
const FENCE_EVERY: usize = 256;

/// Confirms that wait behind half a delivery count as backlog at this rate, which bounds them to 2 MiB.
const UNWRITTEN_BYTES_PER_PUBLISH: usize = 32;

pub struct Channel {
    number: u16,
    pub incarnation: u32,
    mode: Mode,
    /// From the client.
    arriving: ClientFrameState,
    /// The arguments of the `basic.publish` whose content is awaited.
    publish: Vec<u8>,
    /// The header of a message whose body did not come with it. `publish` then has its arguments.
    header: Vec<u8>,
    /// The ledger's last number at the last tick.
    published_by_tick: u64,
    /// To the client.
    departing: BrokerFrameState,
    ledger: Ledger,
    /// The deliveries on the home channel, each with its number in the ledger.
    home: InFlight<u64, Fence>,
    on_links: usize,
    /// Whether deliveries without confirms hold budget, or hold up an error, until the next fence.
    wants_fence: bool,
    has_asked_for_returns: bool,
    /// Returns for what the rules could not route in the open transaction.
    uncommitted_returns: Vec<(Message, Arc<Permit>)>,
    /// Unanswered `channel.open` and `confirm.select`. The client expects nothing from the ledger before those.
    awaited_replies: u32,
    pub consumers: Consumers,
    /// For each unanswered unbind: whether it is the client's own.
    awaited_unbinds: VecDeque<bool>,
    /// What an empty queue name stands for. It is empty while a server-named queue's name is not known.
    last_queue: KeyBuf,
    /// For each unanswered `queue.declare`: whether the broker will name the queue.
    awaited_queues: VecDeque<bool>,
    awaits_last_name: bool,
    /// Whether the declare that is offered next has had its fence.
    is_fenced_for_trial: bool,
    /// The queue of the last `basic.get`. Polling it again is no news.
    last_read: KeyBuf,
    /// The one home delivery that is being timed: its tag, and when it was sent.
    timed: Option<(u64, Instant)>,
    next_timing: Option<Instant>,
    closing: Option<Closing>,
    notice: Option<Notice>,
    /// Whether the session has this channel on its list to flush.
    pub is_listed: bool,
    /// What the session last knew of [`Channel::backlog`].
    pub reported_backlog: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Mode {
    Plain,
    /// The broker's tags count from the last delivery before `confirm.select`.
    Confirm {
        tag_base: u64,
    },
    Transaction,
}

/// A close that the client's next publishes are not to blame for. They go on until it has answered.
#[derive(Debug, Clone, Copy)]
struct Notice {
    /// The last publish and the last home delivery that must be settled before the client is told.
    publish: u64,
    home_tag: u64,
}

/// Whose request a fence is, and so whether its answer is relayed.
#[derive(Debug, Default, PartialEq, Eq)]
enum Fence {
    #[default]
    Ours,
    Clients,
    /// The client gets this reply, which has no arguments, in its place.
    Answer(MethodId),
}

impl Channel {
    pub fn opening(number: u16, incarnation: u32) -> Self {
        Self {
            number,
            incarnation,
            mode: Mode::Plain,
            arriving: ClientFrameState::Method,
            publish: Vec::new(),
            header: Vec::new(),
            published_by_tick: 0,
            departing: BrokerFrameState::Method,
            ledger: Ledger::default(),
            home: InFlight::default(),
            on_links: 0,
            wants_fence: false,
            has_asked_for_returns: false,
            uncommitted_returns: Vec::new(),
            awaited_replies: 1,
            consumers: Consumers::default(),
            awaited_unbinds: VecDeque::new(),
            last_queue: KeyBuf::new(),
            awaited_queues: VecDeque::new(),
            awaits_last_name: false,
            is_fenced_for_trial: false,
            last_read: KeyBuf::new(),
            timed: None,
            next_timing: None,
            closing: None,
            notice: None,
            is_listed: false,
            reported_backlog: 0,
        }
    }

    /// `following` is the input after `frame`. A publish takes its header from there, if that has come with it.
    #[inline]
    pub fn handle_client(
        &mut self,
        frame: Frame<'_>,
        following: &mut &[u8],
        context: &mut Context,
        worker: &mut WorkerScratch,
        out: &mut OutBuffers<'_>,
    ) -> Intake {
        // A message that the broker has begun to get must be finished, or it could not be sent a close.
        if self.closing.is_some() && !self.is_streaming() && !self.passes_notice(frame) {
            return Ok(self.handle_client_while_closing(frame)?);
        }
        let missed = match (frame.kind, &self.arriving) {
            (Kind::Method, ClientFrameState::Method) => {
                return self.handle_request(frame, following, context, worker, out);
            }
            (Kind::Header, ClientFrameState::Header) => {
                return self.handle_late_header(frame, context, worker, out);
            }
            (Kind::Body, ClientFrameState::Body { .. }) => return self.handle_body(frame, context, out),
            (_, ClientFrameState::Cut) => return Ok(()),
            (_, ClientFrameState::Method) => "expected a method frame",
            (_, ClientFrameState::Header) => "expected a content header",
            (_, ClientFrameState::Body { .. }) => "expected a content body",
        };
        Err(unexpected(missed).into())
    }

    #[cold]
    fn passes_notice(&self, frame: Frame<'_>) -> bool {
        let passes = [MethodId::PUBLISH, MethodId::ACK, MethodId::NACK, MethodId::REJECT];
        self.notice.is_some()
            && (frame.kind != Kind::Method
                || Method::parse(frame.payload()).is_ok_and(|it| passes.contains(&it.id)))
    }

    /// Everything but the closing handshake is dropped, as RabbitMQ drops it.
    #[cold]
    fn handle_client_while_closing(&mut self, frame: Frame<'_>) -> Result<(), Close> {
        if frame.kind == Kind::Method {
            match Method::parse(frame.payload())?.id {
                MethodId::CHANNEL_CLOSE => self.begin_closing().client_sent_close(),
                MethodId::CHANNEL_CLOSE_OK => self.begin_closing().client_sent_close_ok(),
                _ => {}
            }
        }
        Ok(())
    }

    pub fn handle_answer(&mut self, publish: u64, answer: Confirm, context: &Context) {
        self.on_links -= 1;
        // The client hears of a failure only once the publish's copy at home is settled too.
        self.wants_fence |= matches!(answer, Confirm::Failed(_)) && !self.home.is_empty();
        if let Err(failure) = self.ledger.settle_answer(publish, answer, &context.metrics) {
            self.fail(&failure);
        }
        if self.on_links == 0 && self.closing.as_ref().is_some_and(Closing::is_broker_closed) {
            self.ledger.nack_failed();
        }
    }

    #[inline(always)]
    fn settle(&mut self, publish: u64, result: Result<(), Arc<Failure>>, context: &Context) {
        if let Err(failure) = self.ledger.settle(publish, result, &context.metrics) {
            self.fail(&failure);
        }
    }

    /// A broker drops what follows a publish that it refuses. What follows an outage has done nothing wrong.
    #[cold]
    fn fail(&mut self, failure: &Failure) {
        match failure {
            Failure::Refused(_) | Failure::Login(_) => self.refuse(close_for_failure(failure)),
            Failure::Nacked | Failure::Unavailable(_) | Failure::Unknown(_) => {
                self.give_notice(close_for_failure(failure))
            }
        }
    }

    /// Closes the channel, but takes its publishes until the client has heard of that.
    fn give_notice(&mut self, reason: Close) {
        match &mut self.closing {
            Some(closing) => closing.refuse(reason),
            // Its open transaction ends with it.
            None if self.mode == Mode::Transaction => self.refuse(reason),
            None => {
                self.closing.insert(Closing::default()).refuse(reason);
                self.notice =
                    Some(Notice { publish: self.ledger.last_number(), home_tag: self.home.last_tag() });
                self.wants_fence |= !self.home.is_empty();
                self.consumers.stop(false);
            }
        }
    }

    /// With no error and no request, the channel ends on the broker without a word to the client.
    pub fn begin_closing(&mut self) -> &mut Closing {
        self.end_input();
        self.closing.get_or_insert_default()
    }

    /// For when no more of the client's publishes will be taken.
    pub fn end_input(&mut self) {
        if !self.is_streaming() {
            self.arriving = ClientFrameState::Method;
        }
        self.uncommitted_returns.clear();
        self.notice = None;
    }

    /// Closes the channel, once the publishes before this moment have their answers.
    fn refuse(&mut self, reason: Close) {
        self.begin_closing().refuse(reason);
    }

    /// Sends what keyway itself has to say, on each side where no message is half sent.
    pub fn flush(&mut self, context: &Context, out: &mut OutBuffers<'_>) {
        if self.wants_fence && self.home.open_fences() == 0 {
            self.fence_unconfirmed(out);
        }
        if self.timed.is_none()
            && self.next_timing.is_none_or(|next| context.now >= next)
            && self.awaits_confirms()
            && self.home.holds(self.home.last_tag())
        {
            self.timed = Some((self.home.last_tag(), context.now));
        }
        let can_reach_client = self.write_answers(context, out);
        if self.closing.is_some() {
            self.flush_closing(can_reach_client, out);
        }
        self.write_cancels(out);
    }

    fn flush_closing(&mut self, can_reach_client: bool, out: &mut OutBuffers<'_>) {
        let (is_streaming, awaits_confirms) = (self.is_streaming(), self.awaits_confirms());
        let is_notice_due = self.notice.map(|notice| can_reach_client && self.is_settled_through(notice));
        let Some(closing) = &mut self.closing else { return };
        match is_notice_due {
            Some(true) if !closing.is_answered() => {
                closing.tell_client(self.number, out);
                self.consumers.stop(true);
            }
            Some(_) => {}
            // The client's acks are dropped from now on, and the wait may be long.
            None if is_streaming => self.consumers.stop(false),
            None => {
                closing.answer_broker(self.number, out);
                if closing.has_reason() && awaits_confirms && !closing.is_answered() {
                    self.consumers.stop(false);
                } else {
                    closing.close_broker(self.number, out);
                }
                if can_reach_client && self.on_links == 0 {
                    closing.answer_client(self.number, out);
                }
            }
        }
    }

    fn is_settled_through(&self, notice: Notice) -> bool {
        let has_confirms = matches!(self.mode, Mode::Confirm { .. });
        self.home.oldest_tag().is_none_or(|tag| tag > notice.home_tag)
            && !(has_confirms && self.ledger.oldest().is_some_and(|publish| publish <= notice.publish))
            && !self.consumers.has_no_ack_consumer()
    }

    /// False if the client cannot be sent anything now.
    #[inline]
    fn write_answers(&mut self, context: &Context, out: &mut OutBuffers<'_>) -> bool {
        let can_write = self.awaited_replies == 0 && !self.departing.is_mid_message();
        if can_write {
            let out = if self.is_told() { &mut Vec::new() } else { &mut *out.client };
            self.ledger.write(out, self.number, context.frame_max);
        }
        can_write
    }

    /// Whether the client has been sent the channel's close, after which it hears nothing on it.
    #[inline]
    fn is_told(&self) -> bool {
        self.closing.as_ref().is_some_and(Closing::is_answered)
    }

    fn can_send_method(&self) -> bool {
        !self.is_streaming() && self.closing.as_ref().is_none_or(Closing::is_broker_open)
    }

    #[inline]
    fn write_cancels(&mut self, out: &mut OutBuffers<'_>) {
        if self.consumers.has_work() && self.can_send_method() {
            self.consumers.write(out.broker, self.number);
        }
    }

    fn fence_unconfirmed(&mut self, out: &mut OutBuffers<'_>) {
        if self.mode == Mode::Plain && self.can_send_method() {
            self.home.fence(Fence::Ours, out.broker, self.number);
            self.wants_fence = false;
        }
    }

    /// A message that is only half there will never be confirmed.
    pub fn awaits_confirms(&self) -> bool {
        matches!(self.mode, Mode::Confirm { .. })
            && self.home.len() > self.is_streaming().into()
            && self.closing.as_ref().is_none_or(Closing::is_broker_open)
    }

    pub fn has_parcels_out(&self) -> bool {
        self.on_links > 0
    }

    /// Whether closing the connection now would cut off a delivery on a link or an error for the client.
    pub fn is_busy(&self) -> bool {
        let is_closed = |closing: &Closing| {
            closing.is_answered() && (closing.is_broker_closed() || self.notice.is_some())
        };
        self.has_parcels_out() || (!self.is_streaming() && !self.closing.as_ref().is_none_or(is_closed))
    }

    /// Asks the broker to get through all that it has been sent, so that [`Channel::is_settled`] can tell.
    pub fn ask_for_receipt(&mut self) {
        self.wants_fence |= self.mode == Mode::Plain;
    }

    /// Whether nothing is on its way to the client, as far as that can be had without more of its input.
    pub fn is_settled(&self) -> bool {
        let awaits_fence = self.home.open_fences() > 0 || (self.wants_fence && self.mode == Mode::Plain);
        !(self.is_busy()
            || self.awaits_confirms()
            || (self.can_send_method() && (awaits_fence || self.consumers.has_no_ack_consumer())))
    }

    /// How many unsettled publishes count against the connection's limit: those that settle without more input.
    pub fn backlog(&self) -> usize {
        let unsettled = if self.mode == Mode::Transaction { 0 } else { self.ledger.unsettled() };
        unsettled.saturating_sub(FENCE_EVERY) + self.ledger.unwritten_bytes() / UNWRITTEN_BYTES_PER_PUBLISH
    }

    /// Stops waiting for returns that only the metrics want.
    pub fn stop_watching(&mut self, context: &Context) {
        if self.mode == Mode::Plain && !self.has_asked_for_returns {
            self.settle_unconfirmed(u64::MAX, context);
        }
    }

    /// A channel that has been quiet for a tick gives back the memory that a burst took.
    pub fn shrink_if_quiet(&mut self) {
        if std::mem::replace(&mut self.published_by_tick, self.ledger.last_number())
            == self.ledger.last_number()
        {
            self.ledger.shrink_to_fit();
            self.home.shrink_to_fit();
        }
    }

    pub fn closing(&self) -> Option<&Closing> {
        self.closing.as_ref()
    }
}

#[cold]
fn unexpected(text: &str) -> Close {
    Close::new(Code::UNEXPECTED_FRAME, text)
}
