//! One client connection after its handshake. It takes bytes and the time, and fills two output buffers.

mod channels;
mod ending;
mod replies;
mod requests;
mod watchdog;

use std::sync::Arc;

use amq_protocol::protocol::connection::TuneOk;
use tokio::time::Instant;

use super::closing::Closing;
use super::context::{Context, OutBuffers, Presence};
use super::drain::{Cause, Drain, Step, successor};
use super::trial::Trial;
use crate::auth::Principal;
use crate::backend::{Confirm, OutboundMessages, PublishId};
use crate::config::Endpoint;
use crate::metrics::Counted;
use crate::pipeline::Rates;
use crate::policy::{Scratch, Snapshot, UpstreamId};
use crate::state::AppState;
use channels::Channels;
use watchdog::Watchdog;

/// Past so many unsettled publishes, the client is not read until the brokers catch up.
const MAX_BACKLOG: usize = 65_536;

pub struct Session {
    context: Context,
    /// Where the home connection leads.
    endpoint: Endpoint,
    channels: Channels,
    channel_max: u16,
    /// Of the newest rules that it has seen.
    generation: u64,
    trial: Option<Trial>,
    /// Whether the client's next frame waits for something from the broker.
    awaits_broker: bool,
    /// It comes before `closing`, if at all.
    drain: Option<Box<Drain>>,
    closing: Option<Closing>,
    /// Until when an error waits for the confirms before it.
    error_deadline: Option<Instant>,
    watchdog: Watchdog,
    /// Whether the home connection must be reset, so that the broker notices although it does not read.
    is_cut: bool,
    /// Whether the home connection is to stay open when the client's ends.
    is_parking: bool,
    /// Whether the client can be sent `connection.blocked`. keyway asks the broker for it either way.
    hears_blocked: bool,
    blocked: Option<Counted>,
}

impl Session {
    pub fn new(
        app: &AppState,
        principal: Principal,
        endpoint: Endpoint,
        tune: &TuneOk,
        hears_blocked: bool,
    ) -> Self {
        let generation = principal.snapshot.generation;
        let context = Context {
            successor: None,
            presence: Presence::Present,
            has_cancelled_early: false,
            spelling: None,
            skips_rate: false,
            home_metrics: app.metrics.health.upstream(&principal.home().name),
            bucket: app.rates.bucket(&principal),
            generated_queues: Default::default(),
            is_reusable: principal.home().warm_connections > 0,
            principal: Arc::new(principal),
            metrics: app.metrics.clone(),
            budget: app.budget.clone(),
            backends: app.backends.clone(),
            frame_max: tune.frame_max as usize,
            parcels: Vec::new(),
            must_read_on: false,
            now: Instant::now(),
        };
        Self {
            context,
            endpoint,
            channels: Channels::default(),
            channel_max: tune.channel_max,
            generation,
            trial: None,
            awaits_broker: false,
            drain: None,
            closing: None,
            error_deadline: None,
            watchdog: Watchdog::default(),
            is_cut: false,
            is_parking: false,
            hears_blocked,
            blocked: None,
        }
    }

    pub fn handle_answer(&mut self, publish_id: PublishId, answer: Confirm) {
        if let Some(channel) =
            self.channels.touch(publish_id.channel).filter(|open| open.incarnation == publish_id.incarnation)
        {
            channel.handle_answer(publish_id.publish, answer, &self.context);
        }
    }

    /// `is_reading` says whether the client's frames are being taken, so that a delay is its own.
    pub fn handle_tick(&mut self, now: Instant, is_reading: bool) {
        let timeout = self.context.principal.snapshot.limits.publish_timeout;
        self.channels.touch_all(|channel| {
            channel.shrink_if_quiet();
            if is_reading {
                channel.expire_gathering(now, timeout);
            }
        });
        self.set_time(now);
    }

    /// Moves to `snapshot`, unless the connection has seen it already.
    #[inline]
    pub fn renew(&mut self, snapshot: &Arc<Snapshot>, rates: &Rates) {
        if std::mem::replace(&mut self.generation, snapshot.generation) != snapshot.generation
            && self.context.presence != Presence::Revoked
        {
            self.adopt(snapshot, rates);
        }
    }

    #[cold]
    fn adopt(&mut self, snapshot: &Arc<Snapshot>, rates: &Rates) {
        self.watchdog.note_reload(self.context.now);
        match successor(&self.context.principal, snapshot, &self.endpoint) {
            Ok(principal) => {
                self.context.home_metrics = self.context.metrics.health.upstream(&principal.home().name);
                self.context.bucket = rates.bucket(&principal);
                (self.context.principal, self.context.successor) = (principal.into(), None);
            }
            Err(cause @ Cause::Revoked(_)) => {
                let now = self.context.now;
                self.channels.touch_all(|channel| _ = channel.consumers.review(now, |_| Err(())));
                return self.drain(cause);
            }
            Err(cause) => self.drain(cause),
        }
        let (mut scratch, mut unfinished) = (Scratch::default(), Ok(()));
        self.channels.touch_all(|channel| {
            channel.review_consumers(&self.context, &mut scratch);
            unfinished = channel.review_unfinished(&self.context).and(unfinished.clone());
        });
        unfinished.unwrap_or_else(|reason| self.drain(Cause::Revoked(reason)));
    }

    /// Appends all that keyway itself has to say. Call it after each batch of events.
    pub fn flush(&mut self, out: &mut OutBuffers<'_>) {
        match self.closing.is_some() || self.drain.is_some() {
            true => self.flush_ending(out),
            false => self.channels.flush(&self.context, out),
        }
    }

    /// Runs `work` with out that lead nowhere on each side that has been sent the connection's close.
    #[inline]
    fn on_open_sides<T>(
        &mut self,
        out: &mut OutBuffers<'_>,
        work: impl FnOnce(&mut Self, &mut OutBuffers<'_>) -> T,
    ) -> T {
        let (mut to_client, mut to_broker) = (Vec::new(), Vec::new());
        let client = if self.is_told() { &mut to_client } else { &mut *out.client };
        let is_broker_open = self.closing.as_ref().is_none_or(Closing::is_broker_open);
        work(
            self,
            &mut OutBuffers { client, broker: if is_broker_open { out.broker } else { &mut to_broker } },
        )
    }

    /// Whether the client has been sent the last frame that it will get.
    #[inline]
    pub fn is_told(&self) -> bool {
        self.closing.as_ref().is_some_and(Closing::is_answered)
            || self.drain.as_ref().is_some_and(|it| it.is_told())
    }

    pub fn take_parcels(&mut self) -> impl Iterator<Item = (Arc<Principal>, UpstreamId, OutboundMessages)> {
        self.context.parcels.drain(..)
    }

    pub fn set_time(&mut self, now: Instant) {
        self.context.now = now;
    }

    /// The broker goes unread while the client takes no deliveries, so our fences get no answers.
    /// That must not keep the client from publishing.
    pub fn handle_unread_broker(&mut self) {
        self.watchdog.note_unread_broker(self.context.now);
        if self.channels.backlog >= MAX_BACKLOG {
            self.channels.touch_all(|channel| channel.stop_watching(&self.context));
        }
    }

    pub fn has_broker(&self) -> bool {
        !self.closing.as_ref().is_some_and(Closing::is_broker_closed)
    }

    pub fn is_blocked(&self) -> bool {
        self.blocked.is_some()
    }

    /// Whether the client keeps messages from other consumers, so that its death must not go unnoticed.
    pub fn holds_messages(&self) -> bool {
        !self.watchdog.is_client_gone() && self.channels.iter().any(|it| it.consumers.holds_messages())
    }

    pub fn wants_client_input(&self) -> bool {
        let is_settling = self.drain.as_ref().is_some_and(|it| it.step == Step::Settling);
        self.closing.is_some() || (self.channels.backlog < MAX_BACKLOG && !self.awaits_broker && !is_settling)
    }
}
