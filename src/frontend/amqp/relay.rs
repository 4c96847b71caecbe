//! Drives a [`Session`]: one task owns both sockets, so a relayed message never changes tasks.

mod reader;

use std::future::{poll_fn, ready};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc;
use tokio::time::{Instant, Interval};

use super::context::{OutBuffers, Pause};
use super::drain::{Cause, Input};
use super::handshake::Greeted;
use super::session::Session;
use crate::backend::pool::HomeInfo;
use crate::backend::{Confirms, LinkBroke, Reply};
use crate::frontend::link_cache::LinkCache;
use crate::net::{Beat, Socket, every};
use crate::pipeline::WorkerScratch;
use crate::state::AppState;
use reader::{Read, Reader, Wait};

/// Reads in one turn, after which other connections get theirs.
const ROUNDS: usize = 8;
/// Deliveries stop well below this, so a client that publishes before it reads them is still read.
/// Only one that causes returns and never reads gets here.
const MAX_CLIENT_BACKLOG: usize = 2 << 20;
/// How often a connection that is ending is looked at. Right after a read, a socket can seem empty while more
/// is on its way, so only a later look can tell.
const ENDING_LOOKS: Duration = Duration::from_millis(20);
/// How often a consumer that is not being read is checked for life.
const PAUSED_LOOKS: Duration = Duration::from_millis(200);

pub struct Relay {
    info: Box<HomeInfo>,
    app: Arc<AppState>,
    client: Socket,
    broker: Socket,
    session: Session,
    reader: Reader,
    client_can_receive: bool,
    links: LinkCache,
    /// From the first use of a link. No more can wait than there are parcels out, and the budget bounds those.
    answers: Option<(mpsc::UnboundedSender<LinkNews>, mpsc::UnboundedReceiver<LinkNews>)>,
    ticks: Interval,
    /// Only while there is something to look for.
    looks: Option<Box<Interval>>,
}

type LinkNews = Result<Confirms, LinkBroke>;

impl Relay {
    pub fn new(app: Arc<AppState>, client: Socket, Greeted { broker, info, session }: Greeted) -> Self {
        Self {
            ticks: every(client.tick_period().min(broker.tick_period())),
            reader: Reader::default(),
            client_can_receive: true,
            links: LinkCache::default(),
            answers: None,
            looks: None,
            info,
            app,
            client,
            broker,
            session,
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
                self.session.drain(Cause::Shutdown);
            }
            tokio::select! {
                biased;
                () = poll_fn(|cx| self.poll(cx)) => return,
                _ = changed.next() => {}
            }
        }
    }

    pub async fn finish(self: Box<Self>) {
        let Self { app, client, broker, info, session, links, .. } = *self;
        if session.leaves_home_clean() {
            app.backends.pool.park(info, broker);
        } else {
            broker.flush_and_close().await;
        }
        drop((session, links));
        client.finish().await;
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        for _ in 0..ROUNDS {
            self.poll_ticks(cx);
            let could_read = (self.can_read_client(), self.can_read_broker());
            let progressed = self.poll_answers(cx) | self.poll_broker(cx);
            let has_input = self.poll_client(cx);
            self.poll_looks(cx, has_input);
            self.write(cx);
            if self.reader.is_open() && self.session.is_cut_off() {
                self.reader.cut_off(&mut self.client, cx);
                continue;
            }
            if self.session.is_over() && self.client.backlog() == 0 {
                return Poll::Ready(());
            }
            if !(progressed || has_input) && could_read == (self.can_read_client(), self.can_read_broker()) {
                self.plan_looks(cx);
                return Poll::Pending;
            }
        }
        self.plan_looks(cx);
        // Unlike a plain wake-up, this has the runtime look at the other sockets before our next turn.
        let _pending = pin!(tokio::task::yield_now()).poll(cx);
        Poll::Pending
    }

    fn can_read_client(&self) -> bool {
        !self.reader.is_done()
            && self.session.wants_client_input()
            && !self.broker.is_congested()
            && self.client.backlog() < MAX_CLIENT_BACKLOG
    }

    fn is_reading_client(&self) -> bool {
        self.can_read_client() && !self.reader.is_paused()
    }

    fn can_read_broker(&self) -> bool {
        self.session.has_broker() && !self.client.is_congested()
    }

    fn poll_client(&mut self, cx: &mut Context<'_>) -> bool {
        let can_read = self.can_read_client();
        match self.reader.poll(&mut self.client, can_read, cx) {
            Poll::Pending => return false,
            Poll::Ready(Read::Frames) => self.handle_client_input(),
            Poll::Ready(Read::End) => {
                self.session.set_time(Instant::now());
                self.session.lose_client();
            }
        }
        true
    }

    /// Brings the session's time and rules up to date.
    fn catch_up(&mut self) {
        self.session.set_time(Instant::now());
        self.session.renew(&self.app.rules(), &self.app.rates);
    }

    fn handle_client_input(&mut self) {
        self.catch_up();
        if !self.session.wants_client_input() {
            return self.reader.offer_again();
        }
        if self.reader.died_waiting(&self.client) {
            self.session.refuse_new_consumers();
        }
        let mut out = OutBuffers { client: self.client.output.tail(), broker: self.broker.output.tail() };
        let pending = self.client.input.pending();
        let (input, rest) = pending.split_at(Reader::portion(pending.len()));
        let (used, pause) = WorkerScratch::with(&self.app.metrics, |worker| {
            self.session.handle_client(input, worker, &mut out)
        });
        let wait = pause.map(|pause| -> Wait {
            match pause {
                Pause::ForBudget => Box::pin(self.app.budget.clone().room()),
                Pause::ForShare(share) => Box::pin(share.room()),
                Pause::OverRate(wait) => Box::pin(tokio::time::sleep(wait)),
                Pause::ForBroker => Box::pin(ready(())),
            }
        });
        self.reader.conclude(wait, !rest.is_empty());
        self.client.input.consume(used);
        for (principal, upstream, parcels) in self.session.take_parcels() {
            let (sender, _) = self.answers.get_or_insert_with(mpsc::unbounded_channel);
            let reply = Reply::stream(sender.clone(), &parcels);
            self.links.send(&self.app, &principal, upstream, parcels, reply);
        }
    }

    fn plan_looks(&mut self, cx: &mut Context<'_>) {
        let period = if self.reader.is_cutting_off() || self.session.needs_looks() {
            ENDING_LOOKS
        } else if self.is_client_unwatched() {
            PAUSED_LOOKS
        } else {
            return;
        };
        if self.looks.as_ref().is_none_or(|looks| looks.period() > period) {
            let _pending = self.looks.insert(every(period).into()).poll_tick(cx);
        }
    }

    /// Whether the client's death would do harm, and reading would not show it.
    fn is_client_unwatched(&self) -> bool {
        !self.is_reading_client() && self.session.holds_messages()
    }

    fn poll_looks(&mut self, cx: &mut Context<'_>, has_input: bool) {
        if self.looks.take_if(|looks| looks.poll_tick(cx).is_ready()).is_none() {
            return;
        }
        let is_read = self.is_reading_client();
        let is_drained = is_read && !has_input && self.client.input.pending().is_empty();
        self.session.handle_look(Instant::now(), Input { is_read, is_drained });
        if self.is_client_unwatched()
            && !self.session.is_told()
            && self.reader.look_for_close(&mut self.client, &self.app.read_ahead, cx)
        {
            self.session.hang_up();
        }
        if self.session.take_cut() {
            self.broker.reset();
        }
        if self.reader.is_cutting_off() {
            self.reader.cut_off(&mut self.client, cx);
        }
    }

    fn hang_up(&mut self) {
        if std::mem::take(&mut self.client_can_receive) {
            self.session.set_time(Instant::now());
            self.session.hang_up();
        }
    }

    fn poll_broker(&mut self, cx: &mut Context<'_>) -> bool {
        if !self.can_read_broker() {
            self.session.handle_unread_broker();
            return false;
        }
        match self.broker.poll_fill(cx) {
            Poll::Pending => return false,
            Poll::Ready(Err(error)) => self.session.lose_broker(&error.to_string()),
            Poll::Ready(Ok(())) => {
                self.session.set_time(Instant::now());
                let mut out =
                    OutBuffers { client: self.client.output.tail(), broker: self.broker.output.tail() };
                let used = self.session.handle_broker(self.broker.input.pending(), &mut out);
                self.broker.input.consume(used);
            }
        }
        true
    }

    fn poll_answers(&mut self, cx: &mut Context<'_>) -> bool {
        let mut has_answers = false;
        while let Some((_, receiver)) = &mut self.answers
            && let Poll::Ready(Some(news)) = receiver.poll_recv(cx)
        {
            match news {
                Ok(answers) => answers
                    .into_iter()
                    .for_each(|(publish_id, answer)| self.session.handle_answer(publish_id, answer)),
                Err(LinkBroke) => self.session.lose_link(),
            }
            has_answers = true;
        }
        has_answers
    }

    fn poll_ticks(&mut self, cx: &mut Context<'_>) {
        while self.ticks.poll_tick(cx).is_ready() {
            let (now, is_reading) = (Instant::now(), self.is_reading_client());
            // RabbitMQ expects no heartbeats from a client that it has blocked.
            if !is_reading || self.session.is_blocked() {
                self.client.excuse_silence();
            }
            if !self.can_read_broker() {
                self.broker.excuse_silence();
            }
            if self.session.is_told() {
                self.client.stop_heartbeats();
            }
            if let beat @ (Beat::Silent | Beat::Stalled) = self.client.tick(now) {
                tracing::info!(?beat, "client dropped");
                self.hang_up();
                self.reader.cut_off(&mut self.client, cx);
            }
            // A broker that takes nothing but still beats is blocked, and its clients wait as they would for it.
            if self.broker.tick(now) == Beat::Silent {
                self.session.lose_broker("it missed its heartbeats");
            }
            self.session.handle_tick(now, is_reading);
        }
    }

    /// After a failed write, reading goes on: a client's last publishes or a broker's reason may still be there.
    fn write(&mut self, cx: &mut Context<'_>) {
        self.session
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
