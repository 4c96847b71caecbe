//! The metrics that are not counts of publishes.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::proto::{LabelPair, MetricFamily, MetricType};
use prometheus::{
    Gauge, GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge,
    IntGaugeVec, Opts, Registry,
};

use super::Protocol;
use super::deliveries::{Delivered, Deliveries};
use super::encode::metric_family;
use crate::policy::Snapshot;

const CONFIRM_BUCKETS: [f64; 9] = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1.0, 5.0];

pub struct Health {
    last_reload: Mutex<Reload>,
    last_reload_successful: IntGauge,
    config: [Gauge; 4],
    pub(super) buffered_bytes: IntGauge,
    pub(super) tasks: IntGauge,
    pub panics: IntCounter,
    pub(super) distinct_keys: GaugeVec,
    connections: IntGaugeVec,
    upstream_up: IntGaugeVec,
    down: Mutex<HashSet<String>>,
    upstream_blocked: IntGaugeVec,
    upstreams: Mutex<BTreeMap<String, Arc<UpstreamMetrics>>>,
    /// Of those in the rules, so that their series stay although nothing uses them.
    current_upstreams: Mutex<Vec<Arc<UpstreamMetrics>>>,
    confirm_seconds: HistogramVec,
    resends: IntCounterVec,
    declare_errors: IntCounterVec,
}

/// The last time that the rules were read.
#[derive(Clone)]
pub struct Reload {
    pub time: SystemTime,
    pub error: Option<String>,
}

/// One upstream's metrics, looked up once.
pub struct UpstreamMetrics {
    name: String,
    pub deliveries: Deliveries,
    pub resends: IntCounter,
    pub confirm_seconds: Histogram,
    pub blocked: IntGauge,
    pub declare_errors: IntCounter,
}

impl UpstreamMetrics {
    /// Counts a connection that the broker has blocked. It is logged only if no other is blocked yet.
    pub fn block(&self, reason: &[u8]) -> Counted {
        if self.blocked.get() == 0 {
            tracing::warn!(upstream = self.name, cause = crate::key::text(reason), "upstream is blocked");
        }
        Counted::within(&self.blocked)
    }
}

/// Counts as one in a gauge for as long as it lives.
pub struct Counted(IntGauge);

impl Counted {
    pub fn within(gauge: &IntGauge) -> Self {
        gauge.inc();
        Self(gauge.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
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

        #[cfg(target_os = "linux")]
        registry
            .register(Box::new(prometheus::process_collector::ProcessCollector::for_self()))
            .expect("it is registered once");
        let build = gauges("keyway_build_info", "Always 1, labelled with the running version.", &["version"]);
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        let config = [
            ("keyway_config_hash", "A hash of the rules file that is being served."),
            ("keyway_config_bytes", "The size of the rules file that is being served."),
            ("keyway_config_bindings", "The bindings in the rules that are being served."),
            ("keyway_config_compile_seconds", "How long those rules took to read and compile."),
        ];
        let reload =
            IntGauge::new("keyway_config_last_reload_successful", "Whether the rules last read were taken.");
        let buffered = IntGauge::new("keyway_buffered_bytes", "What counts against max_buffered_bytes.");
        let tasks = IntGauge::new("keyway_tasks", "Tasks that are alive, on all threads.");
        let distinct = Opts::new(
            "keyway_distinct_keys",
            "An estimate of the different routing keys of the last minutes.",
        );
        let confirms = HistogramOpts::new(
            "keyway_confirm_seconds",
            "The time to the broker's confirm, for a sample of deliveries.",
        );
        Self {
            last_reload: Mutex::new(Reload { time: SystemTime::now(), error: None }),
            last_reload_successful: register(registry, reload),
            config: config.map(|(name, help)| register(registry, Gauge::new(name, help))),
            buffered_bytes: register(registry, buffered),
            tasks: register(registry, tasks),
            panics: register(registry, IntCounter::new("keyway_panics_total", "Panics, each of them a bug.")),
            distinct_keys: register(registry, GaugeVec::new(distinct, &["exchange"])),
            connections: gauges("keyway_connections", "Open client connections.", &["protocol"]),
            upstream_up: gauges("keyway_upstream_up", "Whether the upstream answers.", &["upstream"]),
            upstream_blocked: gauges(
                "keyway_upstream_blocked",
                "Connections that the broker has blocked.",
                &["upstream"],
            ),
            down: Mutex::default(),
            upstreams: Mutex::default(),
            current_upstreams: Mutex::default(),
            confirm_seconds: register(
                registry,
                HistogramVec::new(confirms.buckets(CONFIRM_BUCKETS.into()), &["upstream"]),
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
        }
    }

    pub(super) fn describe(&self, snapshot: &Snapshot) {
        let facts = &snapshot.facts;
        let values =
            [facts.hash as f64, facts.bytes as f64, facts.bindings as f64, facts.compile_time.as_secs_f64()];
        self.config.iter().zip(values).for_each(|(gauge, value)| gauge.set(value));
        *self.current_upstreams.lock() =
            snapshot.upstreams().map(|(_, it)| self.upstream(&it.name)).collect();
        self.forget_old_upstreams();
        self.note_reload(None);
    }

    /// An idle client can keep the counters of an upstream that has left the rules, but not its series.
    pub(super) fn hide_old_upstreams(&self, families: &mut Vec<MetricFamily>) {
        self.forget_old_upstreams();
        let current = self.current_upstreams.lock();
        let current = HashSet::<&str>::from_iter(current.iter().map(|it| &*it.name));
        let is_old = |label: &LabelPair| label.name() == "upstream" && !current.contains(label.value());
        families.retain_mut(|family| {
            family.mut_metric().retain(|series| !series.get_label().iter().any(is_old));
            !family.get_metric().is_empty()
        });
    }

    fn forget_old_upstreams(&self) {
        for (name, _) in self.upstreams.lock().extract_if(.., |_, metrics| Arc::strong_count(metrics) == 1) {
            drop(self.resends.remove_label_values(&[&name]));
            drop(self.confirm_seconds.remove_label_values(&[&name]));
            drop(self.upstream_blocked.remove_label_values(&[&name]));
            drop(self.declare_errors.remove_label_values(&[&name]));
        }
    }

    pub fn note_reload(&self, error: Option<String>) {
        self.last_reload_successful.set(error.is_none().into());
        *self.last_reload.lock() = Reload { time: SystemTime::now(), error };
    }

    pub fn last_reload(&self) -> Reload {
        self.last_reload.lock().clone()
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
        let mut down = self.down.lock();
        let _changed = if up == Some(false) { down.insert(name.into()) } else { down.remove(name) };
    }

    pub fn is_down_or_blocked(&self, upstream: &str) -> bool {
        let is_down = self.down.lock().contains(upstream);
        is_down || self.upstreams.lock().get(upstream).is_some_and(|metrics| metrics.blocked.get() > 0)
    }

    pub fn upstream(&self, name: &str) -> Arc<UpstreamMetrics> {
        let mut upstreams = self.upstreams.lock();
        let metrics = upstreams.entry(name.to_owned()).or_insert_with(|| {
            Arc::new(UpstreamMetrics {
                name: name.to_owned(),
                deliveries: Deliveries::default(),
                resends: self.resends.with_label_values(&[name]),
                confirm_seconds: self.confirm_seconds.with_label_values(&[name]),
                blocked: self.upstream_blocked.with_label_values(&[name]),
                declare_errors: self.declare_errors.with_label_values(&[name]),
            })
        });
        metrics.clone()
    }

    pub(super) fn deliveries(&self) -> MetricFamily {
        let upstreams = self.upstreams.lock();
        let rows = upstreams.iter().flat_map(|(name, metrics)| {
            let total = |result| metrics.deliveries.total(&[result]) as f64;
            Delivered::NAMES.map(|(result, label)| (vec![label.into(), name.clone()], total(result)))
        });
        let (name, help) = ("keyway_deliveries_total", "What became of deliveries.");
        metric_family(name, help, MetricType::COUNTER, &["result", "upstream"], rows.collect())
    }
}
