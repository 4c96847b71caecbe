//! A client's message, from its content header to its last byte.
//!
//! With one delivery, at home, the body streams through. Any other message is gathered whole first,
//! so that no broker gets a part of it and links never wait for a client.

mod gathering;

use std::hint::cold_path;

use super::{Channel, FENCE_EVERY, Mode, unexpected};
use crate::auth::Principal;
use crate::backend::{Fingerprint, Origin};
use crate::frontend::amqp::context::{Context, Intake, OutBuffers, Pause, close_for_refusal};
use crate::frontend::amqp::ledger::OnReturn;
use crate::key::REPLY_QUEUE;
use crate::metrics::{MetricHandle, Protocol};
use crate::pipeline::{Merge, Rewriter, WorkerScratch, changes_header};
use crate::policy::{Decision, Delivery, Refusal};
use crate::wire::content::{ContentHeader, Property};
use crate::wire::frame::{self, Frame, Kind};
use crate::wire::message::Head;
use crate::wire::method::{Close, Code, MethodId, Publish};
use gathering::Buffering;

/// Their returns come only at the commit, so waiting would not make room for more.
const MAX_MANDATORY_IN_TRANSACTION: usize = 65_536;

/// The frame that the client must send next.
pub enum ClientFrameState {
    Method,
    Header,
    Body {
        left: u64,
        sink: Sink,
    },
    /// The broker has a part of a message that it must never get the rest of.
    Cut,
}

pub enum Sink {
    Broker,
    /// The rules route it nowhere, and the client wants no return.
    Nowhere,
    Buffering(Box<Buffering>),
}

/// A publish that the rules let pass.
struct Admitted<'a> {
    publish: &'a Publish<'a>,
    header: &'a ContentHeader<'a>,
    decision: &'a Decision,
    handle: MetricHandle,
    /// Of the first delivery's address.
    fingerprint: Fingerprint,
    /// Whether keyway makes it mandatory, to count what the broker drops.
    is_watched: bool,
}

impl Channel {
    #[inline]
    pub fn is_streaming(&self) -> bool {
        matches!(self.arriving, ClientFrameState::Body { sink: Sink::Broker, .. } | ClientFrameState::Cut)
    }

    pub fn is_inside_message(&self) -> bool {
        !matches!(self.arriving, ClientFrameState::Method)
    }

    /// Whether a cancel waits for the rest of a message.
    pub fn withholds_cancel(&self) -> bool {
        self.is_streaming() && self.consumers.has_work() && self.consumers.holds_messages()
    }

    /// Whether this channel holds budget that it gives back only after more of the client's frames.
    pub fn must_read_on(&self) -> bool {
        matches!(self.arriving, ClientFrameState::Body { sink: Sink::Buffering(_), .. })
            || (self.mode == Mode::Plain && self.wants_fence && self.is_streaming())
            || (self.mode == Mode::Transaction
                && (self.ledger.unsettled() > 0 || !self.uncommitted_returns.is_empty()))
    }

    #[inline(always)]
    pub(super) fn handle_publish(
        &mut self,
        arguments: &[u8],
        following: &mut &[u8],
        context: &mut Context,
        worker: &mut WorkerScratch,
        out: &mut OutBuffers<'_>,
    ) -> Intake {
        match Frame::split(following, context.frame_max) {
            Ok(Some(next)) if (next.kind, next.channel) == (Kind::Header, self.number) => {
                self.handle_header(arguments, next, context, worker, out)?;
                *following = &following[next.bytes.len()..];
                if let ClientFrameState::Body { left, .. } = self.arriving
                    && !frame::starts_with_body(following, self.number, left)
                {
                    arguments.clone_into(&mut self.publish);
                    next.payload().clone_into(&mut self.header);
                }
            }
            _ => {
                arguments.clone_into(&mut self.publish);
                self.arriving = ClientFrameState::Header;
            }
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn handle_late_header(
        &mut self,
        frame: Frame<'_>,
        context: &mut Context,
        worker: &mut WorkerScratch,
        out: &mut OutBuffers<'_>,
    ) -> Intake {
        let arguments = std::mem::take(&mut self.publish);
        let intake = self.handle_header(&arguments, frame, context, worker, out);
        self.publish = arguments;
        frame.payload().clone_into(&mut self.header);
        intake
    }

    #[inline(always)]
    fn handle_header(
        &mut self,
        arguments: &[u8],
        frame: Frame<'_>,
        context: &mut Context,
        worker: &mut WorkerScratch,
        out: &mut OutBuffers<'_>,
    ) -> Intake {
        self.begin_message(arguments, frame, context, worker, out)?;
        if let ClientFrameState::Body { left: 0, .. } = self.arriving {
            self.finish_message(context, out);
        }
        Ok(())
    }

    #[inline(never)]
    fn begin_message(
        &mut self,
        arguments: &[u8],
        frame: Frame<'_>,
        context: &Context,
        worker: &mut WorkerScratch,
        out: &mut OutBuffers<'_>,
    ) -> Intake {
        let publish = &Publish::parse(arguments)?;
        // The header is parsed while the memo's entry is on its way from memory.
        let lookup = worker.cache.lookup(
            &context.principal,
            Protocol::Amqp,
            publish.address,
            Some(publish.wire_address),
        );
        let header = &ContentHeader::parse(frame.payload())?;
        if publish.immediate {
            return Err(Close::new(Code::NOT_IMPLEMENTED, "immediate=true")
                .caused_by(MethodId::PUBLISH)
                .into());
        }
        let (principal, metrics) = (&*context.principal, &*context.metrics);
        let mut verdict = worker.cache.evaluate(lookup, principal, metrics, header);
        let decision = verdict.decision;
        // In a transaction no fence can tell returns apart, so their bodies must.
        let is_told_by_body = publish.mandatory && self.mode == Mode::Transaction;
        let streamed = match &decision.deliveries[..] {
            [only] if !is_told_by_body && self.stays_on_channel(only, principal, header) => Some(only),
            _ => None,
        };
        let needs_budget = match streamed {
            Some(only) => {
                publish.mandatory
                    && (decision.address(only) != publish.wire_address
                        || changes_header(principal, header, only))
            }
            None => publish.mandatory || !decision.deliveries.is_empty(),
        };
        let lacks_budget = needs_budget && decision.refusal.is_none() && !context.budget.has_room();
        if lacks_budget && !context.must_read_on {
            return Err(Pause::ForBudget.into());
        }
        if streamed.is_none()
            && let Some(share) = (decision.deliveries.iter())
                .filter(|delivery| !self.stays_on_channel(delivery, principal, header))
                .find_map(|delivery| principal.full_share(&context.backends.shares, delivery))
        {
            return Err(Pause::ForShare(share.clone()).into());
        }
        if let Some(Err(wait)) = context.bucket.as_ref().map(|bucket| bucket.take())
            && !context.skips_rate
        {
            return Err(Pause::OverRate(wait).into());
        }

        let limit = principal.snapshot.limits.max_message_bytes.get();
        let admitted = match verdict.admit(principal, metrics, header, limit) {
            Ok(handle) => {
                self.has_asked_for_returns |= publish.mandatory;
                let is_watched = !publish.mandatory
                    && decision.watch_returns
                    && self.mode != Mode::Transaction
                    && !principal.snapshot.may_be_delayed(&principal.caller, decision, header);
                Admitted { publish, header, decision, handle, fingerprint: verdict.fingerprint, is_watched }
            }
            Err(refusal) => return self.refuse_publish(&refusal),
        };
        let refusal_by_successor =
            context.successor.as_ref().and_then(|next| next.refusal_of(publish.address, header));
        let sink = match streamed {
            _ if let Some(refusal) = refusal_by_successor => Err(refusal),
            _ if lacks_budget && !context.budget.has_overdraft() => Err(Refusal::Unsupported(
                "the unfinished messages and transactions exceed max_buffered_bytes",
            )
            .into()),
            Some(only) => self.stream(&admitted, only, needs_budget, context, &mut worker.rewriter, out),
            None if needs_budget => self.gather(&admitted, context, &mut worker.rewriter).map_err(Box::new),
            None => Ok(Sink::Nowhere),
        };
        match sink {
            Ok(sink) => self.arriving = ClientFrameState::Body { left: header.body_size, sink },
            Err(refusal) => return self.refuse_publish(&verdict.refuse(principal, metrics, *refusal)),
        }
        Ok(())
    }

    #[cold]
    fn refuse_publish(&mut self, refusal: &Refusal) -> Intake {
        self.refuse(close_for_refusal(refusal, MethodId::PUBLISH));
        Ok(())
    }

    /// An optional copy takes a link even to home, so that its failure cannot close the client's channel.
    /// The exceptions are what only that channel can do.
    #[inline]
    fn stays_on_channel(
        &self,
        delivery: &Delivery,
        principal: &Principal,
        header: &ContentHeader<'_>,
    ) -> bool {
        let needs_channel =
            || self.mode == Mode::Transaction || header.property(Property::ReplyTo) == Some(REPLY_QUEUE);
        delivery.upstream == principal.caller.home && (!delivery.is_optional || needs_channel())
    }

    #[inline]
    fn check_home_copy(&self, header: &[u8], context: &Context) -> Result<(), Refusal> {
        if header.len() > context.frame_max {
            cold_path();
            return Err(Refusal::HeaderTooLarge { size: header.len(), limit: context.frame_max });
        }
        if self.mode == Mode::Transaction && self.home.len() >= MAX_MANDATORY_IN_TRANSACTION {
            cold_path();
            return Err(Refusal::Unsupported("a transaction can hold at most 65536 mandatory publishes"));
        }
        Ok(())
    }

    /// Whether the broker will say anything about a home delivery: by a confirm, or by a return or its absence.
    #[inline]
    fn is_answered(&self, is_mandatory: bool) -> bool {
        is_mandatory || matches!(self.mode, Mode::Confirm { .. })
    }

    fn keep_for_return(&mut self, head: Head, context: &Context) -> OnReturn {
        self.wants_fence = true;
        let permit = context.budget.acquire(head.size());
        OnReturn::Restore(Box::new((head, permit)))
    }

    #[inline(never)]
    fn stream(
        &mut self,
        admitted: &Admitted<'_>,
        delivery: &Delivery,
        keeps_original: bool,
        context: &Context,
        rewriter: &mut Rewriter,
        out: &mut OutBuffers<'_>,
    ) -> Result<Sink, Box<Refusal>> {
        let &Admitted { publish, header, decision, handle, fingerprint, is_watched } = admitted;
        let address = decision.address(delivery);
        let payload = rewriter.header_for(&context.principal, publish.address, header, delivery);
        self.check_home_copy(payload, context)?;
        let fingerprint = match publish.mandatory {
            true => Some(fingerprint.with_header(payload)),
            false => is_watched.then_some(fingerprint),
        };
        if let Some(fingerprint) = fingerprint {
            let origin =
                if keeps_original { Origin::of(publish.wire_address, header) } else { Origin::UNCHANGED };
            self.home.separate(fingerprint, origin, out.broker, self.number);
        }
        Publish::put(out.broker, self.number, address, fingerprint.is_some());
        frame::put_payload(out.broker, Kind::Header, self.number, payload);
        if self.is_answered(fingerprint.is_some()) {
            let on_return = match publish.mandatory {
                true if keeps_original => {
                    self.keep_for_return(Head::new(publish.address, header.payload), context)
                }
                true => OnReturn::AsIs,
                false => OnReturn::Nothing,
            };
            self.home.push(fingerprint, self.ledger.open(Merge::new(1, false), handle, on_return));
        }
        Ok(Sink::Broker)
    }

    #[inline]
    pub(super) fn handle_body(
        &mut self,
        frame: Frame<'_>,
        context: &mut Context,
        out: &mut OutBuffers<'_>,
    ) -> Intake {
        let ClientFrameState::Body { left, sink } = &mut self.arriving else { return Ok(()) };
        let payload = frame.payload();
        *left = left
            .checked_sub(payload.len() as u64)
            .ok_or_else(|| unexpected("a body is longer than announced"))?;
        match sink {
            Sink::Broker => out.broker.extend_from_slice(frame.bytes),
            Sink::Nowhere => {}
            Sink::Buffering(gathering) => gathering.append(payload),
        }
        if *left == 0 {
            self.finish_message(context, out);
        }
        Ok(())
    }

    #[inline(always)]
    fn finish_message(&mut self, context: &mut Context, out: &mut OutBuffers<'_>) {
        if let ClientFrameState::Body { sink, .. } =
            std::mem::replace(&mut self.arriving, ClientFrameState::Method)
        {
            match sink {
                Sink::Broker => {}
                Sink::Nowhere => _ = self.ledger.open_settled(),
                Sink::Buffering(gathering) => self.dispatch(*gathering, context, out),
            }
        }
        // Between two messages, so that no pause in reading can keep it from being sent.
        if self.mode == Mode::Plain && self.home.unfenced() >= FENCE_EVERY as u64 {
            self.fence_unconfirmed(out);
        }
        self.write_cancels(out);
    }

    /// After a reload: a withheld body must not keep a withdrawn grant alive.
    /// An error is one that only closing the connection can tell, since the broker has a part of the message.
    pub fn review_unfinished(&mut self, context: &Context) -> Result<(), Close> {
        let (ClientFrameState::Body { .. }, Ok(publish), Ok(header)) =
            (&self.arriving, Publish::parse(&self.publish), ContentHeader::parse(&self.header))
        else {
            return Ok(());
        };
        let Some(refusal) = context.rights().refusal_of(publish.address, &header) else { return Ok(()) };
        let reason = close_for_refusal(&refusal, MethodId::PUBLISH);
        if self.is_streaming() {
            self.arriving = ClientFrameState::Cut;
            return Err(reason);
        }
        self.refuse(reason);
        Ok(())
    }
}
