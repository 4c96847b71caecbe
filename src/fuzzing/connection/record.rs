//! What really became of each message, and what `rules.toml` means, worked out without `policy`.

use crate::fuzzing::frames::written;
use crate::wire::command::Command;
use crate::wire::content::{BCC, CC, ContentHeader, Property};
use crate::wire::message::{Head, Message};
use crate::wire::method::MethodId;
use crate::wire::table;

/// How often a run got into each part of the state machine.
#[derive(Debug, Default)]
pub struct Reached {
    pub acks: usize,
    pub nacks: usize,
    pub returns: usize,
    pub commits: usize,
    pub link_answers: usize,
    pub deliveries: usize,
    pub channel_errors: usize,
    pub budget_pauses: usize,
    pub clean_closes: usize,
    pub dismissals: usize,
}

#[derive(Default)]
pub struct Record {
    /// By serial number.
    pub fates: Vec<Fate>,
    pub reached: Reached,
    pub is_restricted: bool,
    /// After noise, the two peers no longer know what they have said, and only what needs no such knowledge is checked.
    pub is_client_noisy: bool,
    pub is_broker_noisy: bool,
}

pub struct Fate {
    pub message: Message,
    pub mandatory: bool,
    /// The number of copies that are not optional, and how many of those a broker has and has confirmed.
    pub required: usize,
    pub arrived: usize,
    pub confirmed: usize,
    pub is_queued: bool,
    pub has_failed: bool,
    /// What the client was told.
    pub is_returned: bool,
    pub is_acked: Option<bool>,
}

impl Record {
    pub fn is_noisy(&self) -> bool {
        self.is_client_noisy || self.is_broker_noisy
    }

    pub fn add(&mut self, message: Message, mandatory: bool) {
        let keys = keys_of(&message);
        let is_bound = |word: &&&str| keys.iter().any(|key| key.to_lowercase().contains(**word));
        let required = match message.head.address().parts().exchange {
            b"local" => ["home", "inbox", "far"].iter().filter(is_bound).count(),
            _ => 1,
        };
        self.fates.push(Fate {
            message,
            mandatory,
            required,
            arrived: 0,
            confirmed: 0,
            is_queued: false,
            has_failed: false,
            is_returned: false,
            is_acked: None,
        });
    }

    /// Checks a copy on its way to any broker.
    pub fn check_copy(&self, copy: &Message) {
        let address = copy.head.address().parts();
        if self.is_restricted {
            let keys = keys_of(copy);
            let is_granted =
                |key: &String| key.split('.').next() == Some("acme") && !key.ends_with(".secret");
            let is_kept_old = |key: &String| address.exchange == b"relayed" && key.starts_with("old.");
            assert!(
                is_granted(&keys[0]) && keys.iter().all(|key| is_granted(key) || is_kept_old(key)),
                "{keys:?}"
            );
            let exchanges: [&[u8]; 4] = [b"orders", b"relayed", b"log", b"mirror"];
            assert!(
                exchanges.contains(&address.exchange)
                    || (address.exchange, address.key) == (b"", b"acme.inbox")
            );
            let user = ContentHeader::parse(copy.head.header()).unwrap().user_id;
            assert!(user.is_none_or(|user| user == b"keyway"), "{user:?}");
        }
        if !self.is_noisy() {
            assert_eq!(copy.body, self.fates[serial_of(copy)].message.body);
        }
    }

    /// `queue` is the one that the broker takes it to mean.
    pub fn check_command(&self, command: &Command, queue: &[u8]) {
        let queue = String::from_utf8_lossy(queue);
        let key = String::from_utf8_lossy(&command.names[2]);
        let is_own = |name: &str| name.split('.').next() == Some("acme");
        // A noisy broker can give a queue any name.
        let is_usable = is_own(&queue)
            || ["", "amq.gen-1", "amq.rabbitmq.reply-to"].contains(&&*queue)
            || self.is_broker_noisy;
        let is_granted = match command.id {
            MethodId::QUEUE_BIND => is_usable && command.exchange() == b"relayed" && is_own(&key),
            MethodId::QUEUE_DECLARE
            | MethodId::CONSUME
            | MethodId::GET
            | MethodId::QUEUE_DELETE
            | MethodId::QUEUE_PURGE
            | MethodId::QUEUE_UNBIND => is_usable,
            MethodId::EXCHANGE_DECLARE => command.is_passive(),
            _ => false,
        };
        assert!(is_granted || !self.is_restricted, "{command:?}");
    }
}

/// The key, then those in `CC` and `BCC`.
fn keys_of(message: &Message) -> Vec<String> {
    let headers = ContentHeader::parse(message.head.header()).unwrap().headers;
    let copies = [CC, BCC].into_iter().filter_map(|name| headers.get(name)).flat_map(|list| list.strings());
    let keys = [message.head.address().parts().key].into_iter().chain(copies);
    keys.map(|key| String::from_utf8_lossy(key).into_owned()).collect()
}

/// RabbitMQ sorts the headers of a message that it returns, and leaves `BCC` out.
pub fn as_returned(message: &Message) -> Message {
    let header = ContentHeader::parse(message.head.header()).unwrap();
    let mut entries = Vec::from_iter(header.headers.entries().filter(|(name, _)| *name != BCC));
    entries.sort_by_key(|(name, _)| *name);
    let table = written(|out| entries.iter().for_each(|&(name, value)| table::put_entry(out, name, value)));
    let mut properties = header.properties();
    // An empty table and none are the same to a client.
    if table.is_empty() {
        properties.unset(Property::Headers)
    } else {
        properties.set(Property::Headers, &table)
    }
    let head =
        Head::new(message.head.address().parts(), &written(|out| properties.put(out, header.body_size)));
    Message { head, body: message.body.clone() }
}

/// The brokers' bindings. Queues are still bound to every old key.
pub fn is_routable(copy: &Message) -> bool {
    keys_of(copy).iter().any(|key| key.starts_with("old.") || !key.ends_with("lost"))
}

/// It is in the body where there is one, so that messages can have the very same address and properties.
pub fn serial_of(message: &Message) -> usize {
    let id =
        || ContentHeader::parse(message.head.header()).ok()?.property(Property::MessageId)?.first_chunk();
    u16::from_be_bytes(*message.body.first_chunk().or_else(id).expect("a message that nobody sent")).into()
}
