//! The AMQP listener. Each client gets a connection of its own to its home broker.
//!
//! [`handshake`] opens both connections. The [`relay`] then owns the two sockets and feeds their bytes to a
//! [`connection`], which passes each frame to its [`channel`].

mod channel;
mod channels;
mod close;
mod connection;
mod context;
mod drain;
mod handshake;
mod relay;

use std::net::SocketAddr;
use std::sync::Arc;

use tracing::Instrument;

use crate::metrics::Protocol;
use crate::net::{HandshakeError, Socket, Stream};
use crate::state::AppState;
use crate::wire::method::Code;
use relay::Relay;

/// Serves one client until its connection and the one to its broker are both closed.
pub async fn serve(app: Arc<AppState>, stream: Stream, peer: SocketAddr) {
    let serve = async {
        // Each step is boxed, so that an open connection takes no memory for the handshake's state or the closing's.
        let Some(mut relay) = Box::pin(open(app, stream, peer)).await else { return };
        relay.run().await;
        Box::pin(relay.finish()).await;
        tracing::debug!(to = "Closed", "client connection");
    };
    serve.instrument(super::connection_span(Protocol::Amqp, peer)).await;
}

async fn open(app: Arc<AppState>, stream: Stream, peer: SocketAddr) -> Option<Box<Relay>> {
    let mut client = Socket::new(stream);
    match handshake::greet(&app, &mut client, peer.ip()).await {
        Ok(greeted) => return Some(Box::new(Relay::new(app, client, greeted))),
        Err(HandshakeError::Refused(close)) => {
            tracing::warn!(%peer, cause = close.text, "client turned away");
            if close.is(Code::ACCESS_REFUSED) {
                app.throttle.after_failure(peer.ip()).await;
            }
            client.close(&close).await;
        }
        Err(error @ HandshakeError::OtherProtocol(_)) => {
            tracing::warn!(%peer, cause = error.to_string(), "client turned away");
            client.finish().await;
        }
        Err(error) => {
            tracing::debug!(%peer, cause = error.to_string(), "handshake broken off");
            client.finish().await;
        }
    }
    None
}

#[cfg(test)]
mod tests;
