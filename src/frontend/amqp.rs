//! The AMQP listener. Each client gets a connection of its own to its home broker.
//!
//! [`handshake`] opens both connections. The [`relay`] then owns the two sockets and feeds their bytes to a
//! [`session`], which passes each frame to its [`channel`].

mod channel;
mod closing;
pub mod context;
pub mod drain;
mod generated_queues;
mod handshake;
mod ledger;
mod relay;
pub mod session;
mod trial;

use std::net::SocketAddr;
use std::sync::Arc;

use crate::net::Stream;
use crate::net::{HandshakeError, Socket};
use crate::state::AppState;
use crate::wire::method::Code;
use relay::Relay;

/// Serves one client until its connection and the one to its broker are both closed.
pub async fn serve(app: Arc<AppState>, stream: Stream, peer: SocketAddr) {
    // Each step is boxed, so that an open connection takes no memory for the handshake's state or the closing's.
    let Some(mut relay) = Box::pin(open(app, stream, peer)).await else { return };
    relay.run().await;
    Box::pin(relay.finish()).await;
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
