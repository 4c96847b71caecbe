//! A home connection as a whole: its close, the broker's alarms, and whether another client could have it.

use std::sync::Arc;

use super::declare_check::{DeclareCheck, Spelling};
use super::generated_queues::GeneratedQueues;
use crate::backend::Backends;
use crate::backend::pool::HomeInfo;
use crate::config::{Endpoint, Upstream};
use crate::metrics::{Counted, UpstreamMetrics};
use crate::wire::Malformed;
use crate::wire::command::Command;
use crate::wire::frame::{Frame, Kind};
use crate::wire::method::{Close, Code, Method, MethodId};

pub struct HomeConnection {
    state: State,
    info: Box<HomeInfo>,
    pub metrics: Arc<UpstreamMetrics>,
    pub generated_queues: GeneratedQueues,
    /// Whether closing its channels would leave it as good as new.
    is_reusable: bool,
    /// While the broker has blocked it.
    blocked: Option<Counted>,
    declare_check: Option<DeclareCheck>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    CloseSent,
    /// The broker has closed it, and is owed the `close-ok`.
    CloseReceived,
    /// It stays open on the broker, with no channel left, for the next client.
    Released,
    Closed,
}

/// What a frame that is for none of the client's channels leaves to do.
pub enum ConnectionEvent {
    Handled,
    /// The client gets the frame.
    Relay,
    /// The frame is `connection.blocked` or `connection.unblocked`.
    Alarm,
    DeclareChecked(Spelling),
    /// The broker closed the connection.
    Failed(Close),
    /// The broker has answered [`HomeConnection::close`].
    Closed,
}

impl HomeConnection {
    pub fn new(info: Box<HomeInfo>, backends: &Backends) -> Self {
        let upstream = &info.pool_key.upstream;
        Self {
            state: State::Open,
            metrics: backends.metrics.health.upstream(&upstream.name),
            generated_queues: GeneratedQueues::default(),
            is_reusable: upstream.warm_connections > 0,
            blocked: None,
            declare_check: None,
            info,
        }
    }

    /// After a reload that leaves it where it is: `upstream` gets its counts and its reports from now on.
    pub fn adopt(&mut self, upstream: &Arc<Upstream>, backends: &Backends) {
        self.metrics = backends.metrics.health.upstream(&upstream.name);
        self.info.probe_signal = backends.probe_signals.of(upstream);
    }

    pub fn handle_frame(
        &mut self,
        frame: Frame<'_>,
        out: &mut Vec<u8>,
    ) -> Result<ConnectionEvent, Malformed> {
        if let Some(check) = self.declare_check.as_ref().filter(|check| check.channel == frame.channel) {
            let spelling = check.handle_reply(Method::parse(frame.payload())?, out)?;
            self.declare_check.take_if(|_| spelling.is_some());
            return Ok(spelling.map_or(ConnectionEvent::Handled, ConnectionEvent::DeclareChecked));
        }
        if (frame.kind, frame.channel) != (Kind::Method, 0) {
            return Ok(ConnectionEvent::Handled);
        }
        let method = Method::parse(frame.payload())?;
        Ok(match method.id {
            MethodId::CONNECTION_CLOSE => {
                let close = Close::parse(method.arguments)?;
                self.enter(State::CloseReceived);
                ConnectionEvent::Failed(close)
            }
            MethodId::CONNECTION_CLOSE_OK => {
                self.enter(State::Closed);
                ConnectionEvent::Closed
            }
            id @ (MethodId::BLOCKED | MethodId::UNBLOCKED) => {
                // A blocked connection is not reused: the next client would never get `connection.blocked`.
                self.is_reusable = false;
                let reason = (id == MethodId::BLOCKED).then(|| method.leading_name()).transpose()?;
                self.blocked = reason.map(|reason| self.metrics.block(reason));
                tracing::debug!(is_blocked = self.is_blocked(), "home connection");
                ConnectionEvent::Alarm
            }
            _ => ConnectionEvent::Relay,
        })
    }

    /// `channel` must be one that the client does not use.
    pub fn check_declare(&mut self, declare: Command, channel: u16, out: &mut Vec<u8>) {
        debug_assert!(!self.is_checking_declare(), "the client is not read during a check");
        self.declare_check = Some(DeclareCheck::start(declare, channel, out));
    }

    pub fn is_checking_declare(&self) -> bool {
        self.declare_check.is_some()
    }

    /// Call after the broker's frames.
    pub fn answer_close(&mut self, out: &mut Vec<u8>) {
        if self.state == State::CloseReceived {
            Close::put_ok(out, 0);
            self.enter(State::Closed);
        }
    }

    pub fn close(&mut self, out: &mut Vec<u8>) {
        if self.is_open() {
            Close::new(Code::SUCCESS, "closed through keyway").put(out, 0);
            self.enter(State::CloseSent);
        }
    }

    /// In place of a close, once every channel is closed.
    pub fn release(&mut self) {
        debug_assert!(self.is_reusable, "a used connection is kept for the next client");
        if self.is_open() {
            self.enter(State::Released);
        }
    }

    pub fn lose(&mut self) {
        self.enter(State::Closed);
    }

    /// Has the upstream's probe find out whether the whole upstream is down.
    pub fn report_trouble(&self) {
        self.info.probe_signal.report_trouble();
    }

    fn enter(&mut self, state: State) {
        tracing::debug!(from = ?self.state, to = ?state, "home connection");
        self.state = state;
    }

    /// For a change that would outlast the client's channels.
    pub fn forbid_reuse(&mut self) {
        self.is_reusable = false;
    }

    pub fn is_reusable(&self) -> bool {
        self.is_reusable
    }

    /// Whether frames can still be sent.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.state == State::Open
    }

    /// Whether the broker will say nothing more to this client.
    #[inline]
    pub fn has_ended(&self) -> bool {
        !matches!(self.state, State::Open | State::CloseSent)
    }

    pub fn is_blocked(&self) -> bool {
        self.blocked.is_some()
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.info.endpoint
    }

    /// What the pool needs to keep it, if it was released.
    pub fn into_released(self) -> Option<Box<HomeInfo>> {
        (self.state == State::Released).then_some(self.info)
    }
}
