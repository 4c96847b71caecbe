//! A whole publish that keyway has read is delivered, or its sender is told. So is what a client wrote before it heard
//! keyway's close.

use super::causes;
use crate::simulator::clock::{Millis, NEVER};
use crate::simulator::history::{History, Publish};
use crate::simulator::scenario::Mode;

/// A client that keyway closes has a second to answer. This leaves room for the time that the bytes take.
const ANSWER_TIME: Millis = 900;

pub fn check(history: &History, broken: &mut Vec<String>) {
    if causes::has_drain_timed_out(history) {
        return;
    }
    for publish in &history.publishes {
        let mut missing = publish.required().filter(|it| publish.arrivals_at(it).next().is_none()).peekable();
        if missing.peek().is_none() || !is_owed(history, publish) || follows_refusal(history, publish) {
            continue;
        }
        // A link that fails closes the channel. Only a client that cannot hear that any more is left unaware.
        let (channel, client) = (&history.channels[publish.channel], history.sender(publish));
        let has_receipt = channel.error.is_none() && (channel.has_close_ok || client.has_close_ok);
        let may_fail_on_link = !has_receipt
            && (causes::has_link_trouble(history, publish, NEVER, |_| true)
                || causes::fails_with_link(history, publish));
        let lost =
            missing.find(|it| !may_fail_on_link || causes::link_brokers(history, publish, it).is_empty());
        broken.extend(
            lost.map(|it| format!("a message was dropped: {:?} to '{}'", publish.message, it.exchange)),
        );
    }
}

/// One with an answer is judged by that, and a transaction by its commit.
fn is_owed(history: &History, publish: &Publish) -> bool {
    let (channel, client) = (&history.channels[publish.channel], history.sender(publish));
    if publish.answer.is_some() || client.is_http || channel.mode == Mode::Transaction {
        return false;
    }
    let revoked_at = causes::revoked_at(history, channel.client);
    let last_moment = match &client.error {
        Some(error) if error.code == 320 => (error.sent_at + ANSWER_TIME).min(revoked_at.max(error.sent_at)),
        // It is cut off when the close is due, although that cannot be written to it yet.
        Some(error) if error.code == 403 && client.has_stopped_reading => error.sent_at.min(revoked_at),
        Some(error) => error.sent_at,
        None if client.has_close_ok => NEVER,
        // It may have been sent a close that it never heard.
        None => revoked_at.min(causes::dismissed_at(history, client) + ANSWER_TIME),
    };
    let is_taken = history.read_at(publish) != NEVER || client.death.is_none();
    is_taken && history.arrived_at(publish) < last_moment && !causes::has_lost_home(history, channel.client)
}

/// RabbitMQ too drops what follows a channel error. A publish that waits can be refused by any later rules.
fn follows_refusal(history: &History, publish: &Publish) -> bool {
    let channel = &history.channels[publish.channel];

    let mut publishes =
        history.publishes.iter().filter(|it| it.channel == publish.channel && it.start <= publish.start);
    let mut requests = channel.requests.iter().filter(|it| it.position < publish.start && !it.is_answered);
    publishes.any(|it| !causes::refusals(history, it, NEVER).is_empty())
        || requests.any(|it| causes::is_forbidden(history, channel, it, NEVER))
        || !causes::broker_errors(history, channel).is_empty()
}
