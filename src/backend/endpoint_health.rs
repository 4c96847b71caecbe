//! The URLs and addresses that lately failed to answer. They are tried last, so that one which hangs
//! does not cost every new connection its timeout.

use std::collections::HashMap;
use std::fmt::Display;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// How long it is tried last. Then one dial tries it in its usual place again.
const DEMOTED_FOR: Duration = Duration::from_secs(30);
/// By then the rules or the name no longer lead to it.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);

/// Each with the time that it last failed or was retried.
#[derive(Default)]
pub struct EndpointHealth(Mutex<HashMap<String, Instant>>);

impl EndpointHealth {
    pub fn put_last<T: Display>(&self, places: impl IntoIterator<Item = T>, now: Instant) -> Vec<T> {
        let mut failed = self.0.lock();
        let is_trusted = |place: &T| {
            let Some(since) = failed.get_mut(&place.to_string()) else { return true };
            let is_due = now - *since >= DEMOTED_FOR;
            if is_due {
                *since = now;
            }
            is_due
        };
        let (mut trusted, mut rest): (Vec<_>, Vec<_>) = places.into_iter().partition(is_trusted);
        trusted.append(&mut rest);
        trusted
    }

    pub fn add(&self, place: impl Display, now: Instant) {
        let mut failed = self.0.lock();
        failed.retain(|_, since| now - *since < FORGOTTEN_AFTER);
        failed.insert(place.to_string(), now);
    }

    pub fn clear(&self, place: impl Display) {
        self.0.lock().remove(&place.to_string());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_that_failed_goes_last_until_one_dial_has_tried_it_again() {
        let (failed, start) = (EndpointHealth::default(), Instant::now());
        let order = |now| failed.put_last(["a", "b", "c"], now).concat();
        failed.add("a", start);
        assert_eq!(
            [order(start), order(start + DEMOTED_FOR), order(start + DEMOTED_FOR)],
            ["bca", "abc", "bca"]
        );
        failed.clear("a");
        assert_eq!(order(start + DEMOTED_FOR), "abc");
    }
}
