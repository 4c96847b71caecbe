//! What a simulated AMQP client lends to its channels.

use amq_protocol::protocol::AMQPClass;

use crate::simulator::clock::Millis;
use crate::simulator::codec;
use crate::simulator::history::{History, Promise};
use crate::simulator::trace::note;

pub struct Context<'a> {
    pub history: &'a mut History,
    /// Its place in the history.
    pub client: usize,
    pub now: Millis,
    /// When keyway wrote the command that is being handled.
    pub sent_at: Millis,
    /// False after the client's own close, and after it has shut its side.
    pub can_write: bool,
}

impl Context<'_> {
    /// Gives how many bytes the client has written in all.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        let socket = &self.history.clients[self.client].socket;
        if self.can_write { socket.write(bytes, self.now) } else { usize::MAX }
    }

    pub fn send(&mut self, channel: u16, method: &AMQPClass) {
        if self.can_write {
            note!("client {} says [{channel}] {}", self.client, codec::describe(method));
            self.write(&codec::encode(channel, method));
        }
    }

    pub fn object(&mut self, promise: Promise, text: &str) {
        self.history.fail_unless_noisy(promise, format!("client {}: {text}", self.client));
    }
}
