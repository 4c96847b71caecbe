//! AMQP as the simulated peers read and write it: owned values, with the methods left to `amq-protocol`.

use std::collections::BTreeMap;
use std::fmt;

use amq_protocol::protocol::{AMQPClass, basic};

use crate::wire::content::{ContentHeader, Properties, Property};
use crate::wire::frame::{self, Frame, FrameError, Kind};
use crate::wire::table::{self, Value};
use crate::wire::{Malformed, method};

/// The least that RabbitMQ takes, so that a body of several frames need not be large.
pub const FRAME_MAX: usize = 8192;

/// Builds or matches a method: `amqp!(Basic, basic::Qos { prefetch_count, .. })`.
macro_rules! amqp {
    ($class:ident, $module:ident::$method:ident { $($fields:tt)* }) => {
        amq_protocol::protocol::AMQPClass::$class(amq_protocol::protocol::$module::AMQPMethod::$method(
            amq_protocol::protocol::$module::$method { $($fields)* },
        ))
    };
}
pub(super) use amqp;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Header {
    Text(String),
    Keys(Vec<String>),
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Message {
    pub exchange: String,
    pub key: String,
    /// The `message_id`: a publish's place in the history.
    pub id: Option<usize>,
    pub headers: Vec<(String, Header)>,
    pub user_id: Option<String>,
    pub timestamp: Option<u64>,
    pub body: Vec<u8>,
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.iter().try_for_each(|id| write!(f, "m{id} "))?;
        let start = String::from_utf8_lossy(&self.body[..self.body.len().min(8)]);
        write!(f, "'{}' '{}' {:?} {start:?}/{}", self.exchange, self.key, self.headers, self.body.len())?;
        self.user_id.iter().try_for_each(|user| write!(f, " user_id={user}"))
    }
}

impl Message {
    pub fn header(&self, name: &str) -> Option<&Header> {
        self.headers.iter().find(|header| header.0 == name).map(|header| &header.1)
    }

    /// Its own key, and those in `CC` and `BCC`.
    pub fn keys(&self) -> impl Iterator<Item = &String> {
        let copies = ["CC", "BCC"].into_iter().flat_map(|name| match self.header(name) {
            Some(Header::Keys(keys)) => &keys[..],
            _ => &[],
        });
        [&self.key].into_iter().chain(copies)
    }

    pub fn publish(&self, mandatory: bool) -> AMQPClass {
        let (exchange, routing_key) = (self.exchange.as_str().into(), self.key.as_str().into());
        amqp!(Basic, basic::Publish { exchange, routing_key, mandatory, immediate: false })
    }

    /// The header frame, then the body in frames of at most `piece` bytes.
    pub fn content_frames(&self, channel: u16, piece: usize) -> Vec<Vec<u8>> {
        let (mut headers, mut payload, mut properties) = (Vec::new(), Vec::new(), Properties::default());
        for (name, header) in &self.headers {
            match header {
                Header::Text(text) => {
                    table::put_entry(&mut headers, name.as_bytes(), Value::string(text.as_bytes()))
                }
                Header::Keys(keys) => {
                    let mut bytes = Vec::new();
                    keys.iter().for_each(|key| Value::string(key.as_bytes()).put(&mut bytes));
                    table::put_entry(&mut headers, name.as_bytes(), Value { letter: b'A', bytes: &bytes });
                }
            }
        }
        let (id, timestamp) = (self.id.map(|id| id.to_string()), self.timestamp.map(u64::to_be_bytes));
        let values = [
            (Property::Headers, Some(&headers[..]).filter(|headers| !headers.is_empty())),
            (Property::MessageId, id.as_ref().map(String::as_bytes)),
            (Property::Timestamp, timestamp.as_ref().map(|bytes| &bytes[..])),
            (Property::UserId, self.user_id.as_ref().map(String::as_bytes)),
        ];
        for (property, value) in values {
            value.into_iter().for_each(|value| properties.set(property, value));
        }
        properties.put(&mut payload, self.body.len() as u64);
        let bodies = self.body.chunks(piece.clamp(1, FRAME_MAX - frame::OVERHEAD)).map(|it| (Kind::Body, it));
        let framed = |(kind, payload)| {
            let mut out = Vec::new();
            frame::put_payload(&mut out, kind, channel, payload);
            out
        };
        [(Kind::Header, &payload[..])].into_iter().chain(bodies).map(framed).collect()
    }

    fn read_header(&mut self, header: &ContentHeader<'_>) {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let value = |value: Value<'_>| match value.letter {
            b'A' => Header::Keys(value.strings().map(text).collect()),
            _ => Header::Text(text(value.bytes)),
        };
        let properties = header.properties();
        self.headers = header.headers.entries().map(|(name, it)| (text(name), value(it))).collect();
        self.id = properties.get(Property::MessageId).and_then(|id| text(id).parse().ok());
        self.user_id = header.user_id.map(text);
        self.timestamp =
            properties.get(Property::Timestamp).map(|it| u64::from_be_bytes(it.try_into().unwrap()));
    }
}

pub fn encode(channel: u16, method: &AMQPClass) -> Vec<u8> {
    let mut out = Vec::new();
    method::encode(&mut out, channel, method).expect("the peers' names are short");
    out
}

/// The class and the method, by their numbers.
pub fn id_of(method: &AMQPClass) -> (u16, u16) {
    (method.get_amqp_class_id(), method.get_amqp_method_id())
}

/// A method, with all of its content if it has any.
pub struct Command {
    pub channel: u16,
    pub method: AMQPClass,
    pub message: Option<Message>,
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}] {}", self.channel, describe(&self.method))?;
        self.message.iter().try_for_each(|message| write!(f, " {message:?}"))
    }
}

/// For the trace: `Basic.Ack { delivery_tag: 1 }`.
pub fn describe(method: &AMQPClass) -> String {
    let text = format!("{method:?}").replace("ShortString", "").replace(", arguments: FieldTable({})", "");
    let mut parts = text.trim_end_matches(')').splitn(3, '(');
    let (class, name, rest) = (parts.next().unwrap(), parts.next().unwrap(), parts.next().unwrap());
    match id_of(method) {
        (10, 10 | 11) => format!("{class}.{name}"),
        _ => format!("{class}.{}", rest.replace("(\"", "\"").replace("\")", "\"")),
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error("a {0:?} frame is out of place on channel {1}")]
    OutOfPlace(Kind, u16),
    /// keyway passes some methods on unread, so this can be a noisy peer's doing.
    #[error(transparent)]
    Payload(#[from] Malformed),
}

/// Turns bytes into commands, and insists that a message's frames come in order.
#[derive(Default)]
pub struct Decoder {
    /// A broker expects content after no other method.
    only_publishes_have_content: bool,
    buffer: Vec<u8>,
    start: usize,
    /// How many bytes have been decoded in all.
    pub position: usize,
    /// By channel, each with the size of its body once that is known.
    unfinished: BTreeMap<u16, (AMQPClass, Message, Option<usize>)>,
    /// By channel, the position at which its last message began.
    pub message_starts: BTreeMap<u16, usize>,
}

impl Decoder {
    pub fn for_broker() -> Self {
        Self { only_publishes_have_content: true, ..Self::default() }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.start));
        self.buffer.extend_from_slice(bytes);
    }

    pub fn pending(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    pub fn skip(&mut self, count: usize) {
        (self.start, self.position) = (self.start + count, self.position + count);
    }

    /// Whether the next frame is a part of a publish.
    pub fn is_at_publish(&self) -> bool {
        matches!(self.pending(), [2 | 3, ..] | [1, _, _, _, _, _, _, 0, 60, 0, 40, ..])
    }

    /// Takes one frame. `None` if that has not all come, and `Some(None)` if it completes no command.
    pub fn next_frame(&mut self) -> Result<Option<Option<Command>>, Unreadable> {
        let split = Frame::split(&self.buffer[self.start..], FRAME_MAX)?;
        let Some(frame) = split else { return Ok(None) };
        let (channel, payload) = (frame.channel, frame.payload());
        (self.start, self.position) = (self.start + frame.bytes.len(), self.position + frame.bytes.len());
        match (frame.kind, self.unfinished.get_mut(&channel)) {
            (Kind::Heartbeat, _) if channel == 0 => {}
            (Kind::Method, None) => {
                let method = method::decode(payload)?;
                let may_have_content = !self.only_publishes_have_content || id_of(&method) == (60, 40);
                let Some(message) = address_of(&method).filter(|_| may_have_content) else {
                    return Ok(Some(Some(Command { channel, method, message: None })));
                };
                self.message_starts.insert(channel, self.position - frame.bytes.len());
                self.unfinished.insert(channel, (method, message, None));
            }
            (Kind::Header, Some((_, message, size @ None))) => {
                let header = ContentHeader::parse(payload)?;
                message.read_header(&header);
                *size = Some(header.body_size as usize);
            }
            (Kind::Body, Some((_, message, Some(size)))) if message.body.len() + payload.len() <= *size => {
                message.body.extend_from_slice(payload);
            }
            (kind, _) => return Err(Unreadable::OutOfPlace(kind, channel)),
        }
        let is_whole = self.unfinished.get(&channel).is_some_and(|it| it.2 == Some(it.1.body.len()));
        let whole = is_whole.then(|| self.unfinished.remove(&channel)).flatten();
        Ok(Some(whole.map(|(method, message, _)| Command { channel, method, message: Some(message) })))
    }
}

/// The start of a message, if content follows the method.
fn address_of(method: &AMQPClass) -> Option<Message> {
    let AMQPClass::Basic(method) = method else { return None };
    let (exchange, key) = match method {
        basic::AMQPMethod::Publish(it) => (&it.exchange, &it.routing_key),
        basic::AMQPMethod::Return(it) => (&it.exchange, &it.routing_key),
        basic::AMQPMethod::Deliver(it) => (&it.exchange, &it.routing_key),
        basic::AMQPMethod::GetOk(it) => (&it.exchange, &it.routing_key),
        _ => return None,
    };
    Some(Message { exchange: exchange.to_string(), key: key.to_string(), ..Message::default() })
}
