//! The client's half of closing a channel, or the connection, which is channel 0. Also the codes and texts of errors.
//!
//! The client, the broker or keyway may start a close, also at the same time. The broker's half ends first, so that
//! the client hears every answer before the close. Only an error can be sent sooner.

use crate::backend::Failure;
use crate::policy::{Reason, Refusal};
use crate::wire::method::{Close, Code, MethodId};

#[derive(Debug, Default)]
pub struct ClientClose {
    error: Option<Error>,
    step: Step,
    /// Whether the client has sent a close of its own, which is not answered yet.
    owes_close_ok: bool,
}

#[derive(Debug)]
enum Error {
    /// A message was refused or lost in keyway.
    Ours(Close),
    Brokers(Close),
}

#[derive(Debug, Default, PartialEq, Eq)]
enum Step {
    #[default]
    Untold,
    AwaitingCloseOk,
    Done,
}

impl ClientClose {
    /// For a client that has heard of the end in another way, or is gone.
    pub fn done() -> Self {
        Self { step: Step::Done, ..Self::default() }
    }

    /// The first error stands.
    pub fn set_error(&mut self, error: Close) {
        self.error.get_or_insert(Error::Ours(error));
    }

    /// It replaces ours: what the broker objects to came earlier.
    pub fn set_brokers_error(&mut self, error: Close) {
        self.error = Some(Error::Brokers(error));
    }

    pub fn handle_close(&mut self) {
        self.owes_close_ok = true;
    }

    pub fn handle_close_ok(&mut self) {
        if self.step == Step::AwaitingCloseOk {
            self.step = Step::Done;
        }
    }

    pub fn has_error(&self) -> bool {
        self.error.is_some()
    }

    /// keyway's own error, until the client has acknowledged it.
    pub fn unacknowledged_error(&self) -> Option<&Close> {
        match &self.error {
            Some(Error::Ours(error)) if self.step != Step::Done => Some(error),
            _ => None,
        }
    }

    /// Whether the client has been sent the close, after which it hears nothing else.
    #[inline]
    pub fn is_told(&self) -> bool {
        self.step != Step::Untold
    }

    pub fn is_done(&self) -> bool {
        self.step == Step::Done && !self.owes_close_ok
    }

    /// Sends the error, if there is one, without waiting for the broker.
    pub fn send_error(&mut self, channel: u16, out: &mut Vec<u8>) {
        if let (Some(Error::Ours(error) | Error::Brokers(error)), Step::Untold) = (&self.error, &self.step) {
            tracing::debug!(channel, code = error.code, "client is sent an error");
            error.put(out, channel);
            self.step = Step::AwaitingCloseOk;
        }
    }

    /// Call once the broker's half has ended.
    pub fn finish(&mut self, channel: u16, out: &mut Vec<u8>) {
        self.send_error(channel, out);
        if self.step == Step::Untold {
            self.step = Step::Done;
        }
        // For some clients a connection's `close-ok` is the only receipt, so after an error there is none.
        if std::mem::take(&mut self.owes_close_ok) && (channel != 0 || self.error.is_none()) {
            Close::put_ok(out, channel);
        }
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
    let cause = MethodId::PUBLISH;
    match failure {
        Failure::Refused(error) => Close { code: error.code, text: error.text.clone(), cause },
        Failure::Unsendable(refusal) => close_for_refusal(refusal, cause),
        Failure::Login(error) => {
            Close::new(Code::ACCESS_REFUSED, format!("another upstream said: {error}")).caused_by(cause)
        }
        Failure::Nacked | Failure::Unavailable(_) | Failure::Unknown(_) => {
            Close::new(Code::PRECONDITION_FAILED, format!("a message could not be delivered: {failure}"))
                .caused_by(cause)
        }
    }
}
