//! Trying a declare on a spare channel, where the broker's refusal costs the client nothing.
//!
//! A queue may be older than the rule that normalizes its dead-letter key. The broker then takes only the key
//! as the client spells it, and closes the channel over any other.

use crate::backend::CloseKind;
use crate::wire::Malformed;
use crate::wire::command::Command;
use crate::wire::method::{self, Close, Code, Method, MethodId};

/// Of the dead-letter key that the broker takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Spelling {
    Normalized,
    AsSent,
}

pub struct DeclareCheck {
    pub channel: u16,
}

impl DeclareCheck {
    pub fn start(mut declare: Command, channel: u16, out: &mut Vec<u8>) -> Self {
        method::put(out, channel, MethodId::CHANNEL_OPEN, &[0]);
        declare.ask_for_reply();
        declare.put(out, channel);
        Self { channel }
    }

    /// Gives the spelling to use, once the spare channel is closed again.
    pub fn handle_reply(&self, reply: Method<'_>, out: &mut Vec<u8>) -> Result<Option<Spelling>, Malformed> {
        match reply.id {
            MethodId::QUEUE_DECLARE_OK => Close::new(Code::SUCCESS, "declared").put(out, self.channel),
            MethodId::CHANNEL_CLOSE_OK => return Ok(Some(Spelling::Normalized)),
            MethodId::CHANNEL_CLOSE => {
                Close::put_ok(out, self.channel);
                // The client gets any other refusal when its own channel sends the declare.
                return Ok(Some(match CloseKind::of(&Close::parse(reply.arguments)?) {
                    CloseKind::DeadLetterKeyDiffers => Spelling::AsSent,
                    _ => Spelling::Normalized,
                }));
            }
            _ => {}
        }
        Ok(None)
    }
}
