//! Lets a newly frequent label take the place of a quiet one, once a family is full.

use heavykeeper::TopK;

use super::family::{Family, SWAPS, Slot};
use super::labels::Labels;

/// A series' activity is multiplied by this at each step, so it covers about as many steps as the sketch.
const DECAY: f64 = 0.97;
/// The activity that one publish has decayed to after a quarter of an hour.
const STALE: f64 = 1e-12;
const SKETCH_STEPS: u32 = 30;
/// Fewer samples than this may be chance.
const FEWEST_SAMPLES: u64 = 3;

#[derive(Default)]
pub struct Rotation {
    /// By slot: the count at the last step, and a decaying sum of its growth.
    activity: Vec<(u64, f64)>,
    overflow: Option<Overflow>,
}

/// The labels that found no slot lately.
struct Overflow {
    frequent: TopK<Labels>,
    steps: u32,
    sampled: f64,
    /// What the folded series gained meanwhile. The samples stand for that many publishes.
    folded: f64,
}

impl Rotation {
    /// Calls `observe` for each sample and each series, with its count. Returns the slots whose series ended.
    pub fn step(&mut self, family: &Family, mut observe: impl FnMut(&Labels, u64)) -> Vec<Slot> {
        for labels in family.drain_samples() {
            let overflow = self.overflow.get_or_insert_with(|| Overflow {
                frequent: TopK::with_seed(4 * SWAPS, 1024, 3, 0.9, fastrand::u64(..)),
                steps: 0,
                sampled: 0.0,
                folded: 0.0,
            });
            observe(&labels, 1);
            overflow.frequent.add(&*labels, 1);
            overflow.sampled += 1.0;
        }

        let (mut evictable, mut folded) = (Vec::new(), 0.0);
        for (labels, slot, count) in family.series() {
            observe(&labels, count);
            let (seen, activity) = self.activity_of(slot.index());
            let growth = count.saturating_sub(std::mem::replace(seen, count)) as f64;
            *activity = *activity * DECAY + growth;
            // A folded series stays, so that its count never falls.
            if labels.is_folded() { folded += growth } else { evictable.push((*activity, slot)) }
        }
        family.release_retired();

        // Stale series are ended only when slots are scarce: moving their counts to `__other__` looks like traffic.
        let is_crowded = evictable.len() > family.capacity() / 2;
        let mut ended: Vec<_> = evictable
            .extract_if(.., |(activity, _)| is_crowded && *activity < STALE)
            .map(|(_, slot)| slot)
            .collect();
        family.retire(ended.clone());
        ended.iter().for_each(|slot| *self.activity_of(slot.index()) = (0, 0.0));

        let Some(mut overflow) = self.overflow.take() else { return ended };
        overflow.folded += folded;
        overflow.steps += 1;
        evictable.sort_by(|a, b| a.0.total_cmp(&b.0));
        let scale = (overflow.folded / overflow.sampled).max(1.0);
        let candidates = overflow.frequent.list();
        let candidates =
            candidates.iter().filter(|node| node.count >= FEWEST_SAMPLES && !family.has(&node.item));
        for (candidate, (evicted_activity, evicted)) in candidates.zip(evictable).take(SWAPS) {
            let estimate = candidate.count as f64 * scale;
            // The margin keeps equally busy labels from replacing each other over and over.
            if estimate > 2.0 * evicted_activity
                && let Some(slot) = family.swap(evicted, &candidate.item)
            {
                *self.activity_of(slot.index()) = (0, estimate);
                *self.activity_of(evicted.index()) = (0, 0.0);
                ended.push(evicted);
            }
        }
        self.overflow = (overflow.steps < SKETCH_STEPS).then_some(overflow);
        ended
    }

    fn activity_of(&mut self, slot: usize) -> &mut (u64, f64) {
        if self.activity.len() <= slot {
            self.activity.resize(slot + 1, (0, 0.0));
        }
        &mut self.activity[slot]
    }
}

#[cfg(test)]
mod tests {
    use super::super::specs::UNKNOWN_PREFIXES;
    use super::*;

    #[test]
    fn after_a_flood_the_total_is_exact_and_a_frequent_label_gets_in() {
        let family = Family::new(&UNKNOWN_PREFIXES, Default::default());
        let labels = |exchange: &str, prefix: &[u8]| Labels::new(&[b"acme", exchange.as_bytes(), prefix]);
        let count = |labels: Labels| family.count(&labels);
        let (mut rotation, mut random) = (Rotation::default(), fastrand::Rng::with_seed(1));
        for n in 0..50_000 {
            count(labels(&format!("e{}", n % 500), &random.u64(..).to_be_bytes()));
            if n % 5000 == 0 {
                rotation.step(&family, |_, _| {});
            }
        }
        for _ in 0..3 {
            (0..20).for_each(|_| count(labels("events", b"ordres")));
            rotation.step(&family, |_, _| {});
        }

        let series = family.series();
        assert!(series.len() <= UNKNOWN_PREFIXES.capacity);
        assert_eq!(series.iter().map(|series| series.2).sum::<u64>(), 50_060);
        assert!(series.iter().any(|series| *series.0 == labels("events", b"ordres") && series.2 >= 20));

        for _ in 0..1200 {
            count(labels("events", b"ordres"));
            rotation.step(&family, |_, _| {});
        }
        let later = family.series();
        assert!(later.len() < series.len() - 20, "stale series stayed");
        assert_eq!(later.iter().map(|series| series.2).sum::<u64>(), 51_260);
    }
}
