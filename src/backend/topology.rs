//! When each upstream's `declare` section is due: at the start, after a reload, and after a lost connection.

mod connection;
mod declare;
mod missing;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use futures_util::FutureExt;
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
    /// How often [`Topologies::invalidate`] was called.
    losses: AtomicU64,
}

/// What a snapshot declares. Until it is installed, no login waits for it.
pub struct Declarers(HashMap<String, Arc<Declarer>>);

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
        Self { metrics, endpoint_health, by_upstream: Mutex::default(), losses: AtomicU64::new(0) }
    }

    /// Everything in it is due.
    pub fn of(snapshot: &Snapshot) -> Declarers {
        let declarers = snapshot.topologies().map(|(upstream, topology)| {
            let declarer = Declarer {
                upstream: upstream.clone(),
                topology: topology.clone(),
                is_done: AtomicBool::new(false),
                turn: tokio::sync::Mutex::new(None),
            };
            (upstream.name.clone(), Arc::new(declarer))
        });
        Declarers(declarers.collect())
    }

    /// Declares for the upstreams that `is_up`, while logins go on under the installed declarers.
    pub async fn prepare(&self, next: &Declarers, is_up: impl Fn(&Upstream) -> bool) {
        let due = next.0.values().filter(|declarer| is_up(&declarer.upstream));
        let losses = self.losses.load(SeqCst);
        futures_util::future::join_all(due.map(|declarer| self.run(declarer))).await;
        // A broker that has restarted meanwhile may have forgotten some of it.
        if self.losses.load(SeqCst) != losses {
            next.0.values().for_each(|declarer| declarer.is_done.store(false, SeqCst));
        }
    }

    pub fn install(&self, next: Declarers) {
        *self.by_upstream.lock() = next.0;
    }

    fn get(&self, upstream: &str) -> Option<Arc<Declarer>> {
        self.by_upstream.lock().get(upstream).cloned()
    }

    /// A connection was lost, so the broker may have restarted and forgotten what was not durable.
    pub fn invalidate(&self, upstream: &str) {
        self.losses.fetch_add(1, SeqCst);
        self.get(upstream).inspect(|declarer| declarer.is_done.store(false, SeqCst));
    }

    /// Declares whatever is due. Call it with a broker that has just answered, before publishing to it.
    pub async fn ensure(&self, upstream: &str) {
        if let Some(declarer) = self.get(upstream) {
            self.run(&declarer).await;
        }
    }

    async fn run(&self, declarer: &Declarer) {
        let upstream = &declarer.upstream.name;
        let mut failed_at = declarer.turn.lock().await;
        // The flag is set first, so that an `invalidate` meanwhile is not lost.
        if failed_at.is_some_and(|failed_at| failed_at.elapsed() < RETRY_PAUSE)
            || declarer.is_done.swap(true, SeqCst)
        {
            return;
        }
        let report = |item: &str, cause: &str| {
            self.metrics.health.upstream(upstream).declare_errors.inc();
            tracing::error!(upstream, item, cause, "cannot declare");
        };
        let undone = Undone(&declarer.is_done);
        match declare(&declarer.upstream, &declarer.topology, &self.endpoint_health, report).boxed().await {
            Ok(()) => std::mem::forget(undone),
            Err(cause) => {
                *failed_at = Some(Instant::now());
                report("anything", &cause.to_string());
            }
        }
    }
}
