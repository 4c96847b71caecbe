//! The methods that name an exchange or a queue. They share one layout: names, flags, arguments.

use super::Malformed;
use super::method::{self, Method, MethodId};
use super::reader::{Reader, put_short_string, put_sized};
use super::table::Table;

#[derive(Debug, Clone, Copy)]
pub struct Command<'a> {
    pub id: MethodId,
    /// In wire order, then empty. For a bind: what receives, the exchange that sends, and the key.
    pub names: [&'a [u8]; 3],
    pub flags: u8,
    pub arguments: Table<'a>,
    layout: Layout,
}

#[derive(Debug, Clone, Copy)]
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

impl<'a> Command<'a> {
    /// The flag of both declares.
    pub const PASSIVE: u8 = 1;

    /// `None` for a method of any other kind.
    pub fn parse(method: Method<'a>) -> Result<Option<Self>, Malformed> {
        let Some(layout) = Layout::of(method.id) else { return Ok(None) };
        let mut reader = Reader(method.arguments);
        reader.u16()?;
        let mut names = [&[][..]; 3];
        for name in &mut names[..layout.names] {
            *name = reader.short_string()?;
        }
        let flags = if layout.has_flags { reader.u8()? } else { 0 };
        let arguments = Table(if layout.has_arguments { reader.long_string()? } else { &[] });
        reader.finish()?;
        arguments.validate()?;
        Ok(Some(Self { id: method.id, names, flags, arguments, layout }))
    }

    /// Asks whether an exchange exists.
    pub fn exchange_check(name: &'a [u8]) -> Self {
        let id = MethodId::EXCHANGE_DECLARE;
        let layout = Layout::of(id).expect("a declare is a command");
        Self { id, names: [name, b"direct", b""], flags: Self::PASSIVE, arguments: Table::default(), layout }
    }

    pub fn is_passive(&self) -> bool {
        matches!(self.id, MethodId::EXCHANGE_DECLARE | MethodId::QUEUE_DECLARE)
            && self.flags & Self::PASSIVE != 0
    }

    pub fn expects_reply(&self) -> bool {
        self.flags & self.layout.nowait == 0
    }

    pub fn put(&self, out: &mut Vec<u8>, channel: u16) {
        method::put_with(out, channel, self.id, |out| {
            out.extend_from_slice(&[0, 0]);
            self.names[..self.layout.names].iter().for_each(|name| put_short_string(out, name));
            if self.layout.has_flags {
                out.push(self.flags);
            }
            if self.layout.has_arguments {
                put_sized(out, |out| out.extend_from_slice(self.arguments.0));
            }
        });
    }
}
