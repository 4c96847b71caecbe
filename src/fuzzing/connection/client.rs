//! A client that keeps to the protocol but waits for no reply, and checks all that it hears.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};

use super::record::{Record, as_returned, serial_of};
use super::script::{CHANNELS, EXCHANGES, KEYS, Mode, Publishing, QUEUES, Request};
use super::stream::{Heard, Stream, reply_to, short};
use super::{FRAME_MAX, trace};
use crate::fuzzing::frames::{whole, written};
use crate::key::REPLY_QUEUE;
use crate::wire::address::Address;
use crate::wire::content::{BCC, CC, Properties, Property};
use crate::wire::message::{Head, Message};
use crate::wire::method::{self, Ack, Close, Code, Method, MethodId};
use crate::wire::table::{self, Value};

/// Small, so that bodies have several frames.
const OWN_FRAME_MAX: usize = 300;

pub struct Client {
    /// Sent, but not yet read by keyway.
    pub sent: Vec<u8>,
    stream: Stream,
    modes: [Mode; CHANNELS as usize],
    channels: BTreeMap<u16, Channel>,
    is_silent: bool,
    pub has_heard_the_end: bool,
    /// Whether it was closed for nothing that it did.
    pub is_dismissed: bool,
}

#[derive(Default)]
struct Channel {
    mode: Mode,
    /// The rest of a message.
    unsent: Vec<u8>,
    serials: Vec<usize>,
    /// The serials by tag, from 1.
    tagged: Vec<usize>,
    awaited: VecDeque<MethodId>,
    has_sent_close: bool,
    has_heard_close: bool,
    /// Whether it has sent anything but plain publishes that every tenant may send home.
    may_be_refused: bool,
    /// How many publishes came before that.
    harmless: usize,
}

impl Client {
    pub fn new(modes: [Mode; CHANNELS as usize]) -> Self {
        let stream = Stream::new(&[MethodId::DELIVER, MethodId::GET_OK, MethodId::RETURN]);
        Self {
            sent: Vec::new(),
            stream,
            modes,
            channels: BTreeMap::new(),
            is_silent: false,
            has_heard_the_end: false,
            is_dismissed: false,
        }
    }

    /// Opens the channel, or finishes its message. `None` if nothing may be sent on it.
    fn ready(&mut self, number: u16) -> Option<&mut Channel> {
        if self.is_silent {
            return None;
        }
        if let Entry::Vacant(closed) = self.channels.entry(number) {
            closed.insert(Channel::default());
            self.send(number, MethodId::CHANNEL_OPEN, &[0]);
            self.request(number, &Request::Select(self.modes[usize::from(number) - 1]));
        }
        self.send_frames(number, usize::MAX);
        self.channels.get_mut(&number).filter(|channel| !channel.has_sent_close)
    }

    fn send(&mut self, number: u16, id: MethodId, arguments: &[u8]) {
        if let Some(channel) = self.ready(number) {
            channel.awaited.extend(reply_to(Method { id, arguments }));
            method::put(&mut self.sent, number, id, arguments);
        }
    }

    pub fn send_frames(&mut self, number: u16, count: usize) {
        let Some(Channel { unsent, .. }) = self.channels.get_mut(&number).filter(|_| !self.is_silent) else {
            return;
        };
        for _ in 0..count {
            if unsent.is_empty() {
                return;
            }
            self.sent.extend(unsent.drain(..whole(unsent).bytes.len()));
        }
    }

    pub fn publish(&mut self, number: u16, publishing: Publishing, record: &mut Record) {
        let serial = record.fates.len();
        let Some(channel) = self.ready(number) else { return };
        let message = compose(publishing, serial as u16);
        message.put_publish(&mut channel.unsent, number, publishing.mandatory, OWN_FRAME_MAX);
        channel.serials.push(serial);
        let Address { exchange, key } = message.head.address().parts();
        channel.may_be_refused |= publishing.extra.below(32) < 13
            || message.body.len() > 700
            || ![&b"orders"[..], b"relayed"].contains(&exchange)
            || !key.starts_with(b"acme.")
            || key.ends_with(b"secret");
        channel.harmless += usize::from(!channel.may_be_refused);
        channel.tagged.extend((channel.mode == Mode::Confirm).then_some(serial));
        record.add(message, publishing.mandatory);
        self.send_frames(number, publishing.frames.of(&[9, 9, 9, 9, 9, 1, 2, 3]));
    }

    pub fn request(&mut self, number: u16, request: &Request) {
        let command = |names: &[&str], flags: u8, table: &[u8]| {
            let names: Vec<_> = names.iter().flat_map(|name| short(name)).collect();
            [&[0, 0], &names[..], &[flags], table].concat()
        };
        let no_table = &[0; 4];
        let Some(channel) = self.ready(number) else { return };
        channel.may_be_refused |=
            !matches!(request, Request::Select(mode) if channel.mode == Mode::Plain || *mode == channel.mode);
        let (id, arguments) = match *request {
            Request::Select(Mode::Plain) => return,
            Request::Select(mode) => {
                if channel.mode == Mode::Plain {
                    channel.mode = mode;
                }
                // The last channel does not wait for `select-ok`.
                let confirm = (MethodId::CONFIRM_SELECT, vec![(number == CHANNELS).into()]);
                if mode == Mode::Confirm { confirm } else { (MethodId::TX_SELECT, vec![]) }
            }
            Request::Commit => (MethodId::TX_COMMIT, vec![]),
            Request::Rollback => (MethodId::TX_ROLLBACK, vec![]),
            Request::Flow => (MethodId::FLOW, vec![1]),
            Request::Ack => (MethodId::ACK, vec![0; 9]),
            Request::Cancel => (MethodId::CANCEL, [short("tag"), vec![0]].concat()),
            Request::DeclareQueue { queue, flags } => {
                (MethodId::QUEUE_DECLARE, command(&[queue.of(QUEUES)], flags, no_table))
            }
            Request::DeleteQueue { queue } => (MethodId::QUEUE_DELETE, command(&[queue.of(QUEUES)], 0, &[])),
            Request::Bind { queue, exchange, key } => (
                MethodId::QUEUE_BIND,
                command(&[queue.of(QUEUES), exchange.of(EXCHANGES), key.of(KEYS)], 0, no_table),
            ),
            Request::Consume { queue, nowait } => {
                (MethodId::CONSUME, command(&[queue.of(QUEUES), ""], 8 * u8::from(nowait), no_table))
            }
            Request::Get { queue } => (MethodId::GET, command(&[queue.of(QUEUES)], 0, &[])),
            Request::DeclareExchange { exchange, nowait } => {
                let names = [exchange.of(EXCHANGES), "topic"];
                (MethodId::EXCHANGE_DECLARE, command(&names, 16 * u8::from(nowait), no_table))
            }
            Request::CloseChannel => {
                channel.has_sent_close = true;
                return Close::new(Code::SUCCESS, "done").put(&mut self.sent, number);
            }
        };
        self.send(number, id, &arguments);
    }

    pub fn update_secret(&mut self, secret: &str) {
        if !self.is_silent {
            let arguments = [&[0, 0, 0], &short(secret)[..], &short("why")].concat();
            method::put(&mut self.sent, 0, MethodId::UPDATE_SECRET, &arguments);
        }
    }

    pub fn close(&mut self) {
        if !std::mem::replace(&mut self.is_silent, true) {
            Close::new(Code::SUCCESS, "done").put(&mut self.sent, 0);
        }
    }

    pub fn read(&mut self, bytes: &[u8], record: &mut Record) {
        match self.stream.read(bytes) {
            Ok(all) if !record.is_noisy() => all.iter().for_each(|heard| self.hear(heard, record)),
            Ok(_) => {}
            // keyway trusts its broker with the sizes of what it delivers.
            Err(problem) => assert!(record.is_broker_noisy, "to the client: {problem}"),
        }
    }

    fn hear(&mut self, heard: &Heard, record: &mut Record) {
        let (number, method) = (heard.channel, heard.method());
        trace(format_args!("    the client hears {} on channel {number}", method.id));
        assert!(!self.has_heard_the_end, "{} follows the connection's end", method.id);
        if number == 0 {
            if method.id == MethodId::CONNECTION_CLOSE_OK {
                assert!(self.is_silent, "a close-ok without a close");
                self.channels.values().for_each(|channel| channel.check_receipt(record));
                record.reached.clean_closes += 1;
            }
            self.has_heard_the_end =
                matches!(method.id, MethodId::CONNECTION_CLOSE | MethodId::CONNECTION_CLOSE_OK);
            if method.id == MethodId::CONNECTION_CLOSE {
                let text = Close::parse(method.arguments).unwrap().text;
                self.is_dismissed =
                    ["shutting down", "another home", "wrong secret"].iter().any(|it| text.contains(it))
                        && !text.starts_with("NOT_ALLOWED");
                Close::put_ok(&mut self.sent, 0);
            }
            self.is_silent |= self.has_heard_the_end;
            return;
        }
        let channel =
            self.channels.get_mut(&number).unwrap_or_else(|| panic!("{} on a closed channel", method.id));
        assert!(
            !channel.has_heard_close || method.id == MethodId::CHANNEL_CLOSE_OK,
            "{} follows a close",
            method.id
        );
        match method.id {
            MethodId::CHANNEL_CLOSE => {
                record.reached.channel_errors += 1;
                channel.has_heard_close = true;
                if !channel.has_sent_close {
                    self.channels.remove(&number);
                }
                if !self.is_silent {
                    Close::put_ok(&mut self.sent, number);
                }
            }
            MethodId::CHANNEL_CLOSE_OK => {
                assert!(channel.has_sent_close, "a close-ok without a close");
                channel.check_receipt(record);
                self.channels.remove(&number);
            }
            MethodId::ACK | MethodId::NACK => channel.hear_confirm(Ack::parse(method).unwrap(), record),
            MethodId::RETURN => channel.hear_return(heard.message.as_ref().unwrap(), record),
            MethodId::DELIVER => record.reached.deliveries += 1,
            MethodId::CANCEL => {}
            reply => {
                assert_eq!(Some(reply), channel.awaited.pop_front(), "a reply out of turn");
                record.reached.commits += usize::from(reply == MethodId::TX_COMMIT_OK);
            }
        }
    }

    /// For when every broker has answered everything.
    pub fn check_nothing_is_owed(&self, record: &Record) {
        assert!(self.sent.is_empty(), "the client is no longer read");
        for channel in self.channels.values() {
            assert!(!channel.has_sent_close && channel.awaited.is_empty(), "a request has no reply");
            assert!(
                channel.tagged.iter().all(|&serial| record.fates[serial].is_acked.is_some()),
                "a confirm is missing"
            );
            channel.check_receipt(record);
        }
    }

    /// What it wrote before it was told has arrived, as far as nothing can have been refused.
    pub fn check_dismissal(&self, record: &mut Record) {
        for channel in self.channels.values().filter(|it| it.mode != Mode::Transaction) {
            let whole = channel.serials.len() - usize::from(!channel.unsent.is_empty());
            for &serial in &channel.serials[..channel.harmless.min(whole)] {
                assert_eq!(record.fates[serial].arrived, 1, "a message is lost to a close");
                record.reached.dismissals += 1;
            }
        }
    }

    /// Leaves nothing that only the client could finish.
    pub fn finish_work(&mut self) {
        for number in 1..=CHANNELS {
            self.send_frames(number, usize::MAX);
            if self.channels.get(&number).is_some_and(|channel| channel.mode == Mode::Transaction) {
                self.request(number, &Request::Commit);
            }
        }
    }
}

impl Channel {
    fn hear_confirm(&self, confirm: Ack, record: &mut Record) {
        assert!(!self.awaited.contains(&MethodId::CHANNEL_OPEN_OK), "a confirm before open-ok");
        let (&last, earlier) = self.tagged[..confirm.tag as usize].split_last().unwrap();
        assert_eq!(record.fates[last].is_acked, None, "a tag is confirmed twice");
        for &serial in earlier.iter().filter(|_| confirm.multiple).chain([&last]) {
            let fate = &mut record.fates[serial];
            if fate.is_acked.is_some() {
                continue;
            }
            fate.is_acked = Some(confirm.positive);
            if confirm.positive {
                assert_eq!(fate.confirmed, fate.required, "an ack without the brokers' acks");
                assert_eq!(fate.is_returned, fate.mandatory && !fate.is_queued, "an ack without its return");
                record.reached.acks += 1;
            } else {
                assert!(fate.has_failed, "a nack without a cause");
                record.reached.nacks += 1;
            }
        }
    }

    fn hear_return(&self, returned: &Message, record: &mut Record) {
        let serial = serial_of(returned);
        let fate = &mut record.fates[serial];
        assert!(self.serials.contains(&serial) && fate.mandatory, "a return that was not asked for");
        assert!(!fate.is_queued, "a queued message is returned");
        assert!(!fate.is_returned && fate.is_acked.is_none(), "a second or late return");
        let parts = |it: &Message| {
            let it = as_returned(it);
            (written(|out| method::put_return(out, 1, it.head.address())), it.head.header().to_vec())
        };
        assert_eq!(
            (parts(returned), &returned.body),
            (parts(&fate.message), &fate.message.body),
            "a changed return"
        );
        fate.is_returned = true;
        record.reached.returns += 1;
    }

    /// Without an error, each message is with its brokers or was nacked.
    fn check_receipt(&self, record: &Record) {
        if !self.has_heard_close && self.unsent.is_empty() {
            for fate in self.serials.iter().map(|&serial| &record.fates[serial]) {
                assert!(
                    fate.arrived == fate.required || fate.is_acked == Some(false),
                    "a message is silently lost"
                );
            }
        }
    }
}

fn compose(publishing: Publishing, serial: u16) -> Message {
    let Publishing { exchange, key, extra, copy_key, size, .. } = publishing;
    let serial = serial.to_be_bytes();
    let size = size.of::<usize>(&[2, 2, 2, 2, 0, 0, 40, 40, 700, 1100, 1100, 1201]);
    let (mut properties, mut headers) = (Properties::default(), Vec::new());
    match extra.below(32) {
        0..=3 => table::put_strings(&mut headers, CC, [copy_key.of(KEYS)]),
        4..=6 => table::put_strings(&mut headers, BCC, [copy_key.of(KEYS)]),
        7 => table::put_entry(&mut headers, b"x-delay", Value::string(b"1")),
        // It fits a frame only until keyway adds to it.
        8 => table::put_entry(&mut headers, b"pad", Value::string(&[0; FRAME_MAX - 40])),
        9 => properties.set(Property::UserId, b"acme"),
        10 => properties.set(Property::UserId, b"globex"),
        11 => properties.set(Property::ReplyTo, REPLY_QUEUE),
        12 => properties.set(Property::Expiration, b"soon"),
        _ => {}
    }
    if !headers.is_empty() {
        properties.set(Property::Headers, &headers);
    }
    if size == 0 {
        properties.set(Property::MessageId, &serial);
    }
    let address = Address { exchange: exchange.of(EXCHANGES).as_bytes(), key: key.of(KEYS).as_bytes() };
    let head = Head::new(address, &written(|out| properties.put(out, size as u64)));
    Message { head, body: serial.repeat(size.div_ceil(2))[..size].to_vec().into() }
}
