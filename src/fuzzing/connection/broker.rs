//! A home broker that behaves as RabbitMQ does, confirms when the script says so, and checks all that it hears.

use std::collections::BTreeMap;

use super::record::{Record, as_returned, is_routable, serial_of};
use super::script::{BrokerEvent, Mode, Pick};
use super::stream::{Heard, Stream, reply_to, short};
use super::{FRAME_MAX, trace};
use crate::fuzzing::frames::written;
use crate::key::KeyBuf;
use crate::wire::command::Command;
use crate::wire::content::Properties;
use crate::wire::frame::{self, HEARTBEAT};
use crate::wire::message::Message;
use crate::wire::method::{self, Ack, Close, Code, MethodId, Publish};

pub struct Broker {
    /// Sent, but not yet read by keyway.
    pub sent: Vec<u8>,
    stream: Stream,
    channels: BTreeMap<u16, Channel>,
    has_sent_close: bool,
    has_heard_close: bool,
}

#[derive(Default)]
struct Channel {
    mode: Mode,
    /// What an empty queue name stands for.
    last_queue: KeyBuf,
    last_tag: u64,
    consumers: Vec<KeyBuf>,
    /// Tags and serials.
    unconfirmed: Vec<(u64, usize)>,
    uncommitted_returns: Vec<u8>,
    has_sent_close: bool,
}

impl Broker {
    pub fn new() -> Self {
        Self {
            sent: Vec::new(),
            stream: Stream::new(&[MethodId::PUBLISH]),
            channels: BTreeMap::new(),
            has_sent_close: false,
            has_heard_close: false,
        }
    }

    fn is_open(&self) -> bool {
        !(self.has_sent_close || self.has_heard_close)
    }

    /// Whether the next client could have this connection.
    /// The pool drops a connection whose close is still unread, so that one may be in any state.
    pub fn is_fit_for_the_pool(&self) -> bool {
        let has_unread_close = self.has_sent_close && !self.sent.is_empty();
        has_unread_close || (!self.has_heard_close && self.channels.is_empty())
    }

    pub fn has_consumers(&self) -> bool {
        self.is_open() && self.channels.values().any(|it| !it.has_sent_close && !it.consumers.is_empty())
    }

    pub fn close(&mut self) {
        if self.is_open() {
            self.has_sent_close = true;
            Close::new(Code::CONNECTION_FORCED, "stopping").put(&mut self.sent, 0);
        }
    }

    pub fn act(&mut self, number: u16, event: &BrokerEvent, record: &mut Record) {
        let (is_open, out) = (self.is_open(), &mut self.sent);
        let Some(channel) = self.channels.get_mut(&number).filter(|it| is_open && !it.has_sent_close) else {
            return;
        };
        match *event {
            BrokerEvent::Confirm { which, how } => channel.confirm(which, how, number, out, record),
            BrokerEvent::Deliver { size } => {
                method::put(out, number, MethodId::DELIVER, &[short("tag"), vec![0; 11]].concat());
                let header = written(|out| Properties::default().put(out, size.into()));
                frame::put_content(out, number, &header, &vec![0; size.into()], 100);
            }
            BrokerEvent::Cancel => {
                method::put(out, number, MethodId::CANCEL, &[short("tag"), vec![1]].concat())
            }
            BrokerEvent::Block(true) => method::put(out, 0, MethodId::BLOCKED, &short("memory")),
            BrokerEvent::Block(false) => method::put(out, 0, MethodId::UNBLOCKED, &[]),
            BrokerEvent::Heartbeat => out.extend_from_slice(HEARTBEAT),
            BrokerEvent::CloseChannel => channel.close(number, out),
        }
    }

    pub fn confirm_all(&mut self, record: &mut Record) {
        for (number, count) in
            Vec::from_iter(self.channels.iter().map(|(&number, it)| (number, it.unconfirmed.len())))
        {
            for _ in 0..count {
                self.act(number, &BrokerEvent::Confirm { which: Pick(0), how: Pick(0) }, record);
            }
        }
    }

    pub fn read(&mut self, bytes: &[u8], record: &mut Record) {
        for heard in self.stream.read(bytes).unwrap_or_else(|problem| panic!("to the broker: {problem}")) {
            heard.message.iter().for_each(|copy| record.check_copy(copy));
            if let Some(command) = Command::parse(heard.method()).unwrap() {
                let last_queue = self.channels.get_mut(&heard.channel).map(|channel| &mut channel.last_queue);
                let queue = match (&command.names[0], last_queue) {
                    (name, Some(last)) if command.id == MethodId::QUEUE_DECLARE => {
                        last.clone_from(name);
                        name
                    }
                    (name, Some(last)) if name.is_empty() => last,
                    (name, _) => name,
                };
                record.check_command(&command, queue);
            }
            self.hear(&heard, record);
        }
    }

    fn hear(&mut self, heard: &Heard, record: &mut Record) {
        let (number, id, is_noisy) = (heard.channel, heard.method().id, record.is_noisy());
        trace(format_args!("    the broker hears {id} on channel {number}"));
        let object = |problem| assert!(is_noisy, "{id} on channel {number} {problem}");
        let (is_open, out) = (self.is_open(), &mut self.sent);
        match (id, self.channels.get_mut(&number)) {
            (MethodId::CONNECTION_CLOSE_OK, _) if self.has_sent_close => {}
            _ if self.has_heard_close => object("follows the connection's close"),
            (MethodId::CONNECTION_CLOSE, _) => {
                self.has_heard_close = true;
                Close::put_ok(out, 0);
            }
            _ if !is_open => {}
            (MethodId::UPDATE_SECRET, _) => method::put(out, 0, MethodId::UPDATE_SECRET_OK, &[]),
            (MethodId::CHANNEL_OPEN, Some(_)) => object("finds it open"),
            (MethodId::CHANNEL_OPEN, None) => {
                self.channels.entry(number).or_default().hear(heard, out, record)
            }
            (_, None) => object("finds it closed"),
            (MethodId::CHANNEL_CLOSE, Some(channel)) => {
                Close::put_ok(out, number);
                if !channel.has_sent_close {
                    self.channels.remove(&number);
                }
            }
            (MethodId::CHANNEL_CLOSE_OK, Some(channel)) if !channel.has_sent_close => {
                object("answers nothing")
            }
            (MethodId::CHANNEL_CLOSE_OK, Some(_)) => drop(self.channels.remove(&number)),
            (_, Some(channel)) if channel.has_sent_close => {}
            (_, Some(channel)) => channel.hear(heard, out, record),
        }
    }
}

impl Channel {
    fn close(&mut self, number: u16, out: &mut Vec<u8>) {
        self.has_sent_close = true;
        Close::new(Code::PRECONDITION_FAILED, "no").put(out, number);
    }

    fn hear(&mut self, heard: &Heard, out: &mut Vec<u8>, record: &mut Record) {
        let (number, method) = (heard.channel, heard.method());
        match (method.id, self.mode) {
            (MethodId::PUBLISH, _) => {
                let mandatory = Publish::parse(method.arguments).unwrap().mandatory;
                self.take(heard.message.as_ref().unwrap(), mandatory, number, out, record);
            }
            (MethodId::CONFIRM_SELECT, Mode::Plain | Mode::Confirm) => self.mode = Mode::Confirm,
            (MethodId::TX_SELECT, Mode::Plain | Mode::Transaction) => self.mode = Mode::Transaction,
            (MethodId::TX_COMMIT, Mode::Transaction) => out.append(&mut self.uncommitted_returns),
            (MethodId::TX_ROLLBACK, Mode::Transaction) => self.uncommitted_returns.clear(),
            (
                MethodId::CONFIRM_SELECT | MethodId::TX_SELECT | MethodId::TX_COMMIT | MethodId::TX_ROLLBACK,
                _,
            ) => {
                return self.close(number, out);
            }
            _ => {}
        }
        // keyway reads no other argument of a reply.
        let name = match (method.id, Command::parse(method).unwrap()) {
            (MethodId::CONSUME, Some(consume)) => {
                let free = (0..)
                    .map(|n| format!("tag{}", "'".repeat(n)))
                    .map(|tag| KeyBuf::from_slice(tag.as_bytes()));
                let mut tags = [consume.names[1].clone()].into_iter().chain(free);
                let tag = tags.find(|tag| !tag.is_empty() && !self.consumers.contains(tag)).unwrap();
                self.consumers.push_mut(tag).clone()
            }
            (MethodId::CANCEL, _) => {
                let tag = KeyBuf::from_slice(method.leading_name().unwrap_or_default());
                self.consumers.retain(|known| *known != tag);
                tag
            }
            (MethodId::QUEUE_DECLARE, _) => b"amq.gen-1"[..].into(),
            _ => b"any"[..].into(),
        };
        if let Some(reply) = reply_to(method) {
            method::put(out, number, reply, &[&[name.len() as u8], &name[..]].concat());
        }
    }

    fn take(&mut self, copy: &Message, mandatory: bool, number: u16, out: &mut Vec<u8>, record: &mut Record) {
        let is_queued = is_routable(copy);
        if mandatory && !is_queued {
            let out = if self.mode == Mode::Transaction { &mut self.uncommitted_returns } else { out };
            as_returned(copy).put_return(out, number, FRAME_MAX);
        }
        let serial = if record.is_noisy() { usize::MAX } else { serial_of(copy) };
        if let Some(fate) = record.fates.get_mut(serial) {
            fate.arrived += 1;
            fate.is_queued |= is_queued;
            assert!(fate.arrived <= fate.required, "a copy too many");
        }
        if self.mode == Mode::Confirm {
            self.last_tag += 1;
            self.unconfirmed.push((self.last_tag, serial));
        }
    }

    fn confirm(&mut self, which: Pick, how: Pick, number: u16, out: &mut Vec<u8>, record: &mut Record) {
        if self.unconfirmed.is_empty() {
            return;
        }
        let last = which.below(self.unconfirmed.len());
        let multiple = how.below(2) == 1;
        let positive = how.below(8) < 6;
        Ack { tag: self.unconfirmed[last].0, multiple, positive }.put(out, number);
        for (_, serial) in self.unconfirmed.drain(if multiple { 0 } else { last }..=last) {
            if let Some(fate) = record.fates.get_mut(serial) {
                fate.confirmed += usize::from(positive);
                fate.has_failed |= !positive;
            }
        }
    }
}
