//! Trying a declare on a spare channel, where the broker's refusal costs the client nothing.
//!
//! A queue may be older than the rule that normalizes its dead-letter key. The broker then takes only the key
//! as the client spells it, and closes the channel over any other.

use super::context::OutBuffers;
use crate::key::text;
use crate::policy::DEAD_LETTER_KEY;
use crate::wire::Malformed;
use crate::wire::command::Command;
use crate::wire::method::{self, Close, Code, Method, MethodId};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Spelling {
    Normalized,
    AsSent,
}

pub struct Trial {
    pub channel: u16,
}

impl Trial {
    pub fn start(mut declare: Command, channel: u16, out: &mut OutBuffers<'_>) -> Self {
        method::put(out.broker, channel, MethodId::CHANNEL_OPEN, &[0]);
        declare.ask_for_reply();
        declare.put(out.broker, channel);
        Self { channel }
    }

    /// Gives the spelling to use, once the spare channel is closed again.
    pub fn handle_reply(&self, reply: Method<'_>, out: &mut Vec<u8>) -> Result<Option<Spelling>, Malformed> {
        match reply.id {
            MethodId::QUEUE_DECLARE_OK => Close::new(Code::SUCCESS, "declared").put(out, self.channel),
            MethodId::CHANNEL_CLOSE_OK => return Ok(Some(Spelling::Normalized)),
            MethodId::CHANNEL_CLOSE => {
                Close::put_ok(out, self.channel);
                // Only its text says which argument differs. Any other refusal is for the client to meet.
                let words = format!("inequivalent arg '{}'", text(DEAD_LETTER_KEY));
                let is_older = Close::parse(reply.arguments)?.text.contains(&words);
                return Ok(Some(if is_older { Spelling::AsSent } else { Spelling::Normalized }));
            }
            _ => {}
        }
        Ok(None)
    }
}
