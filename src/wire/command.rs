//! The methods that name an exchange or a queue. They share one layout: names, flags, arguments.

use smallvec::SmallVec;

use super::Malformed;
use super::method::{self, Method, MethodId};
use super::reader::{Reader, put_short_string, put_sized};
use super::table::{self, Table, Value};

#[derive(Debug, Clone, PartialEq)]
pub struct Command {
    pub id: MethodId,
    /// The names in wire order, padded with empty ones. For a bind: the destination, the source and the key.
    pub names: [SmallVec<[u8; 48]>; 3],
    flags: u8,
    arguments: Vec<u8>,
    layout: Layout,
}

#[derive(Debug, Clone, Copy, PartialEq)]
struct Layout {
    names: usize,
    has_flags: bool,
    has_arguments: bool,
    /// The bit of `nowait`, or 0.
    nowait: u8,
}

impl Layout {
    fn of(id: MethodId) -> Option<Self> {
        let (names, has_arguments, nowait) = match id {
            MethodId::EXCHANGE_DECLARE => (2, true, 16),
            MethodId::EXCHANGE_DELETE => (1, false, 2),
            MethodId::EXCHANGE_BIND | MethodId::EXCHANGE_UNBIND | MethodId::QUEUE_BIND => (3, true, 1),
            MethodId::QUEUE_UNBIND => (3, true, 0),
            MethodId::QUEUE_DECLARE => (1, true, 16),
            MethodId::QUEUE_PURGE => (1, false, 1),
            MethodId::QUEUE_DELETE => (1, false, 4),
            MethodId::CONSUME => (2, true, 8),
            MethodId::GET => (1, false, 0),
            _ => return None,
        };
        Some(Self { names, has_flags: id != MethodId::QUEUE_UNBIND, has_arguments, nowait })
    }
}

/// The `passive` flag of `queue.declare` and `exchange.declare`.
const PASSIVE: u8 = 1;
const EXCLUSIVE: u8 = 4;

impl Command {
    /// `None` for a method of any other kind.
    pub fn parse(method: Method<'_>) -> Result<Option<Self>, Malformed> {
        let Some(layout) = Layout::of(method.id) else { return Ok(None) };
        let mut reader = Reader(method.arguments);
        reader.u16()?;
        let mut names: [SmallVec<_>; 3] = Default::default();
        for name in &mut names[..layout.names] {
            name.extend_from_slice(reader.short_string()?);
        }
        let flags = if layout.has_flags { reader.u8()? } else { 0 };
        let arguments = if layout.has_arguments { reader.long_string()? } else { &[] };
        reader.finish()?;
        Table(arguments).validate()?;
        Ok(Some(Self { id: method.id, names, flags, arguments: arguments.to_vec(), layout }))
    }

    pub fn is_passive(&self) -> bool {
        matches!(self.id, MethodId::EXCHANGE_DECLARE | MethodId::QUEUE_DECLARE) && self.flags & PASSIVE != 0
    }

    pub fn make_passive(&mut self) {
        self.flags |= PASSIVE;
    }

    /// Whether it makes a queue that lives as long as the connection.
    pub fn is_exclusive_declare(&self) -> bool {
        self.id == MethodId::QUEUE_DECLARE && self.flags & (PASSIVE | EXCLUSIVE) == EXCLUSIVE
    }

    /// The exchange that it is about, or the source of a binding. Empty for the rest.
    pub fn exchange(&self) -> &[u8] {
        match self.id {
            MethodId::EXCHANGE_DECLARE | MethodId::EXCHANGE_DELETE => &self.names[0],
            _ if self.is_binding() => &self.names[1],
            _ => &[],
        }
    }

    pub fn is_binding(&self) -> bool {
        self.layout.names == 3
    }

    pub fn expects_reply(&self) -> bool {
        self.flags & self.layout.nowait == 0
    }

    pub fn ask_for_reply(&mut self) {
        self.flags &= !self.layout.nowait;
    }

    /// For a consume or a get.
    pub fn is_no_ack(&self) -> bool {
        self.flags & if self.id == MethodId::GET { 1 } else { 2 } != 0
    }

    pub fn arguments(&self) -> Table<'_> {
        Table(&self.arguments)
    }

    /// Replaces every argument of that name, in place.
    pub fn set_argument(&mut self, name: &[u8], value: Value<'_>) {
        let mut arguments = Vec::new();
        for (found, old) in self.arguments().entries() {
            table::put_entry(&mut arguments, found, if found == name { value } else { old });
        }
        self.arguments = arguments;
    }

    pub fn put(&self, out: &mut Vec<u8>, channel: u16) {
        method::put_with(out, channel, self.id, |out| {
            out.extend_from_slice(&[0, 0]);
            self.names[..self.layout.names].iter().for_each(|name| put_short_string(out, name));
            if self.layout.has_flags {
                out.push(self.flags);
            }
            if self.layout.has_arguments {
                put_sized(out, |out| out.extend_from_slice(&self.arguments));
            }
        });
    }
}
