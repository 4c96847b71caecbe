//! Nothing outside the grants reaches a broker. A grant or a secret ends at once, and a password within ten seconds.

use super::causes::{self, A_SECOND, is_delay, is_stall};
use crate::simulator::clock::{Millis, NEVER};
use crate::simulator::history::{self, History};
use crate::simulator::rules::{Change, PASSWORDS, has_others_user_id};

/// With the time that the bytes take.
const PASSWORD_LIFETIME: Millis = 10_200;
const LONGEST_LATENCY: Millis = 100;

pub fn check(history: &History, broken: &mut Vec<String>) {
    check_publishes(history, broken);
    check_queues(history, broken);
    if !history.has_noise {
        check_consumers(history, broken);
        check_secret(history, broken);
        check_password(history, broken);
    }
}

/// A message is judged by the rules at its last byte, however long ago it began.
fn check_publishes(history: &History, broken: &mut Vec<String>) {
    for publish in history.publishes.iter().filter(|publish| !publish.arrivals.is_empty()) {
        // Noise can complete a message.
        let rules = history
            .rules_at(if history.has_noise { publish.started_at } else { history.read_at(publish) } - 1);
        let (tenant, message) = (history.sender(publish).tenant, &publish.message);
        if rules.forbids(tenant, message)
            || rules.is_too_large(message)
            || has_others_user_id(tenant, message)
        {
            broken.push(format!("a broker got a message that the rules refuse: {:?}", publish.message));
        }
    }
}

fn check_queues(history: &History, broken: &mut Vec<String>) {
    for (client, queue, time) in &history.queue_uses {
        let is_late = history.has_noise || causes::home_has_fault(history, *client, *time, is_delay);
        let rules = history.rules_at(if is_late { 0 } else { time.saturating_sub(LONGEST_LATENCY) });
        if rules.forbids_queue(history.clients[*client].tenant, queue) {
            broken.push(format!("a broker was asked about a queue that is not granted: '{queue}' at {time}"));
        }
    }
}

fn withdrawn_at(history: &History, client: usize, queue: &str) -> Millis {
    let client = &history.clients[client];
    let is_withdrawn = history.rules_at(NEVER).forbids_queue(client.tenant, queue);
    let grant = if is_withdrawn { history.changed_at(Change::QueueGrant) } else { NEVER };
    grant.min(causes::secret_changed_at(history, client))
}

fn check_consumers(history: &History, broken: &mut Vec<String>) {
    for hold in history.holds.iter().filter(|hold| hold.is_consumer) {
        let connection = &history.connections[hold.connection];
        let until = hold.until.min(connection.socket.state().keyway_closed_at);
        // A blocked broker cannot be told. What needs an ack can be held back, and the rest is worth a cut.
        let excuse = if hold.no_ack { is_stall } else { is_delay };
        if until > hold.from.max(withdrawn_at(history, hold.client, &hold.queue) + A_SECOND)
            && !causes::has_fault(history, connection.broker, until, excuse)
        {
            broken.push(format!("a consumer outlived its right: client {} until {until}", hold.client));
        }
    }
    for delivery in history.deliveries.iter().filter(|delivery| delivery.is_heard) {
        let client = history::client_of(delivery.channel_number).expect("only clients consume");
        let excuse = if delivery.is_get { is_delay } else { is_stall };
        if delivery.sent_at > withdrawn_at(history, client, &delivery.queue) + A_SECOND
            && !causes::home_has_fault(history, client, delivery.sent_at, excuse)
        {
            broken.push(format!(
                "a client got a delivery after its right ended: client {client} at {}",
                delivery.sent_at
            ));
        }
    }
}

fn check_secret(history: &History, broken: &mut Vec<String>) {
    for publish in history.publishes.iter().filter(|publish| !publish.arrivals.is_empty()) {
        let client = history.sender(publish);
        let changed_at = causes::secret_changed_at(history, client);
        if client.connected_at > changed_at || publish.started_at > changed_at + A_SECOND {
            broken.push(format!(
                "a message was published with a secret that had changed: {:?}",
                publish.message
            ));
        }
    }
    for (index, client) in history.clients.iter().enumerate().filter(|client| client.1.opened_at != NEVER) {
        let changed_at = causes::secret_changed_at(history, client);
        let ends = [client.closed_at, client.dropped_at, client.death.map_or(NEVER, |death| death.0)];
        let ended_at =
            ends.into_iter().fold(client.error.as_ref().map_or(NEVER, |error| error.sent_at), Millis::min);
        if client.connected_at > changed_at
            || (ended_at > changed_at + A_SECOND && !client.has_stopped_reading)
        {
            broken.push(format!("a connection outlived its secret: client {index}"));
        }
    }
}

fn check_password(history: &History, broken: &mut Vec<String>) {
    let Some(deadline) = history.password_revoked_at.map(|time| time + PASSWORD_LIFETIME) else { return };
    for (index, client) in history.clients.iter().enumerate() {
        if client.password == PASSWORDS[0] && client.connected_at > deadline && client.opened_at != NEVER {
            broken.push(format!("a revoked password let a client in: client {index}"));
        }
    }
    for publish in &history.publishes {
        for arrival in &publish.arrivals {
            let link = &history.connections[arrival.connection];
            let is_late = causes::has_fault(history, link.broker, arrival.at, is_delay);
            let sent_at = if is_late { publish.started_at } else { arrival.at };
            if link.clients.is_empty() && link.password == PASSWORDS[0] && sent_at > deadline {
                broken.push(format!("a link went on with a revoked password: {:?}", publish.message));
            }
        }
    }
}
