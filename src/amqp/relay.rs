//! Drives a [`Session`]: one task owns both sockets, so a relayed message never changes tasks.

use std::future::{poll_fn, ready};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tokio::time::Interval;

use super::context::{Pause, Wires};
use super::dismissal::{Cause, Input};
use super::greeting::Greeted;
use super::session::Session;
use crate::net::{Beat, Socket, every};
use crate::publish::{Desk, Hub, LinkCache};
use crate::upstream::pool::Lease;
use crate::upstream::{Answers, LinkBroke, Reply};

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
/// More than the kernels at both ends hold of what a client has written.
const MOST_UNREAD: usize = 16 << 20;

pub struct Relay {
    lease: Box<Lease>,
    hub: Arc<Hub>,
    client: Socket,
    broker: Socket,
    session: Session,
    reading: Reading,
    /// Whether its next frames have had to wait, so that it may have died since it wrote them.
    was_held_up: bool,
    client_can_receive: bool,
    /// Set while the client's input waits for the budget, an upstream's share of it, or the rate.
    pause: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    links: LinkCache,
    /// From the first use of a link. No more can wait than there are parcels out, and the budget bounds those.
    answers: Option<(mpsc::UnboundedSender<LinkNews>, mpsc::UnboundedReceiver<LinkNews>)>,
    ticks: Interval,
    /// Only while there is something to look for.
    looks: Option<Box<Interval>>,
}

type LinkNews = Result<Answers, LinkBroke>;

/// How far the client's socket has been read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    Open,
    /// What it has written so far is taken in at each look, up to so many bytes more.
    CuttingOff(usize),
    /// Its last frames are in the buffer.
    Buffered,
    Done,
}

impl Relay {
    pub fn new(hub: Arc<Hub>, client: Socket, Greeted { broker, lease, session }: Greeted) -> Self {
        Self {
            ticks: every(client.tick_period().min(broker.tick_period())),
            reading: Reading::Open,
            was_held_up: false,
            client_can_receive: true,
            pause: None,
            links: LinkCache::default(),
            answers: None,
            looks: None,
            lease,
            hub,
            client,
            broker,
            session,
        }
    }

    /// Ends when the client has been sent all that it will get.
    pub async fn run(&mut self) {
        let mut changes = self.hub.changes();
        // A client may have sent frames right behind its `connection.open`.
        self.handle_client_input();
        loop {
            self.catch_up();
            if self.hub.is_closing() {
                self.session.dismiss(Cause::Shutdown);
            }
            tokio::select! {
                biased;
                () = poll_fn(|cx| self.poll(cx)) => return,
                _ = changes.changed() => {}
            }
        }
    }

    pub async fn finish(self: Box<Self>) {
        let Self { hub, client, broker, lease, session, links, .. } = *self;
        if session.leaves_home_clean() {
            hub.brokers.pool.park(lease, broker);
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
            if self.reading == Reading::Open && self.session.is_cut_off() {
                self.cut_off(cx);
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
        self.reading != Reading::Done
            && self.session.wants_client_input()
            && !self.broker.is_congested()
            && self.client.backlog() < MAX_CLIENT_BACKLOG
    }

    fn is_reading_client(&self) -> bool {
        self.can_read_client() && self.pause.is_none()
    }

    fn can_read_broker(&self) -> bool {
        self.session.has_broker() && !self.client.is_congested()
    }

    fn poll_client(&mut self, cx: &mut Context<'_>) -> bool {
        self.was_held_up |= !self.is_reading_client();
        if !self.can_read_client() {
            return false;
        }
        let input = match (&mut self.pause, self.reading) {
            (Some(pause), _) => pause.as_mut().poll(cx).map(|()| true),
            (None, Reading::Open) => self.client.poll_fill(cx).map(|read| read.is_ok()),
            (None, Reading::CuttingOff(_)) => Poll::Pending,
            (None, Reading::Buffered | Reading::Done) => Poll::Ready(false),
        };
        match input {
            Poll::Pending => return false,
            Poll::Ready(true) => self.handle_client_input(),
            Poll::Ready(false) => {
                self.reading = Reading::Done;
                self.session.set_time(Instant::now());
                self.session.lose_client();
            }
        }
        true
    }

    /// Brings the session's time and rules up to date.
    fn catch_up(&mut self) {
        self.session.set_time(Instant::now());
        self.session.renew(&self.hub.rules(), &self.hub.rates);
    }

    fn handle_client_input(&mut self) {
        self.catch_up();
        if !self.session.wants_client_input() {
            self.pause = Some(Box::pin(ready(())));
            return;
        }
        if std::mem::take(&mut self.was_held_up) && self.client.has_hung_up() {
            self.session.refuse_new_consumers();
        }
        let mut wires = Wires { client: self.client.output.tail(), broker: self.broker.output.tail() };
        let input = self.client.input.pending();
        let (used, pause) =
            Desk::with(&self.hub.insight, |desk| self.session.handle_client(input, desk, &mut wires));
        self.client.input.consume(used);
        self.pause = match pause {
            None => None,
            Some(Pause::ForBudget) => Some(Box::pin(self.hub.budget.clone().room())),
            Some(Pause::ForShare(share)) => Some(Box::pin(share.room())),
            Some(Pause::OverRate(wait)) => Some(Box::pin(tokio::time::sleep(wait))),
            Some(Pause::ForBroker) => Some(Box::pin(ready(()))),
        };
        for (identity, upstream, parcels) in self.session.take_parcels() {
            let (sender, _) = self.answers.get_or_insert_with(mpsc::unbounded_channel);
            let reply = Reply::stream(sender.clone(), &parcels);
            self.links.send(&self.hub, &identity, upstream, parcels, reply);
        }
    }

    fn plan_looks(&mut self, cx: &mut Context<'_>) {
        let period = match self.reading {
            Reading::CuttingOff(_) => ENDING_LOOKS,
            _ if self.session.needs_looks() => ENDING_LOOKS,
            _ if self.is_client_unwatched() => PAUSED_LOOKS,
            _ => return,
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
        if self.is_client_unwatched() && !self.session.is_told() {
            if self.client.has_hung_up() { self.session.hang_up() } else { self.client.prod_if_full() }
        }
        if self.session.take_cut() {
            self.broker.reset();
        }
        if let Reading::CuttingOff(_) = self.reading {
            self.cut_off(cx);
        }
    }

    /// Takes in what the client has written so far, whatever it waits for, and nothing that it writes later.
    fn cut_off(&mut self, cx: &mut Context<'_>) {
        let limit = match self.reading {
            Reading::Open => MOST_UNREAD,
            Reading::CuttingOff(limit) => limit,
            Reading::Buffered | Reading::Done => return,
        };
        let before = self.client.input.pending().len();
        self.reading = match self.client.fill_available(cx, limit) {
            true => Reading::CuttingOff(limit.saturating_sub(self.client.input.pending().len() - before)),
            false => Reading::Buffered,
        };
        self.pause.get_or_insert_with(|| Box::pin(ready(())));
        cx.waker().wake_by_ref();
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
                let mut wires =
                    Wires { client: self.client.output.tail(), broker: self.broker.output.tail() };
                let used = self.session.handle_broker(self.broker.input.pending(), &mut wires);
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
                    .for_each(|(ticket, answer)| self.session.handle_answer(ticket, answer)),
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
                self.cut_off(cx);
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
            .flush(&mut Wires { client: self.client.output.tail(), broker: self.broker.output.tail() });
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
