//! Whether a tenant may send a method other than a publish.

use super::command::DEAD_LETTER_EXCHANGE;
use super::{Caller, Refusal, Scratch};
use crate::key;
use crate::wire::command::Command;
use crate::wire::method::MethodId;

impl Caller {
    pub(super) fn permit_publish(
        &self,
        exchange: &[u8],
        key: &[u8],
        scratch: &mut crate::matcher::Scratch,
    ) -> Result<(), Refusal> {
        if self.grants.as_ref().is_none_or(|grants| grants.may_publish(exchange, key, scratch)) {
            return Ok(());
        }
        Err(Refusal::Publish {
            tenant: self.name.clone(),
            exchange: key::text(exchange),
            key: key::text(key),
        })
    }

    /// Whatever the grants cannot judge is refused.
    pub fn permit_command(&self, command: &Command, scratch: &mut Scratch) -> Result<(), Refusal> {
        if self.grants.is_none() {
            return Ok(());
        }
        match command.id {
            MethodId::QUEUE_DECLARE if command.arguments().get(DEAD_LETTER_EXCHANGE).is_some() => {
                Err(self.may_not("declare a queue with a dead-letter exchange".into()))
            }
            MethodId::QUEUE_DECLARE | MethodId::QUEUE_PURGE | MethodId::QUEUE_DELETE => {
                self.permit_queue(&command.names[0], scratch)
            }
            MethodId::CONSUME | MethodId::GET => self.permit_queue(&command.names[0], scratch),
            _ => Err(self.may_not("declare, delete or bind exchanges".into())),
        }
    }

    pub fn permit_queue(&self, queue: &[u8], scratch: &mut Scratch) -> Result<(), Refusal> {
        match &self.grants {
            Some(grants) if queue.is_empty() || !grants.may_use_queue(queue, &mut scratch.matcher) => {
                Err(self.may_not(format!("use queue '{}'", key::text(queue))))
            }
            _ => Ok(()),
        }
    }

    /// For a method that keyway does not know.
    pub fn permit_unknown(&self, id: MethodId) -> Result<(), Refusal> {
        if self.grants.is_none() { Ok(()) } else { Err(self.may_not(format!("send method {id}"))) }
    }

    fn may_not(&self, action: String) -> Refusal {
        Refusal::Action { tenant: self.name.clone(), action }
    }
}
