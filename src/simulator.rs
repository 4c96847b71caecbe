//! A deterministic simulator: the real frontends, pipeline and backends, with only sockets, the clock and randomness
//! replaced. `docs/simulator.md` is its manual.
//!
//! [`generate`] makes a [`scenario`]. A [`run`] plays it in a [`world`] of [`client`]s and [`broker`]s, which write a
//! [`history`]. The [`promises`] are checked against that.

mod broker;
mod choices;
mod client;
mod clock;
mod codec;
mod generate;
mod history;
mod http;
mod meter;
mod network;
mod pipe;
mod promises;
#[cfg(test)]
mod regressions;
mod rules;
mod run;
mod scenario;
mod socket;
#[cfg(test)]
mod tests;
mod trace;
mod world;

use choices::Choices;
use trace::Detail;

/// Runs the scenario that a fuzzer's bytes choose, and panics if it breaks a promise. Gives how many parts it reached.
pub fn check(bytes: &[u8]) -> usize {
    let detail = if std::env::var_os("FUZZ_TRACE").is_some() { Detail::Readable } else { Detail::Nothing };
    let outcome = run::run(generate::scenario(Choices::of_bytes(bytes)), detail);
    eprint!("{}", outcome.trace);
    assert!(outcome.violations.is_empty(), "{:#?}", outcome.violations);
    outcome.reached.len()
}
