//! The rules of a run, and what they mean for a message, worked out without keyway's code.

use std::cell::RefCell;
use std::collections::HashMap;

use super::clock::Millis;
use super::codec::Message;
use crate::config::Config;
use crate::policy::Snapshot;

/// The brokers, by their places.
pub const MAIN: usize = 0;
pub const FAR: usize = 1;

pub struct Node {
    pub host: &'static str,
    pub broker: usize,
}

pub const NODES: [Node; 3] = [
    Node { host: "main-1", broker: MAIN },
    Node { host: "main-2", broker: MAIN },
    Node { host: "far", broker: FAR },
];

pub const PUBLISH_TIMEOUT: Millis = 2000;
pub const DRAIN_TIMEOUT: Millis = 20_000;
/// Publishes a second, for the tenants that have a rate.
pub const RATE: u64 = 3;
/// A tenant that holds nothing always finds room for a message of this size.
pub const SMALL_MESSAGE: usize = 64 << 10;
/// So much of an HTTP body is read without waiting for room.
pub const SMALL_BODY: usize = 16 << 10;

/// The brokers take both from every user, until the first is revoked.
pub const PASSWORDS: [&str; 2] = ["first", "second"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tenant {
    /// Restricted, with a secret.
    Acme,
    /// Restricted, with a login that is passed on.
    Zoe,
    /// Unrestricted, with a secret.
    Ops,
    /// Unrestricted, with a login that is passed on.
    Bob,
    /// Acme's grants in report mode, with a secret.
    Trial,
    /// The bystander: restricted, with a secret, and never at fault.
    Calm,
}

impl Tenant {
    /// All but the bystander.
    pub const ALL: [Self; 5] = [Self::Acme, Self::Zoe, Self::Ops, Self::Bob, Self::Trial];

    pub fn name(self) -> &'static str {
        ["acme", "zoe", "ops", "bob", "trial", "calm"][self as usize]
    }

    pub fn is_restricted(self) -> bool {
        matches!(self, Self::Acme | Self::Zoe | Self::Calm)
    }

    pub fn has_secret(self) -> bool {
        !matches!(self, Self::Zoe | Self::Bob)
    }

    /// The queue that its consumers take from.
    pub fn jobs(self) -> String {
        format!("{}.jobs", self.name())
    }
}

/// What a reload changes. Nothing is ever changed back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Nothing,
    /// Keys with the word `red` are no longer granted.
    PublishGrant,
    /// The tenants' `jobs` queues are no longer granted.
    QueueGrant,
    /// Acme's.
    Secret,
    /// Every tenant's, from `main` to `far`.
    Home,
    /// Of keyway's own login, which gives it new links.
    UpstreamPassword,
    /// Of keyway's own login, which also moves the tenants that are lent it.
    UpstreamUser,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Limits {
    /// Two messages fill the budget.
    Small,
    /// The budget is four of the largest messages, as by default, and a hog can fill it.
    Medium,
    /// No scenario fills the budget.
    #[default]
    Ample,
}

impl Limits {
    pub fn message_bytes(self) -> usize {
        [1200, 96 << 10, 1 << 20][self as usize]
    }

    pub fn buffered_bytes(self) -> usize {
        [2048, 384 << 10, 64 << 20][self as usize]
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Rules {
    pub limits: Limits,
    /// For Acme and Bob.
    pub has_rates: bool,
    changes: u8,
}

/// One copy of a publish.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Destination {
    /// `None` for the tenant's home.
    pub broker: Option<usize>,
    pub exchange: String,
    pub key: String,
    pub is_optional: bool,
}

impl Rules {
    pub fn with(self, change: Change) -> Self {
        Self { changes: self.changes | (1 << change as u8) & !1, ..self }
    }

    pub fn has(self, change: Change) -> bool {
        self.changes & 1 << change as u8 != 0
    }

    pub fn secret(self, tenant: Tenant) -> String {
        format!("{}-{}", tenant.name(), u8::from(tenant == Tenant::Acme && self.has(Change::Secret)))
    }

    /// Each text is parsed once on a thread. A snapshot cannot be shared, since it has a generation.
    pub fn compile(self) -> Snapshot {
        thread_local!(static PARSED: RefCell<HashMap<Rules, Config>> = RefCell::default());
        let parse = || Config::of_text("rules.toml", &self.text()).unwrap();
        PARSED.with_borrow_mut(|parsed| Snapshot::compile(parsed.entry(self).or_insert_with(parse)).unwrap())
    }

    fn text(self) -> String {
        let either = |change, before, after| if self.has(change) { after } else { before };
        let grants = ["plain", "relayed", "by-format", "local", "missing"].map(|exchange| {
            let except = either(Change::PublishGrant, "", "'#.red.#'");
            format!("{{ exchange = '{exchange}', keys = ['{{tenant}}.#'], except = [{except}] }}")
        });
        let grants = format!(
            "publish = [{}]\nqueues = ['{}']\ndeclare = ['local']\n\
             subscribe = [{{ exchange = 'relayed', keys = ['{{tenant}}.#'] }}]",
            grants.join(", "),
            either(Change::QueueGrant, "{tenant}.#", "{tenant}.own"),
        );
        let rate = format!("rate = {{ per_second = {RATE}, burst = 2 }}");
        let values = [
            ("$MESSAGE_BYTES", &*self.limits.message_bytes().to_string()),
            ("$BUFFERED_BYTES", &self.limits.buffered_bytes().to_string()),
            ("$PUBLISH_TIMEOUT", &format!("{PUBLISH_TIMEOUT}ms")),
            ("$DRAIN_TIMEOUT", &format!("{DRAIN_TIMEOUT}ms")),
            ("$USER", either(Change::UpstreamUser, "keyway", "keyway2")),
            ("$PASSWORD", either(Change::UpstreamPassword, "own-1", "own-2")),
            ("$HOME", either(Change::Home, "main", "far")),
            ("$SECRET", &self.secret(Tenant::Acme)),
            ("$GRANTS", &grants),
            ("$RATE", if self.has_rates { &rate } else { "" }),
        ];
        values.iter().fold(include_str!("rules.template").into(), |text: String, it| text.replace(it.0, it.1))
    }

    /// Whether the grants have the message, whatever the tenant's mode.
    pub fn grants(self, tenant: Tenant, message: &Message) -> bool {
        let is_granted = |key: &String| {
            let key = final_key(&message.exchange, key);
            key.split('.').next() == Some(tenant.name())
                && !(self.has(Change::PublishGrant) && has_word(&key, "red"))
        };
        message.exchange != "private" && message.keys().all(is_granted)
    }

    pub fn forbids(self, tenant: Tenant, message: &Message) -> bool {
        tenant.is_restricted() && !self.grants(tenant, message)
    }

    pub fn forbids_queue(self, tenant: Tenant, queue: &str) -> bool {
        let is_withdrawn = self.has(Change::QueueGrant) && queue == tenant.jobs();
        tenant.is_restricted() && (queue == "private" || is_withdrawn)
    }

    pub fn is_too_large(self, message: &Message) -> bool {
        message.body.len() > self.limits.message_bytes()
    }
}

pub fn has_others_user_id(tenant: Tenant, message: &Message) -> bool {
    message.user_id.as_ref().is_some_and(|user| user != tenant.name())
}

pub fn has_word(key: &str, word: &str) -> bool {
    key.split('.').any(|it| it == word)
}

/// After normalizing and renaming.
fn final_key(exchange: &str, key: &str) -> String {
    if !matches!(exchange, "relayed" | "by-format" | "local") {
        return key.into();
    }
    let key = key.to_ascii_lowercase().replace('/', ".");
    let is_renamed = exchange == "relayed" && key.split('.').nth(1) == Some("old");
    if is_renamed { key.replacen(".old", "", 1) } else { key }
}

/// Where a message goes if it is not refused. No reload changes that, except by moving the home.
pub fn destinations(message: &Message) -> Vec<Destination> {
    let key = final_key(&message.exchange, &message.key);
    if message.exchange != "local" {
        return vec![Destination {
            broker: None,
            exchange: message.exchange.clone(),
            key,
            is_optional: false,
        }];
    }
    let keys: Vec<_> = message.keys().map(|key| final_key("local", key)).collect();
    let bindings = [
        ("home", None, "orders"),
        ("inbox", None, ""),
        ("far", Some(FAR), "log"),
        ("void", Some(FAR), "missing"),
        ("mirror", Some(FAR), "mirror"),
    ];
    let matching = bindings.into_iter().filter(|binding| keys.iter().any(|key| has_word(key, binding.0)));
    let destination = |(word, broker, exchange): (&str, _, &str)| Destination {
        broker,
        exchange: exchange.into(),
        key: if word == "inbox" { word.into() } else { key.clone() },
        is_optional: word == "mirror",
    };
    matching.map(destination).collect()
}
