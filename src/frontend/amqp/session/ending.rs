//! The ways in which a connection ends.

use tokio::time::Instant;

use super::Session;
use super::watchdog::{Departure, Remedy};
use crate::frontend::amqp::channel::Channel;
use crate::frontend::amqp::closing::Closing;
use crate::frontend::amqp::context::{OutBuffers, Presence};
use crate::frontend::amqp::drain::{Cause, Drain, Input, Step};
use crate::wire::method::{Close, Code};

impl Session {
    pub(super) fn begin_closing(&mut self) -> &mut Closing {
        self.channels.touch_all(Channel::end_input);
        self.context.has_cancelled_early = false;
        let closing = self.closing.get_or_insert_default();
        if self.drain.take().is_some_and(|drain| drain.is_told()) {
            closing.skip_client();
        }
        closing
    }

    /// Closes with an error, once the publishes so far have their answers. No later frame is taken.
    pub fn close(&mut self, reason: Close) {
        self.error_deadline
            .get_or_insert(self.context.now + self.context.principal.snapshot.limits.publish_timeout);
        self.begin_closing().refuse(reason);
    }

    /// Closes a client that is not at fault. A close that is under way goes on.
    pub fn drain(&mut self, cause: Cause) {
        let next = Drain::new(&cause, self.context.principal.snapshot.limits.drain_timeout, self.context.now);
        match cause {
            Cause::Shutdown => {}
            Cause::Moved(successor) => self.context.successor = Some(successor.into()),
            Cause::Revoked(_) => {
                self.context.presence = Presence::Revoked;
                self.channels.touch_all(|channel| channel.consumers.stop(false));
            }
        }
        match &mut self.drain {
            Some(drain) => drain.escalate(next),
            None => self.drain = self.closing.is_none().then(|| next.into()),
        }
    }

    /// The client hears no more. What it has written is still to be read.
    pub fn hang_up(&mut self) {
        self.context.has_cancelled_early |=
            self.closing.is_none() && self.channels.iter().any(|it| it.consumers.is_consuming());
        self.refuse_new_consumers();
        self.watchdog.note_client_gone(self.context.now, Departure::Died);
        self.channels.touch_all(|channel| channel.consumers.stop(true));
    }

    /// The client has closed its side, so a consume among its unread frames must not take any message.
    pub fn refuse_new_consumers(&mut self) {
        self.context.presence = self.context.presence.max(Presence::Gone);
    }

    /// The client's last frame has been read. What it has sent still goes to the brokers.
    pub fn lose_client(&mut self) {
        self.hang_up();
        // It may have shut only its own side, and still read the end of a close that is under way.
        if self.closing.is_none() {
            self.begin_closing().skip_client();
        }
    }

    pub fn lose_broker(&mut self, cause: &str) {
        if self.has_broker() {
            self.note_lost_home(cause);
            let upstream = &self.context.principal.home().name;
            self.drop_home(Close::new(
                Code::CONNECTION_FORCED,
                format!("lost upstream '{upstream}': {cause}"),
            ));
        }
    }

    fn drop_home(&mut self, reason: Close) {
        self.channels.touch_all(|channel| channel.abandon_home(&self.context));
        let closing = self.begin_closing();
        closing.refuse(reason);
        closing.broker_closed();
    }

    pub(super) fn note_lost_home(&mut self, cause: &str) {
        let principal = &self.context.principal;
        tracing::warn!(
            upstream = principal.home().name,
            tenant = principal.caller.name,
            cause,
            "home connection lost"
        );
        self.context.backends.probe_signals.of(principal.home()).report_trouble();
    }

    /// Some of its deliveries will never be answered.
    pub fn lose_link(&mut self) {
        self.error_deadline = Some(self.context.now);
        self.close(Close::new(Code::INTERNAL_ERROR, "a link failed; unconfirmed messages may have arrived"));
    }

    /// Whether [`Session::handle_look`] has something to do.
    #[inline]
    pub fn needs_looks(&mut self) -> bool {
        self.drain.is_some() || self.watchdog.is_needed(&self.channels)
    }

    /// Takes the steps that depend on time and cannot wait for a tick.
    pub fn handle_look(&mut self, now: Instant, input: Input) {
        self.set_time(now);
        if let Some(drain) = &mut self.drain {
            let (before, is_inside_message) =
                (drain.step, self.channels.iter().any(Channel::is_inside_message));
            drain.look(now, input, is_inside_message, self.context.principal.snapshot.limits.publish_timeout);
            if (before, drain.step) == (Step::CatchingUp, Step::Settling) {
                self.channels.touch_all(|channel| {
                    channel.consumers.stop(false);
                    channel.ask_for_receipt();
                });
            }
        }
        let revoked = || {
            Close::new(
                Code::ACCESS_REFUSED,
                "the rules have changed: a queue that it consumes from is not granted",
            )
        };
        match self.watchdog.look(&mut self.channels, self.blocked.is_some(), now) {
            None => {}
            Some(Remedy::CloseConnection) => self.drain(Cause::Revoked(revoked())),
            Some(Remedy::CutConnection) => {
                let tenant = &self.context.principal.caller.name;
                tracing::warn!(
                    tenant,
                    "home connection cut to end its consumers; what the broker has not read is lost"
                );
                self.is_cut = true;
                self.drop_home(self.drain.as_ref().map_or_else(revoked, |it| it.reason.clone()));
            }
        }
    }

    pub(super) fn flush_ending(&mut self, out: &mut OutBuffers<'_>) {
        self.on_open_sides(out, |session, out| session.channels.flush(&session.context, out));
        let (now, timeout) = (self.context.now, self.context.principal.snapshot.limits.publish_timeout);
        if let Some(drain) = self.drain.as_mut().filter(|it| it.step == Step::Settling)
            && (self.channels.iter().all(Channel::is_settled) || drain.is_overdue(now, timeout))
        {
            drain.reason.put(out.client, 0);
            drain.note_told(now);
            self.context.has_cancelled_early = true;
            self.refuse_new_consumers();
            self.watchdog.note_client_gone(now, Departure::Dismissed);
        }
        let Some(closing) = &mut self.closing else { return };
        if self.error_deadline.is_some_and(|deadline| now >= deadline) {
            closing.tell_client(0, out);
        }
        let must_wait =
            |channel: &Channel| channel.is_busy() || (closing.has_reason() && channel.awaits_confirms());
        // An error can still come to light while the home connection closes.
        if closing.is_answered() || closing.is_broker_closed() || !self.channels.iter().any(must_wait) {
            if let Some(refusal) =
                self.channels.iter().find_map(|channel| channel.closing()?.unheard_refusal())
            {
                closing.refuse(refusal.clone());
            }
            self.is_parking &= self.context.is_reusable && !closing.has_reason();
            if self.is_parking { closing.broker_closed() } else { closing.close_broker(0, out) }
        } else if closing.is_broker_open() {
            // The client takes no more deliveries, and the wait may be long.
            self.channels.touch_all(|channel| channel.consumers.stop(true));
            self.on_open_sides(out, |session, out| session.channels.flush(&session.context, out));
            if let Some(closing) =
                self.closing.as_mut().filter(|_| self.channels.iter().any(Channel::withholds_cancel))
            {
                closing.refuse(Close::new(
                    Code::UNEXPECTED_FRAME,
                    "a consumer's channel was left in the middle of a message",
                ));
                closing.close_broker(0, out);
            }
        }
        self.closing.iter_mut().for_each(|closing| closing.answer_client(0, out));
    }

    /// Whether what the client has written by now is the last that will be read.
    pub fn is_cut_off(&self) -> bool {
        self.drain.as_ref().is_some_and(|drain| drain.step == Step::CutOff)
    }

    /// True once, when the home connection must be reset.
    pub fn take_cut(&mut self) -> bool {
        std::mem::take(&mut self.is_cut)
    }

    /// Once it is over: whether the home connection is open, with nothing left on it.
    pub fn leaves_home_clean(&self) -> bool {
        self.is_parking && !self.closing.as_ref().is_some_and(Closing::has_reason)
    }

    /// A client that has only shut its own side takes the end of the stream for a receipt, so that waits for links.
    pub fn is_over(&self) -> bool {
        self.closing.as_ref().is_some_and(|closing| {
            let awaits_links = !closing.has_reason() && self.channels.iter().any(Channel::has_parcels_out);
            closing.is_answered() && closing.is_broker_closed() && !awaits_links
        })
    }
}
