//! The steps of a handshake with one node, and whose fault it is when one fails.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use amq_protocol::protocol::connection::{AMQPMethod, Open, Tune, TuneOk};
use amq_protocol::types::{FieldTable, ShortString};
use tokio::time::{Instant, timeout};

use super::DialError;
use crate::backend::CloseKind;
use crate::config::Endpoint;
use crate::net::{HandshakeError, Peer, Socket};
use crate::wire::frame::{MAX_FRAME_MAX, MIN_FRAME_MAX, PROTOCOL_HEADER};
use crate::wire::handshake::{self, Login, Tuning};
use crate::wire::method::{Close, Code, MethodId};

/// RabbitMQ turns some things down by hanging up after three seconds of silence.
const SILENT_REFUSAL: Duration = Duration::from_millis(2500);
const STEP_TIMEOUT: Duration = Duration::from_secs(10);

pub enum StepError {
    /// Every node would answer the same.
    Final(DialError),
    NodeIsFull(Close),
    NodeFailed(String),
}

/// A broker that has introduced itself.
pub struct Greeted {
    socket: Socket,
    endpoint: Endpoint,
    pub address: Option<SocketAddr>,
    pub server_properties: FieldTable,
}

/// A broker that has accepted the login.
pub struct LoggedIn {
    node: Greeted,
    /// The broker's limits, with none left open.
    pub offer: Tune,
    pub since: Instant,
}

pub async fn within<T>(
    limit: Duration,
    step: impl Future<Output = Result<T, HandshakeError>>,
) -> Result<T, HandshakeError> {
    timeout(limit, step).await.map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "no answer in time"))?
}

impl Greeted {
    pub(super) async fn over(
        mut socket: Socket,
        endpoint: Endpoint,
        address: Option<SocketAddr>,
    ) -> Result<Self, HandshakeError> {
        socket.output.tail().extend_from_slice(PROTOCOL_HEADER);
        match socket.receive().await? {
            AMQPMethod::Start(start) => {
                Ok(Self { socket, endpoint, address, server_properties: start.server_properties })
            }
            _ => Err(HandshakeError::unexpected("connection.start")),
        }
    }

    pub(super) async fn log_in(mut self, login: &Login, properties: &[u8]) -> Result<LoggedIn, StepError> {
        let (since, mut size) = (Instant::now(), 0);
        let step = async {
            let mut properties = handshake::decoded(properties)?;
            // Without it, a wrong password looks like a dead broker.
            handshake::add_capability(&mut properties, "authentication_failure_close");
            self.socket.send(AMQPMethod::StartOk(login.start_ok(properties)))?;
            size = self.socket.backlog();
            match self.socket.receive().await? {
                AMQPMethod::Tune(tune) if tune.frame_max == 0 || tune.frame_max >= MIN_FRAME_MAX as u32 => {
                    Ok(tune)
                }
                _ => Err(HandshakeError::unexpected("connection.tune")),
            }
        };
        let tuned = within(STEP_TIMEOUT, step).await;
        let limit = handshake::least_frame_max(&self.server_properties);
        if let Err(HandshakeError::Io(error)) = &tuned
            && error.kind() != io::ErrorKind::TimedOut
            && size > limit as usize
            && since.elapsed() > SILENT_REFUSAL
        {
            let text = format!(
                "the broker hung up on a login and client properties of {size} bytes; by default, its initial_frame_max is {limit}"
            );
            return Err(StepError::Final(DialError::Unacceptable(Close::new(Code::ACCESS_REFUSED, text))));
        }
        let mut offer = self.conclude(tuned).await?;
        offer.frame_max =
            if offer.frame_max == 0 { u32::MAX } else { offer.frame_max }.min(MAX_FRAME_MAX as u32);
        offer.channel_max = if offer.channel_max == 0 { u16::MAX } else { offer.channel_max };
        Ok(LoggedIn { node: self, offer, since })
    }

    /// Confirms the broker's `connection.close`, if that is how the step ended.
    async fn conclude<T>(&mut self, step: Result<T, HandshakeError>) -> Result<T, StepError> {
        match step {
            Ok(done) => Ok(done),
            Err(HandshakeError::Closed(close)) => {
                Close::put_ok(self.socket.output.tail(), 0);
                let _closing_anyway = self.socket.flush().await;
                Err(step_error_of(close))
            }
            Err(error) => Err(StepError::NodeFailed(error.to_string())),
        }
    }
}

fn step_error_of(close: Close) -> StepError {
    use CloseKind::{AccessRefused, AccountFull, NoSuchVhost, NodeFull, VhostRefused};
    match CloseKind::of(&close) {
        NodeFull => StepError::NodeIsFull(close),
        AccountFull => StepError::Final(DialError::Full(close)),
        AccessRefused | NoSuchVhost | VhostRefused => StepError::Final(DialError::Refused(close)),
        _ => StepError::NodeFailed(close.to_string()),
    }
}

impl LoggedIn {
    pub(super) fn endpoint(&self) -> &Endpoint {
        &self.node.endpoint
    }

    pub fn server_properties(&self) -> &FieldTable {
        &self.node.server_properties
    }

    /// Heartbeats with the broker are keyway's own, so a silent broker is noticed whatever a client chose.
    pub(super) async fn open(self, tuning: &Tuning) -> Result<Socket, StepError> {
        let (Self { mut node, offer, .. }, &Tuning { channel_max, frame_max, .. }) = (self, tuning);
        let least = handshake::least_frame_max(&node.server_properties).min(offer.frame_max);
        if frame_max < least {
            let text =
                format!("frame_max is {frame_max}, and this version of RabbitMQ needs at least {least}");
            let close = Close::new(Code::NOT_ALLOWED, text).caused_by(MethodId::CONNECTION_OPEN);
            return Err(StepError::Final(DialError::Unacceptable(close)));
        }
        if frame_max > offer.frame_max || channel_max > offer.channel_max {
            return Err(StepError::NodeFailed(
                "its limits are below those that the client was offered".into(),
            ));
        }
        let heartbeat = match node.endpoint {
            Endpoint::Tcp { heartbeat_seconds, .. } => heartbeat_seconds,
            Endpoint::Stdout => 0,
        };
        let step = async {
            node.socket.send(AMQPMethod::TuneOk(TuneOk { channel_max, frame_max, heartbeat }))?;
            node.socket
                .send(AMQPMethod::Open(Open { virtual_host: ShortString::truncated(&tuning.vhost) }))?;
            match node.socket.receive().await? {
                AMQPMethod::OpenOk(_) => Ok(()),
                _ => Err(HandshakeError::unexpected("connection.open-ok")),
            }
        };
        let opened = within(STEP_TIMEOUT, step).await;
        node.conclude(opened).await?;
        node.socket.start_heartbeats(heartbeat, Peer::Broker);
        Ok(node.socket)
    }
}
