//! The frames that the home broker sends on a channel.

use std::time::Duration;

use super::{Channel, Fence, Mode};
use crate::backend::{Failure, InFlight, Precision, Returned};
use crate::frontend::amqp::context::{Context, OutBuffers};
use crate::metrics::Delivered;
use crate::wire::Malformed;
use crate::wire::content::ContentHeader;
use crate::wire::frame::{Frame, Kind};
use crate::wire::message::{Assembly, Message};
use crate::wire::method::{self, Ack, Close, Code, Method, MethodId};

/// The frame that the broker must send next.
pub enum BrokerFrameState {
    Method,
    /// Of a delivery, which streams through unless the client must not get it.
    Header {
        is_relayed: bool,
    },
    Body {
        left: u64,
        is_relayed: bool,
    },
    Return(Box<Assembly>),
}

impl BrokerFrameState {
    /// Whether the client has a part of a message, so that no method may be sent on the channel.
    #[inline]
    pub fn is_mid_message(&self) -> bool {
        matches!(self, Self::Header { is_relayed: true } | Self::Body { is_relayed: true, .. })
    }
}

/// All threads write to the one histogram, so a channel adds to it at most this often.
const TIMING_INTERVAL: Duration = Duration::from_millis(10);

const OUT_OF_ORDER: Malformed = Malformed("a message's frames are out of order");

impl Channel {
    #[inline]
    pub fn handle_broker(
        &mut self,
        frame: Frame<'_>,
        context: &mut Context,
        out: &mut OutBuffers<'_>,
    ) -> Result<(), Malformed> {
        let (left, is_relayed) = match (frame.kind, &mut self.departing) {
            (Kind::Method, BrokerFrameState::Method) => return self.handle_reply(frame, context, out),
            (Kind::Header, BrokerFrameState::Header { is_relayed }) => {
                (ContentHeader::body_size_of(frame.payload())?, *is_relayed)
            }
            (Kind::Body, BrokerFrameState::Body { left, is_relayed }) => {
                (left.checked_sub(frame.payload().len() as u64).ok_or(OUT_OF_ORDER)?, *is_relayed)
            }
            (_, BrokerFrameState::Return(assembly)) => {
                if assembly.push(frame)?
                    && let BrokerFrameState::Return(assembly) =
                        std::mem::replace(&mut self.departing, BrokerFrameState::Method)
                {
                    self.handle_return(assembly.finish(), context);
                }
                return Ok(());
            }
            _ => return Err(OUT_OF_ORDER),
        };
        self.departing =
            if left == 0 { BrokerFrameState::Method } else { BrokerFrameState::Body { left, is_relayed } };
        if is_relayed {
            out.client.extend_from_slice(frame.bytes);
        }
        Ok(())
    }

    #[inline]
    fn handle_reply(
        &mut self,
        frame: Frame<'_>,
        context: &mut Context,
        out: &mut OutBuffers<'_>,
    ) -> Result<(), Malformed> {
        let method = Method::parse(frame.payload())?;
        let is_relayed = match method.id {
            MethodId::DELIVER | MethodId::GET_OK => {
                self.write_answers(context, out);
                let is_relayed = self.consumers.handle_delivery(method) && !self.is_told();
                self.departing = BrokerFrameState::Header { is_relayed };
                is_relayed
            }
            MethodId::ACK | MethodId::NACK => {
                self.handle_confirm(Ack::parse(method)?, context);
                false
            }
            _ => self.handle_rare_reply(method, context, out)? && !self.is_told(),
        };
        if is_relayed {
            out.client.extend_from_slice(frame.bytes);
        }
        Ok(())
    }

    /// Whether the client gets the method too.
    #[inline(never)]
    fn handle_rare_reply(
        &mut self,
        method: Method<'_>,
        context: &mut Context,
        out: &mut OutBuffers<'_>,
    ) -> Result<bool, Malformed> {
        // What the broker said before this method, the client hears before it.
        self.write_answers(context, out);
        match method.id {
            MethodId::RETURN => {
                self.departing = BrokerFrameState::Return(Box::new(Assembly::new(method::returned_address(
                    method.arguments,
                )?)));
                return Ok(false);
            }
            MethodId::FLOW_OK | MethodId::TX_COMMIT_OK | MethodId::TX_ROLLBACK_OK => {
                let Some((tag, purpose)) = self.home.pass_fence() else { return Ok(true) };
                self.settle_unconfirmed(tag, context);
                if let (Fence::Answer(reply), false) = (&purpose, self.is_told()) {
                    method::put(out.client, self.number, *reply, &[]);
                }
                return Ok(purpose == Fence::Clients);
            }
            MethodId::CHANNEL_CLOSE => {
                self.awaited_replies = 0;
                self.abandon_home(context);
                match Close::parse(method.arguments)? {
                    reason if self.may_be_due_to_our_cancel(&reason, context) => self.start_over(reason, out),
                    reason => self.begin_closing().broker_sent_close(reason),
                }
                return Ok(false);
            }
            MethodId::CHANNEL_CLOSE_OK => {
                self.handle_close_ok(context);
                if let Some(closing) = &mut self.closing {
                    closing.broker_closed();
                }
                return Ok(false);
            }
            MethodId::CHANNEL_OPEN_OK | MethodId::CONFIRM_SELECT_OK => {
                self.awaited_replies = self.awaited_replies.saturating_sub(1);
            }
            MethodId::QUEUE_DECLARE_OK => self.name_queue(method.leading_name()?, context),
            MethodId::QUEUE_UNBIND_OK | MethodId::EXCHANGE_UNBIND_OK => {
                return Ok(self.awaited_unbinds.pop_front() != Some(false));
            }
            MethodId::CONSUME_OK => self.consumers.handle_consume_ok(method.leading_name()?),
            MethodId::CANCEL => self.consumers.handle_broker_cancel(method.leading_name()?),
            MethodId::CANCEL_OK => return Ok(self.consumers.handle_cancel_ok(method.leading_name()?)),
            MethodId::RECOVER_OK => return Ok(self.consumers.handle_recover_ok()),
            _ => {}
        }
        Ok(true)
    }

    /// Ending a gone client's consumers deletes its auto-delete queues and exchanges, before its last frames use them.
    fn may_be_due_to_our_cancel(&self, reason: &Close, context: &Context) -> bool {
        context.has_cancelled_early
            && reason.is(Code::NOT_FOUND)
            && self.mode != Mode::Transaction
            && !self.is_streaming()
            && (self.closing.is_none() || self.notice.is_some())
    }

    /// Opens the broker's channel again for the client's remaining publishes.
    fn start_over(&mut self, reason: Close, out: &mut OutBuffers<'_>) {
        Close::put_ok(out.broker, self.number);
        method::put(out.broker, self.number, MethodId::CHANNEL_OPEN, &[0]);
        (self.home, self.mode, self.timed) = (InFlight::default(), Mode::Plain, None);
        self.give_notice(reason);
        self.closing.iter_mut().for_each(|closing| closing.tell_client(self.number, out));
    }

    #[inline]
    fn handle_confirm(&mut self, confirm: Ack, context: &Context) {
        let Mode::Confirm { tag_base } = self.mode else { return };
        let confirm = Ack { tag: confirm.tag.saturating_add(tag_base), ..confirm };
        let result = if confirm.positive { Ok(()) } else { Err(Failure::Nacked.into()) };
        let mut count = 0;
        while let Some(publish) = self.home.take_confirmed(confirm) {
            self.settle(publish, result.clone(), context);
            count += 1;
        }
        let metrics = &context.home_metrics;
        if let Some((_, sent)) = self.timed.take_if(|(tag, _)| !self.home.holds(*tag)) {
            metrics.confirm_seconds.observe((context.now - sent).as_secs_f64());
            self.next_timing = Some(sent + TIMING_INTERVAL);
        }
        metrics
            .deliveries
            .add(if confirm.positive { Delivered::Confirmed } else { Delivered::Nacked }, count);
    }

    fn handle_return(&mut self, message: Message, context: &Context) {
        context.home_metrics.deliveries.add(Delivered::Returned, 1);
        let queued = |&publish: &u64| self.ledger.note_queued(publish, &context.metrics);
        match self.home.returned(&message, queued) {
            Returned::For { tag, delivery: &mut publish } => {
                self.ledger.note_return(publish, message, &context.metrics);
                self.settle_unconfirmed(tag, context);
            }
            Returned::Forgotten | Returned::Unclear(Precision::Address) => {}
            // Whether the client should get it depends on the other deliveries of the publish that it is for.
            Returned::Unclear(Precision::Body) if self.mode != Mode::Transaction => {
                self.home.candidates(|&mut publish| self.ledger.note_unclear_return(publish));
            }
            // It is the client's, and the broker's form of it is true.
            Returned::Unclear(_) => self.ledger.queue_return(message),
        }
    }

    /// No more confirms will come. A publish that waits for one and has failed on a link must not go unanswered.
    pub fn handle_close_ok(&mut self, context: &Context) {
        self.consumers.clear();
        self.settle_unconfirmed(u64::MAX, context);
        self.ledger.nack_failed();
    }

    /// The broker will say no more about the deliveries in flight, so any of them may be lost.
    pub fn abandon_home(&mut self, context: &Context) {
        self.consumers.clear();
        context.home_metrics.deliveries.add(Delivered::Failed, self.home.len());
        while let Some(publish) = self.home.take_through(u64::MAX) {
            self.ledger.abandon(publish);
        }
    }

    /// The broker is done with everything through `tag`. What it will not confirm ends here.
    pub fn settle_unconfirmed(&mut self, tag: u64, context: &Context) {
        let tag = if let Mode::Confirm { tag_base } = self.mode { tag.min(tag_base) } else { tag };
        let before = self.home.len();
        while let Some(publish) = self.home.take_through(tag) {
            self.settle(publish, Ok(()), context);
        }
        context.home_metrics.deliveries.add(Delivered::Sent, before - self.home.len());
    }
}
