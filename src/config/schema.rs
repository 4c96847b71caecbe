//! The rules file's fields. `docs/rules.md` describes each for users.
//!
//! The doc comments of these types are the descriptions in `keyway schema`.

mod exchange;
mod expectation;
mod values;

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;
use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Spanned;
use super::topology::Topology;
use crate::wire::LARGEST_BODY;
use values::{duration, positive_duration};

pub use exchange::{Binding, Contract, Deliver, Destination, Exchange, ExchangeKind, Forbidden, Rename};
pub use expectation::{Expectation, ExpectedDelivery, Outcome, Test};
pub use values::{ListenAddress, Secret};

/// The tenant that stands for every other login.
pub const ANYONE: &str = "*";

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
    /// For all that clients make keyway hold. A tenant that is over its share of it waits.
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

impl Limits {
    /// An HTTP body is held whole. So where the size is left to the broker, the buffer still bounds it.
    pub fn max_http_body(&self) -> usize {
        match self.max_message_bytes.get() {
            limit if limit < LARGEST_BODY => limit,
            _ => self.max_buffered_bytes.get().min(LARGEST_BODY),
        }
    }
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
    /// The claim of a token that names its tenant. The default is `sub`, or else `client_id`.
    pub name_claim: Option<Text>,
    /// The users whose logins are passed on only for clients on this host, as in the broker's own setting.
    pub loopback_users: Option<Vec<Text>>,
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
    /// The vhosts of its home that it may use.
    pub vhosts: Option<Spanned<Vec<Text>>>,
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

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    /// Count what would be refused, and refuse nothing.
    Report,
}
