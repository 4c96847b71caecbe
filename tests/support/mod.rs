//! What the integration tests share. They know keyway only from the outside.

pub mod amqp;
pub mod broker;
pub mod http2;
pub mod memory;
pub mod node;
pub mod openapi;
pub mod pki;
pub mod process;
pub mod scripted;
pub mod tunnel;

use std::sync::mpsc::{self, TryRecvError};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Far longer than anything takes, so that only a real hang reaches it.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// For what is promised within a second, on a machine that runs other tests too.
pub const PROMPTLY: Duration = Duration::from_secs(6);

#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    within(PATIENCE, what, holds);
}

#[track_caller]
pub fn within(limit: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + limit;
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Calls `step` again and again on another thread while `main` runs, for at most four times [`PATIENCE`].
pub fn repeating<T>(mut step: impl FnMut() + Send, main: impl FnOnce() -> T) -> T {
    let (running, stopped) = mpsc::channel::<()>();
    let deadline = Instant::now() + 4 * PATIENCE;
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while stopped.try_recv() == Err(TryRecvError::Empty) {
                assert!(Instant::now() < deadline, "the test takes too long");
                step();
            }
        });
        // Dropped by a panic too.
        let _running = running;
        main()
    })
}

/// For thousands of connections. Processes that start from now on inherit the limit.
pub fn allow_many_files() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
}

/// `SOAK=20` gives the tests of endurance twenty times the traffic.
pub fn soak_factor() -> u64 {
    std::env::var("SOAK").map_or(1, |factor| factor.parse().expect("SOAK is a whole number"))
}
