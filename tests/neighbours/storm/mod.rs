//! A minute of hogs beside one tenant that behaves, for the test and the benchmark alike.

mod amqp_hogs;
mod bystander;
mod hogs;
mod http_hogs;
mod rules;
mod socket;
mod stage;

use std::sync::{Condvar, Mutex};
use std::thread;
use std::time::Duration;

pub use bystander::Record;
pub use stage::Stage;

use crate::support::memory::{self, MIB};
use crate::support::process::Keyway;
use crate::support::{PATIENCE, within};

/// The usual number of hogs, and ten times as many.
pub const SIZES: [usize; 2] = [1, 10];
const LENGTH: Duration = Duration::from_secs(60);
const RELOAD_PERIOD: Duration = Duration::from_secs(5);
/// The default.
const MAX_BUFFERED_BYTES: usize = 64 * MIB;
/// What a whole release build takes when idle.
const RELEASE_BYTES: usize = 12 * MIB;

pub struct Outcome {
    /// For each of the bystander's ways to publish.
    pub records: Vec<(&'static str, Record)>,
    /// The most that were open at once.
    pub connections: usize,
    pub peak_bytes: usize,
    pub allowed_bytes: usize,
}

/// What every thread of a run is given.
struct Storm<'a> {
    stage: &'a Stage,
    keyway: &'a Keyway,
    size: usize,
    is_over: Mutex<bool>,
    ended: Condvar,
}

/// The highest values that keyway's gauges have shown.
#[derive(Debug, Default)]
struct Peaks {
    connections: u64,
    buffered_bytes: u64,
    blocked: u64,
}

/// A size of 0 is a quiet run, with no hogs and no reloads.
pub fn run(stage: &Stage, size: usize) -> Outcome {
    let files = [("rules.toml", &*rules::text(stage, 0))];
    // One thread, as a sidecar has, so that the bystander shares it with every hog.
    let keyway =
        &Keyway::spawn_with(&files, &["--config=rules.toml", "--threads=1", "--log-level=info"], &[]);
    within(4 * PATIENCE, "keyway is ready", || keyway.admin_get("/readyz").status == 200);
    let storm = &Storm { stage, keyway, size, is_over: false.into(), ended: Condvar::new() };
    let stale_logins = stage.mirror.logins();

    let (records, peaks) = thread::scope(|scope| {
        scope.spawn(|| storm.end_after(LENGTH));
        let watcher = scope.spawn(|| storm.watch());
        if size > 0 {
            scope.spawn(|| storm.keep_reloading());
            scope.spawn(|| hogs::run(storm));
        }
        (bystander::run(storm), watcher.join().unwrap())
    });

    if size > 0 {
        // Without these, a mistake in the hogs would pass for fairness.
        assert!(peaks.buffered_bytes as usize > MAX_BUFFERED_BYTES / 2 && peaks.blocked > 0, "{peaks:?}");
        assert!(keyway.logs().contains("tenant gets a link of its own"), "no message has closed a link");
        assert!(stage.mirror.logins() > stale_logins, "the stale password was never tried");
    }
    let connections = peaks.connections as usize;
    let rules = memory::rules_in_a_reload(rules::BINDINGS, rules::TENANTS);
    // The formula is for a release build. A debug build's code alone is larger than its fixed term.
    let debug_code =
        if cfg!(debug_assertions) { keyway.code_bytes().saturating_sub(RELEASE_BYTES) } else { 0 };
    let allowed_bytes = memory::formula(rules, MAX_BUFFERED_BYTES, connections) + debug_code;
    Outcome { records, connections, peak_bytes: keyway.peak_resident_bytes(), allowed_bytes }
}

impl Storm<'_> {
    /// False once the run is over.
    fn sleep(&self, time: Duration) -> bool {
        !*self.ended.wait_timeout_while(self.is_over.lock().unwrap(), time, |is_over| !*is_over).unwrap().0
    }

    fn is_over(&self) -> bool {
        *self.is_over.lock().unwrap()
    }

    fn end_after(&self, time: Duration) {
        thread::sleep(time);
        *self.is_over.lock().unwrap() = true;
        self.ended.notify_all();
    }

    fn watch(&self) -> Peaks {
        let mut peaks = Peaks::default();
        while self.sleep(Duration::from_secs(1)) {
            let raise = |peak: &mut u64, name| *peak = self.keyway.metric(name, "").max(*peak);
            raise(&mut peaks.connections, "keyway_connections");
            raise(&mut peaks.buffered_bytes, "keyway_buffered_bytes");
            raise(&mut peaks.blocked, "keyway_upstream_blocked");
        }
        peaks
    }

    fn keep_reloading(&self) {
        for edition in (1..).take_while(|_| self.sleep(RELOAD_PERIOD)) {
            let reply = self.keyway.reload(&rules::text(self.stage, edition));
            assert_eq!(reply.status, 200, "{reply:?}");
        }
    }
}
