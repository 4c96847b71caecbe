//! The background thread: everything about the metrics that is not counting.

use std::sync::Weak;
use std::time::Duration;

use super::Metrics;
use super::labels::{Labels, OTHER};
use super::positions::Learner;
use super::rotation::Rotation;
use super::specs::Counter;

/// The distinct keys are those of this period and the one before.
const DISTINCT_PERIOD_STEPS: u64 = 150;
/// How many seconds of totals the status page can show.
const HISTORY_STEPS: usize = 300;

/// Takes a step each second, until [`Metrics`] is dropped.
pub fn run(metrics: &Weak<Metrics>) {
    let mut rotations = <[Rotation; Counter::COUNT]>::default();
    let mut learner = Learner::default();
    for step in 1.. {
        let Some(metrics) = metrics.upgrade() else { return };
        let [publishes, shapes, others @ ..] = &mut rotations;
        for slot in publishes.step(metrics.family(Counter::Publishes), |_, _| {}) {
            metrics.distinct.forget(slot);
        }
        shapes.step(metrics.family(Counter::Shapes), |labels, count| {
            let [_, exchange, shape] = labels.array();
            learner.observe(exchange.as_bytes(), shape.as_bytes(), count);
        });
        if learner.conclude(&metrics.positions) {
            merge_folded_shapes(&metrics);
        }
        let families = &metrics.families[Counter::Shapes as usize + 1..];
        for (rotation, family) in others.iter_mut().zip(families) {
            rotation.step(family, |_, _| {});
        }

        metrics.signals.set_wants_samples(true);

        if step % DISTINCT_PERIOD_STEPS == 0 {
            metrics.distinct.begin_period();
            metrics.signals.begin_epoch();
        }
        metrics.usage.update();
        metrics.tap.forget_gone();
        let totals = metrics.totals();
        let mut history = metrics.history();
        history.push_back(totals);
        if history.len() > HISTORY_STEPS + 1 {
            history.pop_front();
        }
        drop(history);
        drop(metrics);
        std::thread::sleep(Duration::from_secs(1));
    }
}

/// After a position is folded, moves the counts of the shapes that it covers to the folded shape.
fn merge_folded_shapes(metrics: &Metrics) {
    for family in [metrics.family(Counter::Shapes), metrics.family(Counter::Misses)] {
        let obsolete = family.series().into_iter().filter_map(|(labels, slot, _)| {
            let [_, exchange, shape] = labels.array();
            let folded = metrics.positions.apply(exchange.as_bytes(), shape.as_bytes().into());
            let successor: Labels = labels.replacing(2, &folded);
            (shape != OTHER && successor != *labels).then_some((slot, successor))
        });
        family.merge(obsolete.collect());
    }
    metrics.signals.begin_epoch();
}
