//! Connection methods, sent and awaited one at a time: how either role opens and closes a connection.

use std::io;

use amq_protocol::protocol::{AMQPClass, connection};
use tokio::time::timeout;

use super::socket::{LINGER, Socket};
use crate::wire::Malformed;
use crate::wire::frame::{Frame, Kind};
use crate::wire::method::{self, Close, Code, Method, MethodId};

/// Room for a large token as the password.
const MAX_HANDSHAKE_PAYLOAD: usize = 32 << 10;

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The peer closed the connection, with this reason.
    #[error("{0}")]
    Closed(Close),
    /// The peer must be turned away, with this reason.
    #[error("{0}")]
    Refused(Close),
    #[error("this port takes AMQP 0-9-1, and the client speaks {0}")]
    OtherProtocol(&'static str),
}

impl HandshakeError {
    pub fn unexpected(wanted: &str) -> Self {
        Self::Refused(Close::new(Code::COMMAND_INVALID, format!("expected '{wanted}'")))
    }
}

impl From<Malformed> for HandshakeError {
    fn from(error: Malformed) -> Self {
        Self::Refused(error.into())
    }
}

impl Socket {
    pub fn send(&mut self, method: connection::AMQPMethod) -> Result<(), Malformed> {
        method::encode(self.output.tail(), 0, &AMQPClass::Connection(method))
    }

    /// Flushes, then waits for the next method of a handshake.
    pub async fn receive(&mut self) -> Result<connection::AMQPMethod, HandshakeError> {
        self.flush().await?;
        loop {
            let split = Frame::split(self.input.pending(), MAX_HANDSHAKE_PAYLOAD);
            let Some(frame) = split.map_err(|error| HandshakeError::Refused(error.into()))? else {
                self.fill().await?;
                continue;
            };
            let received = (frame.kind != Kind::Heartbeat).then(|| handshake_method(frame));
            self.input.consume(frame.bytes.len());
            if let Some(received) = received {
                return received;
            }
        }
    }

    /// Closes a connection that carries no channels.
    pub async fn close(mut self, reason: &Close) {
        reason.put(self.output.tail(), 0);
        if !matches!(timeout(LINGER, self.receive()).await, Ok(Ok(connection::AMQPMethod::CloseOk(_)))) {
            self.finish().await;
        }
    }
}

fn handshake_method(frame: Frame<'_>) -> Result<connection::AMQPMethod, HandshakeError> {
    let unexpected = || HandshakeError::unexpected("a connection method");
    if (frame.kind, frame.channel) != (Kind::Method, 0) {
        return Err(unexpected());
    }
    let method = Method::parse(frame.payload())?;
    if method.id == MethodId::CONNECTION_CLOSE {
        return Err(HandshakeError::Closed(Close::parse(method.arguments)?));
    }
    match method::decode(frame.payload())? {
        AMQPClass::Connection(method) => Ok(method),
        _ => Err(unexpected()),
    }
}
