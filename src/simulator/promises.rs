//! The checks of a finished run, with a file for each promise. What can be seen at once, the peers object to themselves.

mod backoff;
mod bounded;
mod causes;
mod dead_client;
mod fair;
mod honest_answers;
mod invisible;
mod nothing_dropped;
mod reached;
mod report_mode;
mod rights;

use super::history::{History, Promise, Violation};

pub use reached::note_parts_reached;

/// It adds a text for each way in which the promise was broken.
type Check = fn(&History, &mut Vec<String>);

const CHECKS: [(Promise, Check); 9] = [
    (Promise::HonestAnswers, honest_answers::check),
    (Promise::NothingReadIsDropped, nothing_dropped::check),
    (Promise::DeadClientIsDead, dead_client::check),
    (Promise::RightsEndWhenWithdrawn, rights::check),
    (Promise::Invisible, invisible::check),
    (Promise::Bounded, bounded::check),
    (Promise::Fair, fair::check),
    (Promise::Fair, backoff::check),
    (Promise::ReportPredictsEnforce, report_mode::check),
];

pub fn check(history: &History) -> Vec<Violation> {
    let mut violations = Vec::new();
    for (promise, check) in CHECKS {
        // Noise can undo any answer or delivery, but must never gain a right or harm the bystander.
        if !history.has_noise || matches!(promise, Promise::RightsEndWhenWithdrawn | Promise::Fair) {
            let mut texts = Vec::new();
            check(history, &mut texts);
            violations.extend(texts.into_iter().map(|text| Violation { promise, text }));
        }
    }
    violations
}
