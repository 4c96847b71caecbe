//! What happened in a run, as the clients and brokers saw it. The promises are checked against this.
//!
//! Records name each other by their places in these lists. A time of [`NEVER`] means that it did not happen, and a
//! position counts the bytes that a client has written.

use std::collections::BTreeSet;
use std::ops::Range;

use super::clock::{Millis, NEVER};
use super::codec::Message;
use super::rules::{Change, Destination, Rules, Tenant};
use super::scenario::{Death, Fault, Habits, Mode, Request};
use super::socket::{Path, Socket};
use super::trace::note;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    NoPanic,
    /// Each side hears only what AMQP allows at that point.
    Protocol,
    HonestAnswers,
    NothingReadIsDropped,
    DeadClientIsDead,
    RightsEndWhenWithdrawn,
    Invisible,
    Bounded,
    Fair,
    ReportPredictsEnforce,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Violation {
    pub promise: Promise,
    pub text: String,
}

#[derive(Default)]
pub struct History {
    pub clients: Vec<Client>,
    pub channels: Vec<Channel>,
    pub publishes: Vec<Publish>,
    pub connections: Vec<Connection>,
    pub holds: Vec<Hold>,
    pub deliveries: Vec<Delivery>,
    /// The channels that a broker closed: its number, the time and the code.
    pub channel_errors: Vec<(u16, Millis, u16)>,
    /// The queues that a broker was asked about, each with the client and the time.
    pub queue_uses: Vec<(usize, String, Millis)>,
    /// Each with the time from which it is in force.
    pub rules: Vec<(Millis, Rules)>,
    /// Each with its start and its broker.
    pub faults: Vec<(Millis, usize, Fault)>,
    pub shutdown_at: Option<Millis>,
    pub exit_at: Option<Millis>,
    pub password_revoked_at: Option<Millis>,
    /// When nobody asked anything of keyway.
    pub idle: Option<Range<Millis>>,
    /// Whether a peer has broken the protocol, after which few promises apply.
    pub has_noise: bool,
    /// What keyway had charged to its budget, each time that the peers had their turn.
    pub charged: Vec<(Millis, usize)>,
    pub failed_dials: Vec<FailedDial>,
    pub broker_paths: Vec<Path>,
    pub habits: Habits,
    /// Counts the arrivals, to order those of one millisecond.
    pub arrivals: usize,
    /// keyway's Prometheus export at the end, if a check needs it.
    pub metrics: String,
    pub violations: Vec<Violation>,
    /// The parts that the run has reached.
    pub reached: BTreeSet<&'static str>,
}

/// One AMQP connection or HTTP request.
pub struct Client {
    pub tenant: Tenant,
    pub password: String,
    pub is_http: bool,
    pub socket: Socket,
    pub connected_at: Millis,
    pub opened_at: Millis,
    pub error: Option<Error>,
    /// When it sent its own close.
    pub closed_at: Millis,
    pub has_close_ok: bool,
    /// When it met the end of the stream while it expected more.
    pub dropped_at: Millis,
    pub death: Option<(Millis, Death)>,
    pub has_stopped_reading: bool,
    pub has_many_channels: bool,
}

/// A try at a broker that has no node up, or that turns the login down.
pub struct FailedDial {
    pub at: Millis,
    /// Later than `at`, if the broker was stalled.
    pub failed_at: Millis,
    pub broker: usize,
    pub cause: DialFailure,
}

#[derive(Debug, PartialEq, Eq)]
pub enum DialFailure {
    NodeIsDown(usize),
    Refused { code: u16, user: String, password: String },
}

/// A close that a client was sent.
#[derive(Debug, Clone)]
pub struct Error {
    pub code: u16,
    pub text: String,
    /// When keyway wrote it.
    pub sent_at: Millis,
}

/// From one `channel.open` to its close. An HTTP request counts as a channel with confirms.
pub struct Channel {
    pub client: usize,
    pub number: u16,
    pub mode: Mode,
    pub opened_at: Millis,
    pub requests: Vec<SentRequest>,
    pub error: Option<Error>,
    pub has_close_ok: bool,
}

pub struct SentRequest {
    pub request: Request,
    pub position: usize,
    pub is_answered: bool,
}

pub struct Publish {
    pub channel: usize,
    pub message: Message,
    pub mandatory: bool,
    pub destinations: Vec<Destination>,
    pub started_at: Millis,
    /// The position of its first byte, and of its end once it is all written.
    pub start: usize,
    pub end: Option<usize>,
    /// When an AMQP client wrote its last frame.
    pub ended_at: Millis,
    /// Whether its frames were written apart.
    pub is_withheld: bool,
    pub answer: Option<(Millis, Answer)>,
    pub returned: Option<Message>,
    pub arrivals: Vec<Arrival>,
    /// The connection on which a broker first heard it, and where it begins in what keyway wrote there.
    pub forwarded: Option<(usize, usize)>,
    /// The connection on which a broker last returned it, and where that ends in what the broker wrote.
    pub return_end: Option<(usize, usize)>,
    /// Where its return begins in what keyway wrote to the client.
    pub return_start: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Ack,
    Nack,
    Committed,
    RolledBack,
    /// Over HTTP: 200 with `routed`, or 422 for a message that is not.
    Confirmed {
        is_routed: bool,
    },
    /// Any other status.
    Status(u16),
}

/// A copy that a broker has taken. In a transaction, that is at the commit.
pub struct Arrival {
    pub connection: usize,
    pub message: Message,
    pub at: Millis,
    pub order: usize,
    pub is_routed: bool,
    pub is_rejected: bool,
    /// When the broker sent its ack.
    pub acked_at: Millis,
}

/// One of keyway's, to a broker.
pub struct Connection {
    pub broker: usize,
    pub socket: Socket,
    pub user: String,
    pub password: String,
    /// Those whose home connection it has been. A link or a probe has none.
    pub clients: Vec<usize>,
    /// When it was made, and when the broker heard each method that closes nothing.
    pub used_at: Vec<Millis>,
    /// Whether it has ended other than by keyway's `connection.close`.
    pub is_lost: bool,
    /// When the broker sent its `open-ok`.
    pub opened_at: Millis,
    /// The publish over which the broker has ended it.
    pub broken_by: Option<usize>,
    pub ended_at: Millis,
}

/// A consumer, or an unacked delivery: either keeps messages from other consumers.
pub struct Hold {
    pub client: usize,
    pub connection: usize,
    pub queue: String,
    pub is_consumer: bool,
    pub no_ack: bool,
    pub from: Millis,
    pub until: Millis,
}

pub struct Delivery {
    pub channel_number: u16,
    pub tag: u64,
    pub queue: String,
    pub message: Message,
    pub is_get: bool,
    pub needs_ack: bool,
    pub sent_at: Millis,
    pub is_heard: bool,
}

/// Each client has channel numbers of its own, and keyway keeps them. So a broker can tell whose a channel is.
pub fn channel_number(client: usize, channel: usize) -> u16 {
    (100 + 10 * client + channel) as u16
}

/// The numbers below 100 are for links, and for channels that a client never uses.
pub fn client_of(channel_number: u16) -> Option<usize> {
    Some(usize::from(channel_number.checked_sub(100)? / 10))
}

impl History {
    pub fn fail(&mut self, promise: Promise, text: String) {
        note!("BROKEN {promise:?}: {text}");
        self.violations.push(Violation { promise, text });
    }

    /// For what a peer's noise can bring about too.
    pub fn fail_unless_noisy(&mut self, promise: Promise, text: String) {
        if !self.has_noise {
            self.fail(promise, text);
        }
    }

    pub fn reach(&mut self, part: &'static str) {
        self.reached.insert(part);
    }

    /// In the millisecond of a reload, the new ones.
    pub fn rules_at(&self, time: Millis) -> Rules {
        self.rules.iter().rfind(|rules| rules.0 <= time).expect("the first rules are there from the start").1
    }

    pub fn changed_at(&self, change: Change) -> Millis {
        self.rules.iter().find(|rules| rules.1.has(change)).map_or(NEVER, |rules| rules.0)
    }

    pub fn sender(&self, publish: &Publish) -> &Client {
        &self.clients[self.channels[publish.channel].client]
    }

    pub fn home_of(&self, client: usize) -> Option<&Connection> {
        self.connections.iter().find(|connection| connection.clients.contains(&client))
    }

    /// When its last byte reached keyway's socket.
    pub fn arrived_at(&self, publish: &Publish) -> Millis {
        publish.end.map_or(NEVER, |end| self.sender(publish).socket.state().to_keyway.arrived.time_of(end))
    }

    /// When keyway read its last byte.
    pub fn read_at(&self, publish: &Publish) -> Millis {
        publish.end.map_or(NEVER, |end| self.sender(publish).socket.state().to_keyway.read.time_of(end))
    }

    /// The id of a new publish, which is also put in its message.
    pub fn add_publish(
        &mut self,
        channel: usize,
        mut message: Message,
        mandatory: bool,
        now: Millis,
    ) -> usize {
        let id = *message.id.insert(self.publishes.len());
        let start = self.clients[self.channels[channel].client].socket.state().to_keyway.written.total();
        self.publishes.push(Publish {
            channel,
            destinations: super::rules::destinations(&message),
            message,
            mandatory,
            started_at: now,
            start,
            end: None,
            ended_at: NEVER,
            is_withheld: false,
            answer: None,
            returned: None,
            arrivals: Vec::new(),
            forwarded: None,
            return_end: None,
            return_start: None,
        });
        id
    }

    pub fn add_client(
        &mut self,
        tenant: Tenant,
        password: String,
        is_http: bool,
        socket: Socket,
        now: Millis,
    ) -> usize {
        self.clients.push(Client {
            tenant,
            password,
            is_http,
            socket,
            connected_at: now,
            opened_at: NEVER,
            error: None,
            closed_at: NEVER,
            has_close_ok: false,
            dropped_at: NEVER,
            death: None,
            has_stopped_reading: false,
            has_many_channels: false,
        });
        self.clients.len() - 1
    }

    pub fn add_channel(&mut self, client: usize, number: u16, mode: Mode, opened_at: Millis) -> usize {
        let requests = Vec::new();
        self.channels.push(Channel {
            client,
            number,
            mode,
            opened_at,
            requests,
            error: None,
            has_close_ok: false,
        });
        self.channels.len() - 1
    }
}

impl Publish {
    pub fn arrivals_at(&self, destination: &Destination) -> impl Iterator<Item = &Arrival> {
        self.arrivals.iter().filter(move |arrival| arrival.message.exchange == destination.exchange)
    }

    pub fn required(&self) -> impl Iterator<Item = &Destination> {
        self.destinations.iter().filter(|destination| !destination.is_optional)
    }

    pub fn answer(&self) -> Option<Answer> {
        self.answer.map(|answer| answer.1)
    }
}
