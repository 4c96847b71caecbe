//! When each upstream's `declare` section is due: at the start, after a reload, and after a lost connection.

mod connection;
mod declare;
mod missing;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::EndpointHealth;
use crate::config::Upstream;
use crate::config::topology::Topology;
use crate::metrics::Metrics;
use crate::policy::Snapshot;
use declare::declare;

pub use missing::{Place, find_missing};

/// After a failure, clients do not each wait for another try.
const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// The upstreams that have something to declare, by name.
pub struct Topologies {
    metrics: Arc<Metrics>,
    endpoint_health: Arc<EndpointHealth>,
    by_upstream: Mutex<HashMap<String, Arc<Declarer>>>,
}

struct Declarer {
    upstream: Arc<Upstream>,
    topology: Arc<Topology>,
    is_done: AtomicBool,
    /// It holds the time of the last failure.
    turn: tokio::sync::Mutex<Option<Instant>>,
}

/// Marks the work as still to do, when it failed or its caller went away.
struct Undone<'a>(&'a AtomicBool);

impl Drop for Undone<'_> {
    fn drop(&mut self) {
        self.0.store(false, SeqCst);
    }
}

impl Topologies {
    pub fn new(metrics: Arc<Metrics>, endpoint_health: Arc<EndpointHealth>) -> Self {
        Self { metrics, endpoint_health, by_upstream: Mutex::default() }
    }

    /// Everything is due again.
    pub fn replace(&self, snapshot: &Snapshot) {
        let declarers = snapshot.topologies().map(|(upstream, topology)| {
            let declarer = Declarer {
                upstream: upstream.clone(),
                topology: topology.clone(),
                is_done: AtomicBool::new(false),
                turn: tokio::sync::Mutex::new(None),
            };
            (upstream.name.clone(), Arc::new(declarer))
        });
        *self.by_upstream.lock() = declarers.collect();
    }

    fn get(&self, upstream: &str) -> Option<Arc<Declarer>> {
        self.by_upstream.lock().get(upstream).cloned()
    }

    /// A connection was lost, so the broker may have restarted and forgotten what was not durable.
    pub fn invalidate(&self, upstream: &str) {
        self.get(upstream).inspect(|declarer| declarer.is_done.store(false, SeqCst));
    }

    /// Declares whatever is due. Call it with a broker that has just answered, before publishing to it.
    pub async fn ensure(&self, upstream: &str) {
        let Some(declarer) = self.get(upstream) else { return };
        let mut failed_at = declarer.turn.lock().await;
        // The flag is set first, so that an `invalidate` meanwhile is not lost.
        if failed_at.is_some_and(|failed_at| failed_at.elapsed() < RETRY_PAUSE)
            || declarer.is_done.swap(true, SeqCst)
        {
            return;
        }
        let report = |item: &str, cause: &str| {
            self.metrics.health.declare_errors(upstream).inc();
            tracing::error!(upstream, item, cause, "cannot declare");
        };
        let undone = Undone(&declarer.is_done);
        match Box::pin(declare(&declarer.upstream, &declarer.topology, &self.endpoint_health, report)).await {
            Ok(()) => std::mem::forget(undone),
            Err(cause) => {
                *failed_at = Some(Instant::now());
                report("anything", &cause.to_string());
            }
        }
    }
}
