//! A blocking AMQP peer that shows every frame in its order. It shares no code with keyway's data path.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use amq_protocol::frame::{AMQPContentHeader, AMQPFrame, gen_frame, parse_frame};
pub use amq_protocol::protocol::basic::AMQPMethod as Basic;
pub use amq_protocol::protocol::channel::AMQPMethod as Channel;
pub use amq_protocol::protocol::connection::AMQPMethod as Connection;
pub use amq_protocol::protocol::{
    AMQPClass as Class, BasicProperties, basic, channel, confirm, connection, exchange, queue, tx,
};
pub use amq_protocol::types::{AMQPValue, FieldTable};
use serde_json::Value;

use super::PATIENCE;

/// Follows a close that answered `start-ok`, which clients take for a bad password.
pub const AT_LOGIN: &str = " (at login)";

pub struct Amqp {
    pub stream: TcpStream,
    tls: Option<rustls::ClientConnection>,
    input: Vec<u8>,
    pub frame_max: usize,
    pub server_properties: FieldTable,
    pub heartbeats_seen: usize,
    pub offered_heartbeat: u16,
}

#[derive(Clone)]
pub struct Options {
    pub vhost: &'static str,
    pub mechanism: &'static str,
    pub heartbeat: u16,
    pub frame_max: u32,
    pub channel_max: u16,
    pub name: &'static str,
    pub tls: Option<Arc<rustls::ClientConfig>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            vhost: "/",
            mechanism: "PLAIN",
            heartbeat: 0,
            frame_max: 131_072,
            channel_max: 2047,
            name: "test",
            tls: None,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Message {
    pub exchange: String,
    pub key: String,
    pub mandatory: bool,
    pub properties: BasicProperties,
    pub body: Vec<u8>,
}

pub fn message(exchange: &str, key: &str, body: impl ToString) -> Message {
    Message {
        exchange: exchange.into(),
        key: key.into(),
        body: body.to_string().into(),
        ..Message::default()
    }
}

impl Message {
    pub fn mandatory(self) -> Self {
        Self { mandatory: true, ..self }
    }

    pub fn with(self, change: impl FnOnce(BasicProperties) -> BasicProperties) -> Self {
        Self { properties: change(self.properties), ..self }
    }

    pub fn with_headers(self, headers: Value) -> Self {
        self.with(|properties| properties.with_headers(table(headers)))
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&AMQPValue> {
        self.properties.headers().as_ref()?.inner().get(name)
    }

    pub fn frames(&self, channel: u16, frame_max: usize) -> Vec<AMQPFrame> {
        let (exchange, routing_key) = (self.exchange.as_str().into(), self.key.as_str().into());
        let publish = basic::Publish { exchange, routing_key, mandatory: self.mandatory, immediate: false };
        self.frames_after(Basic::Publish(publish), channel, frame_max)
    }

    pub fn frames_after(&self, method: Basic, channel: u16, frame_max: usize) -> Vec<AMQPFrame> {
        let header = AMQPContentHeader {
            class_id: 60,
            body_size: self.body.len() as u64,
            properties: self.properties.clone(),
        };
        let body = self.body.chunks(frame_max - 8).map(|chunk| AMQPFrame::Body(channel, chunk.to_vec()));
        [AMQPFrame::Method(channel, Class::Basic(method)), AMQPFrame::Header(channel, header)]
            .into_iter()
            .chain(body)
            .collect()
    }
}

pub fn value(json: Value) -> AMQPValue {
    match json {
        Value::Null => AMQPValue::Void,
        Value::Bool(flag) => AMQPValue::Boolean(flag),
        Value::Number(n) => {
            n.as_i64().map_or_else(|| AMQPValue::Double(n.as_f64().unwrap()), AMQPValue::LongLongInt)
        }
        Value::String(text) => AMQPValue::LongString(text.into()),
        Value::Array(items) => AMQPValue::FieldArray(items.into_iter().map(value).collect::<Vec<_>>().into()),
        Value::Object(_) => AMQPValue::FieldTable(table(json)),
    }
}

pub fn table(json: Value) -> FieldTable {
    let Value::Object(members) = json else { panic!("not an object") };
    members.into_iter().map(|(name, member)| (name.into(), value(member))).collect::<BTreeMap<_, _>>().into()
}

pub fn encode(frames: &[AMQPFrame]) -> Vec<u8> {
    frames.iter().flat_map(|frame| gen_frame(frame)(Vec::new().into()).unwrap().write).collect()
}

#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    Method(Class),
    /// A delivery, or a publish when playing the broker.
    Message(Box<Message>),
    Return(Box<Message>),
    /// The code and the text.
    ChannelClosed(String),
    ConnectionClosed(String),
    EndOfStream,
}

/// What came back for a run of publishes.
#[derive(Debug, Default)]
pub struct Confirms {
    /// By tag: whether it was acked.
    pub answers: BTreeMap<u64, bool>,
    pub returns: Vec<Message>,
    /// Each `connection.blocked` as true, and each `connection.unblocked` as false.
    pub blocks: Vec<bool>,
    /// What ended the wait early.
    pub interruption: Option<Event>,
}

impl Confirms {
    pub fn acked(&self) -> Vec<u64> {
        self.answers.iter().filter(|answer| *answer.1).map(|answer| *answer.0).collect()
    }
}

impl Amqp {
    pub fn over(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self {
            stream,
            tls: None,
            input: Vec::new(),
            frame_max: 131_072,
            server_properties: FieldTable::default(),
            heartbeats_seen: 0,
            offered_heartbeat: 0,
        }
    }

    /// `login` is `user:password`. The error is the server's close.
    pub fn connect(address: SocketAddr, login: &str, options: Options) -> Result<Self, String> {
        let mut peer = Self::over(TcpStream::connect(address).unwrap());
        peer.tls = options
            .tls
            .clone()
            .map(|config| rustls::ClientConnection::new(config, "localhost".try_into().unwrap()).unwrap());
        peer.try_write(b"AMQP\0\0\x09\x01").map_err(|error| error.to_string())?;
        if let Connection::Start(start) = peer.handshake_step()? {
            peer.server_properties = start.server_properties;
        }
        let (user, password) = login.split_once(':').unwrap();
        let entry = |name: &str, text: &str| {
            [&[name.len() as u8], name.as_bytes(), b"S", &(text.len() as u32).to_be_bytes(), text.as_bytes()]
                .concat()
        };
        let response = match options.mechanism {
            "AMQPLAIN" => [entry("LOGIN", user), entry("PASSWORD", password)].concat(),
            _ => format!("\0{user}\0{password}").into(),
        };
        let capabilities = serde_json::json!({"authentication_failure_close": true, "consumer_cancel_notify": true, "connection.blocked": true});
        let client_properties =
            table(serde_json::json!({ "capabilities": capabilities, "connection_name": options.name }));
        let (mechanism, locale) = (options.mechanism.into(), "en_US".into());
        let start_ok =
            connection::StartOk { client_properties, mechanism, response: response.into(), locale };
        peer.send(0, Class::Connection(Connection::StartOk(start_ok)));
        let offer = peer.handshake_step().map_err(|reason| reason + AT_LOGIN)?;
        if let Connection::Tune(offer) = offer {
            peer.offered_heartbeat = offer.heartbeat;
        }
        let Options { channel_max, frame_max, heartbeat, .. } = options;
        peer.frame_max = frame_max as usize;
        peer.send(
            0,
            Class::Connection(Connection::TuneOk(connection::TuneOk { channel_max, frame_max, heartbeat })),
        );
        peer.send(
            0,
            Class::Connection(Connection::Open(connection::Open { virtual_host: options.vhost.into() })),
        );
        peer.handshake_step()?;
        Ok(peer)
    }

    fn handshake_step(&mut self) -> Result<Connection, String> {
        match self.event() {
            Event::Method(Class::Connection(method)) => Ok(method),
            Event::ConnectionClosed(reason) => Err(reason),
            other => Err(format!("{other:?}")),
        }
    }

    /// Connected, with channel 1 open. The methods that take no channel use that one.
    pub fn open(address: SocketAddr, login: &str) -> Self {
        Self::connect(address, login, Options::default()).unwrap().with_channel(1)
    }

    pub fn with_channel(mut self, number: u16) -> Self {
        self.open_channel(number);
        self
    }

    pub fn open_channel(&mut self, number: u16) {
        self.send(number, Class::Channel(Channel::Open(channel::Open {})));
        assert_eq!(self.event(), Event::Method(Class::Channel(Channel::OpenOk(channel::OpenOk {}))));
    }

    pub fn confirming(mut self) -> Self {
        self.select_confirms();
        self
    }

    pub fn select_confirms(&mut self) {
        self.call(Class::Confirm(confirm::AMQPMethod::Select(confirm::Select { nowait: false }))).unwrap();
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.try_write(bytes).unwrap();
    }

    fn try_write(&mut self, bytes: &[u8]) -> std::io::Result<()> {
        match &mut self.tls {
            Some(tls) => {
                let mut stream = rustls::Stream::new(tls, &mut self.stream);
                stream.write_all(bytes).and_then(|()| stream.flush())
            }
            None => self.stream.write_all(bytes),
        }
    }

    pub fn send(&mut self, channel: u16, method: Class) {
        self.write(&encode(&[AMQPFrame::Method(channel, method)]));
    }

    /// The reply, or the channel's close. After that, channel 1 is open again.
    #[track_caller]
    pub fn call(&mut self, method: Class) -> Result<Class, String> {
        self.send(1, method);
        match self.event() {
            Event::Method(reply) => Ok(reply),
            Event::ChannelClosed(reason) => {
                self.reopen();
                Err(reason)
            }
            other => panic!("unexpected {other:?}"),
        }
    }

    pub fn reopen(&mut self) {
        self.send(1, Class::Channel(Channel::CloseOk(channel::CloseOk {})));
        self.open_channel(1);
    }

    /// In one write.
    pub fn publish(&mut self, messages: impl IntoIterator<Item = Message>) {
        let frames: Vec<_> =
            messages.into_iter().flat_map(|message| message.frames(1, self.frame_max)).collect();
        self.write(&encode(&frames));
    }

    /// Publishes on a confirming channel, and waits for the ack with this tag.
    #[track_caller]
    pub fn publish_acked(&mut self, message: Message, tag: u64) {
        self.publish([message]);
        let confirms = self.confirms(tag..=tag);
        assert!(confirms.acked() == [tag] && confirms.returns.is_empty(), "{confirms:?}");
    }

    pub fn beat(&mut self) {
        self.write(&encode(&[AMQPFrame::Heartbeat]));
    }

    pub fn send_close(&mut self) {
        self.send(
            0,
            Class::Connection(Connection::Close(connection::Close { reply_code: 200, ..Default::default() })),
        );
    }

    /// The text of the connection's close, which must come next. It is not answered.
    #[track_caller]
    pub fn dismissal(&mut self) -> String {
        let event = self.event();
        let Event::ConnectionClosed(reason) = event else { panic!("unexpected {event:?}") };
        reason
    }

    pub fn answer_close(&mut self) {
        self.send(0, Class::Connection(Connection::CloseOk(connection::CloseOk {})));
    }

    /// Closes the connection, and gives what came before the `close-ok`.
    #[track_caller]
    pub fn close(mut self) -> Vec<Event> {
        self.send_close();
        let is_receipt =
            |event: &Event| matches!(event, Event::Method(Class::Connection(Connection::CloseOk(_))));
        let events = std::iter::repeat_with(|| self.event()).take_while(|event| !is_receipt(event));
        events.inspect(|event| assert_ne!(*event, Event::EndOfStream, "no close-ok")).collect()
    }

    pub fn frame(&mut self) -> Option<AMQPFrame> {
        loop {
            if let Some(size) =
                self.input.get(3..7).map(|size| u32::from_be_bytes(size.try_into().unwrap()) as usize + 8)
                && self.input.len() >= size
            {
                let frame = parse_frame(&self.input[..size]).expect("a valid frame").1;
                self.input.drain(..size);
                if frame != AMQPFrame::Heartbeat {
                    return Some(frame);
                }
                self.heartbeats_seen += 1;
                continue;
            }
            let mut chunk = [0; 16 << 10];
            let read = match &mut self.tls {
                Some(tls) => rustls::Stream::new(tls, &mut self.stream).read(&mut chunk),
                None => self.stream.read(&mut chunk),
            };
            match read {
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                    panic!("the peer says nothing")
                }
                Ok(0) | Err(_) => return None,
                Ok(count) => self.input.extend_from_slice(&chunk[..count]),
            }
        }
    }

    pub fn event(&mut self) -> Event {
        self.channel_event().1
    }

    pub fn channel_event(&mut self) -> (u16, Event) {
        let (number, method) = match self.frame() {
            None => return (0, Event::EndOfStream),
            Some(AMQPFrame::Method(number, method)) => (number, method),
            Some(other) => panic!("unexpected {other:?}"),
        };
        let event = match method {
            Class::Channel(Channel::Close(close)) => {
                Event::ChannelClosed(format!("{} {}", close.reply_code, close.reply_text))
            }
            Class::Connection(Connection::Close(close)) => {
                Event::ConnectionClosed(format!("{} {}", close.reply_code, close.reply_text))
            }
            Class::Basic(Basic::Return(r)) => Event::Return(self.content(r.exchange, r.routing_key, true)),
            Class::Basic(Basic::Publish(p)) => {
                Event::Message(self.content(p.exchange, p.routing_key, p.mandatory))
            }
            Class::Basic(Basic::Deliver(d)) => Event::Message(self.content(d.exchange, d.routing_key, false)),
            Class::Basic(Basic::GetOk(g)) => Event::Message(self.content(g.exchange, g.routing_key, false)),
            other => Event::Method(other),
        };
        (number, event)
    }

    fn content(
        &mut self,
        exchange: impl Into<String>,
        key: impl Into<String>,
        mandatory: bool,
    ) -> Box<Message> {
        let Some(AMQPFrame::Header(_, header)) = self.frame() else { panic!("expected a content header") };
        let mut body = Vec::new();
        while (body.len() as u64) < header.body_size {
            let Some(AMQPFrame::Body(_, chunk)) = self.frame() else { panic!("expected a content body") };
            assert!(chunk.len() <= self.frame_max - 8, "a body frame is larger than frame_max");
            body.extend(chunk);
        }
        Box::new(Message {
            exchange: exchange.into(),
            key: key.into(),
            mandatory,
            properties: header.properties,
            body,
        })
    }

    /// Reads until every one of `tags` has its answer, or something comes that has no place in [`Confirms`].
    pub fn confirms(&mut self, tags: std::ops::RangeInclusive<u64>) -> Confirms {
        let (mut confirms, count) = (Confirms::default(), tags.clone().count());
        while confirms.answers.len() < count && confirms.interruption.is_none() {
            let (tag, multiple, is_ack) = match self.event() {
                Event::Method(Class::Basic(Basic::Ack(ack))) => (ack.delivery_tag, ack.multiple, true),
                Event::Method(Class::Basic(Basic::Nack(nack))) => (nack.delivery_tag, nack.multiple, false),
                Event::Return(message) => {
                    confirms.returns.push(*message);
                    continue;
                }
                Event::Method(Class::Connection(
                    notice @ (Connection::Blocked(_) | Connection::Unblocked(_)),
                )) => {
                    confirms.blocks.push(matches!(notice, Connection::Blocked(_)));
                    continue;
                }
                other => {
                    confirms.interruption = Some(other);
                    continue;
                }
            };
            assert!(tags.contains(&tag) && !confirms.answers.contains_key(&tag), "tag {tag} is not open");
            for covered in if multiple { *tags.start() } else { tag }..=tag {
                confirms.answers.entry(covered).or_insert(is_ack);
            }
        }
        confirms
    }

    /// The text of the channel's close, which must come next. Channel 1 is then open again.
    #[track_caller]
    pub fn refusal(&mut self) -> String {
        let event = self.event();
        let Event::ChannelClosed(reason) = event else { panic!("unexpected {event:?}") };
        self.reopen();
        reason
    }

    pub fn declare_exchange(&mut self, name: &str, kind: &str, arguments: Value) -> Result<Class, String> {
        let (exchange, kind, arguments) = (name.into(), kind.into(), table(arguments));
        self.call(Class::Exchange(exchange::AMQPMethod::Declare(exchange::Declare {
            exchange,
            kind,
            arguments,
            ..Default::default()
        })))
    }

    /// Gives the queue's name.
    pub fn declare_queue(&mut self, name: &str, arguments: Value) -> Result<String, String> {
        let declare = queue::Declare {
            queue: name.into(),
            durable: true,
            arguments: table(arguments),
            ..Default::default()
        };
        match self.call(Class::Queue(queue::AMQPMethod::Declare(declare)))? {
            Class::Queue(queue::AMQPMethod::DeclareOk(ok)) => Ok(ok.queue.into()),
            other => panic!("unexpected {other:?}"),
        }
    }

    pub fn bind(&mut self, queue: &str, exchange: &str, key: &str) -> Result<Class, String> {
        let bind = queue::Bind {
            queue: queue.into(),
            exchange: exchange.into(),
            routing_key: key.into(),
            ..Default::default()
        };
        self.call(Class::Queue(queue::AMQPMethod::Bind(bind)))
    }

    pub fn consume(&mut self, queue: &str) -> Result<Class, String> {
        self.call(Class::Basic(Basic::Consume(basic::Consume {
            queue: queue.into(),
            no_ack: true,
            ..Default::default()
        })))
    }

    /// The deliveries must be acked.
    pub fn consume_with_acks(&mut self, queue: &str) {
        let consume = basic::Consume { queue: queue.into(), ..Default::default() };
        self.call(Class::Basic(Basic::Consume(consume))).unwrap();
    }

    /// The queue's ready messages, and its consumers.
    pub fn counts(&mut self, queue: &str) -> (u32, u32) {
        let declare = queue::Declare { queue: queue.into(), passive: true, ..Default::default() };
        match self.call(Class::Queue(queue::AMQPMethod::Declare(declare))) {
            Ok(Class::Queue(queue::AMQPMethod::DeclareOk(ok))) => (ok.message_count, ok.consumer_count),
            other => panic!("unexpected {other:?}"),
        }
    }

    /// Gives the number of messages that the queue had.
    pub fn purge(&mut self, queue: &str) -> u32 {
        let purge = queue::Purge { queue: queue.into(), nowait: false };
        match self.call(Class::Queue(queue::AMQPMethod::Purge(purge))) {
            Ok(Class::Queue(queue::AMQPMethod::PurgeOk(ok))) => ok.message_count,
            other => panic!("unexpected {other:?}"),
        }
    }

    pub fn select_transactions(&mut self) {
        self.call(Class::Tx(tx::AMQPMethod::Select(tx::Select {}))).unwrap();
    }

    #[track_caller]
    pub fn delivery(&mut self) -> Message {
        match self.event() {
            Event::Message(message) => *message,
            other => panic!("unexpected {other:?}"),
        }
    }

    /// Empties a queue.
    #[track_caller]
    pub fn drain(&mut self, queue: &str) -> Vec<Message> {
        let get = Class::Basic(Basic::Get(basic::Get { queue: queue.into(), no_ack: true }));
        std::iter::from_fn(|| {
            self.send(1, get.clone());
            match self.event() {
                Event::Message(message) => Some(*message),
                Event::Method(Class::Basic(Basic::GetEmpty(_))) => None,
                other => panic!("unexpected {other:?}"),
            }
        })
        .collect()
    }

    #[track_caller]
    pub fn drain_bodies(&mut self, queue: &str) -> Vec<String> {
        self.drain(queue).iter().map(|message| message.text().to_owned()).collect()
    }
}
