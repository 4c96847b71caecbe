//! The clients' side: the AMQP and HTTP listeners. Both hand each publish to the [`pipeline`](crate::pipeline).

pub mod amqp;
pub mod http;
mod link_cache;
