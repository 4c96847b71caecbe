//! The clients' side: the AMQP and HTTP listeners. Both hand each publish to the [`pipeline`](crate::pipeline).

pub mod amqp;
pub mod http;
mod link_cache;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tracing::Span;

use crate::metrics::Protocol;

/// For all that is logged about one client connection. Its `tenant` is recorded once the client has logged in.
fn connection_span(protocol: Protocol, peer: SocketAddr) -> Span {
    static IDS: AtomicU64 = AtomicU64::new(1);
    let (protocol, tenant) = (protocol.name(), tracing::field::Empty);
    tracing::debug_span!(parent: None, "connection", id = IDS.fetch_add(1, Relaxed), protocol, %peer, tenant)
}
