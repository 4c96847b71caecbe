//! The binary against its `stdout:` upstream or a scripted broker. These tests need no server.

mod admin;
mod adopting;
mod answers;
mod bad_input;
mod confirms;
mod conformance;
mod culprits;
mod descriptors;
mod diff;
mod docs;
mod empty_tables;
mod examples;
mod failing_upstream;
mod fairness;
mod http;
mod http2;
mod idle_logins;
mod import;
mod import_permissions;
mod keys;
mod layers;
mod limits;
mod manual;
mod metrics;
mod old_rules;
mod probe;
mod reload;
mod renames;
mod review;
mod shares;
mod shutdown;
mod slow_broker;
#[path = "../support/mod.rs"]
pub mod support;
mod tenants;
mod unused;
mod urls;

use support::broker::url;
use support::scripted::Scripted;

const DEMO: &str = include_str!("../../config/demo.toml");
const ACME: &str = "acme:demo";

/// A tenant whose home is the broker, and one that reaches it only over a link. Both publish to `events`.
const NEAR: &str = "near:n";
const FAR: &str = "far:f";

fn rules_before(broker: &Scripted, limits: &str) -> String {
    format!(
        r##"
        listen.admin_token = "admin"
        limits = {{ {limits} }}
        upstreams.scripted.urls = ["{}"]
        upstreams.dry.urls = ["stdout:"]
        tenants.near = {{ secret = "n", home = "scripted", unrestricted = true }}
        tenants.far = {{ secret = "f", home = "dry", unrestricted = true }}
        [exchanges.events]
        type = "topic"
        normalize = ["lowercase"]
        bindings = [{{ key = "#", to = {{ upstream = "scripted", exchange = "x" }} }}]"##,
        url(broker.address)
    )
}
