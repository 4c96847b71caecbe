//! Building the `prometheus` crate's form of a metric from rows of labels and numbers.

use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

/// A counter or a gauge, from each series' label values and number.
pub fn metric_family(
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
