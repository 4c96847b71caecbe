//! The rules file's fields. `docs/rules.md` describes each for users.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::num::{NonZeroU32, NonZeroUsize};
use std::str::FromStr;
use std::time::Duration;

use constant_time_eq::constant_time_eq;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};
use sha2::{Digest, Sha256};

use super::Spanned;
use super::topology::Topology;
use crate::key::normalize::Step;
use crate::wire::json::OwnedTable;

pub type Text = Spanned<String>;
pub type Named<T> = BTreeMap<Text, T>;

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    pub listen: Listen,
    pub limits: Limits,
    pub upstreams: Named<Upstream>,
    pub tenants: Named<Tenant>,
    pub exchanges: Named<Exchange>,
    /// Run by `keyway check`, at start and before every reload.
    pub tests: Vec<Test>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Listen {
    /// Where AMQP clients connect.
    pub amqp: ListenAddress,
    /// Where HTTP publishes go.
    pub http: ListenAddress,
    /// Where metrics, probes and the status page are served.
    pub admin: ListenAddress,
    /// Guards reloads, the status page and its data.
    pub admin_token: Option<Secret>,
    pub tls: Option<ListenerTls>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListenerTls {
    pub cert: Text,
    pub key: Text,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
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

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The largest body.
    pub max_message_bytes: NonZeroUsize,
    /// Past it, AMQP reads pause and HTTP gets 503.
    pub max_buffered_bytes: NonZeroUsize,
    /// For each of the AMQP and HTTP listeners.
    pub max_connections: NonZeroUsize,
    #[serde(deserialize_with = "positive_duration")]
    #[schemars(with = "String")]
    pub publish_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    #[schemars(with = "String")]
    pub drain_delay: Duration,
    #[serde(deserialize_with = "duration")]
    #[schemars(with = "String")]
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

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Upstream {
    /// `amqp://`, `amqps://` or `stdout:`, tried in order.
    pub urls: Spanned<Vec<Text>>,
    /// keyway's own login, for tenants with a secret and for `declare`.
    pub user: Option<Text>,
    pub password: Option<Text>,
    #[serde(default)]
    pub declare: Topology,
    pub tls: Option<BrokerTls>,
    /// How many closed clients' connections to keep for the next.
    pub warm_connections: Option<u16>,
}

impl fmt::Debug for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upstream").finish_non_exhaustive()
    }
}

#[derive(Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Tenant {
    /// The tenant's password. Without one, its login goes to the broker.
    pub secret: Option<Spanned<Secret>>,
    /// The upstream that gets whatever is not routed elsewhere.
    pub home: Option<Text>,
    /// Allows everything, in place of the grants.
    pub unrestricted: bool,
    /// The keys that it may publish.
    pub publish: Vec<Grant>,
    /// The keys that its bindings may match.
    pub subscribe: Vec<Grant>,
    /// Patterns for the queues that it may declare, bind, consume, purge and delete.
    pub queues: Vec<Text>,
    /// Patterns for the exchanges that it may create and delete.
    pub declare: Vec<Text>,
    /// Whether it may publish to server-named queues and direct reply-to addresses.
    pub replies: bool,
    pub mode: Mode,
    pub rate: Option<Rate>,
    /// These replace the shared exchanges of the same names.
    pub exchanges: Named<Exchange>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rate {
    pub per_second: NonZeroU32,
    pub burst: Option<NonZeroU32>,
}

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub exchange: Text,
    pub keys: Option<Vec<Text>>,
    #[serde(default)]
    pub except: Vec<Text>,
}

#[derive(Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Exchange {
    /// Makes the exchange local: keyway routes it by its bindings.
    #[serde(rename = "type")]
    pub kind: Option<ExchangeKind>,
    /// The type of the broker's exchange of this name.
    pub broker_type: Option<ExchangeKind>,
    /// Refuses publishes straight to it.
    pub internal: bool,
    /// The exchange that gets what matches no binding.
    pub alternate: Option<Text>,
    pub normalize: Vec<Step>,
    pub rename: Vec<Rename>,
    pub contract: Option<Contract>,
    /// `false` stops keyway from setting `mandatory` to count the broker's drops.
    pub watch_returns: Option<bool>,
    pub bindings: Vec<Spanned<Binding>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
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

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rename {
    pub from: Text,
    pub to: Text,
    #[serde(default)]
    pub keep_old: bool,
}

#[derive(Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Contract {
    pub keys: Option<Vec<Text>>,
    pub max_words: Option<usize>,
    pub forbid: Vec<Forbidden>,
    pub mode: Mode,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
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

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    /// Count what would be refused, and refuse nothing.
    Report,
}

#[derive(Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Binding {
    /// The key for a direct exchange, or the pattern for a topic one.
    pub key: Option<Text>,
    /// The values to match, and `x-match`.
    pub headers: Option<Spanned<OwnedTable>>,
    #[serde(default)]
    pub present: Vec<Text>,
    pub to: Spanned<Destination>,
    #[serde(default)]
    pub optional: bool,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Test {
    pub tenant: Option<String>,
    pub exchange: String,
    pub key: Text,
    pub headers: Option<OwnedTable>,
    pub expect: Spanned<Expectation>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Expectation {
    pub outcome: Option<Outcome>,
    /// The final key.
    pub key: Option<String>,
    /// A refusal's code, such as `forbidden`, or a part of its text.
    pub reason: Option<String>,
    /// All of them, in any order.
    pub deliveries: Option<Vec<ExpectedDelivery>>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExpectedDelivery {
    pub upstream: Option<String>,
    pub exchange: Option<String>,
    pub queue: Option<String>,
    #[serde(alias = "routing_key")]
    pub key: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Routed,
    Unroutable,
    Refused,
}

impl Outcome {
    pub const NAMES: [&str; 3] = ["routed", "unroutable", "refused"];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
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
        f.write_str(if self.optional { "→ optional" } else { "→" })?;
        parts.iter().try_for_each(|(word, part)| part.iter().try_for_each(|part| write!(f, " {word} {part}")))
    }
}

#[derive(Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Destination {
    /// The default is the tenant's home.
    pub upstream: Option<Text>,
    pub exchange: Option<Text>,
    pub queue: Option<Text>,
    /// Another local exchange.
    pub local: Option<Text>,
    /// The key to send, with `{key}` and `{tenant}`.
    pub key: Option<Text>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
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
#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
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
