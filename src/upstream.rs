//! The way to the brokers: dialing, shared links, and keeping track of what is unconfirmed.
//!
//! A [`Shipment`] of [`Parcel`]s goes to a [`Link`], which sends each on one of its [`lanes`] and gives an
//! [`Answer`] for it. Home connections use only [`dial`], [`pool`] and [`InFlight`].

mod brokers;
mod budget;
mod contact;
mod delivery;
pub mod dial;
mod fingerprint;
mod in_flight;
mod lanes;
mod link;
pub mod pool;
mod probe;
mod receipts;
mod shares;
mod stdout;
mod suspects;
mod topology;
mod window;

pub use brokers::Brokers;
pub use budget::{Budget, Charge};
pub use contact::{Contact, Contacts};
pub use delivery::{Answer, Answers, Failure, LinkBroke, Parcel, Parcels, Reply, Shipment, Ticket};
pub use fingerprint::{Fingerprint, Origin, Precision};
pub use in_flight::{InFlight, Returned};
pub use link::{Link, LinkKey, Links};
pub use probe::Probes;
pub use shares::{Share, Shares};
pub use suspects::Suspects;
pub use topology::{Place, Topologies, find_missing};
pub use window::Window;

/// How long keyway relies on a broker having accepted a login. A revoked password works no longer than this.
const LOGIN_LIFETIME: std::time::Duration = std::time::Duration::from_secs(10);
