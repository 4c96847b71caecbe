//! The counts as Prometheus reads them.

use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

use super::Metrics;
use super::specs::Counter;

impl Metrics {
    /// The Prometheus text format. Scrapes must take turns.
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
        let folded: Vec<_> = self.positions.list().into_iter().map(|place| (place.into(), 1.0)).collect();
        if !folded.is_empty() {
            let help = "1 for the position after these words, which keeps taking new values and is folded in shapes.";
            families.push(exported(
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

/// A counter or a gauge, from each series' label values and number.
pub fn exported(
    name: &str,
    help: &str,
    kind: MetricType,
    labels: &[&str],
    rows: Vec<(Vec<String>, f64)>,
) -> MetricFamily {
    let metric = |(values, number): (Vec<String>, f64)| {
        let pairs = labels.iter().zip(values).map(|(name, value)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.to_string());
            pair.set_value(value);
            pair
        });
        // The encoder reads the one that the family's type names.
        let mut metric = Metric::from_label(pairs.collect());
        let (mut counter, mut gauge) = (proto::Counter::default(), proto::Gauge::default());
        counter.set_value(number);
        gauge.set_value(number);
        metric.set_counter(counter);
        metric.set_gauge(gauge);
        metric
    };
    let mut family = MetricFamily::default();
    family.set_name(name.into());
    family.set_help(help.into());
    family.set_field_type(kind);
    family.set_metric(rows.into_iter().map(metric).collect());
    family
}
