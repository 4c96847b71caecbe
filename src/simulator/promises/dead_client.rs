//! Within a second of its socket closing, a client has no consumer and no unacked delivery.

use super::causes::{self, A_SECOND, is_stall};
use crate::simulator::clock::{Millis, NEVER};
use crate::simulator::history::{Client, History};
use crate::simulator::scenario::Death;

/// No real socket holds less. keyway counts on that, to tell when a close may be stuck behind data.
const USUAL_WINDOW: usize = 32 << 10;
/// For a `basic.get` that a blocked broker answers long after the client has died.
const ROUND_TRIP: Millis = 200;
/// For a consume that is read while the close is still stuck behind the data after it.
const NEXT_CHECK: Millis = 200;

pub fn check(history: &History, broken: &mut Vec<String>) {
    for hold in &history.holds {
        let (client, connection) = (&history.clients[hold.client], &history.connections[hold.connection]);
        let is_before_close =
            client.socket.state().to_keyway.end.is_some_and(|end| end.0 + ROUND_TRIP > hold.from);
        let least = match hold.is_consumer {
            true if is_before_close => hold.from + NEXT_CHECK + ROUND_TRIP,
            true => 0,
            false => hold.from + ROUND_TRIP,
        };
        let deadline = (closed_at(client) + A_SECOND).max(least);
        // A broker that does not read notices the end of its connection later, and keyway can do no more.
        let until = hold.until.min(connection.socket.state().keyway_closed_at);
        if until > deadline.max(hold.from) && !causes::has_fault(history, connection.broker, until, is_stall)
        {
            let what = if hold.is_consumer { "a consumer" } else { "an unacked delivery" };
            broken.push(format!(
                "a dead client kept {what}: client {}, from {} to {until}",
                hold.client,
                closed_at(client)
            ));
        }
    }
}

/// From when keyway can know.
fn closed_at(client: &Client) -> Millis {
    let pipe = &client.socket.state().to_keyway;
    match client.death {
        None | Some((_, Death::Silence)) => NEVER,
        Some((time, _)) if pipe.window >= USUAL_WINDOW => time,
        Some(_) => pipe.end.map_or(NEVER, |end| end.0),
    }
}
