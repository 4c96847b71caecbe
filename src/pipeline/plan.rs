//! The pipeline's answers: how to send a publish, or why not yet, or why not.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;

use super::merge::{Awaited, Merge};
use crate::backend::channel::{Origin, Precision, Watch};
use crate::backend::link::{OutboundMessage, PublishId};
use crate::backend::{Budget, Permit};
use crate::policy::{Decision, Refusal, UpstreamId};
use crate::wire::Malformed;
use crate::wire::address::WireAddress;
use crate::wire::message::{Head, Message};

pub struct Admitted<'a> {
    pub plan: Plan<'a>,
    pub merge: Merge,
    pub body_size: u64,
    pub decision: &'a Decision,
}

pub enum Plan<'a> {
    /// One copy, on the client's own channel. The body follows frame by frame.
    Stream { address: WireAddress<'a>, header: &'a [u8], watch: Option<Watch> },
    /// The body is held until it is whole, so that no broker gets a part of it and no link waits for a client.
    Buffer(Box<Copies>),
    /// The rules route it nowhere, and its publisher wants no return.
    Discard,
}

/// The copies of a message that is held whole. They lack only the body.
pub struct Copies {
    pub(super) list: SmallVec<[Copy; 1]>,
    /// How their returns are recognized. `None` if they are not mandatory.
    pub(super) precision: Option<Precision>,
    pub(super) has_unchecked_user: bool,
    pub(super) permit: Arc<Permit>,
    /// If the rules route it nowhere: the head of its return.
    pub(super) returned: Option<Head>,
    pub origin: Origin,
}

pub(super) struct Copy {
    pub head: Head,
    pub route: Route,
    pub is_optional: bool,
    pub is_awaited: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// The client's own channel.
    Home,
    Link(UpstreamId),
}

/// Why a publish was not admitted. It is boxed, so that admitting one costs nothing for it.
#[derive(Debug)]
pub enum Stop {
    Pause(Pause),
    Refusal(Box<Refusal>),
    Malformed(Malformed),
}

#[derive(Debug)]
pub enum Pause {
    ForBudget(Arc<Budget>),
    /// An upstream's share of the budget.
    ForShare(Arc<Budget>),
    ForRate(Duration),
}

impl Plan<'_> {
    #[inline(always)]
    pub(super) fn awaited(&self) -> Awaited {
        match self {
            Self::Stream { .. } => Awaited::All(1),
            Self::Buffer(copies) => copies.awaited(),
            Self::Discard => Awaited::All(0),
        }
    }
}

impl Copies {
    fn awaited(&self) -> Awaited {
        let mut awaited = self.list.iter().filter(|copy| copy.is_awaited);
        let count = awaited.clone().count() as u32;
        let are_optional = awaited.all(|copy| copy.is_optional && copy.route != Route::Home);
        if are_optional { Awaited::Any(count) } else { Awaited::All(count) }
    }

    /// For a mandatory publish that the rules route nowhere: its return, and the budget that covers it.
    pub fn take_return(&mut self, body: &Bytes) -> Option<(Message, Arc<Permit>)> {
        Some((Message { head: self.returned.take()?, body: body.clone() }, self.permit.clone()))
    }

    /// Those that the publisher's answer waits for get `id`.
    #[inline]
    pub fn with_body(self, body: Bytes, id: PublishId) -> impl Iterator<Item = (Route, OutboundMessage)> {
        let Self { list, precision, has_unchecked_user, permit, .. } = self;
        let shared = std::iter::repeat_n((body, permit), list.len());
        list.into_iter().zip(shared).map(
            move |(Copy { head, route, is_optional, is_awaited }, (body, permit))| {
                let (message, publish_id) = (Message { head, body }, is_awaited.then_some(id));
                (
                    route,
                    OutboundMessage {
                        message,
                        precision,
                        has_unchecked_user,
                        is_optional,
                        publish_id,
                        permit,
                    },
                )
            },
        )
    }
}

impl Pause {
    /// Ends when the publish is worth offering again.
    pub async fn wait(self) {
        match self {
            Self::ForBudget(budget) | Self::ForShare(budget) => budget.room().await,
            Self::ForRate(wait) => tokio::time::sleep(wait).await,
        }
    }
}

impl Stop {
    #[cold]
    pub(super) fn map_refusal(self: Box<Self>, map: impl FnOnce(Box<Refusal>) -> Box<Self>) -> Box<Self> {
        if let Self::Refusal(refusal) = *self { map(refusal) } else { self }
    }
}

impl From<Pause> for Box<Stop> {
    #[cold]
    fn from(pause: Pause) -> Self {
        Self::new(Stop::Pause(pause))
    }
}

impl From<Refusal> for Box<Stop> {
    #[cold]
    fn from(refusal: Refusal) -> Self {
        Self::new(Stop::Refusal(refusal.into()))
    }
}

impl From<Malformed> for Box<Stop> {
    #[cold]
    fn from(error: Malformed) -> Self {
        Self::new(Stop::Malformed(error))
    }
}
