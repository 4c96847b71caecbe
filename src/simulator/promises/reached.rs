//! Which parts of keyway a run has reached, so that a test can tell when the checks have nothing to check.

use super::{backoff, bounded, causes, fair, report_mode};
use crate::simulator::clock::NEVER;
use crate::simulator::history::{Answer, History, Publish};
use crate::simulator::rules::Change;

pub fn note_parts_reached(history: &mut History) {
    let past = &*history;
    let any = |test: &dyn Fn(&Publish) -> bool| past.publishes.iter().any(test);
    let answered = |answer| any(&|publish| publish.answer() == Some(answer));
    let is_on_link = |publish: &Publish| {
        publish.arrivals.iter().any(|it| past.connections[it.connection].clients.is_empty())
    };
    let closed = |code, since| {
        past.clients
            .iter()
            .any(|it| it.error.as_ref().is_some_and(|it| it.code == code && it.sent_at >= since))
    };
    let waited = |publish: &Publish| {
        let has_waited = publish.arrivals.iter().any(|it| it.at > publish.started_at + 250);
        has_waited && !publish.is_withheld && past.faults.is_empty()
    };
    let is_after_close = |publish: &Publish| {
        let error = past.sender(publish).error.as_ref();
        !publish.arrivals.is_empty() && error.is_some_and(|error| past.arrived_at(publish) > error.sent_at)
    };
    let is_resent =
        |publish: &Publish| publish.destinations.iter().any(|it| publish.arrivals_at(it).count() > 1);
    let (rules, withdrawn_at) = (past.rules[0].1, past.changed_at(Change::QueueGrant));
    let parts = [
        ("ack", answered(Answer::Ack)),
        ("nack", answered(Answer::Nack)),
        ("commit", answered(Answer::Committed)),
        ("rollback", answered(Answer::RolledBack)),
        ("return", any(&|it| it.returned.is_some())),
        ("return from a link", any(&|it| it.returned.is_some() && is_on_link(it))),
        ("link", any(&is_on_link)),
        ("resend", any(&is_resent)),
        ("HTTP 200", answered(Answer::Confirmed { is_routed: true })),
        ("HTTP unroutable", answered(Answer::Confirmed { is_routed: false })),
        ("HTTP 401", answered(Answer::Status(401))),
        (
            "revoked connection",
            past.clients
                .iter()
                .any(|it| it.opened_at != NEVER && it.error.as_ref().is_some_and(|it| it.code == 403)),
        ),
        ("HTTP 429", answered(Answer::Status(429))),
        ("HTTP 503", answered(Answer::Status(503))),
        ("HTTP 504", answered(Answer::Status(504))),
        ("withheld message", any(&|it| it.is_withheld && !it.arrivals.is_empty())),
        ("pause for a rate", rules.has_rates && any(&waited)),
        ("full budget", past.charged.iter().any(|it| it.1 >= rules.limits.buffered_bytes())),
        ("publish after keyway's close", any(&is_after_close)),
        ("delivery", past.deliveries.iter().any(|it| it.is_heard && !it.is_get)),
        ("get", past.deliveries.iter().any(|it| it.is_heard && it.is_get)),
        ("close-ok", past.clients.iter().any(|it| it.has_close_ok)),
        ("drain", closed(320, past.shutdown_at.unwrap_or(NEVER))),
        ("move", closed(320, past.changed_at(Change::Home))),
        ("changed secret", closed(403, past.changed_at(Change::Secret))),
        ("revoked password", closed(403, past.password_revoked_at.unwrap_or(NEVER))),
        (
            "lost home",
            (0..past.clients.len()).any(|it| past.home_of(it).is_some() && causes::has_lost_home(past, it)),
        ),
        (
            "dead consumer",
            past.holds.iter().any(|it| past.clients[it.client].death.is_some_and(|death| it.until > death.0)),
        ),
        (
            "withdrawn consumer",
            past.holds
                .iter()
                .any(|it| past.clients[it.client].tenant.is_restricted() && it.until >= withdrawn_at),
        ),
        ("reported refusal", report_mode::refusals(past, "report") > 0),
        ("broken link", past.connections.iter().any(|it| it.broken_by.is_some())),
        ("too many channels", closed(506, 0)),
        ("backoff", backoff::most_tries(past).is_some_and(|it| it.0 > 2)),
        ("held bodies", bounded::has_held_much(past)),
        ("idle", past.idle.is_some()),
        ("noise", past.has_noise),
    ];
    let bystanders = fair::parts(past);
    history.reached.extend(
        parts.into_iter().chain(bystanders).filter_map(|(part, is_reached)| is_reached.then_some(part)),
    );
}
