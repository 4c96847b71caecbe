//! Whether a restricted tenant may declare, bind or consume.
//!
//! A dead-letter exchange, an alternate and an exchange binding all make the broker publish on the
//! tenant's behalf. Each is judged like a publish, against every key that it could produce.

use std::collections::HashSet;

use super::arguments::{ALTERNATE_EXCHANGE, DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY};
use super::grants::{Gap, Grants};
use super::{Caller, Refusal, Scratch, Snapshot};
use crate::config::schema::{ExchangeKind, Mode};
use crate::key::split::Split;
use crate::key::{self, KeyBuf, text};
use crate::wire::command::Command;
use crate::wire::method::MethodId;

/// The queues that a channel can name without a grant, or without their name.
#[derive(Clone, Copy)]
pub struct KnownQueues<'a> {
    /// The server-named queues that the connection declared.
    pub generated: &'a HashSet<KeyBuf>,
    /// The one that the channel declared last. It is empty while a server-named queue's name is not known.
    pub last: &'a [u8],
}

/// What a tenant may not do, in words that follow "may not".
type Denial = String;

pub(super) struct Access<'a> {
    snapshot: &'a Snapshot,
    caller: &'a Caller,
    grants: &'a Grants,
    generated: &'a HashSet<KeyBuf>,
    scratch: &'a mut crate::matcher::Scratch,
}

impl<'a> Access<'a> {
    /// `None` for an unrestricted tenant.
    pub fn new(
        snapshot: &'a Snapshot,
        caller: &'a Caller,
        generated: &'a HashSet<KeyBuf>,
        scratch: &'a mut Scratch,
    ) -> Option<Self> {
        Some(Self {
            snapshot,
            caller,
            grants: caller.grants.as_ref()?,
            generated,
            scratch: &mut scratch.matcher,
        })
    }

    /// Declaring what the tenant may use but not create is turned into a passive declare.
    pub fn permit(&mut self, command: &mut Command) -> Result<(), Refusal> {
        let [first, second, key] = &command.names;
        let permitted = match command.id {
            MethodId::EXCHANGE_DECLARE => self.declare_exchange(command),
            MethodId::QUEUE_DECLARE => self.declare_queue(command),
            MethodId::EXCHANGE_DELETE if self.grants.declare.is_match(first, self.scratch) => Ok(()),
            MethodId::EXCHANGE_DELETE => Err(format!("delete exchange '{}'", text(first))),
            MethodId::EXCHANGE_BIND | MethodId::EXCHANGE_UNBIND => self.bind_exchange(first, second, key),
            MethodId::QUEUE_BIND if first.is_empty() && key.is_empty() => {
                Err("bind with the key of a queue that has no name yet".into())
            }
            MethodId::QUEUE_BIND => self.use_queue(first).and_then(|()| self.subscribe(second, key)),
            _ => self.use_queue(first),
        };
        permitted.map_err(|action| self.caller.may_not(action))
    }

    /// A name that is still empty here means the server-named queue that the channel is declaring.
    fn use_queue(&mut self, queue: &[u8]) -> Result<(), Denial> {
        let is_own = queue.is_empty() || queue == key::REPLY_QUEUE || self.generated.contains(queue);
        if is_own || self.grants.queues.is_match(queue, self.scratch) {
            Ok(())
        } else {
            Err(format!("use queue '{}'", text(queue)))
        }
    }

    fn may_publish(&mut self, exchange: &[u8], key: &[u8]) -> bool {
        let named: Vec<_> = self.grants.publish.naming(exchange, self.scratch).collect();
        self.grants.may_publish(exchange, &named, &Split::new(key), &mut self.scratch.walk)
    }

    fn declare_queue(&mut self, command: &mut Command) -> Result<(), Denial> {
        if let Err(denial) = self.use_queue(&command.names[0]) {
            let may_send_to_it = self.may_publish(b"", &command.names[0]);
            return if may_send_to_it { self.downgrade(command) } else { Err(denial) };
        }
        match (argument(command, DEAD_LETTER_EXCHANGE)?, argument(command, DEAD_LETTER_KEY)?) {
            (None, None) => Ok(()),
            (None, Some(_)) => Err("set x-dead-letter-routing-key without x-dead-letter-exchange".into()),
            (Some(exchange), Some(key)) if self.may_publish(exchange, key) => Ok(()),
            (Some(exchange), Some(key)) => Err(format!("dead-letter with key '{}' to exchange '{}'", text(key), text(exchange))),
            (Some(exchange), None) => self.grants.publish.cover(exchange, b"#", self.scratch).map_err(|_| {
                format!("dead-letter with any key; set x-dead-letter-routing-key to one that it may publish to '{}'", text(exchange))
            }),
        }
    }

    fn declare_exchange(&mut self, command: &mut Command) -> Result<(), Denial> {
        let [name, kind, _] = &command.names;
        if !self.grants.declare.is_match(name, self.scratch) {
            let may_use_it = self.grants.publish.mention(name, self.scratch)
                || self.grants.subscribe.mention(name, self.scratch);
            return if may_use_it {
                self.downgrade(command)
            } else {
                Err(format!("declare exchange '{}'", text(name)))
            };
        }
        // Bindings are checked against `broker_type`, so a declare must not give the exchange another type.
        if let Some(expected) = self
            .broker_type(name)
            .filter(|expected| !command.is_passive() && **kind != *expected.name().as_bytes())
        {
            return Err(format!(
                "declare exchange '{}' with another type than {}",
                text(name),
                expected.name()
            ));
        }
        let Some(alternate) = argument(command, ALTERNATE_EXCHANGE)? else { return Ok(()) };
        let covered = self.grants.publish.cover(alternate, b"#", self.scratch);
        covered.map_err(|gap| {
            format!("use alternate exchange '{}': {}", text(alternate), describe(&gap, "publish"))
        })
    }

    /// Makes the declare passive, except in report mode.
    fn downgrade(&self, command: &mut Command) -> Result<(), Denial> {
        if self.grants.mode == Mode::Enforce {
            command.make_passive();
        }
        Ok(())
    }

    fn broker_type(&self, exchange: &[u8]) -> Option<ExchangeKind> {
        ExchangeKind::of_built_in(exchange)
            .or_else(|| self.snapshot.exchanges.get(self.caller.view(), exchange)?.broker_type)
    }

    /// Whether `grants` allow, on `target`, every key that this binding of `source` could match.
    fn cover_binding(
        &mut self,
        grants: &super::grants::KeyGrants,
        target: &[u8],
        source: &[u8],
        key: &[u8],
    ) -> Result<(), Gap> {
        match self.broker_type(source) {
            Some(ExchangeKind::Direct) => {
                let named: Vec<_> = grants.naming(target, self.scratch).collect();
                let is_allowed = grants.allow(&named, &Split::new(key), &mut self.scratch.walk);
                if is_allowed { Ok(()) } else { Err(Gap::Key(key.into())) }
            }
            Some(ExchangeKind::Topic) => grants.cover(target, key, self.scratch),
            Some(ExchangeKind::Fanout | ExchangeKind::Headers) | None => {
                grants.cover(target, b"#", self.scratch)
            }
        }
    }

    fn subscribe(&mut self, exchange: &[u8], key: &[u8]) -> Result<(), Denial> {
        self.cover_binding(&self.grants.subscribe, exchange, exchange, key).map_err(|gap| {
            let is_narrow =
                self.broker_type(exchange).is_none() && self.grants.subscribe.mention(exchange, self.scratch);
            let why = if is_narrow {
                "with no broker_type in the rules, it could match any key".into()
            } else {
                describe(&gap, "receive")
            };
            format!("bind '{}' on exchange '{}': {why}", text(key), text(exchange))
        })
    }

    /// A message that matches by one key keeps its `CC` and `BCC` keys. So every key that the tenant may publish
    /// to `source` must be allowed on `destination` too.
    fn bind_exchange(&mut self, destination: &[u8], source: &[u8], key: &[u8]) -> Result<(), Denial> {
        self.subscribe(source, key)?;
        let publish = &self.grants.publish;
        (self.cover_binding(publish, destination, source, key))
            .and_then(|()| publish.carry_over(source, destination, self.scratch))
            .map_err(|gap| {
                format!(
                    "bind exchange '{}' to '{}': {}",
                    text(destination),
                    text(source),
                    describe(&gap, "publish")
                )
            })
    }
}

fn describe(gap: &Gap, verb: &str) -> String {
    match gap {
        Gap::Key(key) => format!("it could {verb} key '{}'", text(key)),
        Gap::TooComplex => "the patterns are too complex to compare".into(),
    }
}

/// `None` for a passive declare, whose arguments the broker ignores. An argument that is repeated or no string is
/// refused, since the broker might read it differently.
fn argument<'c>(command: &'c Command, name: &[u8]) -> Result<Option<&'c [u8]>, Denial> {
    let mut values = command.arguments().entries().filter(|entry| entry.0 == name && !command.is_passive());
    match (values.next().map(|entry| entry.1.as_string()), values.next()) {
        (None, _) => Ok(None),
        (Some(Some(value)), None) => Ok(Some(value)),
        _ => Err(format!("send {} twice, or as anything but a string", text(name))),
    }
}

impl Snapshot {
    /// Checks a running consumer again after a reload.
    pub fn permit_consumer(
        &self,
        caller: &Caller,
        queue: &[u8],
        generated: &HashSet<KeyBuf>,
        scratch: &mut Scratch,
    ) -> Result<(), Refusal> {
        let access = Access::new(self, caller, generated, scratch).filter(|_| caller.mode() == Mode::Enforce);
        access.map_or(Ok(()), |mut access| access.use_queue(queue).map_err(|action| caller.may_not(action)))
    }
}

impl Caller {
    /// A restricted tenant may not send a method that keyway does not know, since no grant can be checked for it.
    pub fn permit_unknown(&self, id: MethodId) -> Result<(), Refusal> {
        if self.grants.is_some() && self.mode() == Mode::Enforce {
            Err(self.may_not(format!("send method {id}")))
        } else {
            Ok(())
        }
    }

    pub(super) fn mode(&self) -> Mode {
        self.grants.as_ref().map_or(Mode::Enforce, |grants| grants.mode)
    }

    fn may_not(&self, action: Denial) -> Refusal {
        Refusal::Action { tenant: self.name.clone(), action }
    }
}
