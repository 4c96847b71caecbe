//! The client's frames: each goes to its channel, or is about the connection itself.

use amq_protocol::protocol::AMQPClass;
use amq_protocol::protocol::connection::AMQPMethod;

use super::Session;
use crate::frontend::amqp::channel::Channel;
use crate::frontend::amqp::closing::Closing;
use crate::frontend::amqp::context::{Halt, Intake, OutBuffers, Pause, Presence};
use crate::frontend::amqp::trial::{Spelling, Trial};
use crate::pipeline::WorkerScratch;
use crate::wire::frame::{Frame, Kind};
use crate::wire::method::{self, Close, Code, Method, MethodId};

impl Session {
    /// Handles the whole frames in `input`. Gives the number of bytes used, and what the rest waits for.
    pub fn handle_client(
        &mut self,
        input: &[u8],
        worker: &mut WorkerScratch,
        out: &mut OutBuffers<'_>,
    ) -> (usize, Option<Pause>) {
        self.on_open_sides(out, |session, out| session.handle_client_input(input, worker, out))
    }

    fn handle_client_input(
        &mut self,
        input: &[u8],
        worker: &mut WorkerScratch,
        out: &mut OutBuffers<'_>,
    ) -> (usize, Option<Pause>) {
        let mut rest = input;
        while self.closing.is_none() {
            let taken = match Frame::split(rest, self.context.frame_max) {
                Ok(None) => return (input.len() - rest.len(), None),
                Ok(Some(first)) => self.handle_client_frames(first, &mut rest, worker, out),
                Err(error) => Err(Close::from(error).into()),
            };
            match taken.err().map(|halt| *halt) {
                None => {}
                Some(Halt::Pause(Pause::ForBudget)) if self.channels.iter().any(Channel::must_read_on) => {
                    self.context.must_read_on = true;
                }
                Some(Halt::Pause(Pause::OverRate(_))) if self.must_not_wait_for_rate() => {
                    self.context.skips_rate = true
                }
                Some(Halt::Pause(pause)) => {
                    self.awaits_broker = matches!(pause, Pause::ForBroker);
                    return (input.len() - rest.len(), Some(pause));
                }
                Some(Halt::Try(declare)) => {
                    self.trial = self.spare_channel().map(|channel| Trial::start(declare, channel, out));
                    if self.trial.is_some() {
                        self.awaits_broker = true;
                        return (input.len() - rest.len(), Some(Pause::ForBroker));
                    }
                    self.context.spelling = Some(Spelling::Normalized);
                }
                Some(Halt::Error(reason)) => {
                    tracing::warn!(
                        tenant = self.context.principal.caller.name,
                        cause = reason.text,
                        "protocol error"
                    );
                    self.close(reason);
                }
            }
        }
        (input.len(), None)
    }

    fn must_not_wait_for_rate(&self) -> bool {
        let is_gone = self.context.presence != Presence::Present;
        self.is_told() || (is_gone && self.channels.iter().any(Channel::withholds_cancel))
    }

    fn spare_channel(&self) -> Option<u16> {
        (1..=self.channel_max)
            .rev()
            .find(|&number| self.channels.get(number).is_none())
            .filter(|_| self.channels.open < self.channel_max.into())
    }

    /// Takes `frame` off the start of `input`, and those right after it that are for the same channel.
    #[inline(never)]
    fn handle_client_frames<'a>(
        &mut self,
        mut frame: Frame<'a>,
        input: &mut &'a [u8],
        worker: &mut WorkerScratch,
        out: &mut OutBuffers<'_>,
    ) -> Intake {
        let number = frame.channel;
        let Some(channel) = self.channels.touch(number).filter(|_| is_for_channel(frame)) else {
            self.handle_client_control(frame, out)?;
            *input = &input[frame.bytes.len()..];
            return Ok(());
        };
        loop {
            let mut following = &input[frame.bytes.len()..];
            channel.handle_client(frame, &mut following, &mut self.context, worker, out)?;
            *input = following;
            (self.context.must_read_on, self.context.skips_rate, self.context.spelling) =
                (false, false, None);
            match Frame::split(input, self.context.frame_max) {
                Ok(Some(next)) if next.channel == number && is_for_channel(next) => frame = next,
                _ => return Ok(()),
            }
        }
    }

    #[inline(never)]
    fn handle_client_control(&mut self, frame: Frame<'_>, out: &mut OutBuffers<'_>) -> Intake {
        let id = match (frame.kind, frame.channel) {
            (Kind::Heartbeat, 0) => return Ok(()),
            (Kind::Method, _) => Method::parse(frame.payload())?.id,
            _ => {
                return Err(Close::new(
                    Code::UNEXPECTED_FRAME,
                    format!("unexpected frame on channel {}", frame.channel),
                )
                .into());
            }
        };
        match (frame.channel, id) {
            (0, MethodId::CONNECTION_CLOSE | MethodId::CONNECTION_CLOSE_OK) if self.is_told() => {
                self.lose_client()
            }
            (0, MethodId::CONNECTION_CLOSE) => self.handle_close_request(),
            (0, MethodId::UPDATE_SECRET) if self.is_told() => {}
            (0, MethodId::UPDATE_SECRET) => self.update_secret(frame, out)?,
            (0, MethodId::BLOCKED | MethodId::UNBLOCKED) => {}
            (0, _) => {
                return Err(Close::new(Code::COMMAND_INVALID, format!("unexpected method {id}"))
                    .caused_by(id)
                    .into());
            }
            (number, MethodId::CHANNEL_OPEN) => {
                self.open_channel(number, out)?;
                out.broker.extend_from_slice(frame.bytes);
            }
            // Both can be left over from closes that crossed.
            (_, MethodId::CHANNEL_CLOSE_OK) => {}
            (number, MethodId::CHANNEL_CLOSE) => Close::put_ok(out.client, number),
            _ => return Err(Close::new(Code::CHANNEL_ERROR, "expected 'channel.open'").caused_by(id).into()),
        }
        Ok(())
    }

    /// Closing each channel is as good a receipt as closing the connection, and leaves that for the next client.
    fn handle_close_request(&mut self) {
        self.is_parking = self.context.is_reusable && !self.channels.iter().any(Channel::is_streaming);
        if self.is_parking {
            self.channels.touch_all(|channel| _ = channel.begin_closing());
        }
        self.begin_closing().client_sent_close();
    }

    fn open_channel(&mut self, number: u16, out: &mut OutBuffers<'_>) -> Intake {
        let error = |code, text| Err(Close::new(code, text).caused_by(MethodId::CHANNEL_OPEN).into());
        if let Some(old) = self.channels.touch(number) {
            if !old.closing().is_some_and(Closing::is_answered) {
                return error(Code::CHANNEL_ERROR, "second 'channel.open' seen");
            }
            // The client may have been told before the broker's side ended.
            let closing = old.begin_closing();
            closing.answer_broker(number, out);
            if !closing.is_broker_closed() {
                return Err(Pause::ForBroker.into());
            }
        }
        self.channels.insert(number);
        // Channels that wait only for the client's `close-ok` are gone from the broker, which counts the rest.
        if self.channels.open > 2 * usize::from(self.channel_max) {
            return error(Code::NOT_ALLOWED, "too many channels were never closed");
        }
        Ok(())
    }

    fn update_secret(&mut self, frame: Frame<'_>, out: &mut OutBuffers<'_>) -> Result<(), Close> {
        let AMQPClass::Connection(AMQPMethod::UpdateSecret(update)) = method::decode(frame.payload())? else {
            return Ok(());
        };
        let principal = self.context.principal.with_password(update.new_secret.as_bytes());
        self.context.principal = principal.map_err(|error| Close::new(Code::NOT_ALLOWED, error))?.into();
        // A tenant's secret is not the broker's business.
        if self.context.principal.borrows_logins() {
            method::put(out.client, 0, MethodId::UPDATE_SECRET_OK, &[]);
        } else {
            self.context.is_reusable = false;
            out.broker.extend_from_slice(frame.bytes);
        }
        Ok(())
    }
}

#[inline]
fn is_for_channel(frame: Frame<'_>) -> bool {
    match frame.kind {
        Kind::Method => {
            !Method::parse(frame.payload()).is_ok_and(|method| method.id == MethodId::CHANNEL_OPEN)
        }
        Kind::Header | Kind::Body => true,
        Kind::Heartbeat => false,
    }
}
