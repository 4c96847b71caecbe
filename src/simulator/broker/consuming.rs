//! A broker channel's consumers and unacked deliveries.

use std::collections::BTreeMap;

use super::context::{Context, Refusal};
use super::queues::Stored;
use crate::simulator::clock::NEVER;
use crate::simulator::codec::amqp;
use crate::simulator::history::{self, Delivery, Hold, Promise};

pub struct Consuming {
    channel: u16,
    /// For the consumers that start from now on. Zero is no limit.
    pub prefetch: u16,
    consumers: Vec<Consumer>,
    last_tag: u64,
    unacked: BTreeMap<u64, Unacked>,
    /// The open transaction's, each with whether it goes back to its queue.
    settled: Vec<(u64, Unacked, bool)>,
}

struct Consumer {
    tag: String,
    queue: String,
    no_ack: bool,
    prefetch: u16,
    /// Its place in the history, which also tells it from others with its tag.
    hold: usize,
}

struct Unacked {
    queue: String,
    stored: Stored,
    consumer: Option<usize>,
    hold: usize,
}

impl Consuming {
    pub fn new(channel: u16) -> Self {
        let (consumers, unacked, settled) = Default::default();
        Self { channel, prefetch: 0, consumers, last_tag: 0, unacked, settled }
    }

    fn hold(&self, queue: &str, is_consumer: bool, no_ack: bool, cx: &mut Context<'_>) -> usize {
        let (client, connection) = (history::client_of(self.channel).unwrap_or(0), cx.connection);
        let (queue, from) = (queue.into(), cx.now);
        cx.history.holds.push(Hold { client, connection, queue, is_consumer, no_ack, from, until: NEVER });
        cx.history.holds.len() - 1
    }

    pub fn consume(&mut self, tag: &str, queue: &str, no_ack: bool, cx: &mut Context<'_>) {
        let hold = self.hold(queue, true, no_ack, cx);
        cx.cluster.queues.queues.entry(queue.into()).and_modify(|queue| queue.consumers += 1);
        self.consumers.push(Consumer {
            tag: tag.into(),
            queue: queue.into(),
            no_ack,
            prefetch: self.prefetch,
            hold,
        });
    }

    /// With no tag, all of them.
    pub fn cancel(&mut self, tag: Option<&str>, cx: &mut Context<'_>) {
        for consumer in self.consumers.extract_if(.., |it| tag.is_none_or(|tag| it.tag == tag)) {
            cx.history.holds[consumer.hold].until = cx.now;
            cx.cluster.queues.queues.entry(consumer.queue).and_modify(|queue| queue.consumers -= 1);
        }
    }

    pub fn get(&mut self, name: &str, no_ack: bool, cx: &mut Context<'_>) {
        let ready = &mut cx.cluster.queues.queues.get_mut(name).expect("the channel has looked").ready;
        let Some(stored) = ready.pop_front() else {
            return cx.send(self.channel, &amqp!(Basic, basic::GetEmpty {}));
        };
        let method = amqp!(
            Basic,
            basic::GetOk {
                delivery_tag: self.last_tag + 1,
                redelivered: stored.is_redelivered,
                exchange: stored.message.exchange.as_str().into(),
                routing_key: stored.message.key.as_str().into(),
                message_count: ready.len() as u32,
            }
        );
        cx.send_content(self.channel, &method, &stored.message);
        self.note_sent(name.into(), stored, None, no_ack, cx);
    }

    /// Gives each consumer that has room one message. Whether any got one.
    pub fn deliver(&mut self, cx: &mut Context<'_>) -> bool {
        let before = self.last_tag;
        for index in 0..self.consumers.len() {
            let consumer = &self.consumers[index];
            let unacked = self.unacked.values().chain(self.settled.iter().map(|it| &it.1));
            let has_room = consumer.no_ack
                || consumer.prefetch == 0
                || unacked.filter(|it| it.consumer == Some(consumer.hold)).count() < consumer.prefetch.into();
            let queue = cx.cluster.queues.queues.get_mut(&consumer.queue).filter(|_| has_room);
            let Some(stored) = queue.and_then(|queue| queue.ready.pop_front()) else { continue };
            let method = amqp!(
                Basic,
                basic::Deliver {
                    consumer_tag: consumer.tag.as_str().into(),
                    delivery_tag: self.last_tag + 1,
                    redelivered: stored.is_redelivered,
                    exchange: stored.message.exchange.as_str().into(),
                    routing_key: stored.message.key.as_str().into(),
                }
            );
            cx.send_content(self.channel, &method, &stored.message);
            self.note_sent(consumer.queue.clone(), stored, Some(consumer.hold), consumer.no_ack, cx);
        }
        self.last_tag > before
    }

    fn note_sent(
        &mut self,
        queue: String,
        stored: Stored,
        consumer: Option<usize>,
        no_ack: bool,
        cx: &mut Context<'_>,
    ) {
        self.last_tag += 1;
        cx.history.deliveries.push(Delivery {
            channel_number: self.channel,
            tag: self.last_tag,
            queue: queue.clone(),
            message: stored.message.clone(),
            is_get: consumer.is_none(),
            needs_ack: !no_ack,
            sent_at: cx.now,
            is_heard: false,
        });
        if !no_ack {
            let hold = self.hold(&queue, false, false, cx);
            self.unacked.insert(self.last_tag, Unacked { queue, stored, consumer, hold });
        }
    }

    /// For an ack, a nack or a reject. It takes effect at [`Consuming::commit`].
    pub fn settle(
        &mut self,
        tag: u64,
        multiple: bool,
        requeue: bool,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        if !(self.unacked.contains_key(&tag) || (multiple && tag == 0)) {
            // The simulated clients never do this themselves.
            cx.history
                .fail_unless_noisy(Promise::Protocol, format!("{} has no delivery {tag} to settle", cx.name));
            return Err(Refusal::Channel(406, format!("PRECONDITION_FAILED - unknown delivery tag {tag}")));
        }
        let covered = self.unacked.extract_if(.., |&it, _| it == tag || (multiple && (it < tag || tag == 0)));
        self.settled.extend(covered.map(|(tag, unacked)| (tag, unacked, requeue)));
        Ok(())
    }

    pub fn commit(&mut self, cx: &mut Context<'_>) {
        self.settled.drain(..).for_each(|(_, unacked, requeue)| unacked.end(requeue, cx));
    }

    pub fn roll_back(&mut self) {
        self.unacked.extend(self.settled.drain(..).map(|(tag, unacked, _)| (tag, unacked)));
    }

    /// What the open transaction has settled is not among them.
    pub fn requeue_unacked(&mut self, cx: &mut Context<'_>) {
        std::mem::take(&mut self.unacked).into_values().for_each(|unacked| unacked.end(true, cx));
    }
}

impl Unacked {
    fn end(self, requeue: bool, cx: &mut Context<'_>) {
        cx.history.holds[self.hold].until = cx.now;
        if requeue {
            cx.cluster.queues.requeue(&self.queue, self.stored);
        }
    }
}
