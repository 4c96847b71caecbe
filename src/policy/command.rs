//! What the exchanges' rules mean for a client's declares and binds.
//!
//! A command is first rewritten to what the broker would make of it, so that exactly what was judged is sent.

use super::access::Access;
use super::arguments::{ALTERNATE_EXCHANGE, DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY};
use super::{Caller, KnownQueues, Refusal, Scratch, Snapshot};
use crate::config::schema::Mode;
use crate::key::{self, KeyBuf};
use crate::wire::MAX_SHORT_STRING;
use crate::wire::command::Command;
use crate::wire::method::MethodId;
use crate::wire::table::Value;

#[derive(Debug)]
pub struct Ruling {
    pub action: Result<Action, Refusal>,
    /// What grants in report mode would have refused it for.
    pub reported: Option<Refusal>,
    /// The command before its key was normalized, if the broker may still have that spelling from before the rule.
    pub older_spelling: Option<Command>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Relay,
    /// It is about a local exchange, so keyway sends this reply itself.
    Answer(MethodId),
}

impl Snapshot {
    pub fn rule_on(
        &self,
        caller: &Caller,
        command: &mut Command,
        queues: KnownQueues<'_>,
        scratch: &mut Scratch,
    ) -> Ruling {
        spell_out(command, queues.last);
        let mut reported = None;
        let may_be_older = match command.id {
            MethodId::QUEUE_UNBIND | MethodId::EXCHANGE_UNBIND => true,
            MethodId::QUEUE_DECLARE => !command.names[0].is_empty(),
            _ => false,
        };
        let as_sent = may_be_older.then(|| command.clone());
        let action = self.normalize_keys(caller, command).and_then(|()| {
            match Access::new(self, caller, queues.generated, scratch)
                .map(|mut access| access.permit(command))
            {
                Some(Err(refusal)) if caller.mode() == Mode::Enforce => return Err(refusal),
                permitted => reported = permitted.and_then(Result::err),
            }
            self.check_local_exchanges(caller, command)
        });
        let mut older_spelling = as_sent.filter(|sent| sent != command && !command.is_passive());
        // The grants did not check the older spelling, so it must not create a queue.
        if command.id == MethodId::QUEUE_DECLARE && caller.grants.is_some() && caller.mode() == Mode::Enforce
        {
            older_spelling.iter_mut().for_each(Command::make_passive);
        }
        Ruling { action, reported, older_spelling }
    }

    /// Whether the exchange is local, and no exchange of the home broker stands for it in declares and binds.
    pub fn is_hidden(&self, caller: &Caller, name: &[u8]) -> bool {
        let exchange = self.exchanges.get(caller.view(), name);
        exchange.is_some_and(|exchange| !self.exchanges.has_namesake_at_home(caller.view(), exchange))
    }

    fn check_local_exchanges(&self, caller: &Caller, command: &Command) -> Result<Action, Refusal> {
        let is_hidden = |name: &[u8]| self.is_hidden(caller, name);
        let argument =
            |name| command.arguments().get(name).and_then(Value::as_string).filter(|_| !command.is_passive());
        let [first, second, _] = &command.names;
        let (used, purpose) = match command.id {
            MethodId::EXCHANGE_DECLARE if is_hidden(first) => {
                return Ok(Action::Answer(MethodId::EXCHANGE_DECLARE_OK));
            }
            MethodId::EXCHANGE_DELETE if is_hidden(first) => {
                return Ok(Action::Answer(MethodId::EXCHANGE_DELETE_OK));
            }
            MethodId::EXCHANGE_DECLARE => ([argument(ALTERNATE_EXCHANGE), None], "be an alternate exchange"),
            MethodId::QUEUE_DECLARE => ([argument(DEAD_LETTER_EXCHANGE), None], "take dead letters"),
            MethodId::QUEUE_BIND | MethodId::QUEUE_UNBIND => ([Some(&second[..]), None], "be bound"),
            MethodId::EXCHANGE_BIND | MethodId::EXCHANGE_UNBIND => {
                ([Some(&first[..]), Some(second)], "be bound")
            }
            _ => return Ok(Action::Relay),
        };
        match used.into_iter().flatten().find(|name| is_hidden(name)) {
            Some(name) => Err(Refusal::LocalExchange { exchange: key::text(name), purpose }),
            None => Ok(Action::Relay),
        }
    }

    /// Binding and dead-letter keys are normalized too, or they would not match the normalized keys of publishes.
    fn normalize_keys(&self, caller: &Caller, command: &mut Command) -> Result<(), Refusal> {
        let normalized = |exchange: &[u8], key: &[u8]| -> Result<KeyBuf, Refusal> {
            let rules = self.exchanges.get(caller.view(), exchange);
            let normalized = rules.map_or_else(|| key.into(), |exchange| exchange.normalizer.apply(key));
            if normalized.len() > MAX_SHORT_STRING {
                Err(Refusal::KeyTooLong(normalized.len()))
            } else {
                Ok(normalized)
            }
        };
        let argument = |name| command.arguments().get(name).and_then(Value::as_string);
        if command.is_binding() {
            command.names[2] = normalized(&command.names[1], &command.names[2])?;
        } else if command.id == MethodId::QUEUE_DECLARE
            && let Some((exchange, key)) = argument(DEAD_LETTER_EXCHANGE).zip(argument(DEAD_LETTER_KEY))
        {
            let key = normalized(exchange, key)?;
            command.set_argument(DEAD_LETTER_KEY, Value::string(&key));
        }
        Ok(())
    }
}

/// RabbitMQ strips line breaks from names. It reads an empty queue name as the channel's last queue,
/// and an empty binding key beside that as the same name.
fn spell_out(command: &mut Command, last_queue: &[u8]) {
    let names = if command.is_binding() { 2 } else { 1 };
    command.names[..names].iter_mut().for_each(|name| name.retain(|byte| !b"\r\n".contains(byte)));
    let is_passive = command.is_passive();
    let [queue, _, key] = &mut command.names;
    match command.id {
        MethodId::QUEUE_BIND | MethodId::QUEUE_UNBIND if queue.is_empty() && key.is_empty() => {
            (*queue, *key) = (last_queue.into(), last_queue.into());
        }
        MethodId::QUEUE_DECLARE if queue.is_empty() && is_passive => *queue = last_queue.into(),
        MethodId::QUEUE_BIND
        | MethodId::QUEUE_UNBIND
        | MethodId::QUEUE_PURGE
        | MethodId::QUEUE_DELETE
        | MethodId::CONSUME
        | MethodId::GET
            if queue.is_empty() =>
        {
            *queue = last_queue.into()
        }
        _ => {}
    }
}
