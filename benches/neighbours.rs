//! What bad neighbours cost a tenant that behaves. Run it with `scripts/bench neighbours`.
//!
//! The direct clients use the same broker in the same run, so their times show the broker's own part of a delay.

#[path = "rig/mod.rs"]
pub mod rig;
#[path = "../tests/neighbours/storm/mod.rs"]
mod storm;
#[path = "../tests/support/mod.rs"]
pub mod support;

use storm::{Record, SIZES, Stage};
use support::memory::MIB;

fn main() {
    let stage = Stage::start();
    let runs = [("Quiet", 0), ("Hogs", SIZES[0]), ("Ten times the hogs", SIZES[1])];
    let mut runs = runs.map(|(name, size)| (name, storm::run(&stage, size)));

    println!("| Run | Client | p50, ms | p99, ms | Slowest, ms | Failures |\n|---|---|--:|--:|--:|--:|");
    for (name, outcome) in &mut runs {
        for (way, Record { milliseconds, failures, .. }) in &mut outcome.records {
            let [median, p99] = [0.5, 0.99].map(|share| rig::quantile(milliseconds, share));
            let slowest = milliseconds.iter().copied().fold(0.0, f64::max);
            println!("| {name} | {way} | {median:.1} | {p99:.1} | {slowest:.1} | {} |", failures.len());
        }
    }

    println!("\n| Run | Connections | Peak memory, MiB | The formula, MiB |\n|---|--:|--:|--:|");
    for (name, outcome) in runs {
        let (peak, allowed) = (outcome.peak_bytes / MIB, outcome.allowed_bytes / MIB);
        println!("| {name} | {} | {peak} | {allowed} |", outcome.connections);
    }
}
