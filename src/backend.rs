//! The way to the brokers: dialing, shared links, and keeping track of what is unconfirmed.
//!
//! A [`Batch`] of [`OutboundMessage`]s goes to a [`Link`], which sends each on one of its [`lanes`] and gives an
//! [`Confirm`] for it. Home connections use only [`dial`], [`pool`] and [`InFlight`].

mod budget;
mod delivery;
pub mod dial;
mod endpoint_health;
mod fingerprint;
mod in_flight;
mod lanes;
mod link;
pub mod pool;
mod probe;
mod probe_signal;
mod receipts;
mod shared;
mod shares;
mod stdout;
mod tag_map;
mod topology;

pub use budget::{Budget, Permit};
pub use delivery::{
    Batch, Confirm, Confirms, Failure, LinkBroke, OutboundMessage, OutboundMessages, PublishId, Reply,
};
pub use endpoint_health::EndpointHealth;
pub use fingerprint::{Fingerprint, Origin, Precision};
pub use in_flight::{InFlight, Returned};
pub use link::{Link, LinkKey, Links};
pub use probe::Probes;
pub use probe_signal::{ProbeSignal, ProbeSignals};
pub use shared::Backends;
pub use shares::{Share, Shares};
pub use tag_map::TagMap;
pub use topology::{Place, Topologies, find_missing};

/// How long keyway relies on a broker having accepted a login. A revoked password works no longer than this.
const LOGIN_LIFETIME: std::time::Duration = std::time::Duration::from_secs(10);
