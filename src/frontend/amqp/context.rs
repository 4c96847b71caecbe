//! What a connection's channels share.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::generated_queues::GeneratedQueues;
use super::trial::Spelling;
use crate::auth::Principal;
use crate::backend::{Backends, Budget, Failure, OutboundMessage, OutboundMessages};
use crate::metrics::{Metrics, UpstreamMetrics};
use crate::pipeline::Bucket;
use crate::policy::{Reason, Refusal, UpstreamId};
use crate::wire::Malformed;
use crate::wire::command::Command;
use crate::wire::method::{Close, Code, MethodId};

/// The output buffers of the two sockets.
pub struct OutBuffers<'a> {
    pub client: &'a mut Vec<u8>,
    pub broker: &'a mut Vec<u8>,
}

pub struct Context {
    /// Shared with messages that were judged before a reload and are still arriving.
    pub principal: Arc<Principal>,
    /// The client under rules that give it another home. While it is dismissed, they decide what it may do.
    pub successor: Option<Arc<Principal>>,
    pub presence: Presence,
    /// Whether keyway may have ended its consumers while more of its frames follow, and it hears no more.
    pub has_cancelled_early: bool,
    /// What a trial has found out for the declare that is offered next.
    pub spelling: Option<Spelling>,
    pub metrics: Arc<Metrics>,
    pub budget: Arc<Budget>,
    pub backends: Arc<Backends>,
    pub home_metrics: Arc<UpstreamMetrics>,
    pub bucket: Option<Arc<Bucket>>,
    pub frame_max: usize,
    pub generated_queues: GeneratedQueues,
    /// Whether closing its channels would leave the home connection as good as new.
    pub is_reusable: bool,
    /// For the driver to hand to links.
    pub parcels: Vec<(Arc<Principal>, UpstreamId, OutboundMessages)>,
    /// Whether a channel holds budget that only reading on can free.
    pub must_read_on: bool,
    /// Whether the next publish passes whatever the rate, because a close must not wait for it.
    pub skips_rate: bool,
    /// As of the last read.
    pub now: Instant,
}

/// What the client's frames can still do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    Present,
    /// It hears nothing more, so it must not be given messages.
    Gone,
    /// Only the publishes that it wrote while it had the right count, and what they may need.
    Revoked,
}

impl Context {
    /// The client under the newest rules.
    pub fn rights(&self) -> &Principal {
        self.successor.as_ref().unwrap_or(&self.principal)
    }

    /// Only the newest batch to an upstream is added to, so that its parcels stay in order.
    #[inline]
    pub fn ship(&mut self, principal: &Arc<Principal>, upstream: UpstreamId, parcel: Box<OutboundMessage>) {
        match self.parcels.iter_mut().rfind(|batch| batch.1 == upstream) {
            Some((sender, _, parcels)) if Arc::ptr_eq(sender, principal) => parcels.push(parcel),
            _ => self.parcels.push((principal.clone(), upstream, [parcel].into())),
        }
    }
}

/// What must pass before a frame is offered again.
#[derive(Debug)]
pub enum Pause {
    /// The budget must have room.
    ForBudget,
    /// An upstream's share of it must.
    ForShare(Arc<Budget>),
    OverRate(Duration),
    /// The home broker must answer. [`Session::wants_client_input`](super::session::Session) says when it has.
    ForBroker,
}

/// Why a client's frame was not taken. It is boxed, so that taking one gives back no more than a register.
#[derive(Debug)]
pub enum Halt {
    Pause(Pause),
    /// This declare must be tried on a spare channel first.
    Try(Command),
    /// It ends the connection.
    Error(Close),
}

pub type Intake = Result<(), Box<Halt>>;

impl From<Pause> for Box<Halt> {
    #[cold]
    fn from(pause: Pause) -> Self {
        Self::new(Halt::Pause(pause))
    }
}

impl From<Close> for Box<Halt> {
    #[cold]
    fn from(error: Close) -> Self {
        Self::new(Halt::Error(error))
    }
}

impl From<Malformed> for Box<Halt> {
    #[cold]
    fn from(error: Malformed) -> Self {
        Close::from(error).into()
    }
}

pub fn close_for_refusal(refusal: &Refusal, cause: MethodId) -> Close {
    let code = match refusal.reason() {
        Reason::Forbidden => Code::ACCESS_REFUSED,
        Reason::NoExchange => Code::NOT_FOUND,
        Reason::RateLimited
        | Reason::Contract
        | Reason::BadKey
        | Reason::TooLarge
        | Reason::BadMessage
        | Reason::Unsupported => Code::PRECONDITION_FAILED,
    };
    Close::new(code, refusal).caused_by(cause)
}

pub fn close_for_failure(failure: &Failure) -> Close {
    let close = match failure {
        Failure::Refused(close) => close.clone(),
        Failure::Login(close) => {
            Close::new(Code::ACCESS_REFUSED, format!("another upstream said: {}", close.text))
        }
        Failure::Nacked | Failure::Unavailable(_) | Failure::Unknown(_) => {
            Close::new(Code::PRECONDITION_FAILED, format!("a message could not be delivered: {failure}"))
        }
    };
    close.caused_by(MethodId::PUBLISH)
}
