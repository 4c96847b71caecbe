//! Carrying on after a panic in a task that everyone depends on.
//!
//! A panic is a bug in keyway. In one connection's task it ends only that connection.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use futures_util::FutureExt;

/// So that a task which panics at once does not spin.
pub const RESTART_PAUSE: Duration = Duration::from_secs(1);

/// From now on each panic is logged like any other error, and `count` is called for it.
pub fn report(count: impl Fn() + Send + Sync + 'static) {
    std::panic::set_hook(Box::new(move |panic| {
        count();
        let (place, cause) = (panic.location().map(ToString::to_string), panic.payload_as_str());
        let trace = std::backtrace::Backtrace::capture();
        tracing::error!(place, cause, %trace, "a task panicked, which is a bug in keyway");
    }));
}

/// `None` if `work` panics.
pub fn survive<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}

/// `None` if `work` panics.
pub async fn survive_async<T>(work: impl Future<Output = T>) -> Option<T> {
    AssertUnwindSafe(work).catch_unwind().await.ok()
}

/// Runs a task until it ends without a panic.
pub async fn restarting<F: Future<Output = ()>>(mut start: impl FnMut() -> F) {
    while survive_async(start()).await.is_none() {
        tokio::time::sleep(RESTART_PAUSE).await;
    }
}
