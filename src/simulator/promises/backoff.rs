//! A broker that is down or refuses a login is tried a few times a second, however many clients ask.

use crate::simulator::clock::{Millis, NEVER};
use crate::simulator::history::{Connection, DialFailure, FailedDial, History};
use crate::simulator::rules::Change;

/// The first six of a backoff, and the probe's.
const MOST_TRIES_A_SECOND: usize = 7;
/// Tries that begin before keyway has heard of the first failure cannot be held back.
const HEARING: Millis = 200;

pub fn check(history: &History, broken: &mut Vec<String>) {
    // An upstream that a reload has changed backs off apart from its old self, whose links may still have messages.
    let changes = [Change::UpstreamPassword, Change::UpstreamUser];
    let versions = 1 + changes.into_iter().filter(|&it| history.changed_at(it) != NEVER).count();
    if let Some((count, first)) = most_tries(history).filter(|it| it.0 > versions * MOST_TRIES_A_SECOND) {
        broken.push(format!(
            "a failing broker is tried too often: {count} times in a second after {:?} at {}",
            first.cause, first.at
        ));
    }
}

/// The most tries in a second that have followed a failure and failed alike, with that failure.
pub fn most_tries(history: &History) -> Option<(usize, &FailedDial)> {
    let following = |first: &FailedDial| {
        let start = first.failed_at + HEARING;
        let end = next_fresh_start(history, first).min(start + 1000);
        let alike =
            history.failed_dials.iter().filter(|it| (it.broker, &it.cause) == (first.broker, &first.cause));
        alike.filter(|it| (start..end).contains(&it.at)).count()
    };
    history.failed_dials.iter().map(|first| (following(first), first)).max_by_key(|it| it.0)
}

/// A try that works ends the backoff, and so may a reload.
fn next_fresh_start(history: &History, failed: &FailedDial) -> Millis {
    let is_alike = |it: &&Connection| match &failed.cause {
        DialFailure::NodeIsDown(_) => true,
        DialFailure::Refused { user, password, .. } => (user, password) == (&it.user, &it.password),
    };
    let opened = history.connections.iter().filter(|it| it.broker == failed.broker).filter(is_alike);
    let times = opened.map(|it| it.opened_at).chain(history.rules.iter().map(|rules| rules.0));
    times.filter(|&time| time >= failed.at).min().unwrap_or(NEVER)
}
