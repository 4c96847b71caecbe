//! One channel on a broker: publishing, fences, returns, confirms and the close. Home connections and links both use it.
//!
//! A *fence* is a `channel.flow` that changes nothing. The broker answers it after the returns of all earlier
//! publishes, and before those of later ones. Nobody waits for it.

mod fingerprint;
mod in_flight;
mod returning;
mod twins;

use crate::metrics::{Delivered, UpstreamMetrics};
use crate::wire::Malformed;
use crate::wire::address::WireAddress;
use crate::wire::frame::{self, Frame, Kind};
use crate::wire::message::{Head, Message};
use crate::wire::method::{self, Ack, Close, Code, Method, MethodId, Publish};
use crate::wire::output::Output;
use in_flight::{InFlight, Returned};
use returning::{BodyUse, Returning};

pub use fingerprint::{Fingerprint, Origin, Precision, Watch};

/// Each delivery in flight carries a `T` of its owner's, and each fence an `F`.
pub struct BrokerChannel<T, F = ()> {
    number: u16,
    state: State,
    mode: Mode,
    in_flight: InFlight<T, F>,
    returning: Option<Box<Returning>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// The broker has a part of a message. Any method before the rest would cost the whole connection.
    Publishing,
    /// The broker has closed the channel, and gets its `close-ok` after the rest of the message.
    FailedWhilePublishing,
    CloseSent,
    Closed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Plain,
    /// The broker's tags count from the last delivery before `confirm.select`.
    Confirm {
        tag_base: u64,
    },
    Transaction,
}

/// Is told what becomes of each delivery.
pub trait Observer<T> {
    /// The broker acked or nacked it. Without confirms, it counts as acked once the broker is past it.
    fn settled(&mut self, delivery: T, is_ack: bool);
    /// It reached no queue, and will still be settled. Gives a head if a client is to get the broker's body under that.
    fn returned(&mut self, delivery: &mut T, head: &Head) -> Option<Head>;
    /// A return fits none of the deliveries that it can be for, and this is one of those.
    fn perhaps_returned(&mut self, delivery: &mut T);
    /// It reached a queue, since a later delivery has come back and it has not.
    fn queued(&mut self, _delivery: &T) {}
}

/// What a method from the broker leaves for the channel's owner to do.
pub enum Event<F> {
    Handled,
    FenceAnswered(F),
    /// The broker closed the channel. What it has not settled is in [`BrokerChannel::take_unsettled`].
    Failed(Box<Close>),
    /// The broker has answered [`BrokerChannel::close`].
    Closed,
    /// The method is not about publishing or closing.
    Other,
}

/// What a client gets of a frame of a return.
pub enum ReturnPart {
    Nothing,
    /// The start of the return, in place of the header frame.
    Head(Box<Head>),
    /// The frame as it is.
    Body,
}

impl<T, F: Default> BrokerChannel<T, F> {
    pub fn open(number: u16, out: &mut Vec<u8>) -> Self {
        method::put(out, number, MethodId::CHANNEL_OPEN, &[0]);
        Self {
            number,
            state: State::Open,
            mode: Mode::Plain,
            in_flight: InFlight::default(),
            returning: None,
        }
    }

    /// Sends `confirm.select` or `tx.select`. False if the channel has a mode already, which nothing changes.
    pub fn select(&mut self, select: Method<'_>, out: &mut Vec<u8>) -> bool {
        let was_plain = self.mode == Mode::Plain;
        if was_plain {
            // Earlier deliveries get no confirm, so only a fence can settle them.
            if self.in_flight.unfenced() > 0 {
                self.fence(F::default(), out);
            }
            self.mode = match select.id {
                MethodId::TX_SELECT => Mode::Transaction,
                _ => Mode::Confirm { tag_base: self.in_flight.last_tag() },
            };
        }
        self.send(select, out);
        was_plain
    }

    #[inline]
    pub fn send(&self, method: Method<'_>, out: &mut Vec<u8>) {
        debug_assert!(self.is_open(), "method {} is sent in state {:?}", method.id, self.state);
        method::put(out, self.number, method.id, method.arguments);
    }

    pub fn fence(&mut self, purpose: F, out: &mut Vec<u8>) {
        self.send_as_fence(Method { id: MethodId::FLOW, arguments: &[1] }, purpose, out);
    }

    /// For the methods that the broker answers after all earlier returns: a flow, a commit or a rollback.
    pub fn send_as_fence(&mut self, method: Method<'_>, purpose: F, out: &mut Vec<u8>) {
        self.send(method, out);
        match (self.mode, method.id) {
            // Returns wait for the commit, so a flow separates none of them.
            (Mode::Transaction, MethodId::FLOW) => self.in_flight.note_idle_fence(purpose),
            _ => self.in_flight.note_fence(purpose),
        }
    }

    /// Sends a message up to its body, as mandatory if it is watched. [`BrokerChannel::end_publish`] must follow.
    #[inline(always)]
    pub fn begin_publish(
        &mut self,
        address: WireAddress<'_>,
        header: &[u8],
        watch: Option<Watch>,
        out: &mut Vec<u8>,
    ) -> Sent<'_, T, F> {
        debug_assert!(self.is_open(), "a message is sent in state {:?}", self.state);
        match watch {
            Some(watch) if self.mode == Mode::Transaction => {
                self.in_flight.note_in_transaction(watch, header)
            }
            Some(watch) => {
                if self.in_flight.needs_fence_before(watch) {
                    self.fence(F::default(), out);
                }
                self.in_flight.note_watched(watch);
            }
            None => {}
        }
        Publish::put(out, self.number, address, watch.is_some());
        frame::put_payload(out, Kind::Header, self.number, header);
        self.state = State::Publishing;
        Sent { channel: self, fingerprint: watch.map(|watch| watch.fingerprint) }
    }

    /// Call once the last body frame is in `out`.
    #[inline(always)]
    pub fn end_publish(&mut self, out: &mut Vec<u8>) {
        debug_assert!(self.is_publishing(), "a message ends in state {:?}", self.state);
        match self.state {
            State::FailedWhilePublishing => self.answer_close(out),
            _ => self.state = State::Open,
        }
    }

    /// Sends a whole message.
    #[inline]
    pub fn publish(
        &mut self,
        message: &Message,
        watch: Option<Watch>,
        frame_max: usize,
        out: &mut Output,
    ) -> Sent<'_, T, F> {
        let Sent { fingerprint, .. } =
            self.begin_publish(message.head.address(), message.head.header(), watch, out);
        out.put_body(self.number, &message.body, frame_max);
        self.end_publish(out);
        Sent { channel: self, fingerprint }
    }

    /// Does nothing unless the channel is open and between two messages.
    pub fn close(&mut self, text: &str, out: &mut Vec<u8>) {
        if self.is_open() {
            Close::new(Code::SUCCESS, text).put(out, self.number);
            self.enter(State::CloseSent);
        }
    }

    #[cold]
    fn answer_close(&mut self, out: &mut Vec<u8>) {
        Close::put_ok(out, self.number);
        // If our close crossed the broker's, its `close-ok` is still to come.
        if self.state != State::CloseSent {
            self.enter(State::Closed);
        }
    }

    fn enter(&mut self, state: State) {
        tracing::debug!(channel = self.number, from = ?self.state, to = ?state, "broker channel");
        self.state = state;
    }

    #[inline]
    pub fn handle_method(
        &mut self,
        method: Method<'_>,
        observer: &mut impl Observer<T>,
        metrics: &UpstreamMetrics,
        out: &mut Vec<u8>,
    ) -> Result<Event<F>, Malformed> {
        if self.returning.is_some() {
            return Err(Malformed::OUT_OF_ORDER);
        }
        match method.id {
            MethodId::ACK | MethodId::NACK => self.handle_ack(Ack::parse(method)?, observer, metrics),
            MethodId::RETURN => {
                self.returning = Some(Returning::new(method::returned_address(method.arguments)?).into())
            }
            MethodId::FLOW_OK | MethodId::TX_COMMIT_OK | MethodId::TX_ROLLBACK_OK => {
                let Some((tag, purpose)) = self.in_flight.pass_fence() else { return Ok(Event::Other) };
                self.settle_unconfirmed(tag, observer, metrics);
                return Ok(Event::FenceAnswered(purpose));
            }
            MethodId::CHANNEL_CLOSE => {
                let close = Close::parse(method.arguments)?;
                match self.is_publishing() {
                    true => self.enter(State::FailedWhilePublishing),
                    false => self.answer_close(out),
                }
                return Ok(Event::Failed(close.into()));
            }
            MethodId::CHANNEL_CLOSE_OK if self.state == State::CloseSent => {
                self.settle_unconfirmed(u64::MAX, observer, metrics);
                self.enter(State::Closed);
                return Ok(Event::Closed);
            }
            MethodId::CHANNEL_CLOSE_OK => {}
            _ => return Ok(Event::Other),
        }
        Ok(Event::Handled)
    }

    #[inline]
    fn handle_ack(&mut self, ack: Ack, observer: &mut impl Observer<T>, metrics: &UpstreamMetrics) {
        let Mode::Confirm { tag_base } = self.mode else { return };
        let (ack, before) = (Ack { tag: ack.tag.saturating_add(tag_base), ..ack }, self.in_flight.len());
        while let Some(delivery) = self.in_flight.take_confirmed(ack) {
            observer.settled(delivery, ack.positive);
        }
        let result = if ack.positive { Delivered::Confirmed } else { Delivered::Nacked };
        metrics.deliveries.add(result, before - self.in_flight.len());
    }

    /// For the header and body frames of a return.
    pub fn handle_content(
        &mut self,
        frame: Frame<'_>,
        observer: &mut impl Observer<T>,
        metrics: &UpstreamMetrics,
    ) -> Result<ReturnPart, Malformed> {
        let mut returning = self.returning.take().ok_or(Malformed::OUT_OF_ORDER)?;
        returning.push(frame)?;
        let part = match &returning.body {
            BodyUse::Identify(start)
                if returning.is_whole() || self.in_flight.next_precision() != Some(Precision::Body) =>
            {
                let relayed = self.handle_return(&returning.head, start, observer, metrics);
                debug_assert!(
                    relayed.is_none() || frame.kind == Kind::Header,
                    "a return has lost a part of its body"
                );
                returning.body = if relayed.is_some() { BodyUse::Relay } else { BodyUse::Drop };
                relayed.map_or(ReturnPart::Nothing, |head| ReturnPart::Head(head.into()))
            }
            BodyUse::Identify(_) | BodyUse::Drop => ReturnPart::Nothing,
            BodyUse::Relay => ReturnPart::Body,
        };
        self.returning = Some(returning).filter(|it| !it.is_whole());
        Ok(part)
    }

    fn handle_return(
        &mut self,
        head: &Head,
        body: &[u8],
        observer: &mut impl Observer<T>,
        metrics: &UpstreamMetrics,
    ) -> Option<Head> {
        metrics.deliveries.add(Delivered::Returned, 1);
        match self.in_flight.returned(head, body, |delivery| observer.queued(delivery)) {
            Returned::For { tag, delivery } => {
                let relayed = observer.returned(delivery, head);
                self.settle_unconfirmed(tag, observer, metrics);
                relayed
            }
            Returned::Forgotten | Returned::Unclear(Precision::Address) => None,
            // Each that it can be for is its publish's only delivery, so the broker's form of it is true.
            Returned::Unclear(Precision::Header) if self.mode != Mode::Transaction => Some(head.clone()),
            Returned::Unclear(_) => {
                self.in_flight.candidates(|delivery| observer.perhaps_returned(delivery));
                None
            }
        }
    }

    /// Whether a client has a part of a return.
    #[inline]
    pub fn is_relaying_return(&self) -> bool {
        self.returning.as_ref().is_some_and(|it| matches!(it.body, BodyUse::Relay))
    }

    /// The broker is past everything through `tag`, so the deliveries that get no confirm are settled.
    pub fn settle_unconfirmed(
        &mut self,
        tag: u64,
        observer: &mut impl Observer<T>,
        metrics: &UpstreamMetrics,
    ) {
        let tag = if let Mode::Confirm { tag_base } = self.mode { tag.min(tag_base) } else { tag };
        let before = self.in_flight.len();
        while let Some(delivery) = self.in_flight.take_through(tag) {
            observer.settled(delivery, true);
        }
        metrics.deliveries.add(Delivered::Sent, before - self.in_flight.len());
    }

    /// For when the broker will say no more about them. Oldest first.
    pub fn take_unsettled(&mut self) -> impl Iterator<Item = T> {
        std::iter::from_fn(|| self.in_flight.take_through(u64::MAX))
    }

    /// Stops waiting for the oldest delivery, if `is_overdue` says so.
    pub fn give_up_oldest_if(&mut self, is_overdue: impl FnOnce(&T) -> bool) -> Option<T> {
        self.in_flight.oldest().is_some_and(is_overdue).then(|| self.in_flight.give_up_oldest())?
    }

    pub fn shrink_to_fit(&mut self) {
        self.in_flight.shrink_to_fit();
    }

    #[inline]
    pub fn in_flight(&self) -> &InFlight<T, F> {
        &self.in_flight
    }

    #[inline]
    pub fn number(&self) -> u16 {
        self.number
    }

    #[inline]
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Whether a method or a new message can be sent now.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.state == State::Open
    }

    /// Whether the broker has a part of a message.
    #[inline]
    pub fn is_publishing(&self) -> bool {
        matches!(self.state, State::Publishing | State::FailedWhilePublishing)
    }

    pub fn is_closed(&self) -> bool {
        self.state == State::Closed
    }
}

/// A publish that has just been written.
#[must_use = "the broker's tags count every publish"]
pub struct Sent<'a, T, F> {
    channel: &'a mut BrokerChannel<T, F>,
    fingerprint: Option<Fingerprint>,
}

impl<T, F: Default> Sent<'_, T, F> {
    /// False, and `delivery` is not called, if the broker will send neither a confirm nor a return for it.
    #[inline(always)]
    pub fn track(self, delivery: impl FnOnce() -> T) -> bool {
        let is_answered = self.fingerprint.is_some() || matches!(self.channel.mode, Mode::Confirm { .. });
        if is_answered {
            self.channel.in_flight.push(self.fingerprint, delivery());
        }
        is_answered
    }
}
