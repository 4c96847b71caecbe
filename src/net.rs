//! Sockets with buffers and heartbeats, for both the client side and the broker side.

pub mod accept;
mod buffer;
mod pulse;
mod socket;
pub mod tls;

pub use pulse::Beat;
pub use socket::{HandshakeError, Socket};
