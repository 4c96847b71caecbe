//! One channel of a link: the parcels that wait for it, and those that await the broker's confirm.
//!
//! A channel error costs the confirms of everything in flight. So a parcel that the broker may well refuse
//! goes on *trial*: alone, with a fence behind it. The fence's answer shows that the broker took it.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use smallvec::SmallVec;
use tokio::time::Instant;

use crate::backend::receipts::{Pending, Receipts, WasReturned};
use crate::backend::{Failure, Fingerprint, InFlight, Origin, OutboundMessage, Precision, Returned};
use crate::policy::Refusal;
use crate::wire::Malformed;
use crate::wire::content::ContentHeader;
use crate::wire::frame::{self, Frame};
use crate::wire::message::{Assembly, Message};
use crate::wire::method::{self, Close, Code, MethodId};

/// The least that a version of RabbitMQ allows by default.
const USUAL_LARGEST_BODY: usize = 16 << 20;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct LaneKey {
    /// The tenant's name, a NUL, the exchange, and whether the copies are optional.
    names: SmallVec<[u8; 48]>,
    pub period: u64,
}

pub struct Lane {
    pub key: LaneKey,
    pub stage: Stage,
    pub waiting: VecDeque<Pending>,
    pub sent: InFlight<Pending>,
    pub returning: Option<Assembly>,
    /// `None` until the broker has taken a message here, and so shown that the exchange can be used.
    accepted: Option<Demands>,
    pub last_used: Instant,
    /// Whether it is in line to write.
    pub is_listed: bool,
}

#[derive(PartialEq, Eq)]
pub enum Stage {
    Opening,
    Ready,
    Trial(Demands),
    Closing,
}

/// What a message asks of the broker, beyond the use of its exchange.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Demands {
    body_size: usize,
    users: Users,
}

/// In `user_id`. The broker takes a login's own name, or any from an impersonator.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Users {
    None,
    /// The hash of its name.
    One(u64),
    Any,
}

impl LaneKey {
    #[inline]
    pub fn new(tenant: &str, exchange: &[u8], is_optional: bool, period: u64) -> Self {
        let mut names = SmallVec::from_slice(tenant.as_bytes());
        names.push(0);
        names.extend_from_slice(exchange);
        names.push(is_optional.into());
        Self { names, period }
    }
}

impl Users {
    fn and_that_of(self, message: &Message) -> Self {
        let user = ContentHeader::parse(message.head.header()).ok().and_then(|header| header.user_id);
        let one = Self::One(FixedState::default().hash_one(user));
        if self == Self::None || self == one { one } else { Self::Any }
    }
}

impl Lane {
    pub fn open(key: LaneKey, channel: u16, now: Instant, out: &mut Vec<u8>) -> Self {
        method::put(out, channel, MethodId::CHANNEL_OPEN, &[0]);
        method::put(out, channel, MethodId::CONFIRM_SELECT, &[0]);
        Self {
            key,
            stage: Stage::Opening,
            waiting: VecDeque::new(),
            sent: InFlight::default(),
            returning: None,
            accepted: None,
            last_used: now,
            is_listed: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.sent.is_empty()
    }

    pub fn take_sent(&mut self) -> impl Iterator<Item = Pending> {
        std::iter::from_fn(|| self.sent.take_through(u64::MAX))
    }

    /// What the lane will have shown once the broker takes `parcel`, if that is more than it has so far.
    #[inline]
    fn new_demands(&self, parcel: &OutboundMessage) -> Option<Demands> {
        let known = self.accepted.unwrap_or(Demands { body_size: USUAL_LARGEST_BODY, users: Users::None });
        let body_size = known.body_size.max(parcel.message.body.len());
        let users =
            if parcel.has_unchecked_user { known.users.and_that_of(&parcel.message) } else { known.users };
        Some(Demands { body_size, users }).filter(|demands| Some(*demands) != self.accepted)
    }

    #[inline]
    pub fn can_send(&self) -> bool {
        let can_go = |next: &Pending| self.sent.is_empty() || self.new_demands(&next.parcel).is_none();
        self.stage == Stage::Ready && self.waiting.front().is_some_and(can_go)
    }

    /// Call only if [`Lane::can_send`].
    pub fn send_next(&mut self, channel: u16, frame_max: usize, receipts: &mut Receipts, out: &mut Vec<u8>) {
        let Some(pending) = self.waiting.pop_front() else { return };
        let OutboundMessage { message, on_return, .. } = &*pending.parcel;
        let (size, limit) = (message.head.header().len(), frame_max - frame::OVERHEAD);
        if size > limit {
            let refusal = Close::new(Code::PRECONDITION_FAILED, Refusal::HeaderTooLarge { size, limit });
            return receipts.fail(pending, Failure::Refused(refusal));
        }
        if pending.was_sent {
            receipts.metrics.resends.inc();
        }
        let fingerprint = on_return.map(|precision| Fingerprint::of_message(message, precision));
        fingerprint.into_iter().for_each(|it| self.sent.separate(it, Origin::UNCHANGED, out, channel));
        message.put_publish(out, channel, fingerprint.is_some(), frame_max);
        let trial = self.new_demands(&pending.parcel);
        self.sent.push(fingerprint, pending);
        if let Some(demands) = trial {
            self.sent.fence((), out, channel);
            self.stage = Stage::Trial(demands);
        }
    }

    pub fn handle_fence_answer(&mut self) {
        self.sent.pass_fence();
        if let (Stage::Trial(demands), 0) = (&self.stage, self.sent.open_fences()) {
            (self.accepted, self.stage) = (Some(*demands), Stage::Ready);
        }
    }

    pub fn handle_return_content(&mut self, frame: Frame<'_>) -> Result<(), Malformed> {
        let mut assembly = self.returning.take().ok_or(Malformed("content without a return"))?;
        if !assembly.push(frame)? {
            self.returning = Some(assembly);
            return Ok(());
        }
        match self.sent.returned(&assembly.finish(), |_| {}) {
            Returned::For { delivery, .. } => delivery.was_returned = WasReturned::Yes,
            Returned::Forgotten | Returned::Unclear(Precision::Address) => {}
            Returned::Unclear(_) => self.sent.candidates(|it| it.was_returned = WasReturned::Perhaps),
        }
        Ok(())
    }

    /// The broker closed the channel. What stays in `waiting` is to be tried on a new one.
    pub fn settle_closed(&mut self, close: &Close, receipts: &mut Receipts) {
        let refused = Failure::Refused(close.clone());
        let failure = if self.sent.len() == 1 && close.cause == MethodId::PUBLISH {
            refused.clone()
        } else {
            Failure::Unknown(format!(
                "the broker closed the channel with {}, before it confirmed",
                close.code
            ))
        };
        self.take_sent().for_each(|pending| receipts.fail(pending, failure.clone()));
        // Only its text tells a refused exchange from a refused key.
        let bars_exchange = close.is(Code::NOT_FOUND)
            || ["cannot publish to internal exchange", "access to exchange"]
                .iter()
                .any(|it| close.text.contains(it));
        if self.stage == Stage::Opening || bars_exchange {
            self.waiting.drain(..).for_each(|pending| receipts.fail(pending, refused.clone()));
        }
    }
}
