//! A counter with a capped number of series and an exact total.
//!
//! A series is a slot in one array for each thread, so counting takes no lock and shares no cache line.
//! When the slots run short, labels are folded into `__other__`, from the last to the first.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arc_swap::{ArcSwap, Cache};
use crossbeam::queue::ArrayQueue;
use parking_lot::{Mutex, MutexGuard};
use prometheus::core::{Collector, Desc};
use prometheus::proto::{MetricFamily, MetricType};

use super::encode::metric_family;
use super::labels::{Labels, OTHER};
use super::signals::Signals;
use super::specs::Spec;

/// Slots kept for the series in which every open label is folded. Those must always fit.
const LAST_RESORT: usize = 20;
/// Slots kept for swapping in a newly frequent series.
pub const SWAPS: usize = 8;
const SAMPLES: usize = 2048;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Slot(u16);

impl Slot {
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// One thread's counts, by slot. Nobody else writes to them, so adding needs no atomic instruction.
pub struct Shard(Arc<[AtomicU64]>);

impl Shard {
    pub fn of(counts: &Arc<[AtomicU64]>) -> Self {
        Self(counts.clone())
    }

    #[inline]
    pub fn add(&mut self, index: usize) {
        let count = &self.0[index];
        count.store(count.load(Relaxed) + 1, Relaxed);
    }
}

#[derive(Clone, Default)]
struct Index {
    slots: foldhash::HashMap<Arc<Labels>, Slot>,
    /// By slot. A retired slot keeps its labels until it is used again.
    labels: Vec<Arc<Labels>>,
    free: Vec<Slot>,
}

#[derive(Clone)]
pub struct Family(Arc<Shared>);

struct Shared {
    spec: &'static Spec,
    description: Desc,
    index: Arc<ArcSwap<Index>>,
    /// For rare events, which any thread may count.
    common: Arc<[AtomicU64]>,
    /// The lock also orders changes to the index.
    counts: Mutex<Counts>,
    signals: Arc<Signals>,
    /// Some of the labels that found no slot.
    samples: ArrayQueue<Box<Labels>>,
}

struct Counts {
    /// `common`, and every [`Shard`].
    shards: Vec<Arc<[AtomicU64]>>,
    /// By slot: the counts moved in from retired slots, less those moved out. It wraps around.
    transfers: Vec<u64>,
    /// Slots whose series has ended but that a thread may still add to, each with the slot that its count moves to.
    retired: Vec<(Slot, Slot)>,
}

/// One thread's handle on a family. Using it writes to nothing that another thread does.
pub struct View {
    family: Family,
    index: Cache<Arc<ArcSwap<Index>>, Arc<Index>>,
    pub shard: Shard,
}

impl View {
    pub fn new(family: &Family) -> Self {
        let shard = Shard::of(family.0.counts.lock().shards.push_mut(zeros(family.capacity())));
        Self { family: family.clone(), index: Cache::new(family.0.index.clone()), shard }
    }

    /// As [`Family::slot`].
    #[inline]
    pub fn slot(&mut self, labels: &Labels, overflow: &mut Option<Slot>) -> (Slot, bool) {
        self.family.slot(self.index.load(), labels, overflow)
    }
}

impl Counts {
    fn merge_retired_series(&mut self) {
        for (slot, successor) in self.retired.clone() {
            let count = self.total(slot);
            self.transfers[slot.index()] = self.transfers[slot.index()].wrapping_sub(count);
            self.transfers[successor.index()] = self.transfers[successor.index()].wrapping_add(count);
        }
    }

    fn total(&self, slot: Slot) -> u64 {
        let by_thread = self.shards.iter().map(|shard| shard[slot.index()].load(Relaxed));
        by_thread.fold(self.transfers[slot.index()], u64::wrapping_add)
    }
}

pub fn zeros(count: usize) -> Arc<[AtomicU64]> {
    (0..count).map(|_| AtomicU64::new(0)).collect()
}

impl Family {
    pub fn new(spec: &'static Spec, signals: Arc<Signals>) -> Self {
        let names = spec.labels.iter().map(|name| name.to_string()).collect();
        let unused = Arc::new(Labels::new(&vec![OTHER.as_bytes(); spec.labels.len()]));
        let index = Index {
            labels: vec![unused; spec.capacity],
            free: (0..spec.capacity as u16).rev().map(Slot).collect(),
            ..Index::default()
        };
        let common = zeros(spec.capacity);
        let counts =
            Counts { shards: vec![common.clone()], transfers: vec![0; spec.capacity], retired: Vec::new() };
        Self(Arc::new(Shared {
            spec,
            description: Desc::new(spec.name.into(), spec.help.into(), names, Default::default())
                .expect("valid names"),
            index: ArcSwap::from_pointee(index).into(),
            common,
            counts: Mutex::new(counts),
            signals,
            samples: ArrayQueue::new(SAMPLES),
        }))
    }

    pub fn capacity(&self) -> usize {
        self.0.spec.capacity
    }

    pub fn count(&self, labels: &Labels) {
        self.0.common[self.slot(&self.0.index.load(), labels, &mut None).0.index()].fetch_add(1, Relaxed);
    }

    pub fn labels_of(&self, slot: Slot) -> Arc<Labels> {
        self.0.index.load().labels[slot.index()].clone()
    }

    /// Where to count `labels`, and whether that series has exactly those labels.
    /// `overflow` remembers the folded series, for labels that differ only in their last open one.
    #[inline]
    fn slot(&self, index: &Index, labels: &Labels, overflow: &mut Option<Slot>) -> (Slot, bool) {
        let find = |labels: &Labels, reserve: usize| {
            let known = index.slots.get(labels).copied();
            // The lock is taken once for each new series, and never once the slots have run short.
            known.or_else(|| {
                (index.free.len() > reserve).then(|| self.admit(&self.0.counts.lock(), labels, reserve))?
            })
        };
        if let Some(slot) = find(labels, self.reserve(0)) {
            return (slot, true);
        }
        if !self.0.samples.is_full() {
            let _lossy = self.0.samples.push(Box::new(labels.clone()));
        } else if self.0.signals.wants_samples() {
            self.0.signals.set_wants_samples(false);
        }
        (*overflow.get_or_insert_with(|| self.fold(labels, find)), false)
    }

    /// The nearest series with folded labels that `find` has or can make.
    fn fold(&self, labels: &Labels, find: impl Fn(&Labels, usize) -> Option<Slot>) -> Slot {
        let (open, mut labels) = (self.0.spec.open_labels, labels.clone());
        let found = (1..=open).find_map(|folds| {
            labels = labels.replacing(open - folds, OTHER.as_bytes());
            find(&labels, self.reserve(folds))
        });
        found.unwrap_or_default()
    }

    /// How many slots a series with so many folded labels must leave free.
    fn reserve(&self, folds: usize) -> usize {
        let Spec { open_labels, capacity, .. } = *self.0.spec;
        if folds == open_labels { 0 } else { LAST_RESORT + SWAPS + (open_labels - 1 - folds) * capacity / 16 }
    }

    fn edit<T>(&self, _lock: &Counts, change: impl FnOnce(&mut Index) -> T) -> T {
        let mut index = Index::clone(&self.0.index.load());
        let result = change(&mut index);
        self.0.index.store(Arc::new(index));
        result
    }

    fn admit(&self, lock: &Counts, labels: &Labels, reserve: usize) -> Option<Slot> {
        let index = self.0.index.load();
        if let known @ Some(_) = index.slots.get(labels).copied() {
            return known;
        }
        let slot = *index.free.get(reserve..)?.last()?;
        self.edit(lock, |index| {
            index.free.pop();
            index.labels[slot.index()] = Arc::new(labels.clone());
            index.slots.insert(index.labels[slot.index()].clone(), slot);
        });
        Some(slot)
    }

    pub fn drain_samples(&self) -> impl Iterator<Item = Box<Labels>> {
        std::iter::from_fn(|| self.0.samples.pop()).take(SAMPLES)
    }

    pub fn has(&self, labels: &Labels) -> bool {
        self.0.index.load().slots.contains_key(labels)
    }

    /// Every series with its count.
    pub fn series(&self) -> Vec<(Arc<Labels>, Slot, u64)> {
        let mut counts = self.0.counts.lock();
        counts.merge_retired_series();
        self.0
            .index
            .load()
            .slots
            .iter()
            .map(|(labels, &slot)| (labels.clone(), slot, counts.total(slot)))
            .collect()
    }

    /// Gives `labels` a series in place of the one in `evicted`, whose count moves to `__other__`.
    pub fn swap(&self, evicted: Slot, labels: &Labels) -> Option<Slot> {
        let slot = self.admit(&self.0.counts.lock(), labels, LAST_RESORT)?;
        self.retire(vec![evicted]);
        Some(slot)
    }

    /// Ends these series. Their counts move to `__other__`.
    pub fn retire(&self, slots: Vec<Slot>) {
        let counts = self.0.counts.lock();
        let successor =
            |slot| self.fold(&self.labels_of(slot), |labels, reserve| self.admit(&counts, labels, reserve));
        let transfers = slots.into_iter().map(|slot| (slot, successor(slot))).collect();
        self.end_series(counts, transfers);
    }

    /// Ends these series. Each count moves to the given labels, if those have or can get a series.
    pub fn merge(&self, merges: Vec<(Slot, Labels)>) {
        let counts = self.0.counts.lock();
        let admit = |labels: &Labels, reserve| self.admit(&counts, labels, reserve);
        let successor =
            |labels: &Labels| admit(labels, LAST_RESORT).unwrap_or_else(|| self.fold(labels, admit));
        let transfers = merges.iter().map(|(slot, labels)| (*slot, successor(labels))).collect();
        self.end_series(counts, transfers);
    }

    fn end_series(&self, mut counts: MutexGuard<'_, Counts>, transfers: Vec<(Slot, Slot)>) {
        if !transfers.is_empty() {
            self.edit(&counts, |index| {
                transfers.iter().for_each(|(slot, _)| _ = index.slots.remove(&index.labels[slot.index()]))
            });
            counts.retired.extend(transfers);
            self.0.signals.begin_epoch();
        }
    }

    /// Frees the retired slots. By now, every thread has seen the new epoch or has been idle.
    pub fn release_retired(&self) {
        let mut counts = self.0.counts.lock();
        if !counts.retired.is_empty() {
            counts.merge_retired_series();
            self.edit(&counts, |index| index.free.extend(counts.retired.iter().map(|(slot, _)| slot)));
            counts.retired.clear();
        }
    }
}

impl Collector for Family {
    fn desc(&self) -> Vec<&Desc> {
        vec![&self.0.description]
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let Spec { name, help, labels, .. } = *self.0.spec;
        let rows =
            self.series().into_iter().map(|(labels, _, count)| (labels.values().collect(), count as f64));
        vec![metric_family(name, help, MetricType::COUNTER, labels, rows.collect())]
    }
}
