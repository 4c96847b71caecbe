//! How many different keys each exchange has seen lately: a HyperLogLog for each `publishes` series.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};

use foldhash::quality::RandomState;

use super::family::Slot;
use super::labels::OTHER;

/// 4,096 registers give an error of about 1.6%.
const INDEX_BITS: u32 = 12;
const REGISTERS: usize = 1 << INDEX_BITS;
const MOST_EXCHANGES: usize = 50;

type Registers = Box<[AtomicU8]>;

pub struct Distinct {
    hasher: RandomState,
    /// By slot. Of the two halves, one is being filled and the other holds the period before.
    sketches: Box<[OnceLock<[Registers; 2]>]>,
    period: AtomicUsize,
}

impl Distinct {
    pub fn new(slots: usize) -> Self {
        Self {
            hasher: RandomState::default(),
            sketches: (0..slots).map(|_| OnceLock::new()).collect(),
            period: AtomicUsize::new(0),
        }
    }

    /// It seldom writes, so threads do not contend for the registers.
    pub fn add(&self, slot: Slot, key: &[u8]) {
        let halves = self.sketches[slot.index()]
            .get_or_init(|| [(); 2].map(|()| (0..REGISTERS).map(|_| AtomicU8::new(0)).collect()));
        let hash = self.hasher.hash_one(key);
        let (register, rank) = (
            &halves[self.period() % 2][hash as usize % REGISTERS],
            (hash | 1 << (INDEX_BITS - 1)).leading_zeros() as u8 + 1,
        );
        if register.load(Relaxed) < rank {
            register.fetch_max(rank, Relaxed);
        }
    }

    fn period(&self) -> usize {
        self.period.load(Relaxed)
    }

    /// Forgets the period before the one that ends now.
    pub fn begin_period(&self) {
        let next = self.period() + 1;
        self.sketches.iter().filter_map(OnceLock::get).for_each(|halves| clear(&halves[next % 2]));
        self.period.store(next, Relaxed);
    }

    pub fn forget(&self, slot: Slot) {
        self.sketches[slot.index()].get().into_iter().flatten().for_each(|half| clear(half));
    }

    /// The estimate for each exchange, given the exchange of each slot. All but the busiest exchanges are summed
    /// into one.
    pub fn by_exchange(&self, slots: impl Iterator<Item = (String, Slot)>) -> BTreeMap<String, f64> {
        let mut unions = BTreeMap::<_, Vec<u8>>::new();
        for (exchange, slot) in slots {
            let union = unions.entry(exchange).or_insert_with(|| vec![0; REGISTERS]);
            for half in self.sketches[slot.index()].get().into_iter().flatten() {
                union
                    .iter_mut()
                    .zip(half)
                    .for_each(|(most, register)| *most = register.load(Relaxed).max(*most));
            }
        }
        let mut estimates: Vec<_> =
            unions.into_iter().map(|(exchange, union)| (exchange, estimate(&union))).collect();
        estimates.sort_by(|a, b| b.1.total_cmp(&a.1));
        let mut capped = BTreeMap::new();
        for (rank, (exchange, keys)) in estimates.into_iter().enumerate() {
            *capped.entry(if rank < MOST_EXCHANGES { exchange } else { OTHER.into() }).or_default() += keys;
        }
        capped
    }
}

fn clear(registers: &[AtomicU8]) {
    registers.iter().for_each(|register| register.store(0, Relaxed));
}

fn estimate(registers: &[u8]) -> f64 {
    let count = REGISTERS as f64;
    let harmonic: f64 = registers.iter().map(|&rank| 0.5f64.powi(rank.into())).sum();
    let (raw, empty) = (
        0.7213 / (1.0 + 1.079 / count) * count * count / harmonic,
        registers.iter().filter(|&&rank| rank == 0).count(),
    );
    // With few keys, counting the empty registers is the better estimate.
    if raw <= 2.5 * count && empty > 0 { count * (count / empty as f64).ln() } else { raw }.round()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimates_are_close_and_last_two_periods() {
        for keys in [1u32, 300, 200_000] {
            let distinct = Distinct::new(1);
            (0..2 * keys).for_each(|key| distinct.add(Slot::default(), (key % keys).to_string().as_bytes()));
            let estimate = || distinct.by_exchange([("e".into(), Slot::default())].into_iter())["e"];
            distinct.begin_period();
            assert!((estimate() / f64::from(keys) - 1.0).abs() < 0.1, "{} for {keys}", estimate());
            distinct.begin_period();
            assert_eq!(estimate(), 0.0);
        }
    }
}
