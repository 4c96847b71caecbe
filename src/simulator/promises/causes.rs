//! What can explain an error or a missing message. The checks allow nothing that is not explained here.

use std::collections::BTreeSet;

use crate::simulator::clock::{Millis, NEVER};
use crate::simulator::codec::Message;
use crate::simulator::history::{Arrival, Channel, Client, Connection, History, Publish, SentRequest};
use crate::simulator::rules::{
    Change, DRAIN_TIMEOUT, Destination, FAR, Limits, MAIN, PUBLISH_TIMEOUT, Tenant, has_others_user_id,
};
use crate::simulator::scenario::{Fault, Mode, Request};

/// What "at once" and "within a second" come to, with the time that the bytes take.
pub const A_SECOND: Millis = 1100;

pub fn is_stall(fault: &Fault) -> bool {
    matches!(fault, Fault::Stall(..))
}

/// Whether a broker can get what keyway wrote much later.
pub fn is_delay(fault: &Fault) -> bool {
    matches!(fault, Fault::Stall(..) | Fault::Alarm(_))
}

/// Whether it can end a connection.
pub fn is_cut(fault: &Fault) -> bool {
    matches!(fault, Fault::Reset(_) | Fault::CloseConnection(_) | Fault::Stall(..) | Fault::RestartNode(..))
}

/// Whether `broker` has had such a fault by `time`.
pub fn has_fault(history: &History, broker: usize, time: Millis, is_such: fn(&Fault) -> bool) -> bool {
    history.faults.iter().any(|fault| fault.0 <= time && fault.1 == broker && is_such(&fault.2))
}

/// The brokers that can be a client's home.
pub fn homes(history: &History, client: usize) -> Vec<usize> {
    match (history.home_of(client), history.changed_at(Change::Home)) {
        (Some(home), _) => vec![home.broker],
        (None, NEVER) => vec![MAIN],
        (None, _) => vec![MAIN, FAR],
    }
}

pub fn home_has_fault(history: &History, client: usize, time: Millis, is_such: fn(&Fault) -> bool) -> bool {
    homes(history, client).into_iter().any(|home| has_fault(history, home, time, is_such))
}

/// The brokers to which a copy can go on a link. None, if it stays on the client's own channel.
pub fn link_brokers(history: &History, publish: &Publish, destination: &Destination) -> Vec<usize> {
    let homes = homes(history, history.channels[publish.channel].client);
    match destination.broker {
        None if history.sender(publish).is_http => homes,
        Some(broker) if history.sender(publish).is_http || destination.is_optional || homes != [broker] => {
            vec![broker]
        }
        _ => Vec::new(),
    }
}

/// Whether a link of this publish can have had such a fault by `time`, or a login that was revoked.
pub fn has_link_trouble(
    history: &History,
    publish: &Publish,
    time: Millis,
    is_such: fn(&Fault) -> bool,
) -> bool {
    let is_revoked = !history.sender(publish).tenant.has_secret()
        && history.password_revoked_at.is_some_and(|it| it <= time);
    let mut brokers =
        publish.destinations.iter().flat_map(|destination| link_brokers(history, publish, destination));
    brokers.any(|broker| is_revoked || has_fault(history, broker, time, is_such))
}

/// Whether it made a broker end a link, came back or was refused when it was sent again after such an end, or ran out of time while
/// several of its own tenant's messages did that.
pub fn fails_with_link(history: &History, publish: &Publish) -> bool {
    let is_resent_and_returned = |link: &Connection| {
        let is_later =
            |it: &Arrival| history.connections[it.connection].broker == link.broker && it.at >= link.ended_at;
        let is_returned = (publish.mandatory || history.sender(publish).is_http)
            && publish.arrivals.iter().any(|it| !it.is_routed && is_later(it));
        history.read_at(publish) <= link.ended_at && (is_returned || lacks_exchange(publish))
    };
    let mut broken = history.connections.iter().filter(|link| link.broken_by.is_some());
    let waited = publish.started_at..history.read_at(publish).saturating_add(PUBLISH_TIMEOUT);
    let culprits =
        broken.clone().filter(|link| waited.contains(&link.ended_at)).filter_map(|link| link.broken_by);
    let is_own =
        |&id: &usize| history.sender(&history.publishes[id]).tenant == history.sender(publish).tenant;
    culprits.filter(is_own).collect::<BTreeSet<_>>().len() >= 3
        || broken.any(|link| link.broken_by == publish.message.id || is_resent_and_returned(link))
}

pub fn lacks_exchange(publish: &Publish) -> bool {
    publish.destinations.iter().any(|destination| destination.exchange == "missing")
}

/// Whether the broker has returned a copy in a transaction, where another differs from it only in `BCC` and not in size.
pub fn has_unclear_return(history: &History, publish: &Publish) -> bool {
    let shown = |message: &Message| {
        let mut headers = Vec::from_iter(message.headers.iter().filter(|it| it.0 != "BCC").cloned());
        headers.sort_by(|a, b| a.0.cmp(&b.0));
        (message.exchange.clone(), message.key.clone(), headers, message.body.len())
    };
    let others = history.publishes.iter().filter(|it| it.channel == publish.channel && it.mandatory);
    let copies = others.flat_map(|other| &other.arrivals).map(|arrival| &arrival.message);
    let has_twin =
        |copy: &Message| copies.clone().any(|it| it.headers != copy.headers && shown(it) == shown(copy));
    history.channels[publish.channel].mode == Mode::Transaction
        && publish.arrivals.iter().any(|arrival| !arrival.is_routed && has_twin(&arrival.message))
}

pub fn is_rejected(publish: &Publish) -> bool {
    publish.arrivals.iter().any(|arrival| arrival.is_rejected)
}

/// The codes with which keyway or a broker may have refused an AMQP publish by `time`. What follows it is dropped.
pub fn refusals(history: &History, publish: &Publish, time: Millis) -> Vec<u16> {
    let (rules, channel) = (history.rules_at(time), &history.channels[publish.channel]);
    let (is_transaction, is_missing) = (channel.mode == Mode::Transaction, publish.arrivals.is_empty());
    let leaves_home = || {
        publish
            .destinations
            .iter()
            .any(|it| it.broker.is_some_and(|it| homes(history, channel.client) != [it]))
    };
    let is_slow = || history.arrived_at(publish).min(time) >= publish.started_at + PUBLISH_TIMEOUT;
    let holds_budget = |other: &Publish| {
        let its = &history.channels[other.channel];
        its.client == channel.client && (other.is_withheld || its.mode == Mode::Transaction)
    };
    let is_refused_on_link =
        has_link_trouble(history, publish, time, |it| matches!(it, Fault::CloseChannel(_)));
    let causes = [
        (403, is_missing && rules.forbids(history.sender(publish).tenant, &publish.message)),
        (403, is_refused_on_link),
        (404, lacks_exchange(publish)),
        (406, is_refused_on_link),
        (406, rules.is_too_large(&publish.message)),
        (406, has_others_user_id(history.sender(publish).tenant, &publish.message)),
        (406, is_transaction && leaves_home()),
        (406, is_missing && publish.is_withheld && is_slow()),
        (406, is_missing && rules.limits != Limits::Ample && history.publishes.iter().any(holds_budget)),
    ];
    causes.into_iter().filter_map(|(code, applies)| applies.then_some(code)).collect()
}

pub fn queue_of(request: &Request) -> Option<&str> {
    match request {
        Request::Consume { queue, .. } | Request::Get { queue, .. } => Some(queue),
        Request::DeclareQueue(queue) | Request::Bind { queue, .. } => Some(queue),
        _ => None,
    }
}

pub fn is_forbidden(history: &History, channel: &Channel, sent: &SentRequest, time: Millis) -> bool {
    let tenant = history.clients[channel.client].tenant;
    queue_of(&sent.request).is_some_and(|queue| history.rules_at(time).forbids_queue(tenant, queue))
}

/// The codes with which the home broker has closed the channel.
pub fn broker_errors(history: &History, channel: &Channel) -> Vec<u16> {
    let span = channel.opened_at..=channel.error.as_ref().map_or(NEVER, |error| error.sent_at);
    history
        .channel_errors
        .iter()
        .filter(|it| it.0 == channel.number && span.contains(&it.1))
        .map(|it| it.2)
        .collect()
}

/// When a reload took the client's login away, or [`NEVER`].
pub fn secret_changed_at(history: &History, client: &Client) -> Millis {
    let is_old = client.tenant == Tenant::Acme && client.password == history.rules[0].1.secret(Tenant::Acme);
    if is_old { history.changed_at(Change::Secret) } else { NEVER }
}

/// From when keyway may close the whole connection over a withdrawn right, or [`NEVER`].
pub fn revoked_at(history: &History, index: usize) -> Millis {
    let client = &history.clients[index];
    let channels = || history.channels.iter().filter(|channel| channel.client == index);
    let mut publishes = history.publishes.iter().filter(|it| history.channels[it.channel].client == index);
    let consumes =
        channels().flat_map(|it| &it.requests).any(|it| matches!(it.request, Request::Consume { .. }));
    // Any message can be half read when the reload comes.
    let has_message = publishes.any(|it| history.rules_at(NEVER).forbids(client.tenant, &it.message));
    let grants = [
        (Change::PublishGrant, has_message),
        (Change::QueueGrant, consumes && client.tenant.is_restricted()),
    ];
    let withdrawn = grants.into_iter().filter(|it| it.1).map(|it| history.changed_at(it.0));
    withdrawn.fold(secret_changed_at(history, client), Millis::min)
}

/// From when keyway may ask the client to reconnect, or [`NEVER`].
pub fn dismissed_at(history: &History, client: &Client) -> Millis {
    let new_user = if client.tenant.has_secret() { history.changed_at(Change::UpstreamUser) } else { NEVER };
    let moves =
        [history.changed_at(Change::Home), new_user].into_iter().filter(|&time| time >= client.connected_at);
    moves.fold(history.shutdown_at.unwrap_or(NEVER), Millis::min)
}

/// Whether the client's home connection was lost to a fault, or cut for a reason that the guarantees name.
pub fn has_lost_home(history: &History, client: usize) -> bool {
    let channels = history.channels.iter().filter(|channel| channel.client == client);
    let mut requests = channels.flat_map(|channel| &channel.requests).map(|sent| &sent.request);
    let is_blocked = home_has_fault(history, client, NEVER, |fault| matches!(fault, Fault::Alarm(_)));
    let may_be_cut = requests.any(|request| match request {
        Request::Consume { no_ack, .. } => is_blocked || *no_ack,
        Request::Get { no_ack, .. } => is_blocked && !no_ack,
        _ => false,
    });
    history.home_of(client).is_none_or(|home| home.is_lost)
        && (may_be_cut || home_has_fault(history, client, NEVER, is_cut))
}

/// Whether keyway has exited with work undone.
pub fn has_drain_timed_out(history: &History) -> bool {
    history.shutdown_at.zip(history.exit_at).is_some_and(|(start, exit)| exit >= start + DRAIN_TIMEOUT)
}
