//! Sockets with buffers and heartbeats, for both the client side and the broker side.

pub mod accept;
mod buffer;
mod handshake;
mod heartbeat;
mod linger;
mod socket;
mod ticks;
pub mod tls;
mod transport;

#[cfg(any(test, feature = "fuzzing"))]
pub use buffer::empty_pool as empty_buffer_pool;
pub use handshake::HandshakeError;
pub use heartbeat::{Beat, Peer};
pub use linger::Lingering;
pub use socket::{FRUGAL_BYTES, Socket};
pub use ticks::every;
pub use transport::{Network, Stream, Tcp, Transport};
