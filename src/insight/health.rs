//! The metrics whose labels no client can influence.

use prometheus::core::Collector;
use prometheus::{IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry};

use super::Protocol;

pub struct Health {
    pub last_reload_successful: IntGauge,
    connections: IntGaugeVec,
    upstream_up: IntGaugeVec,
    deliveries: IntCounterVec,
    resends: IntCounterVec,
    declare_errors: IntCounterVec,
}

/// One upstream's counters, looked up once.
#[derive(Clone)]
pub struct UpstreamMetrics {
    pub confirmed: IntCounter,
    pub nacked: IntCounter,
    pub returned: IntCounter,
    pub failed: IntCounter,
    pub dropped: IntCounter,
    pub resends: IntCounter,
}

impl Health {
    pub(super) fn registered(registry: &Registry) -> Self {
        fn register<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
            let metric = metric.expect("valid names");
            registry.register(Box::new(metric.clone())).expect("each metric is registered once");
            metric
        }
        let gauges = |name, help, labels| register(registry, IntGaugeVec::new(Opts::new(name, help), labels));
        let counters =
            |name, help, labels| register(registry, IntCounterVec::new(Opts::new(name, help), labels));

        let build = gauges("keyway_build_info", "Always 1, labelled with the running version.", &["version"]);
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        let reload =
            IntGauge::new("keyway_config_last_reload_successful", "Whether the rules last read were taken.");
        let health = Self {
            last_reload_successful: register(registry, reload),
            connections: gauges("keyway_connections", "Open client connections.", &["protocol"]),
            upstream_up: gauges("keyway_upstream_up", "Whether the upstream answers.", &["upstream"]),
            deliveries: counters(
                "keyway_deliveries_total",
                "What became of deliveries.",
                &["upstream", "result"],
            ),
            resends: counters(
                "keyway_resends_total",
                "Deliveries sent again after a lost link.",
                &["upstream"],
            ),
            declare_errors: counters(
                "keyway_declare_errors_total",
                "Items of `declare` that failed.",
                &["upstream"],
            ),
        };
        health.last_reload_successful.set(1);
        health
    }

    pub fn connections(&self, protocol: Protocol) -> IntGauge {
        self.connections.with_label_values(&[protocol.name()])
    }

    /// `None` for an upstream that left the rules.
    pub fn set_upstream_up(&self, name: &str, up: Option<bool>) {
        match up {
            Some(up) => self.upstream_up.with_label_values(&[name]).set(up.into()),
            None => drop(self.upstream_up.remove_label_values(&[name])),
        }
    }

    pub fn declare_errors(&self, upstream: &str) -> IntCounter {
        self.declare_errors.with_label_values(&[upstream])
    }

    pub fn upstream(&self, name: &str) -> UpstreamMetrics {
        // The crate hashes label values with no separator. No result ends with another, so no two pairs collide.
        let result = |result| self.deliveries.with_label_values(&[name, result]);
        UpstreamMetrics {
            confirmed: result("confirmed"),
            nacked: result("nacked"),
            returned: result("returned"),
            failed: result("failed"),
            dropped: result("dropped"),
            resends: self.resends.with_label_values(&[name]),
        }
    }
}
