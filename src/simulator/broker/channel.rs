//! One channel of a model broker: which method does what.

use amq_protocol::protocol::AMQPClass;

use super::consuming::Consuming;
use super::context::{Context, Refusal};
use super::publishing::Publishing;
use super::queues::{Filter, Queue};
use crate::simulator::codec::{self, Message, amqp};
use crate::simulator::history;
use crate::simulator::scenario::Mode;

pub struct Channel {
    number: u16,
    pub publishing: Publishing,
    pub consuming: Consuming,
    /// Whether the broker has sent its close, and awaits the answer.
    pub is_closing: bool,
}

impl Channel {
    pub fn new(number: u16) -> Self {
        Self {
            number,
            publishing: Publishing::new(number),
            consuming: Consuming::new(number),
            is_closing: false,
        }
    }

    /// Ends its consumers and requeues its deliveries. What is unconfirmed gets no answer.
    pub fn release(&mut self, cx: &mut Context<'_>) {
        self.consuming.cancel(None, cx);
        self.consuming.roll_back();
        self.consuming.requeue_unacked(cx);
        self.publishing = Publishing::new(self.number);
    }

    pub fn close(
        &mut self,
        reply_code: u16,
        text: &str,
        (class_id, method_id): (u16, u16),
        cx: &mut Context<'_>,
    ) {
        self.release(cx);
        self.is_closing = true;
        cx.history.channel_errors.push((self.number, cx.now, reply_code));
        let reply_text = text.into();
        cx.send(self.number, &amqp!(Channel, channel::Close { reply_code, reply_text, class_id, method_id }));
    }

    pub fn handle(
        &mut self,
        method: &AMQPClass,
        message: Option<Message>,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let (reply, nowait) = match method {
            amqp!(Basic, basic::Publish { mandatory, .. }) => {
                return self.publishing.publish(message.expect("a publish has content"), *mandatory, cx);
            }
            amqp!(Basic, basic::Ack { delivery_tag, multiple }) => {
                return self.settle(*delivery_tag, *multiple, false, cx);
            }
            amqp!(Basic, basic::Nack { delivery_tag, multiple, requeue }) => {
                return self.settle(*delivery_tag, *multiple, *requeue, cx);
            }
            amqp!(Basic, basic::Reject { delivery_tag, requeue }) => {
                return self.settle(*delivery_tag, false, *requeue, cx);
            }
            amqp!(Basic, basic::Get { queue, no_ack }) => {
                self.find_queue(queue.as_str(), cx)?;
                self.consuming.get(queue.as_str(), *no_ack, cx);
                return Ok(());
            }
            amqp!(Basic, basic::Consume { queue, consumer_tag, no_ack, nowait, .. }) => {
                self.find_queue(queue.as_str(), cx)?;
                self.consuming.consume(consumer_tag.as_str(), queue.as_str(), *no_ack, cx);
                (amqp!(Basic, basic::ConsumeOk { consumer_tag: consumer_tag.clone() }), *nowait)
            }
            amqp!(Basic, basic::Cancel { consumer_tag, nowait }) => {
                self.consuming.cancel(Some(consumer_tag.as_str()), cx);
                (amqp!(Basic, basic::CancelOk { consumer_tag: consumer_tag.clone() }), *nowait)
            }
            amqp!(Basic, basic::Qos { prefetch_count, .. }) => {
                self.consuming.prefetch = *prefetch_count;
                (amqp!(Basic, basic::QosOk {}), false)
            }
            amqp!(Basic, basic::Recover { requeue: true }) => {
                self.consuming.requeue_unacked(cx);
                (amqp!(Basic, basic::RecoverOk {}), false)
            }
            amqp!(Channel, channel::Flow { active: true }) => {
                (amqp!(Channel, channel::FlowOk { active: true }), false)
            }
            amqp!(Confirm, confirm::Select { nowait }) => {
                self.select(Mode::Confirm, "cannot switch from tx to confirm mode")?;
                (amqp!(Confirm, confirm::SelectOk {}), *nowait)
            }
            amqp!(Tx, tx::Select {}) => {
                self.select(Mode::Transaction, "cannot switch from confirm to tx mode")?;
                (amqp!(Tx, tx::SelectOk {}), false)
            }
            AMQPClass::Tx(_) if self.publishing.mode != Mode::Transaction => {
                return Err(Refusal::Channel(
                    406,
                    "PRECONDITION_FAILED - channel is not transactional".into(),
                ));
            }
            amqp!(Tx, tx::Commit {}) => {
                self.consuming.commit(cx);
                self.publishing.commit(cx)?;
                (amqp!(Tx, tx::CommitOk {}), false)
            }
            amqp!(Tx, tx::Rollback {}) => {
                self.consuming.roll_back();
                self.publishing.roll_back();
                (amqp!(Tx, tx::RollbackOk {}), false)
            }
            amqp!(Exchange, exchange::Declare { exchange, nowait, .. }) => {
                cx.cluster.queues.exchanges.entry(exchange.to_string()).or_default();
                (amqp!(Exchange, exchange::DeclareOk {}), *nowait)
            }
            amqp!(Queue, queue::Declare { queue, passive, exclusive, nowait, arguments, .. }) => {
                let name =
                    if queue.as_str().is_empty() { cx.cluster.queues.new_name() } else { queue.to_string() };
                if !passive {
                    let (owner, is_full) =
                        (exclusive.then_some(cx.connection), arguments.contains_key("x-overflow"));
                    cx.cluster.queues.queues.entry(name.clone()).or_insert(Queue {
                        owner,
                        is_full,
                        ..Queue::default()
                    });
                }
                let found = self.find_queue(&name, cx)?;
                let (message_count, consumer_count) = (found.ready.len() as u32, found.consumers);
                (
                    amqp!(
                        Queue,
                        queue::DeclareOk { queue: name.as_str().into(), message_count, consumer_count }
                    ),
                    *nowait,
                )
            }
            amqp!(Queue, queue::Bind { queue, exchange, routing_key, nowait, .. }) => {
                self.find_queue(queue.as_str(), cx)?;
                let missing =
                    || Refusal::Channel(404, format!("NOT_FOUND - no exchange '{exchange}' in vhost '/'"));
                let bindings = cx.cluster.queues.exchanges.get_mut(exchange.as_str()).ok_or_else(missing)?;
                bindings.push((Filter::Topic(routing_key.to_string()), queue.to_string()));
                (amqp!(Queue, queue::BindOk {}), *nowait)
            }
            _ => {
                return Err(Refusal::Connection(
                    540,
                    format!("NOT_IMPLEMENTED - {}", codec::describe(method)),
                ));
            }
        };
        if !nowait {
            cx.send(self.number, &reply);
        }
        Ok(())
    }

    fn select(&mut self, mode: Mode, objection: &str) -> Result<(), Refusal> {
        if ![Mode::Plain, mode].contains(&self.publishing.mode) {
            return Err(Refusal::Channel(406, format!("PRECONDITION_FAILED - {objection}")));
        }
        self.publishing.mode = mode;
        Ok(())
    }

    fn settle(
        &mut self,
        tag: u64,
        multiple: bool,
        requeue: bool,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        self.consuming.settle(tag, multiple, requeue, cx)?;
        if self.publishing.mode != Mode::Transaction {
            self.consuming.commit(cx);
        }
        Ok(())
    }

    fn find_queue<'a>(&self, name: &str, cx: &'a mut Context<'_>) -> Result<&'a Queue, Refusal> {
        cx.history
            .queue_uses
            .extend(history::client_of(self.number).map(|client| (client, name.into(), cx.now)));
        let missing = || Refusal::Channel(404, format!("NOT_FOUND - no queue '{name}' in vhost '/'"));
        cx.cluster.queues.queues.get(name).ok_or_else(missing)
    }
}
