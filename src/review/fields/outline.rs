//! Every field of the rules as a [`Value`].
//!
//! Each struct of the schema is taken apart without `..`, so a new field does not compile until it is named here.

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use super::value::Value;
use crate::config::schema::{self, ListenAddress, Named, Secret};
use crate::config::{Config, Endpoint, Spanned, Upstream, topology};
use crate::key::normalize::Step;
use crate::wire::json::{OwnedTable, from_table};

trait Outline {
    fn outline(&self) -> Value<'_>;
}

/// The table of these fields of a struct. `as "name"` is for a field with another name in the file, and
/// `= value` for one that does not outline itself.
macro_rules! table {
    ($section:expr, $kind:path { $($field:ident $(as $name:literal)? $(= $value:expr)?),* $(,)? }) => {{
        let $kind { $($field),* } = $section;
        Value::Table(vec![$((first!($($name,)? stringify!($field)), first!($($value,)? $field.outline()))),*])
    }};
}

macro_rules! first {
    ($first:expr $(, $other:expr)?) => {
        $first
    };
}

macro_rules! tables {
    ($($kind:path { $($fields:tt)* })*) => {$(
        impl Outline for $kind {
            fn outline(&self) -> Value<'_> {
                table!(self, $kind { $($fields)* })
            }
        }
    )*};
}

pub fn of(config: &Config) -> Value<'_> {
    table!(&config.rules, schema::Rules {
        listen,
        limits,
        upstreams = Value::Table(
            (upstreams.iter().zip(&config.upstreams))
                .map(|((name, section), loaded)| (name.as_str(), upstream(section, loaded)))
                .collect()
        ),
        tenants,
        exchanges,
        tests,
    })
}

/// A URL can hold the login, so both are taken from the loaded upstream, where they are apart.
fn upstream<'a>(section: &'a schema::Upstream, loaded: &'a Upstream) -> Value<'a> {
    let schema::Upstream {
        urls: _,
        user: _,
        password: _,
        declare,
        tls,
        warm_connections: _,
        name_claim,
        loopback_users,
    } = section;
    let url = |endpoint: &Endpoint| match endpoint {
        Endpoint::Tcp { host: _, port: _, is_secure, heartbeat_seconds } => {
            let scheme = if *is_secure { "amqps" } else { "amqp" };
            let vhost = loaded.vhost.replace('%', "%25").replace('/', "%2F");
            Value::Text(format!("{scheme}://{endpoint}/{vhost}?heartbeat={heartbeat_seconds}").into())
        }
        Endpoint::Stdout => Value::Text(endpoint.to_string().into()),
    };
    let login = loaded.login.as_ref();
    Value::Table(vec![
        ("urls", Value::List(loaded.endpoints.iter().map(url).collect())),
        // Some brokers take a token as the user's name.
        ("user", login.map_or(Value::Absent, |login| Value::hidden(&login.user))),
        ("password", login.map_or(Value::Absent, |login| Value::hidden(&login.password))),
        ("declare", declare.outline()),
        ("tls", tls.outline()),
        ("warm_connections", loaded.warm_connections.outline()),
        ("name_claim", name_claim.outline()),
        ("loopback_users", loopback_users.outline()),
    ])
}

tables! {
    schema::Listen { amqp, http, admin, admin_token, tls }
    schema::ListenerTls { cert, key }
    schema::BrokerTls { ca, cert, key }
    schema::Limits {
        max_message_bytes, max_buffered_bytes, max_connections, publish_timeout, drain_delay, drain_timeout,
    }
    topology::Topology { exchanges, queues, bindings }
    topology::Exchange { name, kind as "type", durable = on_by_default(durable), auto_delete, internal, arguments }
    topology::Queue { name, durable = on_by_default(durable), auto_delete, arguments }
    topology::Binding { source, destination, destination_type, routing_key, arguments }
    schema::Tenant {
        secret, home, vhosts, unrestricted, publish, subscribe, queues, declare, replies, mode, rate, exchanges,
    }
    schema::Rate { per_second, burst }
    schema::Grant { exchange, keys = optional_list(keys), except }
    schema::Exchange {
        kind as "type",
        broker_type,
        internal,
        alternate,
        normalize,
        rename = Value::List(rename.iter().map(Outline::outline).collect()),
        contract,
        watch_returns = on_by_default(watch_returns),
        bindings,
    }
    schema::Rename { from, to, keep_old, deliver }
    schema::Contract { keys = optional_list(keys), max_words, forbid, mode }
    schema::Binding { key, headers, present, to, optional }
    schema::Destination { upstream, exchange, queue, local, key }
    schema::Test { tenant, exchange, key, headers, expect }
    schema::Expectation {
        outcome,
        key,
        reason,
        // Two equal entries expect two deliveries, so this is no set.
        deliveries = deliveries.as_ref().map_or(Value::Absent, |all| {
            Value::List(all.iter().map(Outline::outline).collect())
        }),
    }
    schema::ExpectedDelivery { upstream, exchange, queue, key }
}

fn on_by_default(flag: &Option<bool>) -> Value<'_> {
    if *flag == Some(false) { Value::Literal("false".into()) } else { Value::Absent }
}

/// Left out it allows every key, and empty it allows none, so an empty one must show.
fn optional_list(patterns: &Option<Vec<schema::Text>>) -> Value<'_> {
    if patterns.as_ref().is_some_and(Vec::is_empty) {
        Value::Literal("[]".into())
    } else {
        patterns.outline()
    }
}

macro_rules! values {
    ($($($kind:ty),+ => |$it:ident| $value:expr;)*) => {$(
        values!(@each $it, $value, $($kind),+);
    )*};
    (@each $it:ident, $value:expr, $($kind:ty),+) => {$(
        impl Outline for $kind {
            fn outline(&self) -> Value<'_> {
                let $it = self;
                $value
            }
        }
    )+};
}

values! {
    bool => |flag| Value::Flag(*flag);
    String => |text| Value::Text(text.into());
    Secret => |secret| Value::hidden(secret);
    topology::Name => |name| name.0.outline();
    usize, NonZeroUsize, NonZeroU32 => |number| Value::Literal(number.to_string());
    Duration => |time| Value::Text(humantime::format_duration(*time).to_string().into());
    ListenAddress => |address| Value::Text(address.0.to_string().into());
    schema::Mode, schema::Deliver, schema::ExchangeKind, schema::Forbidden, schema::Outcome, Step,
    topology::DestinationType => |variant| Value::Text(kebab_case(&format!("{variant:?}")).into());
}

/// A variant's name as the file spells it.
fn kebab_case(name: &str) -> String {
    let mut spelled = String::new();
    for letter in name.chars() {
        spelled.extend((letter.is_uppercase() && !spelled.is_empty()).then_some('-'));
        spelled.push(letter.to_ascii_lowercase());
    }
    spelled
}

impl Outline for OwnedTable {
    fn outline(&self) -> Value<'_> {
        let mut json = from_table(self.table());
        json.sort_all_objects();
        if self.0.is_empty() { Value::Absent } else { Value::Literal(json.to_string()) }
    }
}

impl<T: Outline> Outline for Spanned<T> {
    fn outline(&self) -> Value<'_> {
        self.get_ref().outline()
    }
}

impl<T: Outline> Outline for Option<T> {
    fn outline(&self) -> Value<'_> {
        self.as_ref().map_or(Value::Absent, T::outline)
    }
}

impl<T: Outline> Outline for Vec<T> {
    fn outline(&self) -> Value<'_> {
        Value::Set(self.iter().map(T::outline).collect())
    }
}

impl<T: Outline> Outline for Named<T> {
    fn outline(&self) -> Value<'_> {
        Value::Table(self.iter().map(|(name, section)| (name.as_str(), section.outline())).collect())
    }
}
