//! A client's own connection to its home broker, as state machines without a socket.
//!
//! Its channels have the numbers and the frame size of the client's, so most frames pass as they are.

mod channel;
mod connection;
mod consumers;
mod declare_check;
mod generated_queues;
mod last_queue;
mod watchdog;

pub use channel::{ChannelEvent, FENCE_EVERY, Fence, HomeChannel};
pub use connection::{ConnectionEvent, HomeConnection};
pub use declare_check::Spelling;
pub use watchdog::{Departure, GRACE, Remedy, Watchdog};
