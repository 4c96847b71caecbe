//! Slowing down the answers to repeated failed logins. A right password is never delayed, so nobody is locked out.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const FREE_FAILURES: u32 = 3;
const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(2);
const FORGIVEN_AFTER: Duration = Duration::from_secs(60);
/// Addresses share so many counters, so the table cannot grow.
const SLOTS: usize = 256;

pub struct Throttle {
    hasher: RandomState,
    /// The number of failures in a row, and the time of the last.
    failures: Mutex<Vec<Option<(u32, Instant)>>>,
}

impl Default for Throttle {
    fn default() -> Self {
        Self { hasher: RandomState::new(), failures: Mutex::new(vec![None; SLOTS]) }
    }
}

impl Throttle {
    /// Await this before telling `peer` that its login failed.
    pub async fn after_failure(&self, peer: IpAddr) {
        tokio::time::sleep(self.record(peer, Instant::now())).await;
    }

    fn record(&self, peer: IpAddr, now: Instant) -> Duration {
        let mut failures = self.failures.lock();
        let slot = &mut failures[self.hasher.hash_one(peer) as usize % SLOTS];
        let earlier = slot.filter(|(_, last)| now - *last < FORGIVEN_AFTER).map_or(0, |(count, _)| count);
        *slot = Some((earlier.saturating_add(1), now));
        earlier
            .checked_sub(FREE_FAILURES)
            .map_or(Duration::ZERO, |over| LONGEST_DELAY.min(FIRST_DELAY * (1 << over.min(8))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_grow_to_a_limit_and_are_forgiven() {
        let (throttle, peer, start) = (Throttle::default(), IpAddr::from([127, 0, 0, 1]), Instant::now());
        let delays = [(); 10].map(|()| throttle.record(peer, start).as_millis());
        assert_eq!(delays, [0, 0, 0, 100, 200, 400, 800, 1600, 2000, 2000]);
        assert_eq!(throttle.record(peer, start + FORGIVEN_AFTER), Duration::ZERO);
    }
}
