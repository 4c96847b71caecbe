//! The end of a channel, or of the connection, which is channel 0.
//!
//! The client, the broker or keyway may start it, also at the same time. The broker's side ends first,
//! so that whatever the client is told comes after every answer that the broker gave. Only an error can be told sooner.

use super::context::OutBuffers;
use crate::wire::method::{Close, Code};

#[derive(Debug, Default)]
pub struct Closing {
    /// The error for the client, if there is one.
    reason: Option<Close>,
    /// Whether the reason is keyway's own: a message was refused or lost here.
    is_ours: bool,
    broker: Side,
    client: Side,
    owes_close_ok: bool,
    owes_broker_close_ok: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
enum Side {
    #[default]
    Open,
    CloseSent,
    Closed,
}

impl Closing {
    /// The first reason stands.
    pub fn refuse(&mut self, reason: Close) {
        if self.reason.is_none() {
            (self.reason, self.is_ours) = (Some(reason), true);
        }
    }

    pub fn client_sent_close(&mut self) {
        self.owes_close_ok = true;
    }

    pub fn client_sent_close_ok(&mut self) {
        if self.client == Side::CloseSent {
            self.client = Side::Closed;
        }
    }

    pub fn broker_sent_close(&mut self, reason: Close) {
        // The broker objects to something that came before whatever keyway objects to.
        (self.reason, self.is_ours, self.owes_broker_close_ok) = (Some(reason), false, true);
    }

    /// If our close of a channel crossed the broker's, its `close-ok` is still to come.
    pub fn answer_broker(&mut self, channel: u16, out: &mut OutBuffers<'_>) {
        if std::mem::take(&mut self.owes_broker_close_ok) {
            Close::put_ok(out.broker, channel);
            if self.broker == Side::Open || channel == 0 {
                self.broker = Side::Closed;
            }
        }
    }

    pub fn owes_broker_close_ok(&self) -> bool {
        self.owes_broker_close_ok
    }

    pub fn broker_closed(&mut self) {
        self.broker = Side::Closed;
    }

    pub fn has_reason(&self) -> bool {
        self.reason.is_some()
    }

    /// keyway's own error, while the client has not acknowledged it.
    pub fn unheard_refusal(&self) -> Option<&Close> {
        self.reason.as_ref().filter(|_| self.is_ours && self.client != Side::Closed)
    }

    pub fn is_broker_open(&self) -> bool {
        self.broker == Side::Open
    }

    pub fn is_broker_closed(&self) -> bool {
        self.broker == Side::Closed
    }

    /// Whether the client has been sent all that it will get.
    pub fn is_answered(&self) -> bool {
        self.client != Side::Open
    }

    pub fn is_over(&self) -> bool {
        self.client == Side::Closed && self.broker == Side::Closed && !self.owes_close_ok
    }

    pub fn close_broker(&mut self, channel: u16, out: &mut OutBuffers<'_>) {
        if self.broker == Side::Open {
            Close::new(Code::SUCCESS, "closed through keyway").put(out.broker, channel);
            self.broker = Side::CloseSent;
        }
    }

    /// For a client that has heard of the end in another way.
    pub fn skip_client(&mut self) {
        self.client = Side::Closed;
    }

    /// Sends the error, if there is one, without waiting for the broker.
    pub fn tell_client(&mut self, channel: u16, out: &mut OutBuffers<'_>) {
        if let (Some(reason), Side::Open) = (&self.reason, &self.client) {
            reason.put(out.client, channel);
            self.client = Side::CloseSent;
        }
    }

    /// Does nothing until the broker's side has ended.
    pub fn answer_client(&mut self, channel: u16, out: &mut OutBuffers<'_>) {
        if self.broker != Side::Closed {
            return;
        }
        self.tell_client(channel, out);
        if self.client == Side::Open {
            self.client = Side::Closed;
        }
        // For some clients a connection's `close-ok` is the only receipt, so after an error there is none.
        if std::mem::take(&mut self.owes_close_ok) && (channel != 0 || self.reason.is_none()) {
            Close::put_ok(out.client, channel);
        }
    }
}
