//! What is handed to a link, and what comes back.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::budget::OVERHEAD;
use super::{Permit, Precision};
use crate::policy::Caller;
use crate::wire::message::Message;
use crate::wire::method::{Close, Code};

pub type OutboundMessages = SmallVec<[Box<OutboundMessage>; 1]>;
pub type Confirms = SmallVec<[(PublishId, Confirm); 1]>;

/// What one publisher hands to one link at a time.
#[derive(Debug)]
pub struct Batch {
    /// Each tenant has channels of its own.
    pub caller: Arc<Caller>,
    /// So has each [period](super::Link::period).
    pub period: u64,
    pub timeout: Duration,
    pub reply: Reply,
    pub parcels: OutboundMessages,
    /// Held until every parcel is settled, for a publisher whose next ones may take another link.
    pub unsettled: TaskTrackerToken,
}

/// One copy of a message, on its way over a link.
#[derive(Debug)]
pub struct OutboundMessage {
    pub message: Message,
    /// How its return is recognized. `None` if it is not mandatory.
    pub on_return: Option<Precision>,
    /// Whether it has a `user_id` that only the broker can judge.
    pub has_unchecked_user: bool,
    /// An optional copy has a buffer of its own, and its failure is nobody's error.
    pub is_optional: bool,
    /// `None` if nobody waits for its answer.
    pub publish_id: Option<PublishId>,
    /// Shared by the copies of one message, as its body is.
    pub permit: Arc<Permit>,
}

#[derive(Debug)]
pub enum Reply {
    /// For an AMQP connection. No more answers can wait there than it has parcels out.
    Stream { sender: mpsc::UnboundedSender<Result<Confirms, LinkBroke>>, owed: usize },
    /// For a batch of one parcel.
    Once(Option<oneshot::Sender<Confirm>>),
}

/// Some parcels will get no answer, because their link's task panicked.
#[derive(Debug)]
pub struct LinkBroke;

/// Which publish of which channel an answer is for.
#[derive(Debug, Clone, Copy, Default)]
pub struct PublishId {
    pub channel: u16,
    /// Tells a channel from an earlier one with the same number.
    pub incarnation: u32,
    pub publish: u64,
}

#[derive(Debug)]
pub enum Confirm {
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

impl Failure {
    pub fn unclear_return() -> Self {
        Self::Unknown("the broker returned a message that it had changed past recognizing".into())
    }
}

impl Batch {
    /// Takes out and fails the parcels for which `is_unwanted` holds.
    pub fn fail_some(
        &mut self,
        failure: impl Fn() -> Failure,
        is_unwanted: impl FnMut(&mut Box<OutboundMessage>) -> bool,
    ) {
        let unwanted = self.parcels.drain_filter(is_unwanted);
        self.reply.send(
            unwanted.filter_map(|parcel| Some((parcel.publish_id?, parcel.failed(failure())))).collect(),
        );
    }

    pub fn fail(mut self, failure: &Failure) {
        self.fail_some(|| failure.clone(), |_| true);
    }
}

impl OutboundMessage {
    /// An optional copy never closes its publisher's channel. A missing exchange just routes it nowhere.
    pub(super) fn failed(self, failure: Failure) -> Confirm {
        match failure {
            Failure::Refused(close) if self.is_optional && close.is(Code::NOT_FOUND) => {
                Confirm::Returned(self.message.into())
            }
            Failure::Refused(close) | Failure::Login(close) if self.is_optional => {
                Confirm::Failed(Failure::Unavailable(close.text).into())
            }
            failure => Confirm::Failed(failure.into()),
        }
    }

    #[inline]
    pub(super) fn share_of_budget(&self) -> usize {
        if self.is_optional { 0 } else { self.message.size() + OVERHEAD }
    }
}

impl Reply {
    pub fn stream(
        sender: mpsc::UnboundedSender<Result<Confirms, LinkBroke>>,
        parcels: &OutboundMessages,
    ) -> Self {
        Self::Stream { sender, owed: parcels.iter().filter(|parcel| parcel.publish_id.is_some()).count() }
    }

    pub(super) fn send(&mut self, mut answers: Confirms) {
        // The publisher may have gone; the message was delivered all the same.
        match self {
            _ if answers.is_empty() => {}
            Self::Stream { sender, owed } => {
                *owed -= answers.len();
                drop(sender.send(Ok(answers)));
            }
            Self::Once(sender) => {
                drop(sender.take().zip(answers.pop()).map(|(to, answer)| to.send(answer.1)))
            }
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if let Self::Stream { sender, owed: 1.. } = self {
            drop(sender.send(Err(LinkBroke)));
        }
    }
}
