//! The state that every connection shares.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio_util::task::TaskTracker;

use crate::auth::Throttle;
use crate::backend::link::Links;
use crate::backend::{Backends, Budget, Declarers, Probes, Topologies};
use crate::metrics::Metrics;
use crate::net::Network;
use crate::pipeline::Pipeline;
use crate::policy::Snapshot;

// The stages, in the order they are passed.
const SERVING: u8 = 0;
/// Still serving, but `/readyz` fails, so that balancers send no more.
const UNREADY: u8 = 1;
const CLOSING: u8 = 2;

/// Enough for a peer that is in the middle of sending.
const PATIENCE_WHILE_CLOSING: Duration = Duration::from_secs(1);

pub struct AppState {
    rules: ArcSwap<Snapshot>,
    stage: AtomicU8,
    /// Wakes idle connections when the rules or the stage change.
    changes: Notify,
    pub metrics: Arc<Metrics>,
    pub links: Arc<Links>,
    pub pipeline: Pipeline,
    pub throttle: Throttle,
    pub probes: Arc<Probes>,
    pub backends: Arc<Backends>,
    pub budget: Arc<Budget>,
}

impl AppState {
    pub fn start(snapshot: Snapshot, metrics: Arc<Metrics>, network: Arc<dyn Network>) -> Arc<Self> {
        metrics.adopt(&snapshot);
        let budget = Budget::new(snapshot.limits.max_buffered_bytes.get());
        let backends = Backends::new(metrics.clone(), budget.clone(), network);
        backends.topologies.install(Topologies::of(&snapshot));
        let probes = Arc::new(Probes::new(backends.clone()));
        probes.watch(snapshot.upstreams().map(|(_, upstream)| upstream));
        Arc::new(Self {
            rules: ArcSwap::from_pointee(snapshot),
            stage: AtomicU8::new(SERVING),
            changes: Notify::new(),
            links: Links::new(backends.clone()),
            pipeline: Pipeline::new(metrics.clone(), budget.clone(), probes.clone()),
            backends,
            budget,
            throttle: Throttle::default(),
            probes,
            metrics,
        })
    }

    /// For a quick look. Do not hold it across an `await`.
    pub fn rules(&self) -> Guard<Arc<Snapshot>> {
        self.rules.load()
    }

    /// The same rules, to keep.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.rules.load_full()
    }

    /// Creates what `next` declares, so that it is there before any publish is routed to it.
    /// An upstream that is down gets its turn when it is back.
    pub async fn prepare(&self, next: &Snapshot) -> Declarers {
        let declarers = Topologies::of(next);
        self.backends.topologies.prepare(&declarers, |upstream| !self.probes.is_known_down(upstream)).await;
        declarers
    }

    /// One pointer carries all the rules, so no publish sees some of each. Returns the old ones.
    pub fn swap(&self, snapshot: Snapshot, prepared: Declarers) -> Arc<Snapshot> {
        self.backends.topologies.install(prepared);
        self.probes.watch(snapshot.upstreams().map(|(_, upstream)| upstream));
        self.links.keep_only(snapshot.upstreams().map(|(_, upstream)| upstream));
        self.metrics.adopt(&snapshot);
        self.budget.set_limit(snapshot.limits.max_buffered_bytes.get());
        let old = self.rules.swap(Arc::new(snapshot));
        self.changes.notify_waiters();
        old
    }

    /// Ends at the first reload or shutdown after this call.
    pub fn changed(&self) -> Notified<'_> {
        self.changes.notified()
    }

    /// Shuts down: fails `/readyz`, has every connection settle its publishes and close, then closes the links.
    pub async fn drain(&self, clients: &TaskTracker) {
        let limits = self.rules().limits;
        tracing::info!("draining");
        self.stage.store(UNREADY, SeqCst);
        tokio::time::sleep(limits.drain_delay).await;
        self.stage.store(CLOSING, SeqCst);
        self.changes.notify_waiters();
        clients.close();
        let settled = async {
            clients.wait().await;
            tokio::join!(self.links.close(), self.backends.pool.close());
        };
        if tokio::time::timeout(limits.drain_timeout, settled).await.is_err() {
            tracing::warn!("drain_timeout has passed; unconfirmed publishes get no answer");
        }
    }

    pub fn is_closing(&self) -> bool {
        self.stage.load(SeqCst) == CLOSING
    }

    pub async fn closing(&self) {
        loop {
            let changed = self.changed();
            if self.is_closing() {
                return;
            }
            changed.await;
        }
    }

    /// For a wait on a peer, which must not hold a shutdown up. `None` if it is given up for one.
    pub async fn unless_closing<T>(&self, wait: impl Future<Output = T>) -> Option<T> {
        let give_up = async {
            self.closing().await;
            tokio::time::sleep(PATIENCE_WHILE_CLOSING).await;
        };
        // Most waits end at once, and need no more than their own future.
        tokio::select! {
            biased;
            done = wait => Some(done),
            () = async { Box::pin(give_up).await } => None,
        }
    }

    /// The error says what stands in the way.
    pub fn readiness(&self) -> Result<(), String> {
        if self.stage.load(SeqCst) != SERVING {
            return Err("shutting down".into());
        }
        let rules = self.rules();
        rules.homes().iter().try_for_each(|&home| {
            let name = &rules.upstream(home).name;
            self.probes.health(name).map_err(|cause| format!("upstream {name} is down: {cause}"))
        })
    }
}
