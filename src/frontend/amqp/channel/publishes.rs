//! A client's publishes on one channel: reading their frames, and carrying out the pipeline's plan for each.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::ledger::Ledger;
use crate::auth::Principal;
use crate::backend::LEAST_BYTES_PER_SECOND;
use crate::backend::channel::Mode;
use crate::backend::home::HomeChannel;
use crate::frontend::amqp::close::close_for_refusal;
use crate::frontend::amqp::context::{Context, Halt, Taken};
use crate::pipeline::{
    Admitted, ClientChannel, Copies, Merge, Plan, Request, Route, Stop, Via, WorkerScratch,
};
use crate::wire::content::ContentHeader;
use crate::wire::frame::{self, Frame, Kind};
use crate::wire::method::{Close, Code, MethodId, Publish};
use crate::wire::output::Output;

/// A header of this size can hold hundreds of `CC` keys, each of which is decided on.
const COSTLY_HEADER: usize = 4096;

#[derive(Default)]
pub struct PublishReader {
    state: ClientFrameState,
    /// These two are kept while a message arrives in several reads: the arguments of its `basic.publish`.
    arguments: Vec<u8>,
    /// And the payload of its header frame.
    header: Vec<u8>,
    /// Set exactly while the sink is [`Sink::Buffer`].
    buffering: Option<Buffering>,
}

/// The frame that the client must send next.
#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum ClientFrameState {
    #[default]
    Method,
    Header,
    Body {
        left: u64,
        sink: Sink,
    },
    /// The broker has a part of a message, and must never get the rest.
    Cut,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sink {
    Broker,
    Buffer,
    Nowhere,
}

/// A message that is held until it is whole.
struct Buffering {
    /// If its body comes in a later read. A reload may give the connection another by then.
    principal: Option<Arc<Principal>>,
    copies: Box<Copies>,
    merge: Merge,
    body: Vec<u8>,
    /// When its progress was last judged, and how much had arrived by then.
    checkpoint: (Instant, usize),
}

/// Where a channel's publishes go.
pub struct Target<'a> {
    pub home: &'a mut HomeChannel,
    pub ledger: &'a mut Ledger,
    pub context: &'a mut Context,
    /// To the home broker.
    pub out: &'a mut Output,
}

impl PublishReader {
    /// `following` is the input after the `basic.publish`. The header is taken from there, if it has come too.
    #[inline(always)]
    pub fn handle_publish(
        &mut self,
        arguments: &[u8],
        following: &mut &[u8],
        worker: &mut WorkerScratch,
        to: &mut Target<'_>,
    ) -> Taken {
        debug_assert!(!self.is_inside_message(), "a message begins inside another");
        let number = to.home.broker.number();
        match Frame::split(following, to.context.frame_max) {
            Ok(Some(next)) if (next.kind, next.channel) == (Kind::Header, number) => {
                self.begin(arguments, next.payload(), following.len() - next.bytes.len(), worker, to)?;
                *following = &following[next.bytes.len()..];
                if let ClientFrameState::Body { left, .. } = self.state
                    && !frame::starts_with_body(following, number, left)
                {
                    arguments.clone_into(&mut self.arguments);
                    self.keep_for_later(next.payload(), to.context);
                }
            }
            _ => {
                arguments.clone_into(&mut self.arguments);
                self.state = ClientFrameState::Header;
            }
        }
        Ok(())
    }

    /// For any frame inside a message, and for content outside one.
    #[inline(always)]
    pub fn handle_content(
        &mut self,
        frame: Frame<'_>,
        worker: &mut WorkerScratch,
        to: &mut Target<'_>,
    ) -> Taken {
        let expected = match (frame.kind, &mut self.state) {
            (Kind::Body, ClientFrameState::Body { left, sink }) => {
                let payload = frame.payload();
                let rest = left
                    .checked_sub(payload.len() as u64)
                    .ok_or_else(|| unexpected("a body is longer than announced"))?;
                if *sink == Sink::Broker {
                    to.out.extend_from_slice(frame.bytes);
                } else if let Some(Buffering { copies, body, .. }) = &mut self.buffering {
                    let size = body.len() + *left as usize;
                    copies.append(body, payload, size, to.context.retry.urgency.room).map_err(halt_for)?;
                }
                *left = rest;
                self.finish_if_whole(to);
                return Ok(());
            }
            (Kind::Header, ClientFrameState::Header) => {
                return self.handle_late_header(frame.payload(), worker, to);
            }
            (_, ClientFrameState::Cut) => return Ok(()),
            (_, ClientFrameState::Method) => "expected a method frame",
            (_, ClientFrameState::Header) => "expected a content header",
            (_, ClientFrameState::Body { .. }) => "expected a content body",
        };
        Err(unexpected(expected).into())
    }

    #[inline(never)]
    fn handle_late_header(
        &mut self,
        header: &[u8],
        worker: &mut WorkerScratch,
        to: &mut Target<'_>,
    ) -> Taken {
        let arguments = std::mem::take(&mut self.arguments);
        let taken = self.begin(&arguments, header, 0, worker, to);
        self.arguments = arguments;
        self.keep_for_later(header, to.context);
        taken
    }

    fn keep_for_later(&mut self, header: &[u8], context: &Context) {
        header.clone_into(&mut self.header);
        self.buffering.iter_mut().for_each(|it| it.principal = Some(context.principal.clone()));
    }

    /// `arrived` is how many bytes of input follow the header.
    #[inline(never)]
    fn begin(
        &mut self,
        arguments: &[u8],
        header: &[u8],
        arrived: usize,
        worker: &mut WorkerScratch,
        to: &mut Target<'_>,
    ) -> Taken {
        let Publish { address, wire_address, mandatory, immediate } = Publish::parse(arguments)?;
        if immediate {
            return Err(Close::new(Code::NOT_IMPLEMENTED, "immediate=true")
                .caused_by(MethodId::PUBLISH)
                .into());
        }
        let Target { home, ledger, context, out } = to;
        if header.len() > COSTLY_HEADER {
            context.begin_costly_frame()?;
        }
        let channel = ClientChannel {
            frame_max: context.frame_max,
            is_transactional: home.broker.mode() == Mode::Transaction,
            in_flight: home.broker.in_flight().len(),
        };
        let via = Via::Amqp { mandatory, channel, successor: context.successor.as_deref() };
        let request = Request {
            address,
            wire_address: Some(wire_address),
            header,
            via,
            arrived,
            urgency: context.retry.urgency,
        };
        let Admitted { plan, merge, body_size, .. } =
            context.app.pipeline.admit(worker, &context.principal, request).map_err(halt_for)?;
        let sink = match plan {
            Plan::Stream { address, header, watch } => {
                if merge.holds_budget() {
                    hold_for_return(merge.held(), home, ledger);
                }
                home.broker.begin_publish(address, header, watch, out).track(|| ledger.open(merge));
                Sink::Broker
            }
            Plan::Buffer(copies) => {
                let (body, checkpoint) =
                    (Vec::with_capacity(arrived.min(body_size as usize)), (context.now, 0));
                self.buffering = Some(Buffering { principal: None, copies, merge, body, checkpoint });
                Sink::Buffer
            }
            Plan::Discard => Sink::Nowhere,
        };
        self.state = ClientFrameState::Body { left: body_size, sink };
        self.finish_if_whole(to);
        Ok(())
    }

    #[inline(always)]
    fn finish_if_whole(&mut self, to: &mut Target<'_>) {
        let ClientFrameState::Body { left: 0, sink } = self.state else { return };
        debug_assert_eq!(sink == Sink::Buffer, self.buffering.is_some());
        self.state = ClientFrameState::Method;
        match sink {
            Sink::Broker => to.home.broker.end_publish(to.out),
            Sink::Buffer => self.dispatch(to),
            Sink::Nowhere => _ = to.ledger.open_settled(),
        }
        to.home.after_message(to.out);
    }

    #[inline(never)]
    fn dispatch(&mut self, Target { home, ledger, context, out }: &mut Target<'_>) {
        let Some(Buffering { principal, copies, mut merge, body, .. }) = self.buffering.take() else {
            return;
        };
        let (origin, (original, copies)) = (copies.origin, copies.with_body(body));
        match original {
            None => {}
            Some(message) if !copies.is_empty() => {
                merge.keep_for_return(message);
                hold_for_return(merge.held(), home, ledger);
            }
            Some(message) if home.broker.mode() == Mode::Transaction => {
                ledger.queue_return_at_commit(message)
            }
            Some(message) => ledger.queue_return(message),
        }
        let publish = if merge.is_settled() { ledger.open_settled() } else { ledger.open(merge) };
        copies.for_each(ledger.id_of(publish), |route, copy| match route {
            Route::Link(upstream) => {
                ledger.on_links += usize::from(copy.publish_id.is_some());
                context.outbox.push(principal.as_ref().unwrap_or(&context.principal), upstream, copy);
            }
            Route::Home => {
                let sent = home.broker.publish(&copy.message, copy.watch(origin), context.frame_max, out);
                if !sent.track(|| publish) {
                    ledger.settle(publish, Ok(()));
                }
            }
        });
    }

    /// Drops the unfinished message, unless the broker has a part of it.
    pub fn abandon(&mut self) {
        if !matches!(self.state, ClientFrameState::Body { sink: Sink::Broker, .. } | ClientFrameState::Cut) {
            (self.state, self.buffering) = (ClientFrameState::Method, None);
        }
    }

    /// After a reload, so that a withheld body does not keep a withdrawn grant alive. No more of a refused message
    /// reaches a broker.
    pub fn review(&mut self, context: &Context) -> Result<(), Close> {
        // Or a slow message would keep the old rules in memory.
        if let Some(Buffering { principal: Some(principal), .. }) = &mut self.buffering
            && principal.has_links_of(&context.principal)
        {
            *principal = context.principal.clone();
        }
        let (ClientFrameState::Body { sink, .. }, Ok(publish), Ok(header)) =
            (self.state, Publish::parse(&self.arguments), ContentHeader::parse(&self.header))
        else {
            return Ok(());
        };
        let Some(refusal) = context.rights().decide(publish.address, &header).refusal else { return Ok(()) };
        if sink == Sink::Broker {
            self.state = ClientFrameState::Cut;
        }
        self.abandon();
        Err(close_for_refusal(&refusal, MethodId::PUBLISH))
    }

    /// A message that arrives too slowly must not keep its part of the budget.
    /// `was_read` says whether the client has been read since the last call, so that a delay is its own.
    pub fn check_progress(&mut self, now: Instant, was_read: bool, timeout: Duration) -> Result<(), Close> {
        let Some(Buffering { checkpoint, body, .. }) = &mut self.buffering else { return Ok(()) };
        let (waited, arrived) = (now - checkpoint.0, body.len() - checkpoint.1);
        if !was_read || arrived as f64 >= LEAST_BYTES_PER_SECOND as f64 * timeout.as_secs_f64() {
            *checkpoint = (now, body.len());
        } else if waited >= timeout {
            let text = "the rest of a message did not arrive within publish_timeout, or at 16 KiB a second";
            return Err(Close::new(Code::PRECONDITION_FAILED, text).caused_by(MethodId::PUBLISH));
        }
        Ok(())
    }

    pub fn shrink_to_fit(&mut self) {
        if !self.is_inside_message() {
            (self.arguments, self.header) = Default::default();
        }
    }

    /// The memory that it holds, apart from a message that is charged by itself.
    #[inline]
    pub fn held(&self) -> usize {
        self.arguments.capacity() + self.header.capacity()
    }

    #[inline(always)]
    pub fn is_inside_message(&self) -> bool {
        !matches!(self.state, ClientFrameState::Method)
    }

    /// What the unfinished message is charged for.
    pub fn buffered(&self) -> usize {
        self.buffering.as_ref().map_or(0, |it| it.copies.held())
    }
}

/// What is kept for a return is freed by a confirm, a fence or the end of a transaction.
#[inline(never)]
fn hold_for_return(bytes: usize, home: &mut HomeChannel, ledger: &mut Ledger) {
    match home.broker.mode() {
        Mode::Transaction => ledger.held_until_commit += bytes,
        _ => home.request_fence(),
    }
}

#[cold]
#[expect(clippy::boxed_local, reason = "the box is what the pipeline gives")]
fn halt_for(stop: Box<Stop>) -> Box<Halt> {
    match *stop {
        Stop::Pause(pause) => Halt::Pause(pause).into(),
        Stop::Refusal(refusal) => Halt::ChannelError(close_for_refusal(&refusal, MethodId::PUBLISH)).into(),
        Stop::Malformed(error) => error.into(),
    }
}

#[cold]
fn unexpected(text: &str) -> Close {
    Close::new(Code::UNEXPECTED_FRAME, text)
}
