//! Sockets with buffers and heartbeats, for both the client side and the broker side.

pub mod accept;
mod buffer;
mod handshake;
mod linger;
mod pulse;
mod socket;
mod ticks;
pub mod tls;

pub use handshake::HandshakeError;
pub use linger::Lingering;
pub use pulse::{Beat, Peer};
pub use socket::Socket;
pub use ticks::every;
