//! Method frames. The frequent ones are read in place; `amq-protocol` handles the rest.

use std::fmt;

use amq_protocol::protocol::{AMQPClass, gen_class, parse_class};

use super::address::{Address, WireAddress};
use super::frame::{self, Kind};
use super::reader::{Reader, put_short_string};
use super::{MAX_SHORT_STRING, Malformed};

/// A class and a method number, as the first four bytes of a method frame hold them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MethodId(u32);

macro_rules! method_ids {
    ($($name:ident = ($class:expr, $method:expr)),* $(,)?) => {
        impl MethodId {
            $(pub const $name: Self = Self($class << 16 | $method);)*
        }
    };
}

method_ids! {
    NONE = (0, 0),
    CONNECTION_OPEN = (10, 40), CONNECTION_CLOSE = (10, 50), CONNECTION_CLOSE_OK = (10, 51),
    BLOCKED = (10, 60), UNBLOCKED = (10, 61), UPDATE_SECRET = (10, 70), UPDATE_SECRET_OK = (10, 71),
    CHANNEL_OPEN = (20, 10), CHANNEL_OPEN_OK = (20, 11), FLOW = (20, 20), FLOW_OK = (20, 21),
    CHANNEL_CLOSE = (20, 40), CHANNEL_CLOSE_OK = (20, 41),
    ACCESS_REQUEST = (30, 10),
    EXCHANGE_DECLARE = (40, 10), EXCHANGE_DECLARE_OK = (40, 11), EXCHANGE_DELETE = (40, 20),
    EXCHANGE_DELETE_OK = (40, 21), EXCHANGE_BIND = (40, 30), EXCHANGE_UNBIND = (40, 40),
    EXCHANGE_UNBIND_OK = (40, 51),
    QUEUE_DECLARE = (50, 10), QUEUE_DECLARE_OK = (50, 11), QUEUE_BIND = (50, 20), QUEUE_PURGE = (50, 30),
    QUEUE_DELETE = (50, 40), QUEUE_UNBIND = (50, 50), QUEUE_UNBIND_OK = (50, 51),
    QOS = (60, 10), CONSUME = (60, 20), CONSUME_OK = (60, 21), CANCEL = (60, 30), CANCEL_OK = (60, 31),
    PUBLISH = (60, 40), RETURN = (60, 50), DELIVER = (60, 60), GET = (60, 70), GET_OK = (60, 71),
    ACK = (60, 80), REJECT = (60, 90), RECOVER_ASYNC = (60, 100), RECOVER = (60, 110),
    RECOVER_OK = (60, 111), NACK = (60, 120),
    CONFIRM_SELECT = (85, 10), CONFIRM_SELECT_OK = (85, 11),
    TX_SELECT = (90, 10), TX_COMMIT = (90, 20), TX_COMMIT_OK = (90, 21), TX_ROLLBACK = (90, 30),
    TX_ROLLBACK_OK = (90, 31),
}

impl fmt::Display for MethodId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 >> 16, self.0 & 0xFFFF)
    }
}

/// A method frame's payload.
#[derive(Debug, Clone, Copy)]
pub struct Method<'a> {
    pub id: MethodId,
    pub arguments: &'a [u8],
}

impl<'a> Method<'a> {
    /// For a method from a broker.
    #[inline]
    pub fn is_confirm(self) -> bool {
        matches!(self.id, MethodId::ACK | MethodId::NACK)
    }

    #[inline]
    pub fn parse(payload: &'a [u8]) -> Result<Self, Malformed> {
        let (id, arguments) = payload.split_first_chunk().ok_or(Malformed("a method frame is too short"))?;
        Ok(Self { id: MethodId(u32::from_be_bytes(*id)), arguments })
    }

    /// The argument of a method that has one flag, such as `confirm.select`'s `nowait`.
    pub fn flag(self) -> Result<bool, Malformed> {
        Ok(Reader(self.arguments).u8()? & 1 != 0)
    }

    /// The consumer tag or queue name that a method such as `basic.cancel` starts with.
    pub fn leading_name(self) -> Result<&'a [u8], Malformed> {
        Reader(self.arguments).short_string()
    }
}

/// Appends a method whose arguments are what `fill` writes.
#[inline(always)]
pub(super) fn put_with(out: &mut Vec<u8>, channel: u16, id: MethodId, fill: impl FnOnce(&mut Vec<u8>)) {
    frame::put(out, Kind::Method, channel, |out| {
        out.extend_from_slice(&id.0.to_be_bytes());
        fill(out);
    });
}

/// Appends a method whose arguments are already encoded.
pub fn put(out: &mut Vec<u8>, channel: u16, id: MethodId, arguments: &[u8]) {
    put_with(out, channel, id, |out| out.extend_from_slice(arguments));
}

/// For methods that carry no message headers: `amq-protocol` does not keep a table's order.
pub fn decode(payload: &[u8]) -> Result<AMQPClass, Malformed> {
    parse_class(payload).map(|parsed| parsed.1).map_err(|_| Malformed("a method's arguments cannot be read"))
}

pub fn encode(out: &mut Vec<u8>, channel: u16, class: &AMQPClass) -> Result<(), Malformed> {
    let payload =
        gen_class(class)(Vec::new().into()).map_err(|_| Malformed("a name holds a NUL or is too long"))?;
    frame::put(out, Kind::Method, channel, |out| out.extend_from_slice(&payload.write));
    Ok(())
}

/// The consumer tag of a `basic.cancel`, and whether it asks for a reply.
pub fn parse_cancel(arguments: &[u8]) -> Result<(&[u8], bool), Malformed> {
    let mut reader = Reader(arguments);
    Ok((reader.short_string()?, reader.u8()? & 1 == 0))
}

pub fn put_cancel(out: &mut Vec<u8>, channel: u16, tag: &[u8], wants_reply: bool) {
    put_with(out, channel, MethodId::CANCEL, |out| {
        put_short_string(out, tag);
        out.push((!wants_reply).into());
    });
}

/// From the arguments of a `basic.return`.
pub fn returned_address(arguments: &[u8]) -> Result<Address<'_>, Malformed> {
    let mut reader = Reader(arguments);
    reader.u16()?;
    reader.short_string()?;
    Address::read(&mut reader)
}

/// Appends the `basic.return` that RabbitMQ sends for an unroutable message.
pub fn put_return(out: &mut Vec<u8>, channel: u16, address: WireAddress<'_>) {
    put_with(out, channel, MethodId::RETURN, |out| {
        out.extend_from_slice(&312u16.to_be_bytes());
        put_short_string(out, b"NO_ROUTE");
        out.extend_from_slice(address.bytes());
    });
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Publish<'a> {
    pub address: Address<'a>,
    /// The same address, in its wire form.
    pub wire_address: WireAddress<'a>,
    pub mandatory: bool,
    pub immediate: bool,
}

impl<'a> Publish<'a> {
    #[inline]
    pub fn parse(arguments: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(arguments);
        reader.u16()?;
        let address = Address::read(&mut reader)?;
        let flags = reader.u8()?;
        reader.finish()?;
        let wire_address = WireAddress::from_encoded(&arguments[2..arguments.len() - 1]);
        Ok(Self { address, wire_address, mandatory: flags & 1 != 0, immediate: flags & 2 != 0 })
    }

    #[inline(always)]
    pub fn put(out: &mut Vec<u8>, channel: u16, address: WireAddress<'_>, mandatory: bool) {
        // Its id, then two reserved bytes.
        let [start @ .., _, _] = (u64::from(MethodId::PUBLISH.0) << 32).to_be_bytes();
        frame::put_parts(out, Kind::Method, channel, start, address.bytes(), [mandatory.into()]);
    }
}

/// A `basic.ack` or `basic.nack`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ack {
    pub tag: u64,
    pub multiple: bool,
    pub positive: bool,
}

impl Ack {
    #[inline]
    pub fn parse(method: Method<'_>) -> Result<Self, Malformed> {
        let mut reader = Reader(method.arguments);
        Ok(Self { tag: reader.u64()?, multiple: reader.u8()? & 1 != 0, positive: method.id == MethodId::ACK })
    }

    pub fn put(self, out: &mut Vec<u8>, channel: u16) {
        put_with(out, channel, if self.positive { MethodId::ACK } else { MethodId::NACK }, |out| {
            out.extend_from_slice(&self.tag.to_be_bytes());
            out.push(self.multiple.into());
        });
    }
}

/// A reply code, with the name that starts its text.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Code(pub u16, &'static str);

impl Code {
    pub const SUCCESS: Self = Self(200, "OK");
    pub const CONNECTION_FORCED: Self = Self(320, "CONNECTION_FORCED");
    pub const ACCESS_REFUSED: Self = Self(403, "ACCESS_REFUSED");
    pub const NOT_FOUND: Self = Self(404, "NOT_FOUND");
    pub const PRECONDITION_FAILED: Self = Self(406, "PRECONDITION_FAILED");
    pub const FRAME_ERROR: Self = Self(501, "FRAME_ERROR");
    pub const COMMAND_INVALID: Self = Self(503, "COMMAND_INVALID");
    pub const CHANNEL_ERROR: Self = Self(504, "CHANNEL_ERROR");
    pub const UNEXPECTED_FRAME: Self = Self(505, "UNEXPECTED_FRAME");
    pub const RESOURCE_ERROR: Self = Self(506, "RESOURCE_ERROR");
    pub const NOT_ALLOWED: Self = Self(530, "NOT_ALLOWED");
    pub const NOT_IMPLEMENTED: Self = Self(540, "NOT_IMPLEMENTED");
    pub const INTERNAL_ERROR: Self = Self(541, "INTERNAL_ERROR");
}

/// A `connection.close` or a `channel.close`.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{code} {text}")]
pub struct Close {
    pub code: u16,
    pub text: String,
    pub cause: MethodId,
}

impl Close {
    #[cold]
    pub fn new(code: Code, text: impl fmt::Display) -> Self {
        Self { code: code.0, text: format!("{} - {text}", code.1), cause: MethodId::NONE }
    }

    pub fn caused_by(self, cause: MethodId) -> Self {
        Self { cause, ..self }
    }

    pub fn is(&self, code: Code) -> bool {
        self.code == code.0
    }

    pub fn parse(arguments: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(arguments);
        let code = reader.u16()?;
        let text = String::from_utf8_lossy(reader.short_string()?).into_owned();
        Ok(Self { code, text, cause: Method::parse(reader.0)?.id })
    }

    /// On channel 0 this closes the connection. Long text is cut as RabbitMQ cuts it.
    pub fn put(&self, out: &mut Vec<u8>, channel: u16) {
        let id = if channel == 0 { MethodId::CONNECTION_CLOSE } else { MethodId::CHANNEL_CLOSE };
        let mut text = self.text.replace('\0', "\u{FFFD}");
        if text.len() > MAX_SHORT_STRING {
            text.truncate(text.floor_char_boundary(MAX_SHORT_STRING - 3));
            text.push_str("...");
        }
        put_with(out, channel, id, |out| {
            out.extend_from_slice(&self.code.to_be_bytes());
            put_short_string(out, text.as_bytes());
            out.extend_from_slice(&self.cause.0.to_be_bytes());
        });
    }

    pub fn put_ok(out: &mut Vec<u8>, channel: u16) {
        put(
            out,
            channel,
            if channel == 0 { MethodId::CONNECTION_CLOSE_OK } else { MethodId::CHANNEL_CLOSE_OK },
            &[],
        );
    }
}

impl From<Malformed> for Close {
    #[cold]
    fn from(error: Malformed) -> Self {
        Self::new(Code::FRAME_ERROR, error)
    }
}

impl From<frame::FrameError> for Close {
    #[cold]
    fn from(error: frame::FrameError) -> Self {
        Self::new(Code::FRAME_ERROR, error)
    }
}

#[cfg(test)]
mod tests {
    use amq_protocol::protocol::{basic, channel};

    use super::*;
    use crate::wire::frame::Frame;

    fn decoded(bytes: &[u8]) -> AMQPClass {
        decode(Frame::split(bytes, 4096).unwrap().unwrap().payload()).unwrap()
    }

    #[test]
    fn another_codec_reads_our_publish() {
        let mut bytes = Vec::new();
        Publish::put(&mut bytes, 1, WireAddress::from_encoded(b"\x01e\x03a.b"), true);
        let expected = basic::Publish {
            exchange: "e".into(),
            routing_key: "a.b".into(),
            mandatory: true,
            immediate: false,
        };
        assert_eq!(decoded(&bytes), AMQPClass::Basic(basic::AMQPMethod::Publish(expected)));
    }

    #[test]
    fn a_long_close_text_is_cut_between_characters() {
        let mut bytes = Vec::new();
        Close::new(Code::ACCESS_REFUSED, "é".repeat(255)).caused_by(MethodId::PUBLISH).put(&mut bytes, 1);
        let AMQPClass::Channel(channel::AMQPMethod::Close(close)) = decoded(&bytes) else {
            panic!("not a close")
        };
        assert_eq!((close.reply_code, close.class_id, close.method_id), (403, 60, 40));
        assert!(close.reply_text.as_str().ends_with("é..."));
    }
}
