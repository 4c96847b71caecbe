//! One channel of a simulated AMQP client. It does not wait for answers, but knows which are due.

use std::collections::{BTreeMap, VecDeque};

use amq_protocol::protocol::AMQPClass;

use super::context::Context;
use crate::simulator::codec::{self, FRAME_MAX, Message, amqp};
use crate::simulator::history::{Answer, Error, Promise, SentRequest};
use crate::simulator::scenario::{Mode, Request};
use crate::simulator::trace::note;
use crate::wire::frame::{self, Kind};

pub struct Channel {
    number: u16,
    /// Its place in the history.
    record: usize,
    mode: Mode,
    /// The publish that is half written, and the rest of its frames.
    unfinished: Option<(usize, VecDeque<Vec<u8>>)>,
    last_tag: u64,
    unconfirmed: BTreeMap<u64, usize>,
    uncommitted: Vec<usize>,
    awaited: VecDeque<Awaited>,
    consumers: Vec<String>,
    last_consumer: usize,
    last_delivery: u64,
    unacked: Vec<u64>,
    has_sent_close: bool,
    pub is_over: bool,
}

struct Awaited {
    /// The class and method of the request. The reply's number is the next.
    id: (u16, u16),
    /// Its place among the channel's requests in the history.
    request: Option<usize>,
    /// For a commit or a rollback.
    publishes: Vec<usize>,
}

impl Channel {
    pub fn open(number: u16, mode: Mode, cx: &mut Context<'_>) -> Self {
        let mut channel = Self {
            number,
            record: cx.history.add_channel(cx.client, number, mode, cx.now),
            mode,
            unfinished: None,
            last_tag: 0,
            unconfirmed: BTreeMap::new(),
            uncommitted: Vec::new(),
            awaited: VecDeque::new(),
            consumers: Vec::new(),
            last_consumer: 0,
            last_delivery: 0,
            unacked: Vec::new(),
            has_sent_close: false,
            is_over: false,
        };
        channel.ask(&amqp!(Channel, channel::Open {}), cx);
        match mode {
            Mode::Plain => {}
            Mode::Confirm => drop(channel.ask(&amqp!(Confirm, confirm::Select { nowait: false }), cx)),
            Mode::Transaction => drop(channel.ask(&amqp!(Tx, tx::Select {}), cx)),
        }
        channel
    }

    pub fn is_usable(&self) -> bool {
        !self.has_sent_close
    }

    pub fn awaits_answers(&self) -> bool {
        !(self.awaited.is_empty() && self.unconfirmed.is_empty())
    }

    fn ask(&mut self, method: &AMQPClass, cx: &mut Context<'_>) -> &mut Awaited {
        self.finish_message(cx);
        cx.send(self.number, method);
        self.awaited.push_back(Awaited { id: codec::id_of(method), request: None, publishes: Vec::new() });
        self.awaited.back_mut().unwrap()
    }

    pub fn publish(
        &mut self,
        message: Message,
        mandatory: bool,
        first_frames: Option<usize>,
        cx: &mut Context<'_>,
    ) {
        self.finish_message(cx);
        let id = cx.history.add_publish(self.record, message, mandatory, cx.now);
        let publish = &mut cx.history.publishes[id];
        publish.is_withheld = first_frames.is_some();
        let (message, piece) =
            (&publish.message, first_frames.map_or(FRAME_MAX, |_| publish.message.body.len() / 2));
        let mut frames = VecDeque::from(message.content_frames(self.number, piece));
        frames.push_front(codec::encode(self.number, &message.publish(mandatory)));
        note!("client {} publishes [{}] {message:?} mandatory={mandatory}", cx.client, self.number);
        match self.mode {
            Mode::Plain => {}
            Mode::Confirm => {
                self.last_tag += 1;
                self.unconfirmed.insert(self.last_tag, id);
            }
            Mode::Transaction => self.uncommitted.push(id),
        }
        self.unfinished = Some((id, frames));
        self.write_frames(first_frames.unwrap_or(usize::MAX), cx);
    }

    pub fn write_frames(&mut self, count: usize, cx: &mut Context<'_>) {
        let Some((id, frames)) = &mut self.unfinished else { return };
        let position = cx.write(&Vec::from_iter(frames.drain(..count.min(frames.len()))).concat());
        if cx.history.publishes[*id].is_withheld {
            note!("client {} has {} frames of m{id} left", cx.client, frames.len());
        }
        if frames.is_empty() {
            cx.history.publishes[*id].end = Some(position);
            cx.history.publishes[*id].ended_at = cx.now;
            self.unfinished = None;
        }
    }

    /// The header must be written by now.
    pub fn write_empty_frame(&mut self, cx: &mut Context<'_>) {
        if let Some((id, _)) = &self.unfinished {
            note!("client {} adds an empty frame to m{id}", cx.client);
            let mut bytes = Vec::new();
            frame::put_payload(&mut bytes, Kind::Body, self.number, &[]);
            cx.write(&bytes);
        }
    }

    fn finish_message(&mut self, cx: &mut Context<'_>) {
        self.write_frames(usize::MAX, cx);
    }

    /// Leaves nothing open that keyway would have to hold on to.
    pub fn finish_work(&mut self, cx: &mut Context<'_>) {
        self.finish_message(cx);
        if !self.uncommitted.is_empty() && self.is_usable() {
            self.request(Request::Commit, cx);
        }
    }

    pub fn request(&mut self, request: Request, cx: &mut Context<'_>) {
        let method = match &request {
            Request::Consume { queue, no_ack } => {
                self.last_consumer += 1;
                let consumer_tag =
                    self.consumers.push_mut(format!("c{}", self.last_consumer)).as_str().into();
                amqp!(
                    Basic,
                    basic::Consume {
                        queue: queue.as_str().into(),
                        consumer_tag,
                        no_ack: *no_ack,
                        ..Default::default()
                    }
                )
            }
            Request::Cancel => {
                let Some(tag) = self.consumers.pop() else { return };
                amqp!(Basic, basic::Cancel { consumer_tag: tag.as_str().into(), nowait: false })
            }
            Request::Get { queue, no_ack } => {
                amqp!(Basic, basic::Get { queue: queue.as_str().into(), no_ack: *no_ack })
            }
            Request::Prefetch(count) => amqp!(Basic, basic::Qos { prefetch_count: *count, global: false }),
            Request::DeclareQueue(name) => {
                amqp!(
                    Queue,
                    queue::Declare {
                        queue: name.as_str().into(),
                        exclusive: name.is_empty(),
                        ..Default::default()
                    }
                )
            }
            Request::DeclareLocalExchange => {
                amqp!(
                    Exchange,
                    exchange::Declare {
                        exchange: "local".into(),
                        kind: "topic".into(),
                        ..Default::default()
                    }
                )
            }
            Request::Bind { queue, key } => {
                let (queue, routing_key) = (queue.as_str().into(), key.as_str().into());
                amqp!(
                    Queue,
                    queue::Bind { queue, exchange: "relayed".into(), routing_key, ..Default::default() }
                )
            }
            Request::Flow => amqp!(Channel, channel::Flow { active: true }),
            Request::Commit => amqp!(Tx, tx::Commit {}),
            Request::Rollback => amqp!(Tx, tx::Rollback {}),
        };
        self.finish_message(cx);
        let ends_transaction = matches!(request, Request::Commit | Request::Rollback);
        let publishes = if ends_transaction { std::mem::take(&mut self.uncommitted) } else { Vec::new() };
        let position = cx.write(&[]);
        let requests = &mut cx.history.channels[self.record].requests;
        requests.push(SentRequest { request, position, is_answered: false });
        let request = Some(requests.len() - 1);
        let awaited = self.ask(&method, cx);
        (awaited.request, awaited.publishes) = (request, publishes);
    }

    pub fn settle(&mut self, is_ack: bool, cx: &mut Context<'_>) {
        let Some(delivery_tag) = self.unacked.pop() else { return };
        self.finish_message(cx);
        if is_ack {
            let multiple = !std::mem::take(&mut self.unacked).is_empty();
            cx.send(self.number, &amqp!(Basic, basic::Ack { delivery_tag, multiple }));
        } else {
            cx.send(self.number, &amqp!(Basic, basic::Reject { delivery_tag, requeue: true }));
        }
    }

    pub fn close(&mut self, cx: &mut Context<'_>) {
        self.ask(&amqp!(Channel, channel::Close { reply_code: 200, ..Default::default() }), cx);
        self.has_sent_close = true;
    }

    pub fn handle(&mut self, method: &AMQPClass, message: Option<Message>, cx: &mut Context<'_>) {
        let has_error = cx.history.channels[self.record].error.is_some();
        match (method, message) {
            (amqp!(Channel, channel::CloseOk {}), _) if has_error => self.is_over = true,
            _ if has_error => cx.object(Promise::Protocol, "a method follows the channel's close"),
            (amqp!(Channel, channel::Close { reply_code, reply_text, .. }), _) => {
                let error = Error { code: *reply_code, text: reply_text.to_string(), sent_at: cx.sent_at };
                cx.history.channels[self.record].error = Some(error);
                cx.history.reach("channel error");
                self.finish_message(cx);
                cx.send(self.number, &amqp!(Channel, channel::CloseOk {}));
                self.is_over = !self.has_sent_close;
            }
            (amqp!(Basic, basic::Ack { delivery_tag, multiple }), _) => {
                self.handle_confirm(*delivery_tag, *multiple, Answer::Ack, cx);
            }
            (amqp!(Basic, basic::Nack { delivery_tag, multiple, .. }), _) => {
                self.handle_confirm(*delivery_tag, *multiple, Answer::Nack, cx);
            }
            (amqp!(Basic, basic::Return { .. }), Some(message)) => self.handle_return(message, cx),
            (amqp!(Basic, basic::Deliver { delivery_tag, .. }), Some(message)) => {
                self.handle_delivery(*delivery_tag, message, cx);
            }
            (amqp!(Basic, basic::GetOk { delivery_tag, .. }), Some(message)) => {
                self.handle_reply((60, 71), cx);
                self.handle_delivery(*delivery_tag, message, cx);
            }
            (amqp!(Basic, basic::GetEmpty {}), _) => self.handle_reply((60, 71), cx),
            _ => self.handle_reply(codec::id_of(method), cx),
        }
    }

    fn handle_reply(&mut self, (class, method): (u16, u16), cx: &mut Context<'_>) {
        let is_answered = |it: &Awaited| (it.id.0, it.id.1 + 1) == (class, method);
        // A client that has shut its side counts as dead, so its last consumes and gets may be left out.
        let is_left_out = |it: &mut Awaited| matches!(it.id, (60, 20 | 70)) && !is_answered(it);
        while cx.history.clients[cx.client].death.is_some()
            && self.awaited.pop_front_if(is_left_out).is_some()
        {}
        let Some(awaited) = self.awaited.pop_front_if(|it| is_answered(it)) else {
            let due = self.awaited.front().map(|it| it.id);
            return cx.object(
                Promise::Invisible,
                &format!("it hears {class}.{method} while {due:?} awaits its reply"),
            );
        };
        let record = &mut cx.history.channels[self.record];
        awaited.request.into_iter().for_each(|request| record.requests[request].is_answered = true);
        if awaited.id == (20, 40) {
            (record.has_close_ok, self.is_over) = (true, true);
        }
        let answer = if awaited.id == (90, 20) { Answer::Committed } else { Answer::RolledBack };
        awaited
            .publishes
            .into_iter()
            .for_each(|id| cx.history.publishes[id].answer = Some((cx.sent_at, answer)));
    }

    fn handle_confirm(&mut self, tag: u64, multiple: bool, answer: Answer, cx: &mut Context<'_>) {
        if !self.unconfirmed.contains_key(&tag) {
            return cx.object(Promise::HonestAnswers, &format!("tag {tag} is confirmed, but is not open"));
        }
        if self.awaited.iter().any(|it| it.id == (85, 10)) {
            cx.object(Promise::Protocol, "a confirm comes before confirm.select-ok");
        }
        for (_, id) in self.unconfirmed.extract_if(.., |&it, _| it == tag || (multiple && it < tag)) {
            cx.history.publishes[id].answer = Some((cx.sent_at, answer));
        }
    }

    fn handle_return(&mut self, message: Message, cx: &mut Context<'_>) {
        let publish = message.id.and_then(|id| cx.history.publishes.get_mut(id));
        match publish.filter(|it| it.channel == self.record && it.mandatory) {
            Some(publish) if publish.returned.is_none() && publish.answer.is_none() => {
                publish.returned = Some(message)
            }
            Some(_) => cx.object(
                Promise::HonestAnswers,
                &format!("{message:?} is returned twice, or after its answer"),
            ),
            None => {
                cx.object(Promise::HonestAnswers, &format!("it did not ask for the return of {message:?}"))
            }
        }
    }

    fn handle_delivery(&mut self, tag: u64, message: Message, cx: &mut Context<'_>) {
        let sent = cx.history.deliveries.iter_mut().rev().find(|it| {
            (it.channel_number, it.tag, it.is_heard) == (self.number, tag, false) && it.message == message
        });
        let Some(sent) = sent.filter(|_| tag > self.last_delivery) else {
            return cx.object(Promise::Invisible, &format!("delivery {tag} is not the broker's next"));
        };
        (sent.is_heard, self.last_delivery) = (true, tag);
        self.unacked.extend(sent.needs_ack.then_some(tag));
    }
}
