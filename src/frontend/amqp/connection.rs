//! One client connection after its handshake. It takes bytes and the time, and fills two output buffers.

mod budgeting;
mod closing;
mod control;

use std::sync::Arc;

use tokio::time::Instant;

use super::channel::Channel;
use super::channels::Channels;
use super::close::ClientClose;
use super::context::{Access, Context, DeclareStep, Halt, OutBuffers, Outbox, Retry, Taken};
use super::drain::{Cause, Drain, Input, successor};
use crate::auth::Principal;
use crate::backend::home::{ConnectionEvent, Departure, HomeConnection, Remedy, Spelling, Watchdog};
use crate::backend::link::{Confirm, PublishId};
use crate::backend::pool::HomeInfo;
use crate::pipeline::{Pause, WorkerScratch};
use crate::policy::{Scratch, Snapshot};
use crate::state::AppState;
use crate::wire::Malformed;
use crate::wire::frame::{self, Frame};
use crate::wire::method::{Close, Code, MethodId};
use crate::wire::output::Output;
use budgeting::StateCharge;
use closing::Closing;
use control::Control;

/// Past so many unsettled publishes, the client is not read until the brokers catch up.
const MAX_BACKLOG: usize = 65_536;
/// The same, when memory is short.
const MAX_FRUGAL_BACKLOG: usize = 64;

pub struct Connection {
    state: State,
    context: Context,
    channels: Channels,
    watchdog: Watchdog,
    state_charge: StateCharge,
    /// Of the newest rules that it has seen.
    generation: u64,
    /// Whether the client's next frame waits for the broker to say something.
    awaits_broker: bool,
    /// Whether the client can be sent `connection.blocked`. keyway asks the broker for it either way.
    hears_blocked: bool,
}

/// It only ever moves down this list, and may skip `Draining`.
enum State {
    Open,
    /// keyway closes a client that is not at fault. Its publishes go on until it has answered.
    Draining(Box<Drain>),
    /// The client's frames are dropped.
    Closing(Box<Closing>),
}

/// What the rest of the client's input waits for.
pub enum Wait {
    Pipeline(Pause),
    /// [`Connection::wants_client_input`] says when that is over.
    Broker,
    /// Its next frame can take long.
    Turn,
}

impl Connection {
    pub fn new(app: Arc<AppState>, principal: Principal, home: Box<HomeInfo>, hears_blocked: bool) -> Self {
        let (generation, channels) = (principal.snapshot.generation, Channels::new(home.tuning.channel_max));
        let context = Context {
            principal: Arc::new(principal),
            successor: None,
            access: Access::Full,
            has_cancelled_early: false,
            frame_max: home.tuning.frame_max as usize,
            home: HomeConnection::new(home, &app.backends),
            outbox: Outbox::default(),
            retry: Retry::default(),
            may_be_costly: false,
            is_frugal: false,
            now: Instant::now(),
            app,
        };
        let (state, watchdog) = (State::Open, Watchdog::default());
        Self {
            state,
            context,
            channels,
            watchdog,
            state_charge: StateCharge::default(),
            generation,
            awaits_broker: false,
            hears_blocked,
        }
    }

    /// Handles the whole frames in `input`. Gives the number of bytes used, and what the rest waits for.
    /// It stops before a frame that can take long, unless [`Connection::allow_costly_frame`] has allowed one.
    pub fn handle_client_input(
        &mut self,
        input: &[u8],
        worker: &mut WorkerScratch,
        out: &mut OutBuffers<'_>,
    ) -> (usize, Option<Wait>) {
        self.on_open_sides(out, |this, out| {
            let mut rest = input;
            while !this.is_closing() {
                let (channel, taken) = match Frame::split(rest, this.context.frame_max) {
                    Ok(None) => return (input.len() - rest.len(), None),
                    Ok(Some(frame)) => {
                        (frame.channel, this.handle_client_frames(frame, &mut rest, worker, out))
                    }
                    Err(error) => (0, Err(Close::from(error).into())),
                };
                if let Some(wait) = taken.err().and_then(|halt| this.handle_halt(*halt, channel, out.broker))
                {
                    return (input.len() - rest.len(), Some(wait));
                }
            }
            (input.len(), None)
        })
    }

    #[inline]
    fn handle_client_frames<'a>(
        &mut self,
        first: Frame<'a>,
        input: &mut &'a [u8],
        worker: &mut WorkerScratch,
        out: &mut OutBuffers<'_>,
    ) -> Taken {
        if let Some(taken) =
            self.channels.handle_client_frames(first, input, &mut self.context, worker, out.broker)
        {
            return taken;
        }
        match control::handle(first, self.is_told(), &mut self.channels, &mut self.context, out)? {
            Control::Handled => {}
            Control::Close => self.handle_close_request(),
            Control::CloseHeard => self.handle_end_of_input(),
        }
        (*input, self.context.retry) = (&input[first.bytes.len()..], Retry::default());
        Ok(())
    }

    /// `None` if the frame can be offered again at once, or the connection closes.
    #[cold]
    fn handle_halt(&mut self, halt: Halt, channel: u16, to_broker: &mut Vec<u8>) -> Option<Wait> {
        match halt {
            Halt::Pause(Pause::ForRoom { bytes, .. })
                if budgeting::escalate(bytes, channel, &self.channels, &mut self.context) => {}
            // Neither a close nor the end of a dead client's consumers may wait for the rate.
            Halt::Pause(Pause::ForRate(_)) if self.is_told() || self.owes_dead_clients_cancel() => {
                self.context.retry.urgency.skips_rate = true
            }
            Halt::Pause(pause) => return Some(Wait::Pipeline(pause)),
            Halt::AwaitTurn => return Some(Wait::Turn),
            Halt::AwaitBroker => {
                self.awaits_broker = true;
                return Some(Wait::Broker);
            }
            Halt::CheckDeclare(declare) => match self.channels.spare_number() {
                Some(number) => {
                    self.context.home.check_declare(declare, number, to_broker);
                    return Some(Wait::Broker);
                }
                None => self.context.retry.declare = DeclareStep::Checked(Spelling::Normalized),
            },
            Halt::ChannelError(error) | Halt::ConnectionError(error) => {
                tracing::warn!(
                    tenant = self.context.principal.caller.name,
                    cause = error.text,
                    "protocol error"
                );
                self.close_with(error);
            }
        }
        None
    }

    fn owes_dead_clients_cancel(&self) -> bool {
        self.context.access != Access::Full && self.channels.any(|it| it.home.withholds_cancel())
    }

    /// Once the publishes so far have their answers. No later frame is taken.
    fn close_with(&mut self, error: Close) {
        let deadline = self.context.now + self.context.limits().publish_timeout;
        self.begin_closing().set_error(error, deadline);
    }

    /// Closing each channel is as good a receipt as closing the connection, and leaves that for the next client.
    fn handle_close_request(&mut self) {
        let may_reuse_home =
            self.context.home.is_reusable() && !self.channels.any(|it| it.home.broker.is_publishing());
        if may_reuse_home {
            self.channels.touch_all(|channel| _ = channel.begin_closing());
        }
        let closing = self.begin_closing();
        closing.may_reuse_home = may_reuse_home;
        closing.client.handle_close();
    }

    /// The client hears no more. What it has written is still to be read.
    pub fn handle_hang_up(&mut self) {
        self.context.has_cancelled_early |=
            !self.is_closing() && self.channels.any(|it| it.home.consumers.is_consuming());
        self.refuse_new_consumers();
        self.watchdog.note_client_gone(self.context.now, Departure::Died);
        self.channels.touch_all(|channel| channel.home.consumers.stop(true));
    }

    /// The client has closed its side, so a consume among its unread frames must not take any message.
    pub fn refuse_new_consumers(&mut self) {
        self.context.limit_access(Access::NoConsuming);
    }

    /// The client's last frame has been read. What it has sent still goes to the brokers.
    pub fn handle_end_of_input(&mut self) {
        self.handle_hang_up();
        // It may have shut only its own side, and still read the end of a close that is under way.
        if !self.is_closing() {
            self.begin_closing().client = ClientClose::done();
        }
    }

    /// Handles the whole frames in `input`, and gives the number of bytes used.
    pub fn handle_broker_input(&mut self, input: &[u8], out: &mut OutBuffers<'_>) -> usize {
        self.awaits_broker = false;
        if input.len() > frame::HEARTBEAT.len() {
            self.watchdog.note_broker_progress(self.context.now);
        }
        let used = self.on_open_sides(out, |this, out| {
            let mut used = 0;
            while this.has_broker() {
                let handled = match Frame::split(&input[used..], frame::MAX_BROKER_PAYLOAD) {
                    Ok(None) => return used,
                    Ok(Some(frame)) => {
                        used += frame.bytes.len();
                        this.handle_broker_frame(frame, out).map_err(|error| error.to_string())
                    }
                    Err(error) => Err(error.to_string()),
                };
                handled.unwrap_or_else(|cause| this.handle_lost_broker(&cause));
            }
            input.len()
        });
        self.context.home.answer_close(out.broker);
        used
    }

    #[inline]
    fn handle_broker_frame(&mut self, frame: Frame<'_>, out: &mut OutBuffers<'_>) -> Result<(), Malformed> {
        if let Some(channel) = self.channels.touch(frame.channel) {
            return channel.handle_broker_frame(frame, &mut self.context, out);
        }
        match self.context.home.handle_frame(frame, out.broker)? {
            ConnectionEvent::Handled => {}
            ConnectionEvent::Alarm if !self.hears_blocked => {}
            ConnectionEvent::Alarm | ConnectionEvent::Relay => out.client.extend_from_slice(frame.bytes),
            ConnectionEvent::DeclareChecked(spelling) => {
                self.context.retry.declare = DeclareStep::Checked(spelling)
            }
            ConnectionEvent::Failed(error) => {
                self.report_lost_home(&error.to_string());
                self.abandon_home().set_brokers_error(error);
            }
            ConnectionEvent::Closed => {
                self.channels.touch_all(|channel| channel.handle_broker_close_ok(&self.context.home.metrics));
                self.begin_closing();
            }
        }
        Ok(())
    }

    pub fn handle_lost_broker(&mut self, cause: &str) {
        if self.has_broker() {
            self.report_lost_home(cause);
            self.context.home.lose();
            let error = self.lost_home_error(cause);
            self.abandon_home().set_error(error);
        }
    }

    fn lost_home_error(&self, cause: &str) -> Close {
        Close::new(
            Code::CONNECTION_FORCED,
            format!("lost upstream '{}': {cause}", self.context.principal.home().name),
        )
    }

    fn report_lost_home(&self, cause: &str) {
        let principal = &self.context.principal;
        tracing::warn!(
            upstream = principal.home().name,
            tenant = principal.caller.name,
            cause,
            "home connection lost"
        );
        self.context.home.report_trouble();
    }

    fn abandon_home(&mut self) -> &mut ClientClose {
        debug_assert!(self.context.home.has_ended(), "a home connection that still answers is given up");
        self.channels.touch_all(|channel| channel.abandon_home(&self.context.home.metrics));
        &mut self.begin_closing().client
    }

    /// The broker goes unread while the client takes no deliveries, so our fences get no answers.
    /// That must not keep the client from publishing.
    pub fn handle_unread_broker(&mut self) {
        self.watchdog.note_unread_broker(self.context.now);
        if self.is_backlogged() {
            self.channels.touch_all(|channel| channel.stop_watching(&self.context.home.metrics));
        }
    }

    pub fn handle_link_confirm(&mut self, id: PublishId, confirm: Confirm) {
        if let Some(channel) = self.channels.touch(id.channel).filter(|channel| channel.owns(id)) {
            channel.handle_link_confirm(id, confirm);
        }
    }

    /// Some of its deliveries will never be answered.
    pub fn handle_broken_link(&mut self) {
        let (now, text) = (self.context.now, "a link failed; unconfirmed messages may have arrived");
        self.begin_closing().set_error(Close::new(Code::INTERNAL_ERROR, text), now);
    }

    /// Brings the time and the rules up to date.
    #[inline]
    pub fn catch_up(&mut self, now: Instant, rules: &Arc<Snapshot>) {
        self.set_time(now);
        if std::mem::replace(&mut self.generation, rules.generation) != rules.generation {
            self.handle_reload(rules);
        }
    }

    #[cold]
    fn handle_reload(&mut self, rules: &Arc<Snapshot>) {
        let now = self.context.now;
        self.watchdog.note_reload(now);
        match successor(&self.context.principal, rules, self.context.home.endpoint()) {
            // A revoked connection stays so, whatever later rules say of its login.
            _ if self.context.access == Access::OnlyPublishing => {}
            Ok(principal) => {
                self.context.home.adopt(principal.home(), &self.context.app.backends);
                (self.context.principal, self.context.successor) = (principal.into(), None);
            }
            Err(cause @ Cause::Revoked(_)) => {
                self.channels.touch_all(|channel| _ = channel.home.consumers.review(now, |_| Err(())));
                self.drain(cause);
            }
            Err(cause) => self.drain(cause),
        }
        if self.context.access == Access::OnlyPublishing {
            let Some(grants) = self.context.principal.revoked_under(rules.clone()) else { return };
            self.context.successor = Some(grants.into());
        }
        let (mut scratch, mut error) = (Scratch::default(), None);
        self.channels
            .touch_all(|channel| error = channel.review(&self.context, &mut scratch).err().or(error.take()));
        if let Some(error) = error {
            self.drain(Cause::Revoked(error));
        }
    }

    /// Call at least each second while [`Connection::is_buffering`]. `was_read` says whether the client has been read since
    /// the last call, so that a delay is its own.
    pub fn check_progress(&mut self, was_read: bool) {
        self.channels.touch_all(|channel| channel.check_progress(was_read, &self.context));
    }

    #[inline]
    pub fn is_buffering(&self) -> bool {
        self.channels.load().buffered > 0
    }

    pub fn trim(&mut self) {
        self.channels.touch_all(|channel| channel.trim(&self.context));
    }

    #[inline]
    pub fn set_frugal(&mut self, is_frugal: bool) {
        if std::mem::replace(&mut self.context.is_frugal, is_frugal) != is_frugal {
            // The next flush asks for the fences that settle their publishes.
            self.channels.touch_all(|_| {});
        }
    }

    /// Gives whether the last allowance is unused.
    #[inline]
    pub fn allow_costly_frame(&mut self, is_allowed: bool) -> bool {
        std::mem::replace(&mut self.context.may_be_costly, is_allowed)
    }

    /// The memory that is freed as its publishes settle.
    #[inline]
    pub fn held_by_ledgers(&self) -> usize {
        self.channels.load().ledgers
    }

    #[inline]
    fn is_backlogged(&self) -> bool {
        let load = self.channels.load();
        load.backlog >= MAX_BACKLOG || (self.context.is_frugal && load.settling >= MAX_FRUGAL_BACKLOG)
    }

    /// Whether [`Connection::handle_check`] has something to do.
    #[inline]
    pub fn needs_checks(&mut self) -> bool {
        matches!(self.state, State::Draining(_))
            || self.watchdog.is_needed(self.channels.iter().map(|it| &it.home))
    }

    /// Takes the steps that depend on time and cannot wait for a tick. True if the home socket must be reset.
    pub fn handle_check(&mut self, now: Instant, input: Input) -> bool {
        self.set_time(now);
        if let State::Draining(drain) = &mut self.state {
            drain.check(input, &mut self.channels, &self.context);
        }
        if self.watchdog.is_long_dead(now) && !self.is_closing() {
            self.channels.touch_all(|channel| {
                if channel.home.consumers.awaits_commit() {
                    channel.refuse_half_transaction(MethodId::ACK);
                }
            });
        }
        let (mut remedy, is_blocked) = (None, self.context.home.is_blocked());
        self.channels.touch_all(|channel| {
            remedy = self.watchdog.check(&mut channel.home, is_blocked, now).max(remedy)
        });
        let revoked = || {
            Close::new(
                Code::ACCESS_REFUSED,
                "the rules have changed: a queue that it consumes from is not granted",
            )
        };
        let error = match (remedy, &self.state) {
            (None, _) => return false,
            (Some(Remedy::CloseConnection), _) => {
                self.drain(Cause::Revoked(revoked()));
                return false;
            }
            (Some(_), State::Draining(drain)) => drain.reason.clone(),
            (Some(Remedy::CutOverGrant), _) => revoked(),
            (Some(Remedy::CutOverDeath), _) => {
                self.lost_home_error("it was cut to end this client's consumers")
            }
        };
        let tenant = &self.context.principal.caller.name;
        tracing::warn!(
            tenant,
            "home connection cut to end its consumers; what the broker has not read is lost"
        );
        self.context.home.lose();
        self.abandon_home().set_error(error);
        true
    }

    /// Closes a client that is not at fault. A close that is under way goes on.
    pub fn drain(&mut self, cause: Cause) {
        let next = Drain::new(&cause, &self.context);
        match cause {
            Cause::Shutdown => {}
            Cause::Moved(successor) => self.context.successor = Some(successor.into()),
            Cause::Revoked(_) => {
                self.context.limit_access(Access::OnlyPublishing);
                self.channels.touch_all(|channel| channel.home.consumers.stop(false));
            }
        }
        match &mut self.state {
            State::Open => {
                tracing::debug!(to = "Draining", code = next.reason.code, "client connection");
                self.state = State::Draining(next.into());
            }
            State::Draining(drain) => drain.escalate(next),
            State::Closing(_) => {}
        }
    }

    fn begin_closing(&mut self) -> &mut Closing {
        if !self.is_closing() {
            tracing::debug!(to = "Closing", "client connection");
            let client = if self.is_told() { ClientClose::done() } else { ClientClose::default() };
            self.state = State::Closing(Closing::new(client).into());
            self.channels.touch_all(Channel::end_input);
            self.context.has_cancelled_early = false;
        }
        let State::Closing(closing) = &mut self.state else { unreachable!("it has just been set") };
        closing
    }

    /// Appends all that keyway itself has to say. Call it after each batch of events.
    pub fn flush(&mut self, out: &mut OutBuffers<'_>) {
        self.flush_channels(out);
        if let Err(error) = self.state_charge.update(&self.channels, &self.context)
            && !self.is_closing()
        {
            self.close_with(error);
        }
        if let State::Closing(closing) = &self.state
            && closing.is_waiting(&self.channels, &self.context)
        {
            // The client takes no more deliveries, and the wait may be long.
            self.channels.touch_all(|channel| channel.home.consumers.stop(true));
            self.flush_channels(out);
        }
        match &mut self.state {
            State::Open => {}
            State::Draining(drain) => {
                if drain.tell_if_due(&self.channels, &self.context, out.client) {
                    self.context.has_cancelled_early = true;
                    self.refuse_new_consumers();
                    self.watchdog.note_client_gone(self.context.now, Departure::Drained);
                }
            }
            State::Closing(closing) => closing.advance(&self.channels, &mut self.context, out),
        }
    }

    fn flush_channels(&mut self, out: &mut OutBuffers<'_>) {
        self.on_open_sides(out, |this, out| this.channels.flush(&this.context, out));
    }

    /// What `work` writes to a side that has been sent the connection's close is thrown away.
    #[inline]
    fn on_open_sides<T>(
        &mut self,
        out: &mut OutBuffers<'_>,
        work: impl FnOnce(&mut Self, &mut OutBuffers<'_>) -> T,
    ) -> T {
        let client = if self.is_told() { &mut Output::default() } else { &mut *out.client };
        let broker = if self.context.home.is_open() { &mut *out.broker } else { &mut Output::default() };
        work(self, &mut OutBuffers { client, broker })
    }

    pub fn set_time(&mut self, now: Instant) {
        self.context.now = now;
    }

    pub fn outbox(&mut self) -> &mut Outbox {
        &mut self.context.outbox
    }

    #[inline]
    fn is_closing(&self) -> bool {
        matches!(self.state, State::Closing(_))
    }

    /// Whether the client has been sent the last frame that it will get.
    #[inline]
    pub fn is_told(&self) -> bool {
        match &self.state {
            State::Open => false,
            State::Draining(drain) => drain.is_told(),
            State::Closing(closing) => closing.client.is_told(),
        }
    }

    pub fn wants_client_input(&self) -> bool {
        match &self.state {
            State::Closing(_) => true,
            State::Draining(drain) if drain.is_settling() => false,
            _ => !self.is_backlogged() && !self.awaits_broker && !self.context.home.is_checking_declare(),
        }
    }

    /// Whether what the client has written by now is the last that will be read.
    pub fn is_cut_off(&self) -> bool {
        matches!(&self.state, State::Draining(drain) if drain.is_cut_off())
    }

    /// Whether the client keeps messages from other consumers, so that its death must not go unnoticed.
    pub fn holds_messages(&self) -> bool {
        !self.watchdog.is_client_gone() && self.channels.any(|it| it.home.consumers.holds_messages())
    }

    pub fn has_broker(&self) -> bool {
        !self.context.home.has_ended()
    }

    pub fn is_blocked(&self) -> bool {
        self.context.home.is_blocked()
    }

    pub fn is_over(&self) -> bool {
        matches!(&self.state, State::Closing(closing) if closing.is_over(&self.channels, &self.context))
    }

    /// Once it is over: what the pool needs to keep the home connection, if that is open with nothing left on it.
    pub fn into_reusable_home(self) -> Option<Box<HomeInfo>> {
        self.context.home.into_released()
    }
}
