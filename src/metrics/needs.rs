//! What each tenant has done besides publishing under its main key. Suggested grants are made from it.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::key::{self, shape::shape};
use crate::policy::{ALTERNATE_EXCHANGE, DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY};
use crate::wire::MAX_SHORT_STRING;
use crate::wire::command::Command;
use crate::wire::method::MethodId;

const MOST_NEEDS: usize = 4096;

/// Keys and queue names are kept as shapes. A `key` of `None` means any key.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Publish {
        exchange: String,
        key: Option<String>,
    },
    Subscribe {
        exchange: String,
        key: String,
    },
    Queue(String),
    /// `kind` is `None` for a passive declare or a delete.
    Exchange {
        name: String,
        kind: Option<String>,
    },
}

#[derive(Default)]
pub struct Needs {
    seen: Mutex<BTreeSet<(String, Need)>>,
    has_overflowed: AtomicBool,
}

fn shaped(key: &[u8]) -> String {
    key::text(&shape(key))
}

impl Needs {
    fn note(&self, tenant: &str, need: Need) {
        let mut seen = self.seen.lock();
        let entry = (tenant.to_owned(), need);
        if seen.len() < MOST_NEEDS {
            seen.insert(entry);
        } else if !seen.contains(&entry) {
            self.has_overflowed.store(true, Relaxed);
        }
    }

    /// For a `CC` or `BCC` key.
    pub fn note_copy(&self, tenant: &str, exchange: &[u8], key: &[u8]) {
        let key = &key[..key.len().min(MAX_SHORT_STRING)];
        self.note(tenant, Need::Publish { exchange: key::text(exchange), key: Some(shaped(key)) });
    }

    pub fn note_command(&self, tenant: &str, command: &Command) {
        let note = |need| self.note(tenant, need);
        let argument =
            |name| command.arguments().get(name)?.as_string().filter(|text| text.len() <= MAX_SHORT_STRING);
        let publish = |exchange, key: Option<&[u8]>| {
            note(Need::Publish { exchange: key::text(exchange), key: key.map(shaped) })
        };
        let [first, second, key] = &command.names;
        match command.id {
            MethodId::EXCHANGE_DECLARE | MethodId::EXCHANGE_DELETE => {
                let kind = Some(key::text(second)).filter(|kind| !kind.is_empty() && !command.is_passive());
                note(Need::Exchange { name: key::text(first), kind });
            }
            MethodId::EXCHANGE_BIND | MethodId::EXCHANGE_UNBIND => publish(first, None),
            _ if first.is_empty()
                || first.starts_with(key::GENERATED_QUEUE)
                || first.starts_with(key::REPLY_QUEUE) => {}
            _ => note(Need::Queue(shaped(first))),
        }
        if command.is_binding() {
            note(Need::Subscribe { exchange: key::text(second), key: shaped(key) });
        }
        if let Some(exchange) = argument(ALTERNATE_EXCHANGE) {
            publish(exchange, None);
        }
        if let Some(exchange) = argument(DEAD_LETTER_EXCHANGE) {
            publish(exchange, argument(DEAD_LETTER_KEY));
        }
    }

    /// The needs by tenant, and whether some were dropped for lack of room.
    pub fn list(&self) -> (BTreeSet<(String, Need)>, bool) {
        (self.seen.lock().clone(), self.has_overflowed.load(Relaxed))
    }
}
