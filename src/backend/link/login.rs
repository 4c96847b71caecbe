//! Whether the login that a client brought for a link still holds.
//!
//! New HTTP callers are let in because the link has it, so the broker is asked again while the link is in use.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::Instant;

use super::LinkKey;
use crate::backend::dial::DialError;
use crate::backend::{Backends, Failure, LOGIN_LIFETIME};
use crate::wire::method::{Close, Code};

/// How long before the end of [`LOGIN_LIFETIME`] the broker is asked, and how soon again if it cannot say.
pub const RECHECK_MARGIN: Duration = Duration::from_secs(1);

type Check = Pin<Box<dyn Future<Output = Result<Instant, Failure>> + Send>>;

pub struct LoginCheck {
    pub valid_until: Instant,
    next_check: Instant,
    running: Option<Check>,
    /// Of the last check.
    failure: Option<Failure>,
}

impl LoginCheck {
    pub fn new(accepted: Instant) -> Self {
        let valid_until = accepted + LOGIN_LIFETIME;
        Self { valid_until, next_check: valid_until - RECHECK_MARGIN, running: None, failure: None }
    }

    /// `None` while the answer is awaited. A login that cannot be checked in time counts as refused.
    pub fn verdict(&self, now: Instant) -> Option<Result<(), &Failure>> {
        match &self.failure {
            _ if now < self.valid_until => Some(Ok(())),
            Some(failure) if self.running.is_none() => Some(Err(failure)),
            _ => None,
        }
    }

    pub fn start_if_due(&mut self, now: Instant, key: &LinkKey, backends: &Arc<Backends>) {
        if self.running.is_none() && now >= self.next_check {
            self.running = Some(Box::pin(check(key.clone(), backends.clone())));
        }
    }

    /// Whether a check has just ended.
    pub fn poll(&mut self, now: Instant, cx: &mut Context<'_>) -> bool {
        let Some(Poll::Ready(result)) = self.running.as_mut().map(|check| check.as_mut().poll(cx)) else {
            return false;
        };
        match result {
            Ok(accepted) => *self = Self::new(accepted),
            Err(failure) => {
                if matches!(failure, Failure::Login(_)) {
                    self.valid_until = now;
                }
                (self.failure, self.running, self.next_check) = (Some(failure), None, now + RECHECK_MARGIN);
            }
        }
        true
    }
}

/// Gives a time at which the login held.
async fn check(key: LinkKey, backends: Arc<Backends>) -> Result<Instant, Failure> {
    let started = Instant::now();
    match key.dial(&backends, "login check").open_in(&key.vhost, || false).await {
        Ok(opened) => {
            tokio::spawn(async { opened.socket.close(&Close::new(Code::SUCCESS, "checked")).await });
            Ok(opened.logged_in)
        }
        // The broker counts connections only after it has accepted the password.
        Err(DialError::Full(_)) => Ok(started),
        Err(DialError::Refused(close) | DialError::Unacceptable(close)) => Err(Failure::Login(close.into())),
        Err(DialError::Unreachable(cause)) => Err(Failure::Unavailable(format!(
            "the broker cannot be asked whether the login still holds: {cause}"
        ))),
    }
}
