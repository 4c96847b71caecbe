//! What works directly works through keyway: no error comes without a cause, and an idle keyway is quiet.
//!
//! The clients check that replies come in order, and the brokers that only clean connections are reused.

use super::causes::{self, is_cut};
use crate::simulator::clock::{Millis, NEVER};
use crate::simulator::history::{Answer, Connection, History, Publish};
use crate::simulator::rules::{Limits, PASSWORDS, Tenant, has_others_user_id};
use crate::simulator::scenario::{Fault, Mode};

/// How long an HTTP body may stand still.
const BODY_TIMEOUT: Millis = 30_000;

pub fn check(history: &History, broken: &mut Vec<String>) {
    for (index, channel) in history.channels.iter().enumerate() {
        if let Some(error) = &channel.error
            && !channel_errors(history, index, error.sent_at).contains(&error.code)
        {
            broken.push(format!("a channel error has no cause: {} on {}", error.text, channel.number));
        }
    }
    for (index, client) in history.clients.iter().enumerate() {
        if let Some(error) = &client.error
            && !connection_errors(history, index, error.sent_at).contains(&error.code)
        {
            broken.push(format!("a connection error has no cause: {} for client {index}", error.text));
        }
        if client.dropped_at != NEVER && !may_be_dropped(history, index) {
            broken.push(format!("a socket was closed without a word: client {index}"));
        }
    }
    for publish in &history.publishes {
        if let Some((time, Answer::Status(status))) = publish.answer
            && !has_cause(history, publish, status, time)
        {
            broken.push(format!("a status has no cause: {status} for {:?}", publish.message));
        }
    }
    check_deliveries(history, broken);
    let mut uses = history.connections.iter().flat_map(|connection| &connection.used_at);
    if let Some(time) = history.idle.as_ref().and_then(|idle| uses.find(|time| idle.contains(time))) {
        broken.push(format!("an idle keyway used a broker: at {time}"));
    }
}

/// The codes that the channel can have earned by `time`.
fn channel_errors(history: &History, index: usize, time: Millis) -> Vec<u16> {
    let channel = &history.channels[index];
    let mut codes = causes::broker_errors(history, channel);
    if channel.requests.iter().any(|request| causes::is_forbidden(history, channel, request, time)) {
        codes.push(403);
    }
    for publish in history.publishes.iter().filter(|publish| publish.channel == index) {
        codes.extend(causes::refusals(history, publish, time));
        let is_nacked_on_link = publish
            .arrivals
            .iter()
            .any(|arrival| arrival.is_rejected && history.connections[arrival.connection].clients.is_empty());
        let has_failed = is_nacked_on_link
            || causes::fails_with_link(history, publish)
            || causes::has_link_trouble(history, publish, time, |_| true);
        codes.extend(causes::has_unclear_return(history, publish).then_some(406));
        // With confirms it would be a nack.
        codes.extend((has_failed && channel.mode != Mode::Confirm).then_some(406));
    }
    codes
}

/// The codes that the connection can have earned by `time`.
fn connection_errors(history: &History, index: usize, time: Millis) -> Vec<u16> {
    let client = &history.clients[index];
    let is_open = client.opened_at != NEVER;
    let is_full =
        causes::home_has_fault(history, index, time, |fault| matches!(fault, Fault::ConnectionLimit(_)));
    let is_revoked =
        client.password == PASSWORDS[0] && history.password_revoked_at.is_some_and(|it| it <= time);
    let has_half_message = history
        .publishes
        .iter()
        .any(|it| it.ended_at >= client.closed_at && history.channels[it.channel].client == index);
    let has_left = client.closed_at <= time || client.death.is_some();
    // A heartbeat that crosses the broker's `close-ok` is answered with a reset, which can overtake that.
    let is_reset_after_close = |home: &Connection| {
        !home.is_lost && home.ended_at <= time && home.socket.state().to_keyway.is_reset()
    };
    let causes = [
        (320, has_left && history.home_of(index).is_some_and(is_reset_after_close)),
        (320, causes::dismissed_at(history, client) <= time),
        (320, causes::home_has_fault(history, index, time, is_cut)),
        (320, is_full && !is_open),
        (320, client.death.is_some() && causes::has_lost_home(history, index)),
        (403, causes::revoked_at(history, index) <= time),
        (403, is_revoked && !is_open),
        (505, has_half_message && has_left),
        (506, client.has_many_channels),
        (530, is_full && !is_open),
    ];
    let mut codes: Vec<_> =
        causes.into_iter().filter_map(|(code, applies)| applies.then_some(code)).collect();
    // A channel's error that the client has not acknowledged takes the place of the connection's `close-ok`.
    let channels =
        (0..history.channels.len()).filter(|&channel| has_left && history.channels[channel].client == index);
    codes.extend(channels.flat_map(|channel| channel_errors(history, channel, time)));
    codes
}

fn may_be_dropped(history: &History, index: usize) -> bool {
    let client = &history.clients[index];
    let is_stopping = history.shutdown_at.is_some_and(|time| time <= client.dropped_at);
    let has_missed_close =
        client.has_stopped_reading && !connection_errors(history, index, client.dropped_at).is_empty();
    client.death.is_some()
        || has_missed_close
        || (is_stopping && (client.opened_at == NEVER || causes::has_drain_timed_out(history)))
}

fn has_cause(history: &History, publish: &Publish, status: u16, time: Millis) -> bool {
    let (client, rules) = (history.sender(publish), history.rules_at(time));
    let has_trouble = |is_such| causes::has_link_trouble(history, publish, time, is_such);
    // A passed-on login is checked with the home, wherever the message goes.
    let sender = history.channels[publish.channel].client;
    let is_unchecked = !client.tenant.has_secret() && causes::home_has_fault(history, sender, time, |_| true);
    let is_revoked =
        client.password == PASSWORDS[0] && history.password_revoked_at.is_some_and(|it| it <= time);
    match status {
        400 if has_others_user_id(client.tenant, &publish.message) => true,
        400 => has_trouble(|fault| matches!(fault, Fault::CloseChannel(_))),
        401 => is_revoked || causes::secret_changed_at(history, client) <= time,
        403 => rules.forbids(client.tenant, &publish.message),
        404 => causes::lacks_exchange(publish),
        408 => publish.is_withheld && time >= publish.started_at + BODY_TIMEOUT,
        413 => rules.is_too_large(&publish.message),
        429 => rules.has_rates && matches!(client.tenant, Tenant::Acme | Tenant::Bob),
        503 if rules.limits != Limits::Ample
            || is_unchecked
            || history.shutdown_at.is_some_and(|it| it <= time) =>
        {
            true
        }
        504 if causes::fails_with_link(history, publish) => true,
        503 | 504 => has_trouble(|_| true) || causes::is_rejected(publish) || causes::lacks_exchange(publish),
        _ => false,
    }
}

/// A client that keeps its rights and closes in good order has heard all that the broker sent before.
fn check_deliveries(history: &History, broken: &mut Vec<String>) {
    for delivery in history.deliveries.iter().filter(|delivery| !delivery.is_heard) {
        let channels = history.channels.iter().rev();
        let mut channels =
            channels.filter(|it| it.number == delivery.channel_number && it.opened_at <= delivery.sent_at);
        let channel = channels.next().expect("a client has opened it");
        let client = &history.clients[channel.client];
        let is_closed_well = channel.error.is_none() && (channel.has_close_ok || client.has_close_ok);
        let is_unharmed =
            causes::revoked_at(history, channel.client) == NEVER && channels.all(|it| it.error.is_none());
        if is_closed_well && is_unharmed && delivery.sent_at < client.closed_at {
            broken.push(format!(
                "a delivery never reached its client: tag {} on {}",
                delivery.tag, channel.number
            ));
        }
    }
}
