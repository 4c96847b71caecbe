//! Reads what keyway wrote to one side, and insists on whole frames in an order that is legal on each channel.

use std::collections::HashMap;

use super::FRAME_MAX;
use crate::fuzzing::frames::whole;
use crate::wire::address::Address;
use crate::wire::command::Command;
use crate::wire::frame::Kind;
use crate::wire::message::{Assembly, Message};
use crate::wire::method::{self, Method, MethodId, Publish};

/// A method, once all its content has come.
pub struct Heard {
    pub channel: u16,
    payload: Vec<u8>,
    pub message: Option<Message>,
}

pub struct Stream {
    with_content: &'static [MethodId],
    unfinished: HashMap<u16, (Heard, Assembly)>,
}

impl Stream {
    pub fn new(with_content: &'static [MethodId]) -> Self {
        Self { with_content, unfinished: HashMap::new() }
    }

    /// The error is a frame that is out of order, or too large.
    pub fn read(&mut self, mut bytes: &[u8]) -> Result<Vec<Heard>, String> {
        let mut all = Vec::new();
        while !bytes.is_empty() {
            let frame = whole(bytes);
            bytes = &bytes[frame.bytes.len()..];
            if frame.payload().len() > FRAME_MAX {
                return Err(format!("too large: {frame:?}"));
            }
            let (mut heard, assembly) = match self.unfinished.remove(&frame.channel) {
                Some((heard, mut assembly)) => {
                    if !assembly.push(frame).map_err(|error| format!("{error}: {frame:?}"))? {
                        self.unfinished.insert(frame.channel, (heard, assembly));
                        continue;
                    }
                    (heard, Some(assembly))
                }
                None if frame.kind == Kind::Method => {
                    (Heard { channel: frame.channel, payload: frame.payload().to_vec(), message: None }, None)
                }
                None => return Err(format!("content without a method: {frame:?}")),
            };
            heard.message = assembly.map(Assembly::finish);
            if heard.message.is_none() && heard.channel != 0 && self.with_content.contains(&heard.method().id)
            {
                let assembly = Assembly::new(heard.address());
                self.unfinished.insert(heard.channel, (heard, assembly));
            } else {
                all.push(heard);
            }
        }
        Ok(all)
    }
}

impl Heard {
    pub fn method(&self) -> Method<'_> {
        Method::parse(&self.payload).unwrap()
    }

    fn address(&self) -> Address<'_> {
        match self.method() {
            Method { id: MethodId::PUBLISH, arguments } => Publish::parse(arguments).unwrap().address,
            Method { id: MethodId::RETURN, arguments } => method::returned_address(arguments).unwrap(),
            _ => Address { exchange: b"", key: b"" },
        }
    }
}

/// The reply that a request on a channel asks for. Queues are always empty.
pub fn reply_to(request: Method<'_>) -> Option<MethodId> {
    let (class, method) = match request.id {
        _ if Command::parse(request).is_ok_and(|command| command.is_some_and(|it| !it.expects_reply())) => {
            return None;
        }
        MethodId::CHANNEL_OPEN => (20, 11),
        MethodId::FLOW => (20, 21),
        MethodId::EXCHANGE_DECLARE => (40, 11),
        MethodId::QUEUE_DECLARE => (50, 11),
        MethodId::QUEUE_BIND => (50, 21),
        MethodId::QUEUE_DELETE => (50, 41),
        MethodId::CONSUME => (60, 21),
        MethodId::CANCEL if method::parse_cancel(request.arguments).is_ok_and(|it| it.1) => (60, 31),
        MethodId::RECOVER => (60, 111),
        MethodId::GET => (60, 72),
        MethodId::CONFIRM_SELECT if request.flag() == Ok(false) => (85, 11),
        MethodId::TX_SELECT => (90, 11),
        MethodId::TX_COMMIT => (90, 21),
        MethodId::TX_ROLLBACK => (90, 31),
        _ => return None,
    };
    Method::parse(&[0, class, 0, method]).ok().map(|reply| reply.id)
}

/// A short string.
pub fn short(text: &str) -> Vec<u8> {
    [&[text.len() as u8], text.as_bytes()].concat()
}
