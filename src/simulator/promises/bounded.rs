//! What keyway holds is charged to its budget. The `Meter` checks that the budget keeps its bounds.
//!
//! A body that keyway has read and later writes was in its memory in between, whatever its own books say.

use std::collections::BTreeMap;

use crate::simulator::clock::Millis;
use crate::simulator::history::History;
use crate::simulator::meter::CONNECTION_BYTES;
use crate::simulator::socket::Socket;

/// Smaller bodies do not add up to enough to be worth the time.
const LEAST_BODY: usize = 8 << 10;

/// A body's way through keyway.
struct Passage<'a> {
    client: usize,
    size: usize,
    /// The socket that it came from, and where it ends there.
    source: (&'a Socket, usize),
    /// The socket that it went to, and where its message begins there.
    target: (&'a Socket, usize),
}

impl Passage<'_> {
    /// At least so much was in keyway at the end of that millisecond.
    fn held_at(&self, time: Millis) -> usize {
        let unread = self.source.1.saturating_sub(self.source.0.state().to_keyway.read.total_at(time));
        let written = self.target.0.state().to_peer.written.total_at(time).saturating_sub(self.target.1);
        self.size.saturating_sub(unread + written)
    }
}

fn passages(history: &History) -> Vec<Passage<'_>> {
    let mut passages = Vec::new();
    let at_broker =
        |(connection, position): (usize, usize)| (&history.connections[connection].socket, position);
    for publish in history.publishes.iter().filter(|it| it.message.body.len() >= LEAST_BODY) {
        let (client, size) = (history.channels[publish.channel].client, publish.message.body.len());
        let at_client = |position| (&history.clients[client].socket, position);
        let out = publish.end.map(at_client).zip(publish.forwarded.map(at_broker));
        let back = publish.return_end.map(at_broker).zip(publish.return_start.map(at_client));
        passages.extend(out.into_iter().chain(back).map(|(source, target)| Passage {
            client,
            size,
            source,
            target,
        }));
    }
    passages
}

/// For each stretch in which nothing happens: its start, what is held past the connections' own part, and the charge.
fn stretches(history: &History) -> impl Iterator<Item = (Millis, usize, usize)> {
    let passages = passages(history);
    history.charged.windows(2).filter(|pair| pair[0].0 < pair[1].0).map(move |pair| {
        let mut by_client = BTreeMap::<_, usize>::new();
        passages.iter().for_each(|it| *by_client.entry(it.client).or_default() += it.held_at(pair[0].0));
        let held = by_client.values().map(|bytes| bytes.saturating_sub(CONNECTION_BYTES)).sum();
        (pair[0].0, held, pair[0].1.max(pair[1].1))
    })
}

pub fn check(history: &History, broken: &mut Vec<String>) {
    if let Some((time, held, charged)) = stretches(history).find(|(_, held, charged)| held > charged) {
        broken
            .push(format!("keyway holds more than it has charged: {held} bytes against {charged} at {time}"));
    }
}

pub fn has_held_much(history: &History) -> bool {
    stretches(history).any(|(_, held, _)| held > 0)
}
