//! Closing a client that did nothing wrong, without losing what it wrote before it was told.
//!
//! The client hears `connection.close` first. Its publishes go on to the brokers until it has answered, and
//! only then does the home connection close.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::channel::Channel;
use super::channels::Channels;
use super::context::Context;
use crate::auth::Principal;
use crate::backend::Failure;
use crate::backend::home::GRACE;
use crate::config::Endpoint;
use crate::policy::Snapshot;
use crate::wire::method::{Close, Code};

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
    is_revoked: bool,
    step: Step,
    /// When the step began.
    since: Instant,
    /// How long [`Step::CatchingUp`] may last.
    patience: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Step {
    /// It is served until there is a gap in its input, so that what it has written gets its confirms.
    CatchingUp,
    /// It is not read, and gets the confirms, returns and deliveries that are on their way.
    Settling,
    /// It has been sent the close, and hears nothing more.
    Told,
    /// What is in its socket now is the last that will be read.
    CutOff,
}

/// What the relay sees of the client's input.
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
            Self::Shutdown => Close::new(Code::CONNECTION_FORCED, Failure::SHUTTING_DOWN),
            Self::Moved(_) => {
                Close::new(Code::CONNECTION_FORCED, "the rules give this tenant another home; reconnect")
            }
            Self::Revoked(reason) => reason.clone(),
        }
    }
}

impl Drain {
    pub fn new(cause: &Cause, context: &Context) -> Self {
        let (step, patience) = match cause {
            // The other half is for the confirms.
            Cause::Shutdown => (Step::CatchingUp, context.limits().drain_timeout / 2),
            Cause::Moved(_) => (Step::CatchingUp, MOVING_PATIENCE),
            Cause::Revoked(_) => (Step::Settling, Duration::ZERO),
        };
        let is_revoked = matches!(cause, Cause::Revoked(_));
        Self { reason: cause.reason(), is_revoked, step, since: context.now, patience }
    }

    /// A second cause changes something only if it is more urgent.
    pub fn escalate(&mut self, other: Self) {
        if other.is_revoked && !self.is_revoked {
            self.is_revoked = true;
            if self.is_told() {
                return self.enter(Step::CutOff, other.since);
            }
            self.reason = other.reason;
            self.enter(other.step, other.since);
        }
    }

    /// Takes the steps that depend on the client's input.
    pub fn check(&mut self, input: Input, channels: &mut Channels, context: &Context) {
        let waited = context.now - self.since;
        match self.step {
            Step::CatchingUp
                if (input.is_drained && !channels.any(Channel::is_inside_message))
                    || waited >= self.patience =>
            {
                channels.touch_all(|channel| {
                    channel.home.consumers.stop(false);
                    channel.home.request_fence();
                });
                self.enter(Step::Settling, context.now);
            }
            Step::Told
                if (input.is_drained && waited >= ANSWER_PATIENCE)
                    || (input.is_read && waited >= context.limits().publish_timeout) =>
            {
                self.enter(Step::CutOff, context.now);
            }
            _ => {}
        }
    }

    /// Sends the close once all is settled, or that has taken too long. True if it did.
    pub fn tell_if_due(&mut self, channels: &Channels, context: &Context, to_client: &mut Vec<u8>) -> bool {
        let timeout = if self.is_revoked { GRACE } else { context.limits().publish_timeout };
        let is_due = self.is_settling()
            && (channels.iter().all(Channel::is_settled) || context.now - self.since >= timeout);
        if is_due {
            self.reason.put(to_client, 0);
            self.enter(if self.is_revoked { Step::CutOff } else { Step::Told }, context.now);
        }
        is_due
    }

    fn enter(&mut self, step: Step, now: Instant) {
        tracing::debug!(from = ?self.step, to = ?step, "drain");
        (self.step, self.since) = (step, now);
    }

    pub fn is_settling(&self) -> bool {
        self.step == Step::Settling
    }

    pub fn is_told(&self) -> bool {
        matches!(self.step, Step::Told | Step::CutOff)
    }

    pub fn is_cut_off(&self) -> bool {
        self.step == Step::CutOff
    }
}
