//! The home broker's frames: each goes to its channel, or is about the connection itself.

use super::Session;
use crate::frontend::amqp::closing::Closing;
use crate::frontend::amqp::context::OutBuffers;
use crate::wire::Malformed;
use crate::wire::frame::{self, Frame, Kind};
use crate::wire::method::{Close, Method, MethodId};

impl Session {
    /// Handles the whole frames in `input`, and gives the number of bytes used.
    pub fn handle_broker(&mut self, input: &[u8], out: &mut OutBuffers<'_>) -> usize {
        self.awaits_broker = self.trial.is_some();
        if input.len() > frame::HEARTBEAT.len() {
            self.watchdog.note_broker_progress(self.context.now);
        }
        let used = self.on_open_sides(out, |session, out| session.handle_broker_frames(input, out));
        self.closing.iter_mut().for_each(|closing| closing.answer_broker(0, out));
        used
    }

    fn handle_broker_frames(&mut self, input: &[u8], out: &mut OutBuffers<'_>) -> usize {
        let mut used = 0;
        while self.has_broker() && !self.closing.as_ref().is_some_and(Closing::owes_broker_close_ok) {
            let handled = match Frame::split(&input[used..], frame::MAX_BROKER_PAYLOAD) {
                Ok(None) => return used,
                Ok(Some(frame)) => {
                    used += frame.bytes.len();
                    self.handle_broker_frame(frame, out).map_err(|error| error.to_string())
                }
                Err(error) => Err(error.to_string()),
            };
            if let Err(cause) = handled {
                self.lose_broker(&cause);
            }
        }
        input.len()
    }

    #[inline]
    fn handle_broker_frame(&mut self, frame: Frame<'_>, out: &mut OutBuffers<'_>) -> Result<(), Malformed> {
        if let Some(channel) = self.channels.touch(frame.channel) {
            return channel.handle_broker(frame, &mut self.context, out);
        }
        if let Some(trial) = self.trial.as_ref().filter(|trial| trial.channel == frame.channel) {
            self.context.spelling = trial.handle_reply(Method::parse(frame.payload())?, out.broker)?;
            if self.context.spelling.is_some() {
                (self.trial, self.awaits_broker) = (None, false);
            }
        } else if (frame.kind, frame.channel) == (Kind::Method, 0) {
            let method = Method::parse(frame.payload())?;
            match method.id {
                MethodId::CONNECTION_CLOSE => {
                    let reason = Close::parse(method.arguments)?;
                    self.note_lost_home(&reason.to_string());
                    self.channels.touch_all(|channel| channel.abandon_home(&self.context));
                    self.begin_closing().broker_sent_close(reason);
                }
                MethodId::CONNECTION_CLOSE_OK => {
                    self.channels.touch_all(|channel| channel.handle_close_ok(&self.context));
                    self.begin_closing().broker_closed();
                }
                id @ (MethodId::BLOCKED | MethodId::UNBLOCKED) => {
                    // A blocked connection is not reused: the next client would never get `connection.blocked`.
                    self.context.is_reusable = false;
                    let reason = (id == MethodId::BLOCKED).then(|| method.leading_name()).transpose()?;
                    self.blocked = reason.map(|reason| self.context.home_metrics.block(reason));
                    if self.hears_blocked {
                        out.client.extend_from_slice(frame.bytes);
                    }
                }
                _ => out.client.extend_from_slice(frame.bytes),
            }
        }
        Ok(())
    }
}
