//! What a connection's channels share, and how they say that a client's frame was not taken.

use std::sync::Arc;

use tokio::time::Instant;

use crate::auth::Principal;
use crate::backend::home::{HomeConnection, Spelling};
use crate::backend::link::{OutboundMessage, OutboundMessages};
use crate::config::schema::Limits;
use crate::pipeline::{Pause, Urgency};
use crate::policy::UpstreamId;
use crate::state::AppState;
use crate::wire::Malformed;
use crate::wire::command::Command;
use crate::wire::method::Close;
use crate::wire::output::Output;

/// The output buffers of the two sockets.
pub struct OutBuffers<'a> {
    pub client: &'a mut Output,
    pub broker: &'a mut Output,
}

pub struct Context {
    pub app: Arc<AppState>,
    /// Shared with messages that were admitted before a reload and are still arriving.
    pub principal: Arc<Principal>,
    /// The client under rules that give it another home or revoke its login. While it is drained, they say what it may do.
    pub successor: Option<Arc<Principal>>,
    pub access: Access,
    /// Whether keyway may have cancelled its consumers ahead of frames that it wrote earlier, and it hears no more.
    pub has_cancelled_early: bool,
    pub home: HomeConnection,
    pub frame_max: usize,
    pub outbox: Outbox,
    pub retry: Retry,
    /// Whether the client may send one frame now that can take long to judge.
    pub may_be_costly: bool,
    /// Whether memory is short, so that few publishes may be unsettled.
    pub is_frugal: bool,
    /// As of the last read.
    pub now: Instant,
}

/// What the client's frames can still do. It only ever moves down this list.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Full,
    /// It hears nothing more, so it must not be given messages.
    NoConsuming,
    /// Its login is revoked. Only the publishes that it wrote before that count, and what they may need.
    OnlyPublishing,
}

/// Messages for the relay to hand to links, in batches.
#[derive(Default)]
pub struct Outbox(Vec<(Arc<Principal>, UpstreamId, OutboundMessages)>);

/// What has been done for the client's next frame since it was first offered. Taking the frame resets it.
#[derive(Default)]
pub struct Retry {
    pub urgency: Urgency,
    /// When it first found no room even past its share.
    pub overdrawn_since: Option<Instant>,
    pub declare: DeclareStep,
}

/// For a declare that must be checked on a spare channel first.
#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub enum DeclareStep {
    #[default]
    New,
    Fenced,
    Checked(Spelling),
}

/// Why a client's frame was not taken. It is boxed, so that taking one gives back no more than a register.
#[derive(Debug)]
pub enum Halt {
    Pause(Pause),
    /// The home broker must say something first.
    AwaitBroker,
    /// The frame can take long, so other connections may have their turn first.
    AwaitTurn,
    CheckDeclare(Command),
    ChannelError(Close),
    ConnectionError(Close),
}

pub type Taken = Result<(), Box<Halt>>;

impl Context {
    /// The client under the newest rules.
    pub fn rights(&self) -> &Principal {
        self.successor.as_ref().unwrap_or(&self.principal)
    }

    pub fn limits(&self) -> &Limits {
        &self.principal.snapshot.limits
    }

    #[inline]
    pub fn begin_costly_frame(&mut self) -> Taken {
        if std::mem::take(&mut self.may_be_costly) { Ok(()) } else { Err(Halt::AwaitTurn.into()) }
    }

    pub fn limit_access(&mut self, access: Access) {
        if access > self.access {
            tracing::debug!(from = ?self.access, to = ?access, "client's access");
            self.access = access;
        }
    }
}

impl Outbox {
    /// Only the newest batch to an upstream is added to, so that its messages stay in order.
    #[inline]
    pub fn push(&mut self, principal: &Arc<Principal>, upstream: UpstreamId, message: Box<OutboundMessage>) {
        match self.0.iter_mut().rfind(|batch| batch.1 == upstream) {
            Some((sender, _, messages)) if Arc::ptr_eq(sender, principal) => messages.push(message),
            _ => self.0.push((principal.clone(), upstream, [message].into())),
        }
    }

    pub fn drain(&mut self) -> impl Iterator<Item = (Arc<Principal>, UpstreamId, OutboundMessages)> {
        self.0.drain(..)
    }
}

impl From<Close> for Box<Halt> {
    #[cold]
    fn from(error: Close) -> Self {
        Self::new(Halt::ConnectionError(error))
    }
}

impl From<Malformed> for Box<Halt> {
    #[cold]
    fn from(error: Malformed) -> Self {
        Close::from(error).into()
    }
}
