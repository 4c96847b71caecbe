//! The arguments of a declare that make the broker publish on a client's behalf.

pub const DEAD_LETTER_EXCHANGE: &[u8] = b"x-dead-letter-exchange";
pub const DEAD_LETTER_KEY: &[u8] = b"x-dead-letter-routing-key";
pub const ALTERNATE_EXCHANGE: &[u8] = b"alternate-exchange";
