//! One channel of a client: where its frames go, what it hears from the brokers, and how it closes.

mod commands;
mod ledger;
mod load;
mod publishes;

use std::sync::Arc;

use super::close::{ClientClose, close_for_failure};
use super::context::{Context, Halt, OutBuffers, Taken};
use crate::backend::channel::Mode;
use crate::backend::home::{ChannelEvent, FENCE_EVERY, HomeChannel};
use crate::backend::link::{Confirm, PublishId};
use crate::metrics::{Delivered, Metrics, UpstreamMetrics};
use crate::pipeline::WorkerScratch;
use crate::policy::Scratch;
use crate::wire::Malformed;
use crate::wire::frame::{Frame, Kind};
use crate::wire::method::{self, Close, Code, Method, MethodId};
use crate::wire::output::Output;
use commands::Commands;
use ledger::Ledger;
use publishes::{PublishReader, Target};

pub use load::Load;

/// Answers that wait behind half a delivery count as backlog at this rate, which bounds them to 2 MiB.
const UNWRITTEN_BYTES_PER_PUBLISH: usize = 32;

pub struct Channel {
    state: State,
    publishes: PublishReader,
    commands: Commands,
    ledger: Ledger,
    /// The channel with the same number on the home broker.
    pub home: HomeChannel,
}

#[derive(Debug)]
enum State {
    Open,
    /// keyway closes it over something that the client's next publishes are not to blame for, so they go on until the
    /// client has answered. The client is told once the publish and the home delivery named here are settled.
    Draining {
        close: ClientClose,
        last_publish: u64,
        last_home_tag: u64,
    },
    /// The client's frames are dropped, as RabbitMQ drops them. Only a message that the broker has a part of goes on.
    Closing(ClientClose),
}

impl Channel {
    /// `incarnation` tells it from earlier channels with its number.
    pub fn open(number: u16, incarnation: u32, metrics: Arc<Metrics>, to_broker: &mut Vec<u8>) -> Self {
        tracing::debug!(channel = number, to = "Open", "client channel");
        Self {
            state: State::Open,
            publishes: PublishReader::default(),
            commands: Commands::default(),
            ledger: Ledger::new(number, incarnation, metrics),
            home: HomeChannel::open(number, to_broker),
        }
    }

    /// `following` is the input after `frame`. A publish takes its header from there, if that has come with it.
    #[inline(always)]
    pub fn handle_client_frame(
        &mut self,
        frame: Frame<'_>,
        following: &mut &[u8],
        context: &mut Context,
        worker: &mut WorkerScratch,
        to_broker: &mut Output,
    ) -> Taken {
        if !matches!(self.state, State::Open) && !self.still_takes(frame) {
            return Ok(self.handle_close_handshake(frame)?);
        }
        let to = &mut Target { home: &mut self.home, ledger: &mut self.ledger, context, out: to_broker };
        let taken = if frame.kind != Kind::Method || self.publishes.is_inside_message() {
            self.publishes.handle_content(frame, worker, to)
        } else {
            let method = Method::parse(frame.payload())?;
            match method.id {
                MethodId::PUBLISH => self.publishes.handle_publish(method.arguments, following, worker, to),
                MethodId::ACK | MethodId::NACK | MethodId::REJECT => {
                    let is_transactional = to.home.broker.mode() == Mode::Transaction;
                    if to.home.consumers.handle_settlement(method, !is_transactional) {
                        to.out.extend_from_slice(frame.bytes);
                    } else if is_transactional {
                        self.refuse_half_transaction(method.id);
                    }
                    return Ok(());
                }
                MethodId::CHANNEL_CLOSE | MethodId::CHANNEL_CLOSE_OK => {
                    return Ok(self.handle_close_handshake(frame)?);
                }
                _ => self.commands.handle(method, to.home, to.ledger, to.context, worker.for_rules(), to.out),
            }
        };
        taken.or_else(|halt| self.handle_halt(halt))
    }

    #[cold]
    fn handle_halt(&mut self, halt: Box<Halt>) -> Taken {
        let Halt::ChannelError(error) = *halt else { return Err(halt) };
        self.refuse(error);
        Ok(())
    }

    /// The broker has taken a delivery back, so a commit would lack its ack.
    #[cold]
    pub fn refuse_half_transaction(&mut self, ack: MethodId) {
        let text = "a delivery that this transaction settles has gone back to its queue";
        self.refuse(Close::new(Code::PRECONDITION_FAILED, text).caused_by(ack));
    }

    #[cold]
    fn still_takes(&self, frame: Frame<'_>) -> bool {
        let passing = [MethodId::PUBLISH, MethodId::ACK, MethodId::NACK, MethodId::REJECT];
        let passes = || {
            frame.kind != Kind::Method
                || Method::parse(frame.payload()).is_ok_and(|it| passing.contains(&it.id))
        };
        // A message that the broker has a part of must be finished, or the broker could not be sent a close.
        self.home.broker.is_publishing() || (matches!(self.state, State::Draining { .. }) && passes())
    }

    /// Any other frame is dropped.
    #[cold]
    fn handle_close_handshake(&mut self, frame: Frame<'_>) -> Result<(), Malformed> {
        match (frame.kind == Kind::Method)
            .then(|| Method::parse(frame.payload()))
            .transpose()?
            .map(|it| it.id)
        {
            Some(MethodId::CHANNEL_CLOSE) => self.begin_closing().handle_close(),
            Some(MethodId::CHANNEL_CLOSE_OK) if self.close().is_some() => {
                self.begin_closing().handle_close_ok()
            }
            _ => {}
        }
        Ok(())
    }

    #[inline(always)]
    pub fn handle_broker_frame(
        &mut self,
        frame: Frame<'_>,
        context: &mut Context,
        out: &mut OutBuffers<'_>,
    ) -> Result<(), Malformed> {
        // The client hears things in the order that the broker said them. Only confirms are held, to make ranges.
        if frame.kind == Kind::Method
            && self.ledger.has_unwritten()
            && !Method::parse(frame.payload())?.is_confirm()
        {
            self.write_answers(context, out.client);
        }
        match self.home.handle_delivery(frame)? {
            Some(true) if !self.is_told() => out.client.extend_from_slice(frame.bytes),
            Some(_) => {}
            None => self.handle_broker_answer(frame, context, out)?,
        }
        Ok(())
    }

    #[inline(never)]
    fn handle_broker_answer(
        &mut self,
        frame: Frame<'_>,
        context: &mut Context,
        out: &mut OutBuffers<'_>,
    ) -> Result<(), Malformed> {
        let event =
            self.home.handle_answer(frame, &mut self.ledger, &mut context.home, context.now, out.broker)?;
        // A `commit-ok` would say that whatever has not come back was routed, so the error must come first.
        if self.ledger.has_failure() && self.home.broker.mode() == Mode::Transaction {
            self.close_over_failures();
            self.begin_closing().send_error(frame.channel, out.client);
        }
        match event {
            ChannelEvent::Relay if !self.is_told() => out.client.extend_from_slice(frame.bytes),
            ChannelEvent::Reply(reply) if !self.is_told() => {
                method::put(out.client, frame.channel, reply, &[])
            }
            ChannelEvent::Return(head) if !self.is_told() => head.put_return(out.client, frame.channel),
            ChannelEvent::Handled
            | ChannelEvent::Relay
            | ChannelEvent::Reply(_)
            | ChannelEvent::Return(_) => {}
            ChannelEvent::Failed(error) => self.handle_broker_error(*error, context, out),
            ChannelEvent::Closed => self.handle_broker_close_ok(&context.home.metrics),
        }
        self.close_over_failures();
        Ok(())
    }

    #[cold]
    fn handle_broker_error(&mut self, error: Close, context: &Context, out: &mut OutBuffers<'_>) {
        self.abandon_home(&context.home.metrics);
        // Ending a gone client's consumers deletes its auto-delete queues and exchanges, before its last frames use them.
        let may_be_our_doing = context.has_cancelled_early
            && error.is(Code::NOT_FOUND)
            && self.home.broker.mode() != Mode::Transaction
            && self.home.broker.is_closed()
            && !matches!(self.state, State::Closing(_));
        if !may_be_our_doing {
            return self.begin_closing().set_brokers_error(error);
        }
        self.home.reopen(out.broker);
        self.drain(error);
        if let State::Draining { close, .. } = &mut self.state {
            close.send_error(self.home.broker.number(), out.client);
        }
    }

    /// Of the channel or of the connection. No more confirms will come, so a publish that has failed on a link is nacked.
    pub fn handle_broker_close_ok(&mut self, metrics: &UpstreamMetrics) {
        self.home.consumers.clear();
        self.home.broker.settle_unconfirmed(u64::MAX, &mut self.ledger, metrics);
        metrics.deliveries.add(Delivered::Sent, self.home.broker.take_unsettled().count());
        self.ledger.nack_failed();
        self.close_over_failures();
    }

    /// The broker will say no more about the deliveries in flight, so their publishes get no answer.
    pub fn abandon_home(&mut self, metrics: &UpstreamMetrics) {
        self.home.abandon(metrics).for_each(|publish| self.ledger.abandon(publish));
    }

    pub fn handle_link_confirm(&mut self, id: PublishId, confirm: Confirm) {
        // The client hears of a failure only once the publish's copy at home is settled too.
        if matches!(confirm, Confirm::Failed(_)) && !self.home.broker.in_flight().is_empty() {
            self.home.request_fence();
        }
        self.ledger.handle_link_confirm(id, confirm);
        self.close_over_failures();
        if self.ledger.on_links == 0 && self.home.broker.is_closed() {
            self.ledger.nack_failed();
        }
    }

    /// A broker drops what follows a publish that it refuses. What follows an outage has done nothing wrong.
    #[inline(always)]
    fn close_over_failures(&mut self) {
        while let Some(failure) = self.ledger.take_failure() {
            let error = close_for_failure(&failure);
            if failure.is_refusal() { self.refuse(error) } else { self.drain(error) }
        }
    }

    /// Closes the channel, once the publishes before this moment have their answers.
    #[cold]
    fn refuse(&mut self, error: Close) {
        self.begin_closing().set_error(error);
    }

    #[cold]
    fn drain(&mut self, error: Close) {
        match &mut self.state {
            State::Draining { close, .. } | State::Closing(close) => close.set_error(error),
            // Its open transaction ends with it, so there are no publishes to save.
            State::Open if self.home.broker.mode() == Mode::Transaction => self.refuse(error),
            State::Open => {
                let (mut close, in_flight) = (ClientClose::default(), self.home.broker.in_flight());
                let (last_publish, last_home_tag) = (self.ledger.last_number(), in_flight.last_tag());
                if !in_flight.is_empty() {
                    self.home.request_fence();
                }
                self.home.consumers.stop(false);
                close.set_error(error);
                tracing::debug!(channel = self.home.broker.number(), to = "Draining", "client channel");
                self.state = State::Draining { close, last_publish, last_home_tag };
            }
        }
    }

    /// With no error and no request, the channel ends on the broker without a word to the client.
    pub fn begin_closing(&mut self) -> &mut ClientClose {
        self.publishes.abandon();
        self.ledger.end_transaction(false);
        let close = match &mut self.state {
            State::Open => Some(ClientClose::default()),
            State::Draining { close, .. } => Some(std::mem::take(close)),
            State::Closing(_) => None,
        };
        if let Some(close) = close {
            tracing::debug!(channel = self.home.broker.number(), to = "Closing", "client channel");
            self.state = State::Closing(close);
        }
        let State::Closing(close) = &mut self.state else { unreachable!("it has just been set") };
        close
    }

    /// The connection takes no more of the client's frames.
    pub fn end_input(&mut self) {
        self.publishes.abandon();
        self.ledger.end_transaction(false);
        if matches!(self.state, State::Draining { .. }) {
            self.begin_closing();
        }
    }

    /// After a reload. An error is one that only closing the connection can tell: the broker has a part of the message.
    pub fn review(&mut self, context: &Context, scratch: &mut Scratch) -> Result<(), Close> {
        if let Err(error) = commands::review_consumers(&mut self.home, context, scratch) {
            self.drain(error);
        }
        match self.publishes.review(context) {
            Err(error) if self.home.broker.is_publishing() => return Err(error),
            Err(error) => self.refuse(error),
            Ok(()) => {}
        }
        Ok(())
    }

    /// `was_read` says whether the client has been read since the last call, so that a delay is its own.
    pub fn check_progress(&mut self, was_read: bool, context: &Context) {
        if let Err(error) =
            self.publishes.check_progress(context.now, was_read, context.limits().publish_timeout)
        {
            self.refuse(error);
        }
    }

    /// Gives back the memory that a burst took, if the channel has been quiet since the last call or memory is short.
    pub fn trim(&mut self, context: &Context) {
        if self.ledger.take_is_quiet() || context.is_frugal {
            self.ledger.shrink_to_fit();
            self.home.broker.shrink_to_fit();
            self.publishes.shrink_to_fit();
        }
    }

    /// Stops waiting for returns that only the metrics want.
    pub fn stop_watching(&mut self, metrics: &UpstreamMetrics) {
        if self.home.broker.mode() == Mode::Plain && !self.ledger.has_wanted_returns() {
            self.home.broker.settle_unconfirmed(u64::MAX, &mut self.ledger, metrics);
        }
    }

    /// Sends what keyway itself has to say, on each side where no message is half sent.
    pub fn flush(&mut self, context: &Context, out: &mut OutBuffers<'_>) {
        self.close_over_failures();
        if context.is_frugal && !self.home.broker.in_flight().is_empty() {
            self.home.request_fence();
        }
        self.home.flush(context.now, out.broker);
        self.write_answers(context, out.client);
        if !matches!(self.state, State::Open) {
            self.advance_close(out);
        }
        self.home.write_cancels(out.broker);
    }

    #[inline]
    fn write_answers(&mut self, context: &Context, to_client: &mut Output) {
        if self.ledger.has_unwritten() && self.home.can_insert_answers() {
            let out = if self.is_told() { &mut Output::default() } else { to_client };
            self.ledger.write(out, context.frame_max);
        }
    }

    #[cold]
    fn advance_close(&mut self, out: &mut OutBuffers<'_>) {
        let Self { state, home, ledger, .. } = self;
        let number = home.broker.number();
        match state {
            State::Open => {}
            State::Draining { close, last_publish, last_home_tag } => {
                let has_confirms = matches!(home.broker.mode(), Mode::Confirm { .. });
                let is_settled = home.broker.in_flight().oldest_tag().is_none_or(|tag| tag > *last_home_tag)
                    && !(has_confirms && ledger.oldest().is_some_and(|publish| publish <= *last_publish))
                    && !home.consumers.has_no_ack_consumer();
                if is_settled && home.can_insert_answers() && !close.is_told() {
                    close.send_error(number, out.client);
                    home.consumers.stop(true);
                }
            }
            // The client's acks are dropped from now on, and the wait may be long.
            State::Closing(_) if home.broker.is_publishing() => home.consumers.stop(false),
            State::Closing(close) if close.has_error() && !close.is_told() && home.awaits_confirms() => {
                home.consumers.stop(false)
            }
            State::Closing(close) => {
                home.broker.close("closed through keyway", out.broker);
                if home.broker.is_closed() && home.can_insert_answers() && ledger.on_links == 0 {
                    close.finish(number, out.client);
                }
            }
        }
    }

    #[inline]
    pub fn close(&self) -> Option<&ClientClose> {
        match &self.state {
            State::Open => None,
            State::Draining { close, .. } | State::Closing(close) => Some(close),
        }
    }

    /// Whether the client has been sent the channel's close, after which it hears nothing on it.
    #[inline]
    pub fn is_told(&self) -> bool {
        self.close().is_some_and(ClientClose::is_told)
    }

    pub fn is_over(&self) -> bool {
        self.close().is_some_and(ClientClose::is_done) && self.home.broker.is_closed()
    }

    pub fn owns(&self, id: PublishId) -> bool {
        self.ledger.id_of(id.publish) == id
    }

    pub fn is_inside_message(&self) -> bool {
        self.publishes.is_inside_message()
    }

    pub fn awaits_links(&self) -> bool {
        self.ledger.on_links > 0
    }

    /// Whether closing the connection now would cut off a delivery on a link or an error for the client.
    pub fn is_busy(&self) -> bool {
        let is_mid_close = match &self.state {
            State::Open => false,
            State::Draining { close, .. } => !close.is_told(),
            State::Closing(close) => !(close.is_told() && self.home.broker.is_closed()),
        };
        self.awaits_links() || (is_mid_close && !self.home.broker.is_publishing())
    }

    /// Whether nothing is on its way to the client, as far as that can be had without more of its input.
    pub fn is_settled(&self) -> bool {
        !self.is_busy() && self.home.is_quiet()
    }

    /// What its unfinished message holds of the budget.
    pub fn buffered(&self) -> usize {
        self.publishes.buffered()
    }

    /// What else it holds of the budget, and gives back only after more of the client's frames.
    pub fn held_for_input(&self) -> usize {
        // Half a message keeps its own confirm back, and any fence.
        self.ledger.held_until_commit + usize::from(self.home.broker.is_publishing())
    }

    #[inline]
    pub fn load(&self) -> Load {
        let (broker, is_publishing) = (&self.home.broker, self.home.broker.is_publishing());
        let (ledgers, state) =
            (self.ledger.held() + broker.in_flight().held(), self.home.held() + self.publishes.held());
        let buffered = self.buffered();
        let unwritten = self.ledger.unwritten_bytes() / UNWRITTEN_BYTES_PER_PUBLISH;
        if broker.mode() == Mode::Transaction {
            return Load { backlog: unwritten, settling: 0, ledgers: 0, state: state + ledgers, buffered };
        }
        let unsettled = self.ledger.unsettled();
        let settling = match broker.mode() {
            Mode::Plain if is_publishing => 0,
            _ => unsettled.saturating_sub(is_publishing.into()),
        };
        Load {
            backlog: unsettled.saturating_sub(FENCE_EVERY) + unwritten,
            settling,
            ledgers,
            state,
            buffered,
        }
    }
}
