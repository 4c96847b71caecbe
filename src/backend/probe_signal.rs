//! What the connections to an upstream tell its probe, so that the probe need not keep dialing.

use std::sync::Arc;

use tokio::sync::Notify;

use super::weak_map::WeakMap;
use crate::config::Upstream;

/// An upstream's probe holds it, and so does each connection.
#[derive(Default)]
pub struct ProbeSignal {
    trouble: Notify,
}

#[derive(Default)]
pub struct ProbeSignals(WeakMap<Arc<Upstream>, ProbeSignal>);

impl ProbeSignals {
    pub fn of(&self, upstream: &Arc<Upstream>) -> Arc<ProbeSignal> {
        self.0.get_or_insert_with(upstream.clone(), ProbeSignal::default)
    }
}

impl ProbeSignal {
    /// A dial failed or a connection was lost. The probe finds out whether the whole upstream is down.
    pub fn report_trouble(&self) {
        self.trouble.notify_one();
    }

    pub(super) async fn trouble(&self) {
        self.trouble.notified().await;
    }

    /// For the probe: whether a connection is open, whose heartbeats would show an outage.
    pub(super) fn has_connections(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) > 1
    }
}
