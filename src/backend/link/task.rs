//! Drives a link's [`LinkChannels`]: dialing on demand, reconnecting, and closing when idle.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, Interval};
use tokio_util::sync::WaitForCancellationFutureOwned;
use tracing::Instrument;

use super::apart::Apart;
use super::channels::{Broken, Ended, IDLE, LinkChannels};
use super::login::{LoginCheck, RECHECK_MARGIN};
use super::{Link, LinkKey, Links, Request, Status};
use crate::backend::dial::{DialError, Opened};
use crate::backend::{Failure, LOGIN_LIFETIME, Permit, Purpose};
use crate::metrics::UpstreamMetrics;
use crate::net::{Beat, Socket, every};
use crate::panics;
use crate::wire::method::{Close, Code};

/// How often a write is put off while more messages keep coming.
const MOST_YIELDS: u8 = 3;
const TICK: Duration = Duration::from_millis(100);
const IDLE_TICK: Duration = Duration::from_secs(2);
/// The jitter adds up to as much again, so the pauses between dials grow to between one and two seconds.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(1))
    .with_jitter()
    .without_max_times();
/// The broker is there, and the messages that wait have only `publish_timeout` for all the tries at finding the culprit.
const LONGEST_PAUSE_AFTER_A_BREAK: Duration = Duration::from_millis(250);
/// How much is encoded for one write.
const WRITE_BYTES: usize = 192 << 10;

/// How a connection was lost, each with its cause.
enum Loss {
    /// The broker is stopping or silent, or was told to close it.
    Closed(String),
    /// The broker has closed it over something that was sent.
    Objection(String),
    Socket(String),
}

pub(super) struct Task {
    links: Arc<Links>,
    key: LinkKey,
    requests: mpsc::UnboundedReceiver<Request>,
    inbox: Vec<Request>,
    status: Arc<Status>,
    verifications: Vec<oneshot::Sender<Result<(), Failure>>>,
    metrics: Arc<UpstreamMetrics>,
    channels: LinkChannels,
    apart: Apart,
    closing: Pin<Box<WaitForCancellationFutureOwned>>,
    /// Why the channels are not sending, when it is for want of a login check.
    hold: Option<&'static str>,
    ticks: Interval,
    last_request: Instant,
    has_new_messages: bool,
    yields: u8,
}

impl Task {
    pub fn new(
        links: Arc<Links>,
        key: LinkKey,
        link: &Link,
        requests: mpsc::UnboundedReceiver<Request>,
    ) -> Self {
        Self {
            closing: Box::pin(links.closing.clone().cancelled_owned()),
            apart: Apart::default(),
            links,
            key,
            requests,
            inbox: Vec::new(),
            status: link.status.clone(),
            verifications: Vec::new(),
            metrics: link.metrics.clone(),
            channels: LinkChannels::new(link.metrics.clone()),
            hold: None,
            ticks: every(TICK),
            last_request: Instant::now(),
            has_new_messages: false,
            yields: 0,
        }
    }

    pub async fn run(mut self) {
        static IDS: AtomicU64 = AtomicU64::new(1);
        let (id, upstream, user) = (IDS.fetch_add(1, Relaxed), &self.key.upstream.name, &self.key.login.user);
        let span = tracing::debug_span!(parent: None, "link", id, upstream, user, tenant = self.key.only_for);
        while panics::survive_async(self.serve().instrument(span.clone())).await.is_none() {
            // Dropping a message tells its publisher that its fate is unknown.
            self.channels = LinkChannels::new(self.metrics.clone());
            self.note_disconnected();
            tokio::time::sleep(panics::RESTART_PAUSE).await;
        }
    }

    async fn serve(&mut self) {
        let mut backoff = BACKOFF.build();
        while poll_fn(|cx| self.poll_demand(cx)).await {
            let (key, links, started) = (self.key.clone(), self.links.clone(), Instant::now());
            let (backends, upstream) = (&links.backends, &key.upstream.name);
            let dial = async {
                let slot = links.take_slot(&key).map_err(DialError::Unreachable)?;
                let opened =
                    key.dial(backends, "link").open_in(&key.vhost, || links.make_room(upstream)).await?;
                Ok((opened, slot))
            };
            let (mut refusal, mut longest_pause) = (None, Duration::MAX);
            match self.meanwhile(dial).await {
                Ok((opened, _slot)) => {
                    let Err(loss) = self.use_connection(opened).await else { continue };
                    longest_pause = self.handle_loss(loss);
                }
                Err(DialError::Refused(close) | DialError::Unacceptable(close)) => {
                    self.refuse(refusal.insert(Failure::Login(close.into())));
                }
                Err(error @ (DialError::Full(_) | DialError::Unreachable(_))) => {
                    self.answer_verifications(Err(&Failure::Unavailable(format!(
                        "the broker is unavailable: {error}"
                    ))));
                    self.channels.disconnected(Some(error.to_string()));
                }
            }
            self.channels.send_confirms(Instant::now());
            if started.elapsed() > IDLE {
                backoff = BACKOFF.build();
            }
            if longest_pause.is_zero() {
                continue;
            }
            let mut pause = pin!(tokio::time::sleep(backoff.next().unwrap_or_default().min(longest_pause)));
            poll_fn(|cx| {
                self.poll_requests(cx);
                // A client's own login is tried again for the next request, since its user may have just been made.
                if let Some(refusal) = &refusal {
                    if self.key.is_foreign {
                        return Poll::Ready(());
                    }
                    self.fail_waiting(refusal);
                }
                pause.as_mut().poll(cx)
            })
            .await;
        }
    }

    /// Gives the longest that the link may pause before it dials again.
    fn handle_loss(&mut self, loss: Loss) -> Duration {
        let (now, upstream, backends) = (Instant::now(), &self.key.upstream, &self.links.backends);
        let (Loss::Closed(cause) | Loss::Objection(cause) | Loss::Socket(cause)) = &loss;
        tracing::warn!(upstream = upstream.name, cause, "link lost");
        if !matches!(loss, Loss::Objection(_)) {
            backends.topologies.invalidate(&upstream.name);
        }
        backends.probe_signals.of(upstream).report_trouble();
        let Broken { is_first_loss, tenants, batches } = match loss {
            Loss::Closed(cause) => {
                self.channels.disconnected(Some(cause));
                return Duration::MAX;
            }
            Loss::Objection(cause) => self.channels.broken(cause, true, now),
            Loss::Socket(cause) => self.channels.broken(cause, false, now),
        };
        for tenant in &tenants {
            tracing::info!(upstream = upstream.name, tenant, "tenant gets a link of its own");
            self.apart.add(tenant, &self.key, &self.links, now);
        }
        batches.into_iter().for_each(|batch| _ = self.apart.forward(batch, now));
        match self.channels.has_unsettled() {
            // Other tenants wait too. Whatever may have broken the link has left, or will at the next loss.
            _ if is_first_loss || !tenants.is_empty() => Duration::ZERO,
            true => LONGEST_PAUSE_AFTER_A_BREAK,
            false => Duration::MAX,
        }
    }

    /// Ends with `Ok` when the connection is no longer needed.
    async fn use_connection(&mut self, opened: Opened) -> Result<(), Loss> {
        let Opened { mut socket, offer, logged_in, probe_signal: _kept, .. } = opened;
        let (backends, upstream, handshake) =
            (self.links.backends.clone(), self.key.upstream.clone(), logged_in.elapsed());
        self.meanwhile(socket.beating_during(backends.topologies.ensure(&upstream.name))).await;
        self.channels.connected(offer, handshake);
        socket.is_frugal = false;
        let mut login = self.key.is_foreign.then(|| LoginCheck::new(logged_in));
        *self.status.verified_until.lock() = login.as_ref().map(|login| login.valid_until);
        let mut buffers = Permit::new(backends.budget.share(Purpose::Buffers, ""));
        let ended = poll_fn(|cx| self.poll_connection(&mut socket, &mut buffers, &mut login, cx)).await;
        self.note_disconnected();
        if ended.is_ok() {
            self.channels.disconnected(None);
            self.links.tasks.spawn(async { socket.close(&Close::new(Code::SUCCESS, "unused")).await });
        } else {
            tokio::spawn(socket.flush_and_close());
        }
        ended
    }

    fn note_disconnected(&mut self) {
        *self.status.verified_until.lock() = None;
        self.status.is_spare.store(false, Relaxed);
        self.hold = None;
    }

    /// Fails all that waits for a login which the broker has turned down.
    fn refuse(&mut self, failure: &Failure) {
        if self.channels.has_unsent() || !self.verifications.is_empty() {
            let (upstream, user) = (&self.key.upstream.name, &self.key.login.user);
            tracing::warn!(upstream, user, cause = failure.to_string(), "link refused");
        }
        self.fail_waiting(failure);
    }

    fn fail_waiting(&mut self, failure: &Failure) {
        self.channels.fail_unsent(failure);
        self.channels.send_confirms(Instant::now());
        self.answer_verifications(Err(failure));
    }

    fn answer_verifications(&mut self, verdict: Result<(), &Failure>) {
        self.verifications.drain(..).for_each(|waiter| drop(waiter.send(verdict.map_err(Failure::clone))));
    }

    /// Takes in requests and times messages out. Returns the time, if a tick has passed.
    fn poll_requests(&mut self, cx: &mut Context<'_>) -> Option<Instant> {
        while let Poll::Ready(1..) = self.requests.poll_recv_many(cx, &mut self.inbox, 256) {
            self.last_request = Instant::now();
            for request in self.inbox.drain(..) {
                match request {
                    Request::Deliver(batch) => {
                        if let Some(batch) = self.apart.forward(batch, self.last_request) {
                            self.channels.accept(batch, self.last_request);
                            self.has_new_messages = true;
                        }
                    }
                    Request::Verify(waiter) => self.verifications.push(waiter),
                }
            }
        }
        let mut ticked = None;
        while self.ticks.poll_tick(cx).is_ready() {
            let now = *ticked.insert(Instant::now());
            self.apart.expire(now);
            self.verifications.retain(|waiter| !waiter.is_closed());
            self.channels.expire(now, self.hold);
            self.channels.send_confirms(now);
        }
        ticked
    }

    /// Goes on taking requests and timing messages out while `step` takes its time.
    async fn meanwhile<T>(&mut self, step: impl Future<Output = T>) -> T {
        let mut step = pin!(step);
        poll_fn(|cx| {
            self.poll_requests(cx);
            step.as_mut().poll(cx)
        })
        .await
    }

    /// True when there is a reason to connect, and false when the link has ended.
    fn poll_demand(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        let has_ticked = self.poll_requests(cx).is_some();
        if self.channels.has_unsettled() || !self.verifications.is_empty() {
            self.ticks.reset();
            return Poll::Ready(true);
        }
        // A link without a connection is kept by every client that has used it, so there can be many.
        if has_ticked {
            self.ticks.reset_after(IDLE_TICK);
            let _pending = self.ticks.poll_tick(cx);
        }
        let is_closing = self.closing.as_mut().poll(cx).is_ready();
        // Under the lock, nobody can get a new handle.
        let mut open = self.links.open.lock();
        let is_unwanted = (self.requests.sender_strong_count() == 1 && self.apart.is_empty()) || is_closing;
        if !(is_unwanted && self.requests.is_empty()) {
            return Poll::Pending;
        }
        open.remove(&self.key);
        tracing::debug!(to = "Ended", "link");
        Poll::Ready(false)
    }

    fn idle_limit(&self) -> Duration {
        match self.key.is_foreign {
            _ if self.status.must_make_room.swap(false, Relaxed) => Duration::ZERO,
            _ if self.status.is_outdated.load(Relaxed) => TICK,
            true => LOGIN_LIFETIME,
            false => IDLE,
        }
    }

    /// Gives what the last check says of the login, once the waiting verifications have been told.
    fn poll_login(&mut self, login: &mut LoginCheck, cx: &mut Context<'_>) -> Option<Result<(), Failure>> {
        let now = Instant::now();
        if now - self.last_request < RECHECK_MARGIN || self.channels.has_unsent() {
            login.start_if_due(now, &self.key, &self.links.backends);
        }
        if login.poll(now, cx) {
            *self.status.verified_until.lock() = Some(login.valid_until);
        }
        let verdict = login.verdict(now)?;
        match verdict {
            Err(failure @ Failure::Login(_)) => self.refuse(failure),
            verdict => self.answer_verifications(verdict),
        }
        Some(verdict.map_err(Failure::clone))
    }

    fn poll_connection(
        &mut self,
        socket: &mut Socket,
        buffers: &mut Permit,
        login: &mut Option<LoginCheck>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Loss>> {
        loop {
            let ticked = self.poll_requests(cx);
            let verdict = match login {
                Some(login) => self.poll_login(login, cx),
                None => Some(Ok(())),
            };
            self.hold =
                (verdict != Some(Ok(()))).then_some("it cannot be asked whether the login still holds");
            if let Some(now) = ticked {
                if socket.tick(now) == Beat::Silent {
                    return Poll::Ready(Err(Loss::Closed("the broker missed its heartbeats".into())));
                }
                let is_spare = !self.channels.has_unsettled() && self.verifications.is_empty();
                let is_unwanted = now - self.last_request >= self.idle_limit()
                    || self.links.closing.is_cancelled()
                    || matches!(verdict, Some(Err(Failure::Login(_))));
                if is_spare && is_unwanted {
                    return Poll::Ready(Ok(()));
                }
                socket.trim();
                buffers.resize(socket.held());
                self.channels.fence_isolated(socket.output.tail());
                self.channels.close_idle(now, socket.output.tail());
            }
            // The tasks that are ready have their turn first, so that one write carries all their messages.
            if std::mem::take(&mut self.has_new_messages) && self.yields < MOST_YIELDS {
                self.yields += 1;
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            self.yields = 0;

            let has_read = socket.poll_fill(cx).map_err(|error| Loss::Socket(error.to_string()))?.is_ready();
            match self.channels.read(socket.input.pending(), socket.output.tail()) {
                Ok(used) => socket.input.consume(used),
                Err(Ended::Gracefully(close)) => return Poll::Ready(Err(Loss::Closed(close.to_string()))),
                Err(Ended::Objecting(close)) => {
                    // Its text may quote another tenant's message.
                    return Poll::Ready(Err(Loss::Objection(format!(
                        "the broker closed the connection with error {}",
                        close.code
                    ))));
                }
            }
            let (backlog, room) = (socket.backlog(), WRITE_BYTES.saturating_sub(socket.backlog()));
            if self.hold.is_none() {
                self.channels.write(self.last_request, socket.output.tail(), room);
            }
            self.channels.send_confirms(Instant::now());
            self.status.is_spare.store(!self.channels.has_unsettled(), Relaxed);
            let has_more = socket.backlog() - backlog >= room;
            let is_flushed =
                socket.poll_flush(cx).map_err(|error| Loss::Socket(error.to_string()))?.is_ready();
            if !(has_read || (has_more && is_flushed)) {
                return Poll::Pending;
            }
        }
    }
}
