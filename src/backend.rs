//! The brokers' side.
//!
//! A message reaches a broker over its client's own [`home`] connection, or over a shared [`link`]. Both are made of
//! [`channel`]s, the one machine for publishes, fences, returns and confirms.

mod budget;
pub mod channel;
pub mod dial;
mod endpoint_health;
mod failure;
mod gate;
pub mod home;
pub mod link;
mod meter;
pub mod pool;
mod probe;
mod probe_signal;
mod shared;
mod stdout;
mod tag_map;
mod topology;
mod weak_map;

pub use budget::{Budget, Claim, LEAST_BYTES_PER_SECOND, MESSAGE_OVERHEAD, Permit, Purpose, Share, Turn};
pub use endpoint_health::EndpointHealth;
pub use failure::{BrokerError, CloseKind, Failure};
pub use meter::Metered;
pub use probe::Probes;
pub use probe_signal::{ProbeSignal, ProbeSignals};
pub use shared::Backends;
pub use tag_map::TagMap;
pub use topology::{Declarers, Place, Topologies, find_missing};

/// How long keyway relies on a broker having accepted a login. A revoked password works no longer than this.
const LOGIN_LIFETIME: std::time::Duration = std::time::Duration::from_secs(10);
