//! A broker that is down or refuses a login is tried a few times a second, however many clients ask.

use crate::simulator::clock::Millis;
use crate::simulator::history::{FailedDial, History};

const MOST_TRIES_A_SECOND: usize = 6;
/// Tries that begin before keyway has heard of the first failure cannot be held back.
const HEARING: Millis = 200;

pub fn check(history: &History, broken: &mut Vec<String>) {
    if let Some((count, first)) = most_tries(history).filter(|it| it.0 > MOST_TRIES_A_SECOND) {
        broken.push(format!(
            "a failing broker is tried too often: {count} times in a second after {}, at {}",
            first.what, first.at
        ));
    }
}

/// The most tries in a second that have followed a failure and failed alike, with that failure.
pub fn most_tries(history: &History) -> Option<(usize, &FailedDial)> {
    let following = |first: &FailedDial| {
        let second = first.at + HEARING..first.at + HEARING + 1000;
        history.failed_dials.iter().filter(|it| second.contains(&it.at) && it.what == first.what).count()
    };
    history.failed_dials.iter().map(|first| (following(first), first)).max_by_key(|it| it.0)
}
