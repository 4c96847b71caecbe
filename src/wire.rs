//! AMQP 0-9-1 as bytes: views that borrow from the read buffer, and encoders that append to a `Vec`.

pub mod address;
pub mod command;
pub mod content;
pub mod frame;
pub mod handshake;
pub mod json;
pub mod message;
pub mod method;
pub mod output;
mod reader;
pub mod table;

pub use reader::Malformed;

/// The longest exchange name, queue name or routing key that the protocol can carry.
pub const MAX_SHORT_STRING: usize = 255;
/// No RabbitMQ accepts a larger message.
pub const LARGEST_BODY: usize = 512 << 20;

/// Whether a handshake can carry `name` as a vhost.
pub fn is_short_name(name: &str) -> bool {
    name.len() <= MAX_SHORT_STRING && !name.contains('\0')
}
