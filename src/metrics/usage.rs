//! How often and how recently each binding and rename was used. The figures of an unchanged rule survive a reload.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use parking_lot::Mutex;

use super::family::{Shard, zeros};
use crate::policy::{RuleName, Snapshot};

#[derive(Default)]
pub struct Usage(Mutex<RuleCounts>);

#[derive(Default)]
struct RuleCounts {
    generation: u64,
    rules: Arc<[RuleName]>,
    /// For each thread, by rule.
    shards: Vec<Arc<[AtomicU64]>>,
    /// By rule: the hits under earlier snapshots, and the figures as of the last update.
    figures: Vec<(u64, Figures)>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Figures {
    pub hits: u64,
    pub last_used: Option<SystemTime>,
}

impl Usage {
    /// Call before anything is decided with `snapshot`.
    pub fn adopt(&self, snapshot: &Snapshot) {
        let (old_rules, old_figures) = self.report();
        let used: HashMap<_, _> =
            old_rules.iter().zip(old_figures).filter(|(_, figures)| figures.hits > 0).collect();
        let figures = snapshot.rule_names.iter().map(|rule| used.get(rule).copied().unwrap_or_default());
        let figures = figures.map(|figures| (figures.hits, figures)).collect();
        let counts = RuleCounts {
            generation: snapshot.generation,
            rules: snapshot.rule_names.clone(),
            shards: Vec::new(),
            figures,
        };
        let _freed_outside_the_lock = std::mem::replace(&mut *self.0.lock(), counts);
    }

    /// `None` if a reload has replaced the snapshot of that generation.
    pub(super) fn new_shard(&self, generation: u64) -> Option<Shard> {
        let counts = &mut *self.0.lock();
        (counts.generation == generation)
            .then(|| Shard::of(counts.shards.push_mut(zeros(counts.rules.len()))))
    }

    pub(super) fn update(&self) {
        let (RuleCounts { shards, figures, .. }, now) = (&mut *self.0.lock(), SystemTime::now());
        for (rule, (carried, figures)) in figures.iter_mut().enumerate() {
            let hits = shards.iter().fold(*carried, |hits, shard| hits + shard[rule].load(Relaxed));
            if hits > figures.hits {
                *figures = Figures { hits, last_used: Some(now) };
            }
        }
    }

    pub fn report(&self) -> (Arc<[RuleName]>, Vec<Figures>) {
        self.update();
        let counts = self.0.lock();
        (counts.rules.clone(), counts.figures.iter().map(|figures| figures.1).collect())
    }
}
