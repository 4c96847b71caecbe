//! The rules file's fields. `docs/rules.md` describes each for users.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::num::{NonZeroU32, NonZeroUsize};
use std::str::FromStr;
use std::time::Duration;

use constant_time_eq::constant_time_eq;
use serde::{Deserialize, Deserializer, de};
use sha2::{Digest, Sha256};
use toml::Spanned;

use super::topology::Topology;
use crate::key::normalize::Step;
use crate::wire::json::OwnedTable;

pub type Text = Spanned<String>;
pub type Named<T> = BTreeMap<Text, T>;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    pub listen: Listen,
    pub limits: Limits,
    pub upstreams: Named<Upstream>,
    pub tenants: Named<Tenant>,
    pub exchanges: Named<Exchange>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Listen {
    pub amqp: ListenAddress,
    pub http: ListenAddress,
    pub admin: ListenAddress,
    pub admin_token: Option<Secret>,
    pub tls: Option<ListenerTls>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListenerTls {
    pub cert: Text,
    pub key: Text,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BrokerTls {
    pub ca: Option<Text>,
    pub cert: Option<Text>,
    pub key: Option<Text>,
}

impl Default for Listen {
    fn default() -> Self {
        let loopback = |port| ListenAddress((Ipv4Addr::LOCALHOST, port).into());
        Self {
            amqp: loopback(5673),
            http: loopback(8673),
            admin: loopback(9673),
            admin_token: None,
            tls: None,
        }
    }
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub max_message_bytes: NonZeroUsize,
    pub max_buffered_bytes: NonZeroUsize,
    /// For each of the AMQP and HTTP listeners.
    pub max_connections: NonZeroUsize,
    #[serde(deserialize_with = "positive_duration")]
    pub publish_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub drain_delay: Duration,
    #[serde(deserialize_with = "duration")]
    pub drain_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        let positive = |number| NonZeroUsize::new(number).expect("the defaults are positive");
        Self {
            max_message_bytes: positive(16 << 20),
            max_buffered_bytes: positive(64 << 20),
            max_connections: positive(16_384),
            publish_timeout: Duration::from_secs(15),
            drain_delay: Duration::ZERO,
            drain_timeout: Duration::from_secs(25),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Upstream {
    pub urls: Spanned<Vec<Text>>,
    pub user: Option<Text>,
    pub password: Option<Text>,
    #[serde(default)]
    pub declare: Topology,
    pub tls: Option<BrokerTls>,
    pub warm_connections: Option<u16>,
}

impl fmt::Debug for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upstream").finish_non_exhaustive()
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tenant {
    pub secret: Option<Spanned<Secret>>,
    pub home: Option<Text>,
    pub unrestricted: bool,
    pub publish: Vec<Grant>,
    pub subscribe: Vec<Grant>,
    pub queues: Vec<Text>,
    pub declare: Vec<Text>,
    pub replies: bool,
    pub mode: Mode,
    pub rate: Option<Rate>,
    pub exchanges: Named<Exchange>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rate {
    pub per_second: NonZeroU32,
    pub burst: Option<NonZeroU32>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub exchange: Text,
    pub keys: Option<Vec<Text>>,
    #[serde(default)]
    pub except: Vec<Text>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Exchange {
    #[serde(rename = "type")]
    pub kind: Option<ExchangeKind>,
    pub broker_type: Option<ExchangeKind>,
    pub internal: bool,
    pub alternate: Option<Text>,
    pub normalize: Vec<Step>,
    pub rename: Vec<Rename>,
    pub contract: Option<Contract>,
    pub watch_returns: Option<bool>,
    pub bindings: Vec<Spanned<Binding>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ExchangeKind {
    Direct,
    Fanout,
    Topic,
    Headers,
}

impl ExchangeKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Fanout => "fanout",
            Self::Topic => "topic",
            Self::Headers => "headers",
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rename {
    pub from: Text,
    pub to: Text,
    #[serde(default)]
    pub keep_old: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Contract {
    pub keys: Option<Vec<Text>>,
    pub max_words: Option<usize>,
    pub forbid: Vec<Forbidden>,
    pub mode: Mode,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Forbidden {
    Uppercase,
    EmptyWord,
    NonAscii,
    Uuid,
    Number,
    Timestamp,
    Email,
}

impl Forbidden {
    pub fn name(self) -> &'static str {
        match self {
            Self::Uppercase => "uppercase",
            Self::EmptyWord => "empty-word",
            Self::NonAscii => "non-ascii",
            Self::Uuid => "uuid",
            Self::Number => "number",
            Self::Timestamp => "timestamp",
            Self::Email => "email",
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    /// Count what would be refused, and refuse nothing.
    Report,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Binding {
    pub key: Option<Text>,
    pub headers: Option<Spanned<OwnedTable>>,
    #[serde(default)]
    pub present: Vec<Text>,
    pub to: Spanned<Destination>,
    #[serde(default)]
    pub optional: bool,
}

impl fmt::Display for Binding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.key.iter().try_for_each(|key| write!(f, "{key} "))?;
        self.headers.iter().try_for_each(|headers| {
            write!(f, "{} ", crate::wire::json::from_table(headers.get_ref().table()))
        })?;
        self.present.iter().try_for_each(|name| write!(f, "has {name} "))?;
        let Destination { upstream, exchange, queue, local, key } = self.to.get_ref();
        let parts =
            [("exchange", exchange), ("queue", queue), ("local", local), ("on", upstream), ("as", key)];
        f.write_str("→")?;
        parts.iter().try_for_each(|(word, part)| part.iter().try_for_each(|part| write!(f, " {word} {part}")))
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Destination {
    pub upstream: Option<Text>,
    pub exchange: Option<Text>,
    pub queue: Option<Text>,
    pub local: Option<Text>,
    pub key: Option<Text>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct ListenAddress(pub SocketAddr);

impl FromStr for ListenAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = text.to_socket_addrs().ok().and_then(|mut found| found.next());
        address.map(Self).ok_or_else(|| format!("`{text}` is not an address such as `127.0.0.1:5673`"))
    }
}

impl TryFrom<String> for ListenAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// A secret that keyway only has to recognize, so it keeps nothing but a digest.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Secret([u8; 32]);

impl Secret {
    pub fn of(text: &[u8]) -> Self {
        Self(Sha256::digest(text).into())
    }

    pub fn accepts(&self, offered: &[u8]) -> bool {
        constant_time_eq(&self.0, &Self::of(offered).0)
    }
}

impl TryFrom<String> for Secret {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.is_empty() { Err("a secret cannot be empty") } else { Ok(Self::of(text.as_bytes())) }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    const DAY: Duration = Duration::from_secs(24 * 60 * 60);
    let text = String::deserialize(deserializer)?;
    (humantime::parse_duration(&text).ok().filter(|duration| *duration <= DAY)).ok_or_else(|| {
        de::Error::custom(format!("`{text}` is not a time such as `15s` or `500ms`, of at most a day"))
    })
}

fn positive_duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    Some(duration(deserializer)?)
        .filter(|time| !time.is_zero())
        .ok_or(de::Error::custom("this time cannot be zero"))
}
