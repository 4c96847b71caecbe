//! Runs many seeds. `scripts/simulate` sets the variables that choose them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::choices::Choices;
use super::generate;
use super::history::Violation;
use super::run::{Outcome, run};
use super::trace::Detail;

/// With fewer, a rare part may be missed by chance.
const USUAL_SEEDS: u64 = 1000;

const SEEDS_SHOWN: usize = 8;

const PARTS: &str = "ack, nack, commit, rollback, return, return from a link, link, resend, HTTP single, HTTP batch, \
    HTTP 200, HTTP unroutable, HTTP 401, HTTP 429, HTTP 503, HTTP 504, withheld message, pause for a rate, full budget, \
    publish after keyway's close, delivery, get, close-ok, channel error, drain, move, changed secret, \
    revoked password, lost home, dead consumer, withdrawn consumer, reported refusal, update-secret, \
    warm connection, blocked connection, connection limit, closes that cross at a broker, \
    revoked connection, idle, noise, broken link, too many channels, backoff, held bodies, bystander, \
    bystander beside a hog, bystander beside a sick broker, bystander beside a broken link, \
    bystander's largest message, bystander's largest message beside a hog";

fn run_seed(seed: u64, detail: Detail) -> Outcome {
    run(generate::scenario(Choices::of_seed(seed)), detail)
}

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[derive(Default)]
struct Totals {
    runs: u64,
    /// How many runs have reached each part.
    reached: BTreeMap<&'static str, u64>,
    /// By the promise and the words before the details.
    failures: BTreeMap<String, BTreeMap<u64, String>>,
}

impl Totals {
    fn add(&mut self, seed: u64, outcome: Outcome) {
        self.runs += 1;
        outcome.reached.into_iter().for_each(|part| *self.reached.entry(part).or_default() += 1);
        for Violation { promise, text } in outcome.violations {
            let kind = text.split(": ").next().unwrap().replace(|it: char| it.is_ascii_digit(), "");
            self.failures
                .entry(format!("{promise:?} {kind}"))
                .or_default()
                .entry(seed)
                .or_insert(format!("{promise:?}: {text}"));
        }
    }

    fn describe_failures(&self) -> String {
        let describe = |seeds: &BTreeMap<u64, String>| {
            let (first, text) = seeds.first_key_value().unwrap();
            let (count, shown) = (seeds.len(), Vec::from_iter(seeds.keys().take(SEEDS_SHOWN)));
            format!(
                "\nSeed {first} breaks {text}\n  {count} like it: {shown:?}\n  Replay: scripts/simulate --seed {first}\n"
            )
        };
        let failed: BTreeSet<_> = self.failures.values().flat_map(BTreeMap::keys).collect();
        let kinds: String = self.failures.values().map(describe).collect();
        format!("{} of {} seeds break a promise.\n{kinds}", failed.len(), self.runs)
    }
}

#[test]
fn seeds_keep_the_promises_and_reach_every_part() {
    let (first, started) = (variable("SIMULATE_FROM").unwrap_or(0), Instant::now());
    let time = variable("SIMULATE_MINUTES").map(|minutes| Duration::from_secs(60 * minutes));
    let count = variable("SIMULATE_SEEDS").unwrap_or(if time.is_some() { u64::MAX } else { USUAL_SEEDS });
    let detail = if count == 1 { Detail::Readable } else { Detail::Nothing };
    let (taken, totals) = (AtomicU64::new(0), Mutex::new(Totals::default()));
    let work = || {
        while time.is_none_or(|time| started.elapsed() < time)
            && let Some(seed) =
                Some(taken.fetch_add(1, Relaxed)).filter(|&it| it < count).map(|it| first + it)
        {
            let outcome = run_seed(seed, detail);
            print!("{}", outcome.trace);
            totals.lock().add(seed, outcome);
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(work))));

    let totals = totals.into_inner();
    println!("{} seeds from {first} in {:.1?} reached {:?}", totals.runs, started.elapsed(), totals.reached);
    assert!(totals.failures.is_empty(), "{}", totals.describe_failures());
    let missed: Vec<_> = PARTS.split(", ").filter(|part| !totals.reached.contains_key(part)).collect();
    assert!(totals.runs < USUAL_SEEDS || missed.is_empty(), "no seed reaches {missed:?}");
    let fair_runs = totals.reached.get("bystander").copied().unwrap_or(0);
    assert!(totals.runs < USUAL_SEEDS || 4 * fair_runs > 3 * totals.runs, "the bystander is seldom checked");
}

#[test]
fn a_seed_replays_exactly_on_any_thread_and_after_any_other() {
    let seeds = 0..variable("SIMULATE_REPLAYS").unwrap_or(40);
    let trace = |seed| run_seed(seed, Detail::Exact).trace;
    let backwards = seeds.clone().rev();
    let other_thread = std::thread::spawn(move || Vec::from_iter(backwards.map(trace)));
    let traces = Vec::from_iter(seeds.map(trace));
    for (seed, (first, second)) in traces.iter().zip(other_thread.join().unwrap().iter().rev()).enumerate() {
        assert!(first.contains("keyway writes"), "seed {seed} has no trace");
        let difference = first.lines().zip(second.lines()).find(|(first, second)| first != second);
        assert!(first == second, "seed {seed} took two ways: {difference:#?}");
    }
}
