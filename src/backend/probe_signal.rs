//! What the connections to an upstream tell its probe, so that the probe need not keep dialing.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::config::Upstream;

/// An upstream's probe holds it, and so does each connection.
#[derive(Default)]
pub struct ProbeSignal {
    trouble: Notify,
}

#[derive(Default)]
pub struct ProbeSignals(Mutex<HashMap<Arc<Upstream>, Weak<ProbeSignal>>>);

impl ProbeSignals {
    pub fn of(&self, upstream: &Arc<Upstream>) -> Arc<ProbeSignal> {
        let mut probe_signals = self.0.lock();
        probe_signals.get(upstream).and_then(Weak::upgrade).unwrap_or_else(|| {
            let probe_signal = Arc::default();
            probe_signals.retain(|_, probe_signal| probe_signal.strong_count() > 0);
            probe_signals.insert(upstream.clone(), Arc::downgrade(&probe_signal));
            probe_signal
        })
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
