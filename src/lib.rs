//! A routing sidecar for RabbitMQ. `ARCHITECTURE.md` explains how the modules fit together.

pub mod config;
pub mod insight;
pub mod key;
pub mod matcher;
pub mod net;
pub mod policy;
#[cfg(test)]
mod testing;
pub mod upstream;
pub mod wire;
