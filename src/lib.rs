//! A routing sidecar for RabbitMQ. `ARCHITECTURE.md` explains how the modules fit together.
//!
//! keyway is a program, and [`cli::main`] is all of its API. The hidden modules are public only for the
//! benchmarks and the fuzz targets, and may change in any release.

#![warn(missing_docs)]

// The benchmarks' rig, which the tests borrow, knows the crate by this name.
#[cfg(test)]
extern crate self as keyway;

mod admin;
mod app;
mod auth;
mod backend;
#[doc(hidden)]
pub mod benching;
pub mod cli;
mod config;
mod frontend;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod key;
#[expect(missing_docs, reason = "public only through `benching`")]
mod matcher;
mod metrics;
mod net;
mod panics;
mod pipeline;
mod policy;
mod review;
#[cfg(any(test, feature = "fuzzing"))]
mod simulator;
mod state;
#[cfg(test)]
mod testing;
#[expect(missing_docs, reason = "public only through `benching`")]
mod wire;
