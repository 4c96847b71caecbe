//! The binary against its `stdout:` upstream. These tests need no server.

mod admin;
mod bad_input;
mod conformance;
mod docs;
mod examples;
mod http;
mod import;
mod metrics;
mod reload;
mod review;
#[path = "../support/mod.rs"]
pub mod support;
mod tenants;

const DEMO: &str = include_str!("../../config/demo.toml");
const ACME: &str = "acme:demo";
