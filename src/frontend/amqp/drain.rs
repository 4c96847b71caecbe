//! Closing a client that did nothing wrong, without losing what it wrote before it was told.
//!
//! The client hears `connection.close` first. Its publishes go on to the brokers until it has answered, and
//! only then does the home connection close.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::auth::Principal;
use crate::config::Endpoint;
use crate::policy::Snapshot;
use crate::wire::method::{Close, Code};

/// How long a withdrawn right, or a dead client's consumers, may take to end in good order.
pub const GRACE: Duration = Duration::from_millis(400);
/// How long a client that must move is served, if it leaves no gap between its messages.
const MOVING_PATIENCE: Duration = Duration::from_secs(5);
/// How long a client that has gone quiet is given to answer the close.
const ANSWER_PATIENCE: Duration = Duration::from_secs(1);

pub enum Cause {
    Shutdown,
    /// The tenant has another home. This is the client under the new rules.
    Moved(Box<Principal>),
    /// It has lost a right that cannot be ended any other way.
    Revoked(Close),
}

pub struct Drain {
    pub reason: Close,
    pub is_revoked: bool,
    pub step: Step,
    /// When the step began.
    since: Instant,
    /// For catching up.
    patience: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// It is served until there is a gap in its input, so that what it has written gets its confirms.
    CatchingUp,
    /// It is not read, and gets the confirms, returns and deliveries that are on their way.
    Settling,
    /// It has been sent the close, and hears nothing more.
    Told,
    /// What is in its socket now is the last that will be read.
    CutOff,
}

/// What the driver sees of the client's input.
#[derive(Clone, Copy)]
pub struct Input {
    /// Whether its frames are being taken, so that a delay is its own.
    pub is_read: bool,
    /// Whether all that it has written has been taken.
    pub is_drained: bool,
}

/// The same client under other rules, if it can keep a connection to `endpoint`. A new password does not matter.
pub fn successor(
    principal: &Principal,
    rules: &Arc<Snapshot>,
    endpoint: &Endpoint,
) -> Result<Principal, Cause> {
    fn account(principal: &Principal) -> (&str, &str) {
        (&principal.login_on(principal.caller.home).user, principal.vhost_on(principal.caller.home))
    }
    let next = principal.renewed(rules.clone()).map_err(|error| {
        Cause::Revoked(Close::new(Code::ACCESS_REFUSED, format!("the rules have changed: {error}")))
    })?;
    let is_at_home = account(&next) == account(principal)
        && next.caller.name == principal.caller.name
        && next.home().endpoints.iter().any(|it| it.is_same_place(endpoint));
    if is_at_home { Ok(next) } else { Err(Cause::Moved(next.into())) }
}

impl Cause {
    pub fn reason(&self) -> Close {
        match self {
            Self::Shutdown => Close::new(Code::CONNECTION_FORCED, "keyway is shutting down"),
            Self::Moved(_) => {
                Close::new(Code::CONNECTION_FORCED, "the rules give this tenant another home; reconnect")
            }
            Self::Revoked(reason) => reason.clone(),
        }
    }
}

impl Drain {
    pub fn new(cause: &Cause, drain_timeout: Duration, now: Instant) -> Self {
        let (step, patience) = match cause {
            // The other half is for the confirms.
            Cause::Shutdown => (Step::CatchingUp, drain_timeout / 2),
            Cause::Moved(_) => (Step::CatchingUp, MOVING_PATIENCE),
            Cause::Revoked(_) => (Step::Settling, Duration::ZERO),
        };
        Self { reason: cause.reason(), is_revoked: step == Step::Settling, step, since: now, patience }
    }

    /// A second cause changes something only if it is more urgent.
    pub fn escalate(&mut self, other: Self) {
        match self.step {
            _ if self.is_revoked || !other.is_revoked => {}
            Step::CatchingUp | Step::Settling => *self = other,
            Step::Told | Step::CutOff => (self.is_revoked, self.step) = (true, Step::CutOff),
        }
    }

    pub fn is_told(&self) -> bool {
        matches!(self.step, Step::Told | Step::CutOff)
    }

    /// Whether the client should be told although something is not settled.
    pub fn is_overdue(&self, now: Instant, publish_timeout: Duration) -> bool {
        now - self.since >= if self.is_revoked { GRACE } else { publish_timeout }
    }

    pub fn note_told(&mut self, now: Instant) {
        (self.step, self.since) = (if self.is_revoked { Step::CutOff } else { Step::Told }, now);
    }

    /// Takes the steps that depend on the client's input.
    pub fn look(&mut self, now: Instant, input: Input, is_inside_message: bool, publish_timeout: Duration) {
        let waited = now - self.since;
        let next = match self.step {
            Step::CatchingUp if (input.is_drained && !is_inside_message) || waited >= self.patience => {
                Step::Settling
            }
            Step::Told if input.is_drained && waited >= ANSWER_PATIENCE => Step::CutOff,
            Step::Told if input.is_read && waited >= publish_timeout => Step::CutOff,
            _ => return,
        };
        (self.step, self.since) = (next, now);
    }
}
