//! What is handed to a link, and what comes back.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use super::{Attribution, Charge};
use crate::policy::Caller;
use crate::wire::message::Message;
use crate::wire::method::Close;

/// One copy of a message, on its way over a link.
#[derive(Debug)]
pub struct Parcel {
    /// Each tenant has channels of its own.
    pub caller: Arc<Caller>,
    pub message: Message,
    /// `None` if it is not mandatory.
    pub attribution: Option<Attribution>,
    /// An optional copy has a buffer of its own, and its failure is nobody's error.
    pub is_optional: bool,
    pub timeout: Duration,
    pub reply: Reply,
    /// Shared by the copies of one message, as its body is.
    pub charge: Arc<Charge>,
    /// What it takes of its upstream's share of the budget, once a link has it.
    pub share: Option<Charge>,
}

#[derive(Debug)]
pub enum Reply {
    /// For an AMQP connection. No more answers can wait there than it has parcels out.
    Stream(mpsc::UnboundedSender<(Ticket, Answer)>, Ticket),
    Once(oneshot::Sender<Answer>),
    Nobody,
}

/// Which publish of which channel an answer is for.
#[derive(Debug, Clone, Copy)]
pub struct Ticket {
    pub channel: u16,
    /// Tells a channel from an earlier one with the same number.
    pub incarnation: u32,
    pub publish: u64,
}

#[derive(Debug)]
pub enum Answer {
    Confirmed,
    /// Confirmed, but no queue took it. It comes back for the publisher's return.
    Returned(Box<Message>),
    Failed(Arc<Failure>),
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("the broker nacked the message; a queue may be full")]
    Nacked,
    /// The broker does not have the message.
    #[error("{0}")]
    Unavailable(String),
    /// The broker may or may not have the message.
    #[error("{0}")]
    Unknown(String),
    /// The broker closed the channel over this message, or would have.
    #[error("{}", .0.text)]
    Refused(Close),
    /// The broker turned the login or its vhost down.
    #[error("{}", .0.text)]
    Login(Close),
}

impl Parcel {
    /// To a publisher who waits for optional copies, one that failed is one that no queue has.
    pub fn fail(self, failure: Failure) {
        self.reply.send(if self.is_optional {
            Answer::Returned(self.message.into())
        } else {
            Answer::Failed(failure.into())
        });
    }
}

impl Reply {
    pub fn send(self, answer: Answer) {
        // The publisher may have gone; the message was delivered all the same.
        match self {
            Self::Stream(answers, ticket) => drop(answers.send((ticket, answer))),
            Self::Once(sender) => drop(sender.send(answer)),
            Self::Nobody => {}
        }
    }
}
