//! Drives a [`Connection`]: one task owns both sockets, so a relayed message never changes tasks.

mod memory;
mod reader;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc;
use tokio::time::{Instant, Interval};

use super::connection::{Connection, Wait};
use super::context::OutBuffers;
use super::drain::{Cause, Input};
use super::handshake::Greeted;
use crate::backend::link::{Confirms, LinkBroke, Reply};
use crate::backend::{Metered, Purpose};
use crate::frontend::link_cache::LinkCache;
use crate::net::{Beat, Socket, every};
use crate::pipeline::WorkerScratch;
use crate::state::AppState;
use memory::Memory;
use reader::{Read, Reader};

/// Reads in one turn, after which other connections get theirs.
const ROUNDS: usize = 8;
/// Less input than this takes too little time to be worth metering, unless it has a costly frame.
const METERED_BYTES: usize = 4096;
/// How often a connection that is ending is checked. Right after a read, a socket can seem empty while more
/// is on its way, so only a later check can tell.
const ENDING_CHECKS: Duration = Duration::from_millis(20);
/// How often a consumer that is not being read is checked for life.
const PAUSED_CHECKS: Duration = Duration::from_millis(200);
/// How often one that holds some of the budget is checked for memory to give back, and for a message that has stalled.
const MEMORY_CHECKS: Duration = Duration::from_secs(1);

pub struct Relay {
    app: Arc<AppState>,
    client: Socket,
    broker: Socket,
    connection: Connection,
    reader: Reader,
    memory: Memory,
    metered: Metered,
    client_can_receive: bool,
    links: LinkCache,
    /// From the first use of a link. No more can wait than there are messages on links, and the budget bounds those.
    link_confirms: Option<(mpsc::UnboundedSender<LinkReply>, mpsc::UnboundedReceiver<LinkReply>)>,
    ticks: Interval,
    /// Only while there is something to check.
    checks: Option<Box<Interval>>,
    /// Whether they have just been made, so that their period can become longer or they can end.
    has_checked: bool,
}

type LinkReply = Result<Confirms, LinkBroke>;

impl Relay {
    pub fn new(app: Arc<AppState>, client: Socket, Greeted { broker, connection, tenant }: Greeted) -> Self {
        Self {
            ticks: every(client.tick_period().min(broker.tick_period())),
            reader: Reader::default(),
            memory: Memory::new(app.budget.share(Purpose::Buffers, &tenant.name)),
            metered: app.backends.metered(&tenant.name),
            client_can_receive: true,
            links: LinkCache::default(),
            link_confirms: None,
            checks: None,
            has_checked: false,
            app,
            client,
            broker,
            connection,
        }
    }

    /// Ends when the client has been sent all that it will get.
    pub async fn run(&mut self) {
        let app = self.app.clone();
        // A client may have sent frames right behind its `connection.open`.
        self.handle_client_input();
        loop {
            // Polling it takes a lock that all threads share. In the set, it is polled only when it has woken the task.
            let mut changed = FuturesUnordered::from_iter([app.changed()]);
            self.catch_up();
            if app.is_closing() {
                self.connection.drain(Cause::Shutdown);
            }
            tokio::select! {
                biased;
                () = poll_fn(|cx| self.poll(cx)) => return,
                _ = changed.next() => {}
            }
        }
    }

    pub async fn finish(self: Box<Self>) {
        let Self { app, client, broker, connection, links, metered, .. } = *self;
        drop((links, metered));
        match connection.into_reusable_home() {
            Some(info) => app.backends.pool.park(info, broker),
            None => broker.flush_and_close().await,
        }
        client.finish().await;
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.connection.set_frugal(self.memory.begin_turn(&mut self.client, &mut self.broker));
        let polled = self.poll_rounds(cx);
        self.memory.end_turn(&mut self.client, &mut self.broker, self.connection.held_by_ledgers());
        self.plan_checks(cx);
        polled
    }

    fn poll_rounds(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        for _ in 0..ROUNDS {
            self.poll_ticks(cx);
            let _may_still_wait = self.metered.poll_queue(cx);
            let could_read = (self.can_read_client(), self.can_read_broker());
            let progressed = self.poll_link_confirms(cx) | self.poll_broker(cx);
            let has_input = self.poll_client(cx);
            self.poll_checks(cx, has_input);
            self.write(cx);
            if self.reader.is_open() && self.connection.is_cut_off() {
                self.reader.cut_off(&mut self.client, &mut self.memory.permit, cx);
                continue;
            }
            if self.connection.is_over() && self.client.backlog() == 0 {
                return Poll::Ready(());
            }
            if !(progressed || has_input) && could_read == (self.can_read_client(), self.can_read_broker()) {
                return Poll::Pending;
            }
        }
        // Unlike a plain wake-up, this has the runtime look at the other sockets before our next turn.
        let _pending = pin!(tokio::task::yield_now()).poll(cx);
        Poll::Pending
    }

    fn can_read_client(&self) -> bool {
        !self.reader.is_done()
            && self.connection.wants_client_input()
            && !self.broker.is_congested()
            && self.client.backlog() < self.memory.client_backlog_limit
            && !self.metered.is_queued()
    }

    fn is_reading_client(&self) -> bool {
        self.can_read_client() && !self.reader.is_paused()
    }

    fn can_read_broker(&self) -> bool {
        self.connection.has_broker() && !self.client.is_congested()
    }

    fn poll_client(&mut self, cx: &mut Context<'_>) -> bool {
        let can_read = self.can_read_client()
            && (self.reader.is_paused() || !self.reader.is_open() || self.memory.may_read(&self.client));
        match self.reader.poll(&mut self.client, can_read, cx) {
            Poll::Pending => return false,
            Poll::Ready(Read::Frames) => self.handle_client_input(),
            Poll::Ready(Read::End) => {
                self.connection.set_time(Instant::now());
                self.connection.handle_end_of_input();
            }
        }
        true
    }

    fn catch_up(&mut self) -> Instant {
        let now = Instant::now();
        self.connection.catch_up(now, &self.app.rules());
        now
    }

    fn handle_client_input(&mut self) {
        let (started, may_work) = (self.catch_up(), self.metered.may_work());
        if !may_work && self.client.input.len() > METERED_BYTES {
            self.metered.join_queue();
        }
        if !self.connection.wants_client_input() || self.metered.is_queued() {
            return self.reader.offer_again();
        }
        if self.reader.died_waiting(&self.client) {
            self.connection.refuse_new_consumers();
        }
        let mut out = OutBuffers { client: self.client.output.tail(), broker: self.broker.output.tail() };
        let pending = self.client.input.pending();
        let (input, rest) = pending.split_at(Reader::portion(pending.len()));
        self.connection.allow_costly_frame(may_work);
        let (used, wait) = WorkerScratch::with(&self.app.metrics, |worker| {
            self.connection.handle_client_input(input, worker, &mut out)
        });
        if self.connection.allow_costly_frame(false) != may_work || used > METERED_BYTES {
            self.metered.add(started.elapsed());
        }
        match wait {
            None => self.reader.conclude(None, !rest.is_empty()),
            Some(Wait::Pipeline(pause)) => self.reader.conclude(Some(Box::pin(pause.wait())), true),
            Some(Wait::Broker) => self.reader.offer_again(),
            Some(Wait::Turn) => {
                if !self.metered.may_work() {
                    self.metered.join_queue();
                }
                self.reader.offer_again();
            }
        }
        self.memory.is_busy |= used > 0;
        self.client.input.consume(used);
        for (principal, upstream, messages) in self.connection.outbox().drain() {
            let (sender, _) = self.link_confirms.get_or_insert_with(mpsc::unbounded_channel);
            let reply = Reply::stream(sender.clone(), &messages);
            self.links.send(&self.app, &principal, upstream, messages, reply, Duration::ZERO);
        }
    }

    fn plan_checks(&mut self, cx: &mut Context<'_>) {
        let (period, has_checked) = (self.check_period(), std::mem::take(&mut self.has_checked));
        let is_wrong = |checks: &mut Box<Interval>| {
            period.is_some_and(|it| it < checks.period()) || (has_checked && period != Some(checks.period()))
        };
        self.checks.take_if(is_wrong);
        if let Some(period) = period.filter(|_| has_checked || self.checks.is_none())
            && self.checks.get_or_insert_with(|| every(period).into()).poll_tick(cx).is_ready()
        {
            // A tick that is taken here leaves no waker behind.
            self.checks.iter_mut().for_each(|checks| checks.reset_immediately());
            cx.waker().wake_by_ref();
        }
    }

    fn check_period(&mut self) -> Option<Duration> {
        let is_frugal = self.client.is_frugal;
        if self.reader.is_cutting_off() || self.connection.needs_checks() {
            Some(ENDING_CHECKS)
        } else if self.is_client_unwatched() || (is_frugal && self.awaits_large_frame()) {
            Some(PAUSED_CHECKS)
        } else {
            let holds_budget = self.memory.permit.bytes() > 0 || self.connection.is_buffering();
            (holds_budget || (is_frugal && !self.can_read_client())).then_some(MEMORY_CHECKS)
        }
    }

    fn awaits_large_frame(&self) -> bool {
        self.client.large_unfinished_frame().or(self.broker.large_unfinished_frame()).is_some()
    }

    /// Whether the client's death would do harm, and reading would not show it.
    fn is_client_unwatched(&self) -> bool {
        !self.is_reading_client() && self.connection.holds_messages()
    }

    fn poll_checks(&mut self, cx: &mut Context<'_>, has_input: bool) {
        if self.checks.as_mut().is_none_or(|checks| checks.poll_tick(cx).is_pending()) {
            return;
        }
        self.has_checked = true;
        if self.memory.permit.bytes() > 0 {
            self.memory.trim_if_quiet(&mut self.client, &mut self.broker);
            self.connection.trim();
        }
        let is_read = self.is_reading_client();
        let is_drained = is_read && !has_input && self.client.input.pending().is_empty();
        if self.connection.handle_check(Instant::now(), Input { is_read, is_drained }) {
            self.broker.reset();
        }
        if self.connection.is_buffering() {
            self.connection.check_progress(self.reader.take_was_read() && is_read);
        }
        if self.is_client_unwatched()
            && !self.connection.is_told()
            && self.reader.check_for_close(&mut self.client, &mut self.memory.permit, cx)
        {
            self.connection.handle_hang_up();
        }
        if self.reader.is_cutting_off() {
            self.reader.cut_off(&mut self.client, &mut self.memory.permit, cx);
        }
    }

    fn hang_up(&mut self) {
        if std::mem::take(&mut self.client_can_receive) {
            self.connection.set_time(Instant::now());
            self.connection.handle_hang_up();
        }
    }

    fn poll_broker(&mut self, cx: &mut Context<'_>) -> bool {
        if !(self.can_read_broker() && self.memory.may_read(&self.broker)) {
            self.connection.handle_unread_broker();
            return false;
        }
        match self.broker.poll_fill(cx) {
            Poll::Pending => return false,
            Poll::Ready(Err(error)) => self.connection.handle_lost_broker(&error.to_string()),
            Poll::Ready(Ok(())) => {
                self.memory.is_busy = true;
                self.connection.set_time(Instant::now());
                let mut out =
                    OutBuffers { client: self.client.output.tail(), broker: self.broker.output.tail() };
                let used = self.connection.handle_broker_input(self.broker.input.pending(), &mut out);
                self.broker.input.consume(used);
            }
        }
        true
    }

    fn poll_link_confirms(&mut self, cx: &mut Context<'_>) -> bool {
        let mut has_confirms = false;
        while let Some((_, receiver)) = &mut self.link_confirms
            && let Poll::Ready(Some(reply)) = receiver.poll_recv(cx)
        {
            match reply {
                Ok(confirms) => confirms
                    .into_iter()
                    .for_each(|(id, confirm)| self.connection.handle_link_confirm(id, confirm)),
                Err(LinkBroke) => self.connection.handle_broken_link(),
            }
            has_confirms = true;
        }
        has_confirms
    }

    fn poll_ticks(&mut self, cx: &mut Context<'_>) {
        while self.ticks.poll_tick(cx).is_ready() {
            let (now, is_reading) =
                (Instant::now(), self.is_reading_client() && self.memory.may_read(&self.client));
            // RabbitMQ expects no heartbeats from a client that it has blocked.
            if !is_reading || self.connection.is_blocked() {
                self.client.excuse_silence();
            }
            if !(self.can_read_broker() && self.memory.may_read(&self.broker)) {
                self.broker.excuse_silence();
            }
            if self.connection.is_told() {
                self.client.stop_heartbeats();
            }
            if let beat @ (Beat::Silent | Beat::Stalled) = self.client.tick(now) {
                tracing::info!(?beat, "client dropped");
                self.hang_up();
                self.reader.cut_off(&mut self.client, &mut self.memory.permit, cx);
            }
            // A broker that takes nothing but still beats is blocked, and its clients wait as they would for it.
            if self.broker.tick(now) == Beat::Silent {
                self.connection.handle_lost_broker("it missed its heartbeats");
            }
            self.connection.set_time(now);
            self.connection.trim();
        }
    }

    /// After a failed write, reading goes on: a client's last publishes or a broker's reason may still be there.
    fn write(&mut self, cx: &mut Context<'_>) {
        self.connection
            .flush(&mut OutBuffers { client: self.client.output.tail(), broker: self.broker.output.tail() });
        if let Poll::Ready(Err(_)) = self.broker.poll_flush(cx) {
            self.broker.output.clear();
        }
        if self.client_can_receive && matches!(self.client.poll_flush(cx), Poll::Ready(Err(_))) {
            self.hang_up();
            cx.waker().wake_by_ref();
        }
        if !self.client_can_receive {
            self.client.output.clear();
        }
    }
}
