//! What a broker's connections share, and what each lends to its channels.

use amq_protocol::protocol::AMQPClass;
use fastrand::Rng;

use super::queues::Queues;
use crate::simulator::clock::Millis;
use crate::simulator::codec::{self, FRAME_MAX, Message};
use crate::simulator::history::History;
use crate::simulator::scenario::Habits;
use crate::simulator::trace::note;

pub struct Cluster {
    pub queues: Queues,
    pub habits: Habits,
    pub random: Rng,
    pub alarm_until: Millis,
    /// How many connections may be open, and until when that holds.
    pub connection_limit: (usize, Millis),
    pub open_connections: usize,
}

pub struct Context<'a> {
    pub cluster: &'a mut Cluster,
    pub history: &'a mut History,
    pub now: Millis,
    /// The connection's place in the history.
    pub connection: usize,
    pub name: &'a str,
    pub out: &'a mut Vec<u8>,
}

/// Why a broker closes a channel or a connection: the code and the text.
pub enum Refusal {
    Channel(u16, String),
    Connection(u16, String),
}

impl Context<'_> {
    pub fn send(&mut self, channel: u16, method: &AMQPClass) {
        note!("{} says [{channel}] {}", self.name, codec::describe(method));
        self.out.extend_from_slice(&codec::encode(channel, method));
    }

    pub fn send_content(&mut self, channel: u16, method: &AMQPClass, message: &Message) {
        note!("{} says [{channel}] {} {message:?}", self.name, codec::describe(method));
        self.out.extend_from_slice(&codec::encode(channel, method));
        message.content_frames(channel, FRAME_MAX).iter().for_each(|frame| self.out.extend_from_slice(frame));
        if let Some(publish) = message.id.and_then(|id| self.history.publishes.get_mut(id))
            && codec::id_of(method) == (60, 50)
        {
            let written = self.history.connections[self.connection].socket.state().to_keyway.written.total();
            publish.return_end = Some((self.connection, written + self.out.len()));
        }
    }
}
