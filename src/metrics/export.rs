//! The counts as Prometheus reads them.

use prometheus::TextEncoder;
use prometheus::proto::MetricType;

use super::Metrics;
use super::encode::metric_family;
use super::specs::Counter;

impl Metrics {
    /// The Prometheus text format. Two calls must not run at once, since each resets and refills a gauge.
    pub fn render(&self, buffered_bytes: usize, tasks: usize) -> prometheus::Result<String> {
        self.health.buffered_bytes.set(buffered_bytes as i64);
        self.health.tasks.set(tasks as i64);
        self.health.distinct_keys.reset();
        let slots = self
            .family(Counter::Publishes)
            .series()
            .into_iter()
            .filter_map(|(labels, slot, _)| Some((labels.values().nth(1)?, slot)));
        for (exchange, keys) in self.distinct.by_exchange(slots) {
            self.health.distinct_keys.with_label_values(&[exchange]).set(keys);
        }
        let mut families = self.registry.gather();
        families.push(self.health.deliveries());
        self.health.hide_old_upstreams(&mut families);
        let folded: Vec<_> = self.positions.list().into_iter().map(|place| (place.into(), 1.0)).collect();
        if !folded.is_empty() {
            let help = "1 for the position after these words, which keeps taking new values and is folded in shapes.";
            families.push(metric_family(
                "keyway_high_cardinality",
                help,
                MetricType::GAUGE,
                &["exchange", "after"],
                folded,
            ));
        }
        TextEncoder::new().encode_to_string(&families)
    }
}
