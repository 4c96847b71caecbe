//! Where a scenario's decisions come from: a seed, or a fuzzer's bytes.

use fastrand::Rng;

pub struct Choices<'a> {
    /// One is used for each choice. The generator takes over when they run out.
    bytes: &'a [u8],
    random: Rng,
}

impl<'a> Choices<'a> {
    #[cfg(test)]
    pub fn of_seed(seed: u64) -> Self {
        Self { bytes: &[], random: Rng::with_seed(seed) }
    }

    pub fn of_bytes(bytes: &'a [u8]) -> Self {
        Self { bytes, random: Rng::with_seed(0) }
    }

    /// `count` is at most 256.
    pub fn below(&mut self, count: usize) -> usize {
        match self.bytes.split_off_first() {
            Some(&byte) => usize::from(byte) % count,
            None => self.random.usize(..count),
        }
    }

    pub fn percent(&mut self, chance: usize) -> bool {
        self.below(100) < chance
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    pub fn seed(&mut self) -> u64 {
        (0..4).fold(0, |seed, _| seed << 8 | self.below(256) as u64)
    }
}
