//! Backing off from a step that keeps failing, however many ask for it.
//!
//! While a step fails, one caller at a time tries it, after a growing pause. Those who have waited meanwhile get its
//! error, so none is given an answer from before it asked.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::connection::Tune;
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::wire::method::Close;

/// The jitter adds up to as much again.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(25))
    .with_max_delay(Duration::from_millis(400))
    .with_jitter()
    .without_max_times();
/// A failure that nobody has asked about for so long is forgotten.
const MEMORY: Duration = Duration::from_secs(10);
/// Wrong passwords can be new each time. Those past this number are not remembered.
const MOST_GATES: usize = 1024;

#[derive(Debug, Clone, thiserror::Error)]
pub enum DialError {
    /// The login or its vhost is turned down, in the broker's own words.
    #[error("{0}")]
    Refused(Close),
    /// The handshake cannot be made for this client, whatever its password.
    #[error("{0}")]
    Unacceptable(Close),
    /// The login is good, but a limit on connections is reached.
    #[error("{0}")]
    Full(Close),
    #[error("{0}")]
    Unreachable(String),
}

/// Only the steps that are failing have one.
#[derive(Default)]
pub struct Gates {
    hasher: RandomState,
    by_key: Mutex<HashMap<u64, Entry>>,
}

struct Entry {
    asked: Instant,
    gate: Arc<Gate>,
    /// The broker's limits, if it named them before the step failed.
    offer: Option<Tune>,
}

/// It holds `None` once the step has worked again.
type Gate = tokio::sync::Mutex<Option<Failing>>;

struct Failing {
    error: DialError,
    at: Instant,
    next_try: Instant,
    backoff: ExponentialBackoff,
}

/// Leave to try a step. Dropping it lets the next caller try.
pub struct Pass {
    key: u64,
    failing: Option<tokio::sync::OwnedMutexGuard<Option<Failing>>>,
}

impl Gates {
    /// `None` unless the step is failing.
    pub fn offer_before_failure(&self, key: impl Hash) -> Option<Tune> {
        self.get(self.hasher.hash_one(key), |entry| entry.offer.clone())?
    }

    fn get<T>(&self, key: u64, read: impl FnOnce(&Entry) -> T) -> Option<T> {
        let mut gates = self.by_key.lock();
        let entry = gates.get_mut(&key).filter(|entry| entry.asked.elapsed() < MEMORY)?;
        entry.asked = Instant::now();
        Some(read(entry))
    }

    /// At once, unless the step is failing.
    pub async fn enter(&self, key: impl Hash) -> Result<Pass, DialError> {
        let (key, asked) = (self.hasher.hash_one(key), Instant::now());
        let Some(gate) = self.get(key, |entry| entry.gate.clone()) else {
            return Ok(Pass { key, failing: None });
        };
        let failing = gate.lock_owned().await;
        match &*failing {
            None => Ok(Pass { key, failing: None }),
            Some(Failing { error, at, .. }) if *at > asked => Err(error.clone()),
            Some(Failing { next_try, .. }) => {
                tokio::time::sleep_until(*next_try).await;
                Ok(Pass { key, failing: Some(failing) })
            }
        }
    }

    /// `error` is one that any other caller would get too. With `None`, the gate opens.
    pub fn leave(&self, Pass { key, failing }: Pass, error: Option<&DialError>, offer: Option<&Tune>) {
        let (now, mut gates) = (Instant::now(), self.by_key.lock());
        let failure = |error: &DialError, mut backoff: ExponentialBackoff| Failing {
            error: error.clone(),
            at: now,
            next_try: now + backoff.next().unwrap_or_default(),
            backoff,
        };
        match (failing, error) {
            (Some(mut failing), Some(error)) => {
                *failing = failing.take().map(|last| failure(error, last.backoff))
            }
            (Some(mut failing), None) => (*failing, _) = (None, gates.remove(&key)),
            (None, Some(error)) => {
                gates.retain(|_, entry| now - entry.asked < MEMORY);
                if gates.len() < MOST_GATES {
                    let gate = Gate::new(Some(failure(error, BACKOFF.build()))).into();
                    gates.entry(key).or_insert(Entry { asked: now, gate, offer: None });
                }
            }
            (None, None) => {}
        }
        if let (Some(entry), Some(offer)) = (gates.get_mut(&key), offer) {
            entry.offer = Some(offer.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_failing_step_is_tried_a_few_times_a_second_and_nobody_hears_of_a_failure_that_is_over() {
        let (gates, tries, healed) =
            (Gates::default(), Cell::new(0), Instant::now() + Duration::from_secs(10));
        let dial = async || {
            let pass = gates.enter("key").await?;
            tries.set(tries.get() + 1);
            let error = (Instant::now() < healed).then(|| DialError::Unreachable("down".into()));
            gates.leave(pass, error.as_ref(), None);
            error.map_or(Ok(()), Err)
        };
        let client = async |_| {
            while Instant::now() < healed - Duration::from_secs(1) {
                assert!(dial().await.is_err());
            }
            assert!(tries.get() < 30, "{} tries", tries.get());
            tokio::time::sleep_until(healed).await;
            dial().await.unwrap();
        };
        join_all((0..500).map(client)).await;
        assert!(gates.by_key.lock().is_empty());
    }
}
