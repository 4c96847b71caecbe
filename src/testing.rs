//! What the unit tests share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::config::{Config, Diagnostics};
use crate::policy::Snapshot;
use crate::wire::content::{Properties, Property};
use crate::wire::json::OwnedTable;

#[path = "../benches/rig"]
#[expect(dead_code, reason = "the benchmarks use the rest")]
pub mod rig {
    pub mod client;
    mod peer;
    pub mod sink;
    pub mod workload;
}

/// The same cases on every run.
pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(5673), failure_persistence: None, ..Default::default() }
}

/// A key or a pattern of up to `most` of these words.
pub fn dotted(words: &'static [&'static str], most: usize) -> impl Strategy<Value = String> {
    prop::collection::vec(prop::sample::select(words), 0..=most).prop_map(|words| words.join("."))
}

/// Topic matching by its definition, as the oracle for the compiled matchers.
pub fn naive_match(pattern: &str, key: &str) -> bool {
    fn split(text: &str) -> Vec<&str> {
        if text.is_empty() { Vec::new() } else { text.split('.').collect() }
    }
    fn fits(pattern: &[&str], key: &[&str]) -> bool {
        match pattern {
            [] => key.is_empty(),
            ["#", rest @ ..] => (0..=key.len()).any(|skipped| fits(rest, &key[skipped..])),
            [part, rest @ ..] => {
                key.first().is_some_and(|word| *part == "*" || part == word) && fits(rest, &key[1..])
            }
        }
    }
    fits(&split(pattern), &split(key))
}

pub fn compile(rules: &str) -> Result<Snapshot, Diagnostics> {
    Snapshot::compile(&Config::of_text("rules.toml", rules)?)
}

/// The content header of an empty message with these headers.
pub fn header_with(headers: &serde_json::Value) -> Vec<u8> {
    let (OwnedTable(table), mut payload) = (serde_json::from_value(headers.clone()).unwrap(), Vec::new());
    let mut properties = Properties::default();
    properties.set(Property::Headers, &table);
    properties.put(&mut payload, 0);
    payload
}

/// Plants a bug: on this thread, the first log line that holds `words` panics.
pub fn panicking_once_at(words: &'static str) -> impl Sized {
    struct Trap(&'static str, AtomicBool);
    impl std::io::Write for &Trap {
        fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
            let is_sprung =
                String::from_utf8_lossy(line).contains(self.0) && self.1.swap(false, Ordering::SeqCst);
            assert!(!is_sprung, "a planted bug");
            Ok(line.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let trap = Arc::new(Trap(words, AtomicBool::new(true)));
    tracing::subscriber::set_default(tracing_subscriber::fmt().with_writer(trap).finish())
}
