//! One channel of a link: the messages that wait for it, and which of them must travel alone.
//!
//! A channel error costs the confirms of everything in flight. So a message that the broker may well refuse
//! is sent alone. Its confirm shows that the broker took it, and if that is slow, so does a fence's answer.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::batch::OutboundMessage;
use super::pending::{PendingBatches, PendingMessage};
use crate::backend::channel::{BrokerChannel, Event, Origin};
use crate::backend::{BrokerError, CloseKind, Failure};
use crate::metrics::UpstreamMetrics;
use crate::policy::Refusal;
use crate::wire::Malformed;
use crate::wire::content::ContentHeader;
use crate::wire::frame::{self, Frame, Kind};
use crate::wire::message::Message;
use crate::wire::method::{Close, Method, MethodId};
use crate::wire::output::Output;

/// The least that a version of RabbitMQ allows by default.
const USUAL_LARGEST_BODY: usize = 16 << 20;

/// Messages share a channel only if they agree in all of this.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ChannelKey {
    /// The tenant's name, a NUL, the exchange, and whether the copies are optional.
    names: SmallVec<[u8; 48]>,
    pub period: u64,
}

pub struct LinkChannel {
    pub key: ChannelKey,
    /// A fence carries the tag of the message that travels alone before it, or 0.
    pub broker: BrokerChannel<PendingMessage, u64>,
    pub waiting: VecDeque<PendingMessage>,
    state: State,
    /// `None` until the broker has taken a message here, and so shown that the exchange can be used.
    accepted: Option<Demands>,
    pub last_used: Instant,
    /// How many messages may be in flight.
    pub window: usize,
    /// Whether it is in the queue of channels that have something to write.
    pub is_listed: bool,
}

#[derive(Debug, PartialEq, Eq)]
enum State {
    Opening,
    Ready,
    /// A message with these demands is in flight alone.
    Isolating(Demands),
}

/// What a message asks of the broker, beyond the use of its exchange.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Demands {
    body_size: usize,
    users: Users,
}

/// In `user_id`. The broker takes a login's own name, or any from an impersonator.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Users {
    None,
    /// The hash of its name.
    One(u64),
    Any,
}

impl ChannelKey {
    #[inline]
    pub fn new(tenant: &str, exchange: &[u8], is_optional: bool, period: u64) -> Self {
        let mut names = SmallVec::from_slice(tenant.as_bytes());
        names.push(0);
        names.extend_from_slice(exchange);
        names.push(is_optional.into());
        Self { names, period }
    }

    pub fn tenant(&self) -> &[u8] {
        self.names.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

impl Users {
    fn with_user_of(self, message: &Message) -> Self {
        let user = ContentHeader::parse(message.head.header()).ok().and_then(|header| header.user_id);
        let one = Self::One(FixedState::default().hash_one(user));
        if self == Self::None || self == one { one } else { Self::Any }
    }
}

impl LinkChannel {
    pub fn open(key: ChannelKey, number: u16, now: Instant, out: &mut Vec<u8>) -> Self {
        let mut broker = BrokerChannel::open(number, out);
        broker.select(Method { id: MethodId::CONFIRM_SELECT, arguments: &[0] }, out);
        let (waiting, state) = (VecDeque::new(), State::Opening);
        Self {
            key,
            broker,
            waiting,
            state,
            accepted: None,
            last_used: now,
            window: usize::MAX,
            is_listed: false,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.is_ready() && self.waiting.is_empty() && self.broker.in_flight().is_empty()
    }

    #[inline]
    fn is_ready(&self) -> bool {
        self.state == State::Ready && self.broker.is_open()
    }

    fn enter(&mut self, state: State) {
        let to = if state == State::Ready { "Ready" } else { "Isolating" };
        tracing::debug!(channel = self.broker.number(), to, "link channel");
        self.state = state;
    }

    /// What the broker will have accepted once it takes `next`, if that is more than it has so far.
    #[inline]
    fn new_demands(&self, next: &OutboundMessage) -> Option<Demands> {
        let known = self.accepted.unwrap_or(Demands { body_size: USUAL_LARGEST_BODY, users: Users::None });
        let body_size = known.body_size.max(next.message.body.len());
        let users =
            if next.has_unchecked_user { known.users.with_user_of(&next.message) } else { known.users };
        Some(Demands { body_size, users }).filter(|demands| Some(*demands) != self.accepted)
    }

    #[inline]
    pub fn can_send(&self) -> bool {
        let can_go = |next: &PendingMessage| {
            self.broker.in_flight().is_empty() || self.new_demands(&next.outbound).is_none()
        };
        self.is_ready()
            && self.broker.in_flight().len() < self.window
            && self.waiting.front().is_some_and(can_go)
    }

    pub fn send_next(&mut self, frame_max: usize, batches: &mut PendingBatches, out: &mut Output) {
        debug_assert!(self.can_send(), "a message is sent out of turn");
        let Some(pending) = self.waiting.pop_front() else { return };
        let (size, limit) = (pending.outbound.message.head.header().len(), frame_max - frame::OVERHEAD);
        if size > limit {
            return batches.fail(pending, Failure::Unsendable(Refusal::HeaderTooLarge { size, limit }));
        }
        if pending.outbound.was_sent {
            batches.metrics.resends.inc();
        }
        let (demands, watch) =
            (self.new_demands(&pending.outbound), pending.outbound.watch(Origin::UNCHANGED));
        self.broker.publish(&pending.outbound.message, watch, frame_max, out).track(|| pending);
        if let Some(demands) = demands {
            self.enter(State::Isolating(demands));
        }
    }

    /// At each tick. A slow queue's confirm must not hold up the messages behind one that travels alone.
    pub fn fence_if_isolating(&mut self, out: &mut Vec<u8>) {
        if matches!(self.state, State::Isolating(_))
            && self.broker.is_open()
            && self.broker.in_flight().open_fences() == 0
        {
            self.broker.fence(self.broker.in_flight().last_tag(), out);
        }
    }

    /// Once the channel is closed, what is still in `waiting` is to be tried on a new one.
    pub fn handle_frame(
        &mut self,
        frame: Frame<'_>,
        batches: &mut PendingBatches,
        metrics: &UpstreamMetrics,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        if frame.kind != Kind::Method {
            return self.broker.handle_content(frame, batches, metrics).map(drop);
        }
        let method = Method::parse(frame.payload())?;
        match (self.broker.handle_method(method, batches, metrics, out)?, &self.state) {
            (Event::Other, State::Opening) if method.id == MethodId::CONFIRM_SELECT_OK => {
                self.enter(State::Ready)
            }
            (Event::FenceAnswered(tag), &State::Isolating(demands))
                if tag == self.broker.in_flight().last_tag() =>
            {
                self.accept(demands)
            }
            (Event::Handled, &State::Isolating(demands))
                if method.is_confirm() && self.broker.in_flight().is_empty() =>
            {
                self.accept(demands)
            }
            (Event::Failed(close), _) => self.handle_error(*close, batches),
            _ => {}
        }
        Ok(())
    }

    fn accept(&mut self, demands: Demands) {
        self.accepted = Some(demands);
        self.enter(State::Ready);
    }

    fn handle_error(&mut self, close: Close, batches: &mut PendingBatches) {
        let is_culprit_known = self.broker.in_flight().len() == 1 && close.cause == MethodId::PUBLISH;
        let error = BrokerError::from(close);
        let unknown = Failure::Unknown(format!(
            "the broker closed the channel with {}, before it confirmed",
            error.code
        ));
        let refuses_all = self.state == State::Opening
            || matches!(error.kind, CloseKind::NotFound | CloseKind::ExchangeRefused);
        let refused = Failure::Refused(error);
        let failure = if is_culprit_known { &refused } else { &unknown };
        self.broker.take_unsettled().for_each(|pending| batches.fail(pending, failure.clone()));
        if refuses_all {
            self.waiting.drain(..).for_each(|pending| batches.fail(pending, refused.clone()));
        }
    }
}
