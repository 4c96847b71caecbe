//! A link's protocol state, without its socket.
//!
//! A channel error costs the confirms of everything in flight on that channel. So each tenant and
//! exchange has a channel, a *lane*, of its own, and so have its optional copies.

mod lane;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::connection::Tune;
use tokio::time::Instant;

use super::receipts::{Pending, Receipts, WasReturned};
use super::{Batch, Failure, Permit};
use crate::metrics::{Counted, UpstreamMetrics};
use crate::wire::Malformed;
use crate::wire::frame::{self, Frame, Kind};
use crate::wire::message::Assembly;
use crate::wire::method::{self, Ack, Close, Code, Method, MethodId};
use lane::{Lane, LaneKey, Stage};

/// How long an unused lane, and then an unused link, stays open.
pub const IDLE: Duration = Duration::from_secs(60);

pub struct Lanes {
    /// By channel number, less one.
    lanes: Vec<Option<Lane>>,
    numbers: foldhash::HashMap<LaneKey, usize>,
    /// OutboundMessages with no lane yet: there is no connection, or it has no channel to spare.
    unassigned: VecDeque<Pending>,
    /// The lanes that have something to write.
    runnable: VecDeque<usize>,
    connection: Option<Tune>,
    /// Why nothing can be sent, for the parcels that time out meanwhile.
    obstacle: Option<String>,
    blocked: Option<Counted>,
    has_new_parcels: bool,
    newest_period: u64,
    receipts: Receipts,
}

/// How the broker ended the connection.
pub enum Ended {
    /// It is shutting down or was told to close. What is unconfirmed can be sent again.
    Gracefully(Close),
    /// It objects to something that was sent, which must not be sent again.
    Objecting(Close),
}

impl From<Malformed> for Ended {
    fn from(error: Malformed) -> Self {
        Self::Objecting(error.into())
    }
}

impl Lanes {
    pub fn new(metrics: Arc<UpstreamMetrics>) -> Self {
        Self {
            lanes: Vec::new(),
            numbers: foldhash::HashMap::default(),
            unassigned: VecDeque::new(),
            runnable: VecDeque::new(),
            connection: None,
            obstacle: None,
            blocked: None,
            has_new_parcels: false,
            newest_period: 0,
            receipts: Receipts::new(metrics),
        }
    }

    pub fn has_parcels(&self) -> bool {
        self.receipts.has_unsettled()
    }

    pub fn has_unsent(&self) -> bool {
        !self.unassigned.is_empty() || self.lanes.iter().flatten().any(|lane| !lane.waiting.is_empty())
    }

    /// Whether parcels have come since the last call.
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_new_parcels)
    }

    pub fn accept(&mut self, batch: Batch, share: Permit, now: Instant) {
        self.has_new_parcels = true;
        self.unassigned.extend(self.receipts.accept(batch, share, now));
    }

    /// Call after anything that may have settled a parcel.
    pub fn send_answers(&mut self, now: Instant) {
        self.receipts.send(now);
    }

    pub fn connected(&mut self, limits: Tune) {
        (self.connection, self.obstacle) = (Some(limits), None);
    }

    /// What was unconfirmed goes back in line, ahead of what came later.
    pub fn disconnected(&mut self, cause: String) {
        let mut line = VecDeque::new();
        for mut lane in self.lanes.drain(..).flatten() {
            for mut pending in lane.take_sent() {
                (pending.was_sent, pending.was_returned) = (true, WasReturned::No);
                line.push_back(pending);
            }
            line.append(&mut lane.waiting);
        }
        line.append(&mut self.unassigned);
        self.blocked = None;
        self.numbers.clear();
        self.runnable.clear();
        (self.unassigned, self.connection, self.obstacle) = (line, None, Some(cause));
    }

    pub fn fail_sent(&mut self, cause: &Close) {
        for pending in self.lanes.iter_mut().flatten().flat_map(Lane::take_sent) {
            self.receipts
                .fail(pending, Failure::Unknown(format!("the broker closed the connection: {cause}")));
        }
    }

    pub fn fail_unsent(&mut self, failure: &Failure) {
        let assigned = self.lanes.iter_mut().flatten().flat_map(|lane| lane.waiting.drain(..));
        assigned
            .chain(self.unassigned.drain(..))
            .for_each(|pending| self.receipts.fail(pending, failure.clone()));
    }

    /// `hindrance` is why the owner has not called [`Lanes::write`], if it has a reason.
    pub fn expire(&mut self, now: Instant, hindrance: Option<&str>) {
        let obstacle = self.obstacle.as_deref().or(hindrance).unwrap_or("it is not keeping up");
        let expire_line = |line: &mut VecDeque<Pending>, receipts: &mut Receipts| {
            for pending in std::mem::take(line) {
                if pending.deadline > now {
                    line.push_back(pending);
                } else {
                    receipts.fail(
                        pending,
                        Failure::Unavailable(format!("the broker is unavailable: {obstacle}")),
                    );
                }
            }
        };
        expire_line(&mut self.unassigned, &mut self.receipts);
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let Some(lane) = lane else { continue };
            expire_line(&mut lane.waiting, &mut self.receipts);
            while lane.sent.oldest().is_some_and(|pending| pending.deadline <= now)
                && let Some(pending) = lane.sent.give_up_oldest()
            {
                self.receipts
                    .fail(pending, Failure::Unknown("the broker did not confirm the message in time".into()));
            }
            list_if_ready(lane, index, &mut self.runnable);
        }
    }

    /// Closes the unused lanes that have long been so or whose period is over, or every unused one when channels are short.
    pub fn close_idle(&mut self, now: Instant, out: &mut Vec<u8>) {
        let channel_max = self.connection.as_ref().map_or(0, |limits| limits.channel_max);
        let are_short = !self.unassigned.is_empty() && self.numbers.len() >= channel_max.into();
        for (index, lane) in
            self.lanes.iter_mut().enumerate().filter_map(|(index, lane)| Some((index, lane.as_mut()?)))
        {
            let is_unwanted =
                are_short || lane.key.period < self.newest_period || now - lane.last_used > IDLE;
            if lane.stage == Stage::Ready && lane.is_empty() && is_unwanted {
                Close::new(Code::SUCCESS, "unused").put(out, channel_of(index));
                lane.stage = Stage::Closing;
                self.numbers.remove(&lane.key);
            }
        }
    }

    /// Appends what can be sent, until `out` has grown by about `room` bytes.
    pub fn write(&mut self, now: Instant, out: &mut Vec<u8>, room: usize) {
        let Some(Tune { channel_max, frame_max, .. }) = self.connection else { return };
        if self.obstacle.is_some() {
            return;
        }
        for _ in 0..self.unassigned.len() {
            let Some(pending) = self.unassigned.pop_front() else { break };
            self.assign(pending, channel_max, now, out);
        }
        let full = out.len() + room;
        while out.len() < full
            && let Some(index) = self.runnable.pop_front()
        {
            let Some(lane) = &mut self.lanes[index] else { continue };
            while out.len() < full && lane.can_send() {
                lane.send_next(channel_of(index), frame_max as usize, &mut self.receipts, out);
            }
            lane.is_listed = false;
            list_if_ready(lane, index, &mut self.runnable);
        }
    }

    fn assign(&mut self, pending: Pending, channel_max: u16, now: Instant, out: &mut Vec<u8>) {
        let exchange = pending.parcel.message.head.address().parts().exchange;
        let (tenant, period) = self.receipts.tenant_and_period(&pending);
        let key = LaneKey::new(tenant, exchange, pending.parcel.is_optional, period);
        self.newest_period = self.newest_period.max(period);
        let known = self.numbers.get(&key).copied();
        let index = known.or_else(|| self.lanes.iter().position(Option::is_none)).unwrap_or(self.lanes.len());
        if index >= channel_max.into() {
            return self.unassigned.push_back(pending);
        }
        self.lanes.resize_with(self.lanes.len().max(index + 1), || None);
        let lane = self.lanes[index].get_or_insert_with(|| {
            self.numbers.insert(key.clone(), index);
            Lane::open(key, channel_of(index), now, out)
        });
        lane.last_used = now;
        lane.waiting.push_back(pending);
        list_if_ready(lane, index, &mut self.runnable);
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
                (_, channel) => self.handle_lane_frame(usize::from(channel) - 1, frame, out)?,
            }
        }
        Ok(used)
    }

    fn handle_connection_method(&mut self, method: Method<'_>, out: &mut Vec<u8>) -> Result<(), Ended> {
        match method.id {
            MethodId::BLOCKED => {
                self.blocked = Some(self.receipts.metrics.block(method.leading_name()?));
                self.obstacle = Some(format!("blocked ({})", crate::key::text(method.leading_name()?)))
            }
            MethodId::UNBLOCKED => (self.obstacle, self.blocked) = (None, None),
            MethodId::CONNECTION_CLOSE => {
                Close::put_ok(out, 0);
                let close = Close::parse(method.arguments)?;
                return Err(if close.is(Code::CONNECTION_FORCED) {
                    Ended::Gracefully(close)
                } else {
                    Ended::Objecting(close)
                });
            }
            _ => {}
        }
        Ok(())
    }

    fn handle_lane_frame(
        &mut self,
        index: usize,
        frame: Frame<'_>,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        let Some(Some(lane)) = self.lanes.get_mut(index) else { return Ok(()) };
        if frame.kind != Kind::Method {
            return lane.handle_return_content(frame);
        }
        let method = Method::parse(frame.payload())?;
        match method.id {
            MethodId::ACK | MethodId::NACK => {
                let confirm = Ack::parse(method)?;
                while let Some(pending) = lane.sent.take_confirmed(confirm) {
                    self.receipts.confirm(pending, confirm.positive);
                }
            }
            MethodId::RETURN => {
                lane.returning = Some(Assembly::new(method::returned_address(method.arguments)?))
            }
            MethodId::FLOW_OK => lane.handle_fence_answer(),
            MethodId::CONFIRM_SELECT_OK if lane.stage == Stage::Opening => lane.stage = Stage::Ready,
            MethodId::CHANNEL_CLOSE_OK if lane.stage == Stage::Closing => self.lanes[index] = None,
            MethodId::CHANNEL_CLOSE => {
                Close::put_ok(out, frame.channel);
                if lane.stage != Stage::Closing {
                    lane.settle_closed(&Close::parse(method.arguments)?, &mut self.receipts);
                    lane.waiting.append(&mut self.unassigned);
                    self.unassigned = std::mem::take(&mut lane.waiting);
                    self.numbers.remove(&lane.key);
                    self.lanes[index] = None;
                }
            }
            _ => {}
        }
        self.lanes[index].iter_mut().for_each(|lane| list_if_ready(lane, index, &mut self.runnable));
        Ok(())
    }
}

#[inline]
fn list_if_ready(lane: &mut Lane, index: usize, runnable: &mut VecDeque<usize>) {
    if !lane.is_listed && lane.can_send() {
        lane.is_listed = true;
        runnable.push_back(index);
    }
}

fn channel_of(index: usize) -> u16 {
    index as u16 + 1
}
