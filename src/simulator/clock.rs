//! The time of a run: tokio's paused clock, in milliseconds since the run began.

use std::cell::Cell;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::time::Instant;

pub type Millis = u64;

/// Later than any run, and safe to add to.
pub const NEVER: Millis = 1 << 40;

thread_local!(static START: Cell<Option<Instant>> = const { Cell::new(None) });

/// A runtime whose clock stands at zero, and moves only when every task waits.
pub fn start() -> Runtime {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    START.set(Some(runtime.block_on(async { Instant::now() })));
    runtime
}

pub fn now() -> Millis {
    (Instant::now() - instant(0)).as_millis() as Millis
}

pub fn instant(time: Millis) -> Instant {
    START.get().expect("the clock has been started") + Duration::from_millis(time)
}
