//! All that is decided before a run: who takes part, and what happens when.

use super::clock::Millis;
use super::codec::Message;
use super::rules::{Change, Rules, Tenant};
use super::socket::Path;

/// Of each client.
pub const CHANNELS: usize = 2;

#[derive(Debug, Clone)]
pub struct Scenario {
    pub setup: Setup,
    /// Each with the time to wait before it.
    pub steps: Vec<(Millis, Step)>,
}

#[derive(Debug, Clone)]
pub struct Setup {
    /// For what is decided during the run: keyway's own randomness, where reads end, when confirms come.
    pub seed: u64,
    pub rules: Rules,
    pub services: Vec<Service>,
    /// Each connection to a broker takes one of these.
    pub broker_paths: Vec<Path>,
    pub habits: Habits,
    /// Whether each queue that has a consumer keeps getting messages.
    pub has_steady_jobs: bool,
    /// Whether keyway is watched for a while with nothing to do, before the clients close.
    pub ends_idle: bool,
}

impl Setup {
    /// In half the runs the budget has no reserve, so that a few connections are enough to run short of buffers.
    pub fn has_reserve(&self) -> bool {
        self.seed.is_multiple_of(2)
    }
}

/// How the brokers behave when nothing is wrong.
#[derive(Debug, Clone, Copy, Default)]
pub struct Habits {
    /// Whether each message gets a timestamp and a header.
    pub has_interceptors: bool,
    /// Each confirm takes its own time, up to this.
    pub slowest_confirm: Millis,
}

/// A program that uses keyway. When its AMQP connection has ended, its next action opens another.
#[derive(Debug, Clone, Copy)]
pub struct Service {
    pub tenant: Tenant,
    pub path: Path,
    pub modes: [Mode; CHANNELS],
    pub heartbeat_seconds: u16,
    pub hears_blocked: bool,
    /// Whether it goes on using a secret or password that has been replaced.
    pub keeps_old_password: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Plain,
    Confirm,
    Transaction,
}

#[derive(Debug, Clone)]
pub enum Step {
    Amqp {
        service: usize,
        channel: usize,
        action: Action,
    },
    /// Without `is_batch` there is one message.
    Http {
        service: usize,
        is_batch: bool,
        mandatory: bool,
        messages: Vec<Message>,
        manner: Manner,
    },
    /// The service opens one more AMQP connection, which takes its later actions.
    Connect {
        service: usize,
    },
    /// Puts messages of this size in every tenant's queue.
    Jobs {
        count: usize,
        size: usize,
    },
    Reload(Change),
    Shutdown,
    /// The brokers stop taking the first of the passwords that clients bring.
    RevokePassword,
    Fault {
        broker: usize,
        fault: Fault,
    },
}

/// How an HTTP caller behaves until the scenario's steps are over.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    Prompt,
    /// It keeps back the last bytes of its request.
    Unfinished,
    /// It reads nothing.
    Deaf,
}

#[derive(Debug, Clone)]
pub enum Action {
    /// With `first_frames`, the others wait for [`Action::NextFrame`] or for the channel's next use.
    Publish {
        message: Message,
        mandatory: bool,
        first_frames: Option<usize>,
    },
    NextFrame,
    /// A body frame with nothing in it, if a body is unfinished.
    EmptyFrame,
    /// Opens so many channels more, and never uses them.
    OpenChannels(u16),
    Request(Request),
    /// Settles the newest delivery and all before it, or rejects only that one.
    Settle {
        is_ack: bool,
    },
    CloseChannel,
    UpdateSecret,
    Close,
    StopReading(Millis),
    Die(Death),
    Noise(Vec<u8>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Request {
    Consume {
        queue: String,
        no_ack: bool,
    },
    Cancel,
    Get {
        queue: String,
        no_ack: bool,
    },
    Prefetch(u16),
    /// With no name, an exclusive one.
    DeclareQueue(String),
    /// keyway answers this itself.
    DeclareLocalExchange,
    Bind {
        queue: String,
        key: String,
    },
    Flow,
    /// Outside a transaction, these two are errors.
    Commit,
    Rollback,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Death {
    Close,
    Reset,
    /// It only shuts its own side, and reads on.
    HalfClose,
    /// Its host vanishes. Only missed heartbeats show that.
    Silence,
}

/// A number picks among the broker's open connections, channels or nodes.
#[derive(Debug, Clone)]
pub enum Fault {
    Reset(usize),
    /// As an operator does.
    CloseConnection(usize),
    CloseChannel(usize),
    /// Nothing passes on one connection, or on any.
    Stall(Option<usize>, Millis),
    Alarm(Millis),
    RestartNode(usize, Millis),
    /// No more connections than there are now.
    ConnectionLimit(Millis),
    Noise(usize, Vec<u8>),
}
