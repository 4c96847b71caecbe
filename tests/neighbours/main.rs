//! Every kind of bad neighbour at once. It is a suite of its own so that no other test runs beside it.

mod storm;
#[path = "../support/mod.rs"]
pub mod support;

use storm::{SIZES, Stage};
use support::memory::MIB;

#[test]
fn beside_all_hogs_memory_stays_within_the_formula_and_a_bystander_has_no_failure() {
    let stage = Stage::start();
    for size in SIZES {
        let outcome = storm::run(&stage, size);
        let (peak, allowed) = (outcome.peak_bytes, outcome.allowed_bytes);
        let memory = format!("{} MiB at the peak, of {} MiB", peak / MIB, allowed / MIB);
        println!("Size {size}, {} connections: {memory}", outcome.connections);
        for (way, record) in &outcome.records {
            assert!(record.failures.is_empty(), "size {size}, {way}: {:#?}", record.failures);
            assert!(!record.milliseconds.is_empty(), "size {size}, {way}: nothing was published");
        }
        assert!(peak <= allowed, "size {size}: {memory}");
    }
}
