//! A link's protocol state, without its socket. It outlives a connection, so that it can send again on the next.
//!
//! A channel error costs the confirms of everything in flight on that channel. So each tenant and
//! exchange has a channel of its own, and so have its optional copies.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::connection::Tune;
use bytes::Buf;
use tokio::time::Instant;

use super::batch::Batch;
use super::channel::{ChannelKey, LinkChannel};
use super::pending::{PendingBatches, PendingMessage, Sender};
use crate::backend::{CloseKind, Failure};
use crate::metrics::{Counted, UpstreamMetrics};
use crate::wire::Malformed;
use crate::wire::frame::{self, Frame, Kind};
use crate::wire::method::{Close, Method, MethodId};
use crate::wire::output::Output;

/// How long an unused channel, and then an unused link, stays open.
pub const IDLE: Duration = Duration::from_secs(60);
/// On a link that tenants share, a channel has no more in flight for each [`USUAL_HANDSHAKE`] that the broker is away.
/// With more, RabbitMQ would stop reading the whole connection for one slow queue.
const SHARED_WINDOW: usize = 256;
const USUAL_HANDSHAKE: Duration = Duration::from_millis(20);
/// Once half the channels of a shared link are in use, the rest are for tenants that have fewer than this.
const FEW_CHANNELS: usize = 8;

pub struct LinkChannels {
    state: State,
    /// By channel number, less one.
    channels: Vec<Option<LinkChannel>>,
    /// The indexes of those that take messages.
    by_key: foldhash::HashMap<ChannelKey, usize>,
    /// Messages with no channel yet: there is no connection, or it has no channel to spare.
    unassigned: VecDeque<PendingMessage>,
    /// The channels that have something to write.
    runnable: VecDeque<usize>,
    /// How many of `by_key` each tenant has.
    by_tenant: foldhash::HashMap<Box<[u8]>, usize>,
    newest_period: u64,
    shared_window: usize,
    /// Whether a message that waits may be a suspect.
    has_suspects: bool,
    batches: PendingBatches,
    metrics: Arc<UpstreamMetrics>,
}

/// Each `cause` is for the messages that time out meanwhile.
enum State {
    Disconnected { cause: Option<String> },
    Connected(Tune),
    Blocked { limits: Tune, cause: String, _counted: Counted },
}

/// How the broker ended the connection.
pub enum Ended {
    /// It is shutting down or was told to close. What is unconfirmed can be sent again.
    Gracefully(Close),
    /// It objects to something that was sent.
    Objecting(Close),
}

pub struct Broken {
    /// Whether messages were in flight, and none of them is blamed yet.
    pub is_first_loss: bool,
    /// Those that must leave the link, and their batches.
    pub tenants: BTreeSet<String>,
    pub batches: Vec<Batch>,
}

impl From<Malformed> for Ended {
    fn from(error: Malformed) -> Self {
        Self::Objecting(error.into())
    }
}

impl State {
    fn limits(&self) -> Option<&Tune> {
        match self {
            Self::Disconnected { .. } => None,
            Self::Connected(limits) | Self::Blocked { limits, .. } => Some(limits),
        }
    }

    fn cause(&self) -> Option<&str> {
        match self {
            Self::Disconnected { cause } => cause.as_deref(),
            Self::Connected(_) => None,
            Self::Blocked { cause, .. } => Some(cause),
        }
    }

    fn enter(&mut self, next: Self) {
        let to = match next {
            Self::Disconnected { .. } => "Disconnected",
            Self::Connected(_) => "Connected",
            Self::Blocked { .. } => "Blocked",
        };
        tracing::debug!(to, cause = next.cause(), "link");
        *self = next;
    }
}

impl LinkChannels {
    pub fn new(metrics: Arc<UpstreamMetrics>) -> Self {
        Self {
            state: State::Disconnected { cause: None },
            channels: Vec::new(),
            by_key: foldhash::HashMap::default(),
            unassigned: VecDeque::new(),
            runnable: VecDeque::new(),
            by_tenant: foldhash::HashMap::default(),
            newest_period: 0,
            shared_window: SHARED_WINDOW,
            has_suspects: false,
            batches: PendingBatches::new(metrics.clone()),
            metrics,
        }
    }

    pub fn has_unsettled(&self) -> bool {
        self.batches.has_unsettled()
    }

    pub fn has_unsent(&self) -> bool {
        !self.unassigned.is_empty() || self.channels.iter().flatten().any(|it| !it.waiting.is_empty())
    }

    pub fn accept(&mut self, batch: Batch, now: Instant) {
        self.unassigned.extend(self.batches.accept(batch, now));
    }

    /// Call after anything that may have settled a message.
    pub fn send_confirms(&mut self, now: Instant) {
        self.batches.send_confirms(now);
    }

    pub fn connected(&mut self, limits: Tune, handshake: Duration) {
        self.shared_window =
            SHARED_WINDOW * (handshake.div_duration_f32(USUAL_HANDSHAKE) as usize).clamp(1, 64);
        debug_assert!(self.channels.is_empty(), "a channel has outlived its connection");
        self.state.enter(State::Connected(limits));
    }

    /// What was unconfirmed goes back in the queue, ahead of what came later. There is no `cause` if keyway closed it.
    pub fn disconnected(&mut self, cause: Option<String>) {
        let mut queue = VecDeque::new();
        for mut channel in self.channels.drain(..).flatten() {
            queue.extend(channel.broker.take_unsettled().map(PendingMessage::for_resending));
            queue.append(&mut channel.waiting);
        }
        queue.append(&mut self.unassigned);
        self.unassigned = queue;
        self.by_key.clear();
        self.by_tenant.clear();
        self.runnable.clear();
        self.state.enter(State::Disconnected { cause });
    }

    /// In place of [`LinkChannels::disconnected`], when a message in flight may be why the connection was lost.
    ///
    /// A message that was in flight alone fails.
    pub fn broken(&mut self, cause: String, is_objection: bool, now: Instant) -> Broken {
        let (mut sent, mut tenants) = (Vec::new(), BTreeSet::new());
        self.channels.iter_mut().flatten().for_each(|channel| sent.extend(channel.broker.take_unsettled()));
        // A socket can be lost for many reasons, but hardly twice over the same messages.
        let is_blamed = is_objection || sent.iter().any(|pending| pending.outbound.was_sent);
        let is_alone = sent.len() == 1 && (is_objection || sent[0].is_suspect);
        let is_first_loss = !is_blamed && !sent.is_empty();
        self.disconnected(Some(cause.clone()));
        for mut pending in sent.into_iter().rev() {
            let sender = self.batches.sender_of(&pending);
            tenants.extend((is_blamed && sender.is_shared).then(|| sender.tenant.to_owned()));
            pending.is_suspect |= is_blamed && !sender.is_shared;
            self.has_suspects |= pending.is_suspect;
            match is_alone {
                true => self.batches.fail(pending, Failure::Unknown(cause.clone())),
                false => self.unassigned.push_front(pending.for_resending()),
            }
        }
        let is_leaving =
            |pending: &mut PendingMessage| tenants.contains(self.batches.sender_of(pending).tenant);
        let mut staying = Vec::from(std::mem::take(&mut self.unassigned));
        let leaving = staying.extract_if(.., is_leaving).collect();
        self.unassigned = staying.into();
        Broken { is_first_loss, batches: self.batches.take_back(leaving, now), tenants }
    }

    pub fn fail_unsent(&mut self, failure: &Failure) {
        let assigned = self.channels.iter_mut().flatten().flat_map(|channel| channel.waiting.drain(..));
        assigned
            .chain(self.unassigned.drain(..))
            .for_each(|pending| self.batches.fail(pending, failure.clone()));
    }

    /// Fails what is past its deadline. `hold` is why [`LinkChannels::write`] is not being called, if it is not.
    pub fn expire(&mut self, now: Instant, hold: Option<&str>) {
        let cause = self.state.cause().or(hold).unwrap_or(if self.state.limits().is_some() {
            "it is not keeping up"
        } else {
            "it is being dialed"
        });
        let expire_unsent = |queue: &mut VecDeque<PendingMessage>, batches: &mut PendingBatches| {
            for pending in std::mem::take(queue) {
                if pending.deadline > now {
                    queue.push_back(pending);
                } else {
                    batches
                        .fail(pending, Failure::Unavailable(format!("the broker is unavailable: {cause}")));
                }
            }
        };
        expire_unsent(&mut self.unassigned, &mut self.batches);
        for (index, channel) in self.channels.iter_mut().enumerate() {
            let Some(channel) = channel else { continue };
            expire_unsent(&mut channel.waiting, &mut self.batches);
            while let Some(pending) = channel.broker.give_up_oldest_if(|pending| pending.deadline <= now) {
                let failure = Failure::Unknown("the broker did not confirm the message in time".into());
                self.batches.fail(pending, failure);
            }
            list_if_ready(channel, index, &mut self.runnable);
        }
    }

    pub fn fence_isolated(&mut self, out: &mut Vec<u8>) {
        self.channels.iter_mut().flatten().for_each(|channel| channel.fence_if_isolating(out));
    }

    /// Closes the idle channels that have long been so or whose period is over, or all of them when channels are short.
    pub fn close_idle(&mut self, now: Instant, out: &mut Vec<u8>) {
        let channel_max = self.state.limits().map_or(0, |limits| limits.channel_max);
        let are_short = !self.unassigned.is_empty() && self.by_key.len() >= usize::from(channel_max) / 2;
        for channel in self.channels.iter_mut().flatten().filter(|channel| channel.is_idle()) {
            channel.broker.shrink_to_fit();
            if are_short || channel.key.period < self.newest_period || now - channel.last_used > IDLE {
                channel.broker.close("unused", out);
                forget(&channel.key, &mut self.by_key, &mut self.by_tenant);
            }
        }
    }

    /// Appends what can be sent, until `out` has grown by about `room` bytes.
    pub fn write(&mut self, now: Instant, out: &mut Output, room: usize) {
        let State::Connected(Tune { channel_max, frame_max, .. }) = self.state else { return };
        for _ in 0..self.unassigned.len() {
            let Some(pending) = self.unassigned.pop_front() else { break };
            self.assign(pending, channel_max, now, out);
        }
        if self.has_suspects && self.send_suspect(frame_max as usize, out) {
            return;
        }
        let full = out.remaining() + room;
        while out.remaining() < full
            && let Some(index) = self.runnable.pop_front()
        {
            let Some(channel) = &mut self.channels[index] else { continue };
            while out.remaining() < full && channel.can_send() {
                channel.send_next(frame_max as usize, &mut self.batches, out);
            }
            channel.is_listed = false;
            list_if_ready(channel, index, &mut self.runnable);
        }
    }

    /// Sends the next one, once nothing else is in flight. False if none is left.
    #[cold]
    fn send_suspect(&mut self, frame_max: usize, out: &mut Output) -> bool {
        if self.channels.iter().flatten().any(|channel| !channel.broker.in_flight().is_empty()) {
            return true;
        }
        let is_next = |channel: &&mut LinkChannel| channel.waiting.front().is_some_and(|it| it.is_suspect);
        let Some(channel) = self.channels.iter_mut().flatten().find(is_next) else {
            self.has_suspects = self.unassigned.iter().any(|pending| pending.is_suspect);
            return false;
        };
        if channel.can_send() {
            channel.send_next(frame_max, &mut self.batches, out);
        }
        true
    }

    fn assign(&mut self, pending: PendingMessage, channel_max: u16, now: Instant, out: &mut Vec<u8>) {
        let exchange = pending.outbound.message.head.address().parts().exchange;
        let Sender { tenant, period, is_shared } = self.batches.sender_of(&pending);
        let key = ChannelKey::new(tenant, exchange, pending.outbound.is_optional, period);
        self.newest_period = self.newest_period.max(period);
        let known = self.by_key.get(&key).copied();
        let has_too_many = || {
            let count = self.by_tenant.get(tenant.as_bytes());
            is_shared && self.by_key.len() >= usize::from(channel_max) / 2 && count >= Some(&FEW_CHANNELS)
        };
        let free = || self.channels.iter().position(Option::is_none).unwrap_or(self.channels.len());
        let Some(index) =
            known.or_else(|| (!has_too_many()).then(free)).filter(|&index| index < channel_max.into())
        else {
            return self.unassigned.push_back(pending);
        };
        self.channels.resize_with(self.channels.len().max(index + 1), || None);
        let channel = self.channels[index].get_or_insert_with(|| {
            let number = index as u16 + 1;
            tracing::debug!(
                channel = number,
                tenant,
                exchange = crate::key::text(exchange),
                "link channel opens"
            );
            self.by_key.insert(key.clone(), index);
            *self.by_tenant.entry(key.tenant().into()).or_default() += 1;
            LinkChannel::open(key, number, now, out)
        });
        (channel.last_used, channel.window) = (now, if is_shared { self.shared_window } else { usize::MAX });
        channel.waiting.push_back(pending);
        list_if_ready(channel, index, &mut self.runnable);
    }

    /// Handles every whole frame in `input`, and returns how many bytes that was.
    pub fn read(&mut self, input: &[u8], out: &mut Vec<u8>) -> Result<usize, Ended> {
        let mut used = 0;
        while let Some(frame) = Frame::split(&input[used..], frame::MAX_BROKER_PAYLOAD)
            .map_err(|error| Ended::Objecting(error.into()))?
        {
            used += frame.bytes.len();
            match (frame.kind, frame.channel) {
                (Kind::Method, 0) => self.handle_connection_method(Method::parse(frame.payload())?, out)?,
                (Kind::Heartbeat, _) | (_, 0) => {}
                (_, number) => self.handle_channel_frame(usize::from(number) - 1, frame, out)?,
            }
        }
        Ok(used)
    }

    fn handle_connection_method(&mut self, method: Method<'_>, out: &mut Vec<u8>) -> Result<(), Ended> {
        let Some(limits) = self.state.limits().cloned() else { return Ok(()) };
        match method.id {
            MethodId::BLOCKED => {
                let reason = method.leading_name()?;
                let cause = format!("blocked ({})", crate::key::text(reason));
                self.state.enter(State::Blocked { limits, cause, _counted: self.metrics.block(reason) });
            }
            MethodId::UNBLOCKED => self.state.enter(State::Connected(limits)),
            MethodId::CONNECTION_CLOSE => {
                Close::put_ok(out, 0);
                let close = Close::parse(method.arguments)?;
                return Err(match CloseKind::of(&close) {
                    CloseKind::Forced => Ended::Gracefully(close),
                    _ => Ended::Objecting(close),
                });
            }
            _ => {}
        }
        Ok(())
    }

    fn handle_channel_frame(
        &mut self,
        index: usize,
        frame: Frame<'_>,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        let Some(Some(channel)) = self.channels.get_mut(index) else { return Ok(()) };
        channel.handle_frame(frame, &mut self.batches, &self.metrics, out)?;
        if !channel.broker.is_closed() {
            list_if_ready(channel, index, &mut self.runnable);
            return Ok(());
        }
        channel.waiting.append(&mut self.unassigned);
        self.unassigned = std::mem::take(&mut channel.waiting);
        // After an idle close, the key may have a new channel already.
        if self.by_key.get(&channel.key) == Some(&index) {
            forget(&channel.key, &mut self.by_key, &mut self.by_tenant);
        }
        self.channels[index] = None;
        Ok(())
    }
}

fn forget(
    key: &ChannelKey,
    by_key: &mut foldhash::HashMap<ChannelKey, usize>,
    by_tenant: &mut foldhash::HashMap<Box<[u8]>, usize>,
) {
    by_key.remove(key);
    if by_tenant.get_mut(key.tenant()).is_some_and(|count| (*count -= 1, *count == 0).1) {
        by_tenant.remove(key.tenant());
    }
}

#[inline]
fn list_if_ready(channel: &mut LinkChannel, index: usize, runnable: &mut VecDeque<usize>) {
    if !channel.is_listed && channel.can_send() {
        channel.is_listed = true;
        runnable.push_back(index);
    }
}
