//! Other languages' AMQP clients through keyway, with only their URL changed. Run these with `scripts/test`.
//!
//! The programs in the folders beside this file print what they saw as JSON, and the tests judge it.

mod amqplib;
mod celery;
mod php_amqplib;
mod pika;
mod program;
#[path = "../support/mod.rs"]
pub mod support;

use serde_json::Value;

use program::Program;
use support::broker::{brokers, upstreams, url};
use support::process::Keyway;

/// Runs a scenario straight at the broker, through `--upstream`, and as a tenant with a secret. The first shows
/// that `expected` is what RabbitMQ itself does. keyway must count `publishes`.
///
/// A scenario gets a URL and a name of its own for its queues and exchanges.
#[track_caller]
fn check(program: fn() -> Program, scenario: &str, publishes: u64, expected: Value) {
    let [a, b] = brokers();
    let run = |way: &str, url: &str| {
        let name = format!("{scenario}.{way}.{}", fastrand::u32(..));
        assert_eq!(program().args([scenario, url, &name]).report(), expected, "{name}");
    };
    run("direct", &url(a.0));

    let observer = Keyway::observing(&url(a.0));
    run("observed", &url(observer.amqp));
    assert_eq!(observer.metric("keyway_publishes_total", ""), publishes);

    let tenant = "tenants.acme = { secret = 's3', home = 'a', unrestricted = true }";
    let keyway = Keyway::start(&(upstreams(a.0, b.0) + tenant));
    run("tenant", &format!("amqp://acme:s3@{}/%2F", keyway.amqp));
    assert_eq!(keyway.metric("keyway_publishes_total", "tenant=acme"), publishes);
}
