//! keyway between real clients and two real RabbitMQ nodes. Run these with `scripts/test`.

mod back_pressure;
mod blocked;
mod chaos;
mod closing;
mod cluster;
mod dead_clients;
mod declare;
mod dismissal;
mod end_to_end;
mod failover;
mod frugal;
mod http;
mod import;
mod invisible;
mod isolation;
mod leaks;
mod links;
mod logins;
mod management;
mod migration;
mod mirrors;
mod outages;
mod relay;
mod reload;
mod returns;
mod routing;
mod side_doors;
mod start_order;
mod suggest;
#[path = "../support/mod.rs"]
pub mod support;
mod tls;
mod tokens;
mod traffic;
mod warm;

use support::broker::{brokers, upstreams};
use support::process::Keyway;

const ACME: &str = "acme:s3";

/// keyway before both brokers, with these rules added.
fn start(rules: &str) -> Keyway {
    let [a, b] = brokers();
    Keyway::start(&(upstreams(a.0, b.0) + rules))
}

fn numbers(range: impl IntoIterator<Item = u64>) -> Vec<String> {
    range.into_iter().map(|number| number.to_string()).collect()
}
