//! What is handed to a link, and what comes back.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::backend::channel::{Fingerprint, Origin, Precision, Watch};
use crate::backend::{CloseKind, Failure};
use crate::policy::Caller;
use crate::wire::message::{Head, Message};

pub type OutboundMessages = SmallVec<[Box<OutboundMessage>; 1]>;
pub type Confirms = SmallVec<[(PublishId, Confirm); 1]>;

/// What one publisher hands to one link at a time.
#[derive(Debug)]
pub struct Batch {
    /// Each tenant has channels of its own.
    pub caller: Arc<Caller>,
    /// So has each [period](super::Link::period).
    pub period: u64,
    /// Whether the rules have other tenants that would use the same link.
    pub is_shared: bool,
    pub timeout: Duration,
    pub reply: Reply,
    pub messages: OutboundMessages,
    /// Held until every message is settled, for a publisher whose next ones may take another link.
    pub unsettled: TaskTrackerToken,
}

/// One whole copy of a publish, on its way to a broker. Its body holds its part of the budget.
#[derive(Debug)]
pub struct OutboundMessage {
    pub message: Message,
    /// How its return is recognized. `None` if it is not mandatory.
    pub precision: Option<Precision>,
    /// Whether it has a `user_id` that only the broker can judge.
    pub has_unchecked_user: bool,
    /// An optional copy has a buffer of its own, and its failure is nobody's error.
    pub is_optional: bool,
    /// `None` if nobody waits for its confirm.
    pub publish_id: Option<PublishId>,
    /// Whether a connection that was lost has carried it, so that the broker may have it already.
    pub was_sent: bool,
}

/// Where a batch's confirms go.
#[derive(Debug)]
pub enum Reply {
    /// For an AMQP connection. No more confirms can wait there than it has messages on links.
    Stream { sender: mpsc::UnboundedSender<Result<Confirms, LinkBroke>>, owed: usize },
    /// For a batch of one message.
    Once(Option<oneshot::Sender<Confirm>>),
}

/// Some messages will get no confirm, because their link's task panicked.
#[derive(Debug)]
pub struct LinkBroke;

/// Which publish of which client channel a confirm is for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PublishId {
    pub channel: u16,
    /// Tells a channel from an earlier one with the same number.
    pub incarnation: u32,
    pub publish: u64,
}

/// What became of a message on a link.
#[derive(Debug)]
pub enum Confirm {
    Acked,
    /// Acked, but no queue took it.
    Returned(Box<Head>),
    Failed(Arc<Failure>),
}

impl Confirm {
    /// The return, if there is one, and how the delivery ended.
    #[inline]
    pub fn into_parts(self) -> (Option<Box<Head>>, Result<(), Arc<Failure>>) {
        match self {
            Self::Acked => (None, Ok(())),
            Self::Returned(head) => (Some(head), Ok(())),
            Self::Failed(failure) => (None, Err(failure)),
        }
    }
}

impl Batch {
    /// Takes out and fails the messages for which `is_unwanted` holds.
    pub fn fail_some(
        &mut self,
        failure: impl Fn() -> Failure,
        is_unwanted: impl FnMut(&mut Box<OutboundMessage>) -> bool,
    ) {
        let unwanted = self.messages.drain_filter(is_unwanted);
        self.reply.send(unwanted.filter_map(|it| Some((it.publish_id?, it.failed(failure())))).collect());
    }

    pub fn fail(mut self, failure: &Failure) {
        self.fail_some(|| failure.clone(), |_| true);
    }
}

impl OutboundMessage {
    #[inline]
    pub fn watch(&self, origin: Origin) -> Option<Watch> {
        let fingerprint = Fingerprint::of_message(&self.message.head, &self.message.body, self.precision?);
        Some(Watch { fingerprint, origin })
    }

    /// An optional copy never closes its publisher's channel. A missing exchange just routes it nowhere.
    pub(super) fn failed(self, failure: Failure) -> Confirm {
        match failure {
            Failure::Refused(error) if self.is_optional && error.kind == CloseKind::NotFound => {
                Confirm::Returned(self.message.head.into())
            }
            failure if self.is_optional && failure.is_refusal() => {
                Confirm::Failed(Failure::Unavailable(failure.to_string()).into())
            }
            failure => Confirm::Failed(failure.into()),
        }
    }
}

impl Reply {
    pub fn stream(
        sender: mpsc::UnboundedSender<Result<Confirms, LinkBroke>>,
        messages: &OutboundMessages,
    ) -> Self {
        Self::Stream { sender, owed: messages.iter().filter(|it| it.publish_id.is_some()).count() }
    }

    pub(super) fn send(&mut self, mut confirms: Confirms) {
        // The publisher may have gone; the message was delivered all the same.
        match self {
            _ if confirms.is_empty() => {}
            Self::Stream { sender, owed } => {
                *owed -= confirms.len();
                drop(sender.send(Ok(confirms)));
            }
            Self::Once(sender) => {
                drop(sender.take().zip(confirms.pop()).map(|(to, confirm)| to.send(confirm.1)))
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
