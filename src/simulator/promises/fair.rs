//! No tenant and no sick upstream fails the bystander's publishes to a healthy broker, or adds over 100 ms to them.

use std::collections::BTreeMap;

use super::causes;
use crate::simulator::clock::{Millis, NEVER};
use crate::simulator::history::{Answer, Connection, History, Publish};
use crate::simulator::rules::{FAR, MAIN, SMALL_BODY, SMALL_MESSAGE, Tenant};
use crate::simulator::scenario::Fault;
use crate::simulator::socket::Path;

const MOST_ADDED: Millis = 100;
/// A large message is promised room beside one other tenant, or one sick upstream with all its tenants.
const MOST_HOGS: usize = 1;
/// The protocol header, the login, and opening the vhost.
const HANDSHAKE_TRIPS: Millis = 3;
/// Opening a channel, asking for confirms, and the publish itself.
const PUBLISH_TRIPS: Millis = 3;

/// A publish of the bystander's to which the promise applies.
struct Owed<'a> {
    publish: &'a Publish,
    /// From when only others can keep it waiting.
    since: Millis,
    deadline: Millis,
}

pub fn check(history: &History, broken: &mut Vec<String>) {
    for Owed { publish, since, deadline } in owed(history) {
        let message = &publish.message;
        let kind = match message.body.len() {
            ..=1200 => "tiny",
            size if size <= SMALL_MESSAGE => "small",
            _ => "large",
        };
        match publish.answer {
            Some((time, Answer::Ack | Answer::Confirmed { .. })) if time <= deadline => {}
            Some((time, Answer::Ack | Answer::Confirmed { .. })) => broken.push(format!(
                "the bystander's {kind} message waited too long: from {since} to {time}, not {deadline}, for {message:?}"
            )),
            answer => broken.push(format!("the bystander's {kind} message failed: {answer:?} for {message:?}")),
        }
    }
}

pub fn parts(history: &History) -> [(&'static str, bool); 6] {
    let owed = owed(history);
    let any = |test: &dyn Fn(&Owed<'_>) -> bool| owed.iter().any(test);
    let is_largest =
        |it: &Owed<'_>| it.publish.message.body.len() == history.rules[0].1.limits.message_bytes();
    let has_hog = |it: &Owed<'_>| hogging_tenants(history, it.since, |_| true) > 0;
    let meets_break = |it: &Owed<'_>| {
        let mut broken = history.connections.iter().filter(|link| link.broken_by.is_some());
        broken.any(|link| (it.since..it.deadline).contains(&link.ended_at))
    };
    [
        ("bystander", !owed.is_empty()),
        ("bystander beside a hog", any(&has_hog)),
        ("bystander beside a sick broker", any(&|it| sick_brokers(history, it.since) > 0)),
        ("bystander beside a broken link", any(&meets_break)),
        ("bystander's largest message", any(&is_largest)),
        ("bystander's largest message beside a hog", any(&|it| is_largest(it) && has_hog(it))),
    ]
}

fn owed(history: &History) -> Vec<Owed<'_>> {
    let mut owed = Vec::new();
    // For each broker, when the bystander's own earlier messages were out of the way.
    let mut clear_at = [0; 2];
    let mut uploads_clear_at = 0;
    for publish in history.publishes.iter().filter(|it| history.sender(it).tenant == Tenant::Calm) {
        let client = history.channels[publish.channel].client;
        let brokers =
            publish.destinations[0].broker.map_or_else(|| causes::homes(history, client), |it| vec![it]);
        let since = brokers.iter().map(|&it| clear_at[it]).fold(publish.started_at, Millis::max);
        // A tenant's larger HTTP bodies can wait behind each other, whichever brokers they are for.
        let is_upload = history.sender(publish).is_http && publish.message.body.len() > SMALL_BODY;
        let since = if is_upload { since.max(uploads_clear_at) } else { since };
        let deadline = since + MOST_ADDED + time_without_keyway(history, publish, &brokers, since);
        let ended_at = history.sender(publish).error.as_ref().map_or(0, |error| error.sent_at);
        let answered_at = publish.answer.map_or(deadline.max(ended_at), |answer| answer.0);
        // Room is promised to a tenant that holds nothing, and its own earlier message is judged by itself.
        let is_behind_its_own = matches!(publish.answer, Some((time, Answer::Status(503))) if time < since);
        if !is_behind_its_own && is_promised(history, publish, &brokers, answered_at.min(deadline)) {
            owed.push(Owed { publish, since, deadline });
        }
        brokers.iter().for_each(|&it| clear_at[it] = clear_at[it].max(answered_at));
        uploads_clear_at = uploads_clear_at.max(if is_upload { answered_at } else { 0 });
    }
    owed
}

/// Judged by what has happened until `time`.
fn is_promised(history: &History, publish: &Publish, brokers: &[usize], time: Millis) -> bool {
    let (client, index) = (history.sender(publish), history.channels[publish.channel].client);
    let (size, budget) = (publish.message.body.len(), history.rules[0].1.limits.buffered_bytes());
    let is_for_sick_broker = |other: &Publish| {
        let is_sick = |broker: Option<usize>| {
            let home = || causes::homes(history, history.channels[other.channel].client)[0];
            causes::has_fault(history, broker.unwrap_or_else(home), time, |_| true)
        };
        !other.is_withheld
            && !other.destinations.is_empty()
            && other.destinations.iter().all(|it| is_sick(it.broker))
    };
    let hogs = || hogging_tenants(history, time, |it| !is_for_sick_broker(it)) + sick_brokers(history, time);
    // An AMQP connection needs its home, wherever it publishes. An alarm only stops those that publish there.
    let has_lost_connection = causes::dismissed_at(history, client) <= time
        || causes::home_has_fault(history, index, time, |fault| !matches!(fault, Fault::Alarm(_)));
    brokers.iter().all(|&broker| !causes::has_fault(history, broker, time, |_| true))
        && history.shutdown_at.is_none_or(|it| it > time)
        && (client.is_http || !has_lost_connection)
        && (size <= SMALL_MESSAGE || (4 * size <= budget && hogs() <= MOST_HOGS))
}

/// The other tenants that have begun to publish a sixteenth of the budget or more.
fn hogging_tenants(history: &History, time: Millis, counts: impl Fn(&Publish) -> bool) -> usize {
    let mut bytes = BTreeMap::<_, usize>::new();
    for publish in history.publishes.iter().take_while(|it| it.started_at <= time).filter(|it| counts(it)) {
        *bytes.entry(history.sender(publish).tenant.name()).or_default() += publish.message.body.len();
    }
    bytes.remove(Tenant::Calm.name());
    bytes.values().filter(|&&it| it >= history.rules[0].1.limits.buffered_bytes() / 16).count()
}

fn sick_brokers(history: &History, time: Millis) -> usize {
    [MAIN, FAR].into_iter().filter(|&it| causes::has_fault(history, it, time, |_| true)).count()
}

/// The most that the paths and the broker can take, with the connections that had to be made meanwhile.
fn time_without_keyway(history: &History, publish: &Publish, brokers: &[usize], since: Millis) -> Millis {
    let (client, until) = (history.sender(publish), publish.answer.map_or(NEVER, |answer| answer.0));
    let bytes = publish.message.body.len() * (1 + usize::from(publish.returned.is_some()));
    let on = |path: Path, trips: Millis| {
        (2 * trips + (bytes / path.window) as Millis) * (path.latency + Millis::from(path.is_choppy))
    };
    let logins = Millis::from(!client.is_http && client.opened_at > since);
    let carried = |link: &Connection| {
        let is_its = |it: usize| std::ptr::eq(link, &history.connections[it]);
        link.broken_by.is_some() || publish.arrivals.iter().any(|it| is_its(it.connection))
    };
    let is_made_meanwhile = |link: &Connection| {
        link.used_at[0] <= until && link.opened_at + link.socket.state().path.latency >= since
    };
    let links = history.connections.iter().filter(|it| brokers.contains(&it.broker) && it.clients.is_empty());
    let dials = logins + links.filter(|it| carried(it) && is_made_meanwhile(it)).count() as Millis;
    let trips = PUBLISH_TRIPS + dials * (HANDSHAKE_TRIPS + PUBLISH_TRIPS);
    let to_broker = history.broker_paths.iter().map(|&path| on(path, trips)).max().unwrap_or(0);
    let own_path = client.socket.state().path;
    on(own_path, 1 + logins * HANDSHAKE_TRIPS) + to_broker + (1 + dials) * history.habits.slowest_confirm
}
