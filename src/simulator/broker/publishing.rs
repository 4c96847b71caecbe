//! What a broker's channel does with publishes: routing, returns, confirms and transactions.

use super::context::{Context, Refusal};
use crate::simulator::clock::{Millis, NEVER};
use crate::simulator::codec::{Header, Message, amqp};
use crate::simulator::history::{Arrival, Promise};
use crate::simulator::scenario::Mode;

/// The headers that the interceptors add.
pub const INTERCEPTED: [&str; 2] = ["timestamp_in_ms", "x-routed-by"];

pub struct Publishing {
    channel: u16,
    pub mode: Mode,
    last_tag: u64,
    /// In the order of their tags.
    unconfirmed: Vec<Unconfirmed>,
    /// Each with whether it is mandatory.
    uncommitted: Vec<(Message, bool)>,
}

struct Unconfirmed {
    tag: u64,
    due: Millis,
    is_ack: bool,
    /// The publish in the history, and which of its arrivals this is.
    record: Option<(usize, usize)>,
}

impl Publishing {
    pub fn new(channel: u16) -> Self {
        Self { channel, mode: Mode::Plain, last_tag: 0, unconfirmed: Vec::new(), uncommitted: Vec::new() }
    }

    pub fn publish(
        &mut self,
        message: Message,
        mandatory: bool,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        if !cx.cluster.queues.has_exchange(&message.exchange) {
            return Err(Refusal::Channel(
                404,
                format!("NOT_FOUND - no exchange '{}' in vhost '/'", message.exchange),
            ));
        }
        let login = &cx.history.connections[cx.connection].user;
        if let Some(user) = message.user_id.as_ref().filter(|user| *user != login) {
            let text = format!("user_id property set to '{user}' but authenticated user was '{login}'");
            cx.history.fail(Promise::RightsEndWhenWithdrawn, format!("{}: {text}", cx.name));
            return Err(Refusal::Channel(406, format!("PRECONDITION_FAILED - {text}")));
        }
        match self.mode {
            Mode::Transaction => self.uncommitted.push((message, mandatory)),
            _ => drop(self.route(message, mandatory, cx)),
        }
        Ok(())
    }

    /// False if a queue rejects it.
    fn route(&mut self, message: Message, mandatory: bool, cx: &mut Context<'_>) -> bool {
        let mut stored = message.clone();
        stored.headers.retain(|header| header.0 != "BCC");
        if cx.cluster.habits.has_interceptors {
            stored.timestamp = Some(cx.now);
            let values = [cx.now.to_string(), "rabbit@node".into()].map(Header::Text);
            stored.headers.extend(INTERCEPTED.map(String::from).into_iter().zip(values));
        }
        stored.headers.sort_by(|a, b| a.0.cmp(&b.0));
        let routed = cx.cluster.queues.publish(&message, &stored);
        if mandatory && !routed.is_routed {
            let (exchange, routing_key) = (message.exchange.as_str().into(), message.key.as_str().into());
            let method = amqp!(
                Basic,
                basic::Return { reply_code: 312, reply_text: "NO_ROUTE".into(), exchange, routing_key }
            );
            cx.send_content(self.channel, &method, &stored);
        }
        cx.history.arrivals += 1;
        let record = message.id.filter(|&id| id < cx.history.publishes.len()).map(|id| {
            let arrivals = &mut cx.history.publishes[id].arrivals;
            arrivals.push(Arrival {
                connection: cx.connection,
                message,
                at: cx.now,
                order: cx.history.arrivals,
                is_routed: routed.is_routed,
                is_rejected: routed.is_rejected,
                acked_at: NEVER,
            });
            (id, arrivals.len() - 1)
        });
        if self.mode == Mode::Confirm {
            self.last_tag += 1;
            let wait = if routed.is_routed {
                cx.cluster.random.u64(..=cx.cluster.habits.slowest_confirm)
            } else {
                0
            };
            let (tag, is_ack) = (self.last_tag, !routed.is_rejected);
            self.unconfirmed.push(Unconfirmed { tag, due: cx.now + wait, is_ack, record });
        }
        !routed.is_rejected
    }

    pub fn commit(&mut self, cx: &mut Context<'_>) -> Result<(), Refusal> {
        let all = std::mem::take(&mut self.uncommitted).into_iter();
        match all.map(|(message, mandatory)| self.route(message, mandatory, cx)).filter(|&it| !it).count() {
            0 => Ok(()),
            _ => Err(Refusal::Channel(406, "PRECONDITION_FAILED - partial tx completion".into())),
        }
    }

    pub fn roll_back(&mut self) {
        self.uncommitted.clear();
    }

    pub fn next_confirm(&self) -> Millis {
        self.unconfirmed.iter().map(|it| it.due).min().unwrap_or(NEVER)
    }

    /// Sends those that are due: nacks first, then one range as far as no open tag is in the way, then single acks.
    pub fn send_confirms(&mut self, cx: &mut Context<'_>) {
        let now = cx.now;
        for nacked in self.unconfirmed.extract_if(.., |it| it.due <= now && !it.is_ack) {
            cx.send(
                self.channel,
                &amqp!(Basic, basic::Nack { delivery_tag: nacked.tag, multiple: false, requeue: true }),
            );
        }
        let in_range = self.unconfirmed.iter().take_while(|it| it.due <= now).count();
        for (index, acked) in self.unconfirmed.extract_if(.., |it| it.due <= now).enumerate() {
            if let Some((publish, arrival)) = acked.record {
                cx.history.publishes[publish].arrivals[arrival].acked_at = now;
            }
            if index + 1 >= in_range {
                let multiple = index + 1 == in_range && in_range > 1;
                cx.send(self.channel, &amqp!(Basic, basic::Ack { delivery_tag: acked.tag, multiple }));
            }
        }
    }
}
