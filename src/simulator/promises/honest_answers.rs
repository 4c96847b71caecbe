//! An ack or a 200 means confirmed. A return or a 422 belongs to the message that caused it. Order is kept, and only a
//! lost link makes duplicates.

use std::collections::BTreeMap;

use super::causes::{self, is_delay};
use crate::simulator::broker::INTERCEPTED;
use crate::simulator::clock::{Millis, NEVER};
use crate::simulator::codec::{Header, Message};
use crate::simulator::history::{Answer, History, Publish};
use crate::simulator::rules::Destination;
use crate::simulator::scenario::Mode;

pub fn check(history: &History, broken: &mut Vec<String>) {
    for publish in &history.publishes {
        let checks = [check_answer, check_return, check_copies];
        let errors = checks.into_iter().filter_map(|check| check(history, publish).err());
        broken.extend(errors.map(|error| format!("{error}: {:?}", publish.message)));
    }
    check_order(history, broken);
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), &'static str> {
    holds.then_some(()).ok_or(otherwise)
}

/// The copies that decide whether it was routed.
fn deciding(publish: &Publish) -> Vec<&Destination> {
    let required: Vec<_> = publish.required().collect();
    if required.is_empty() { publish.destinations.iter().collect() } else { required }
}

fn is_routed(publish: &Publish) -> bool {
    deciding(publish).iter().any(|it| publish.arrivals_at(it).any(|arrival| arrival.is_routed))
}

/// A message that was sent twice can be both this and routed.
fn is_unroutable(publish: &Publish) -> bool {
    deciding(publish).iter().all(|it| publish.arrivals_at(it).any(|arrival| !arrival.is_routed))
}

fn is_confirmed(publish: &Publish, time: Millis) -> bool {
    publish.required().all(|it| publish.arrivals_at(it).any(|arrival| arrival.acked_at <= time))
}

fn check_answer(history: &History, publish: &Publish) -> Result<(), &'static str> {
    let Some((time, answer)) = publish.answer else { return Ok(()) };
    match answer {
        Answer::Ack => require(is_confirmed(publish, time), "an ack came before its brokers' acks"),
        Answer::Confirmed { is_routed: says_routed } => {
            require(is_confirmed(publish, time), "a 200 or 422 came before its brokers' acks")?;
            match says_routed {
                true => require(is_routed(publish), "no queue has a message that is called routed"),
                false => require(is_unroutable(publish), "a routed message is called unroutable"),
            }
        }
        Answer::Nack => {
            let has_failed = causes::is_rejected(publish)
                || causes::lacks_exchange(publish)
                || causes::fails_with_link(history, publish);
            require(
                has_failed || causes::has_link_trouble(history, publish, time, |_| true),
                "a nack has no cause",
            )
        }
        Answer::Committed => {
            let has_arrived =
                publish.required().all(|it| publish.arrivals_at(it).any(|arrival| arrival.at <= time));
            require(has_arrived, "a commit-ok came for a message that the broker lacks")
        }
        Answer::RolledBack => require(
            publish.arrivals.is_empty() && publish.returned.is_none(),
            "a rollback did not undo a message",
        ),
        Answer::Status(504) => Ok(()),
        Answer::Status(_) => {
            let is_queued = publish.required().any(|it| publish.arrivals_at(it).any(|it| it.is_routed));
            require(
                !is_queued || causes::is_rejected(publish),
                "a queue has a message whose status says that none has",
            )
        }
    }
}

fn check_return(history: &History, publish: &Publish) -> Result<(), &'static str> {
    if let Some(returned) = &publish.returned {
        require(is_unroutable(publish), "a routed message was returned")?;
        return is_return_of(returned, &publish.message);
    }
    let (channel, client) = (&history.channels[publish.channel], history.sender(publish));
    let is_closed_well = channel.error.is_none() && (channel.has_close_ok || client.has_close_ok);
    let is_due = match publish.answer() {
        Some(Answer::Ack | Answer::Committed) => !is_routed(publish),
        None if channel.mode == Mode::Plain
            && is_closed_well
            && causes::broker_errors(history, channel).is_empty() =>
        {
            publish.end.is_some() && is_unroutable(publish) && !is_routed(publish)
        }
        _ => false,
    };
    require(!(publish.mandatory && is_due), "an unroutable mandatory message was not returned")
}

fn is_return_of(returned: &Message, sent: &Message) -> Result<(), &'static str> {
    require(
        (&returned.exchange, &returned.key, &returned.user_id) == (&sent.exchange, &sent.key, &sent.user_id),
        "a return has another exchange, key or user_id than was published",
    )?;
    require(returned.body == sent.body, "a return has another body than was published")?;
    let is_same = headers(returned, &INTERCEPTED) == headers(sent, &["BCC"]);
    require(is_same, "a return has other headers than were published")
}

fn headers<'a>(message: &'a Message, except: &[&str]) -> Vec<&'a (String, Header)> {
    let mut headers: Vec<_> = message.headers.iter().filter(|header| !except.contains(&&*header.0)).collect();
    headers.sort_by_key(|header| &header.0);
    headers
}

fn check_copies(history: &History, publish: &Publish) -> Result<(), &'static str> {
    for arrival in &publish.arrivals {
        let (copy, broker) = (&arrival.message, history.connections[arrival.connection].broker);
        let homes = || causes::homes(history, history.channels[publish.channel].client);
        let fits = |it: &Destination| {
            (&it.exchange, &it.key) == (&copy.exchange, &copy.key)
                && it.broker.map_or_else(|| homes().contains(&broker), |it| it == broker)
        };
        require(publish.destinations.iter().any(fits), "a copy went where the rules do not send it")?;
        let rewritten = ["CC", "BCC", "x-original-routing-key", "x-original-exchange"];
        let is_intact = copy.body == publish.message.body
            && headers(copy, &rewritten) == headers(&publish.message, &rewritten);
        require(is_intact, "a copy has another body or other headers")?;
    }
    for destination in &publish.destinations {
        let mut connections: Vec<_> = publish.arrivals_at(destination).map(|it| it.connection).collect();
        connections.sort();
        let is_lost_link =
            |it: usize| history.connections[it].is_lost && history.connections[it].clients.is_empty();
        let are_resent = connections.windows(2).all(|pair| pair[0] != pair[1] && is_lost_link(pair[0]));
        require(are_resent, "a message arrived twice, and no link was lost")?;
    }
    Ok(())
}

fn check_order(history: &History, broken: &mut Vec<String>) {
    let mut latest = BTreeMap::new();
    for (id, publish) in history.publishes.iter().enumerate() {
        let is_confirmed = matches!(publish.answer(), Some(Answer::Ack | Answer::Confirmed { .. }));
        for destination in &publish.destinations {
            let Some(first) = publish.arrivals_at(destination).next() else { continue };
            let connection = &history.connections[first.connection];
            // A copy that keyway has given up on can still arrive, after later ones that took another connection.
            let may_be_late = causes::has_fault(history, connection.broker, NEVER, is_delay)
                && connection.clients.is_empty()
                && (destination.is_optional || !is_confirmed);
            let way = (publish.channel, connection.broker, &destination.exchange);
            if !may_be_late
                && let Some((earlier, order)) = latest.insert(way, (id, first.order))
                && order > first.order
            {
                broken
                    .push(format!("a message overtook an earlier one: m{id} and m{earlier} to '{}'", way.2));
            }
        }
    }
}
