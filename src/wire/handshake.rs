//! What the two sides tell each other while a connection opens.

use std::fmt;

use amq_protocol::protocol::connection::{Start, StartOk, Tune};
use amq_protocol::types::generation::gen_field_table;
use amq_protocol::types::parsing::parse_field_table;
use amq_protocol::types::{AMQPValue, FieldTable};

use super::Malformed;
use super::frame::MIN_FRAME_MAX;
use super::table::{Table, Value};

/// A user name and its password.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Login {
    pub user: String,
    pub password: Vec<u8>,
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login").field("user", &self.user).finish_non_exhaustive()
    }
}

impl Login {
    /// The name must be able to stand in a `user_id`, and neither part may shift the fields of a PLAIN response.
    pub fn new(user: &[u8], password: &[u8]) -> Result<Self, Malformed> {
        let user = str::from_utf8(user).map_err(|_| Malformed("the login name is not UTF-8"))?;
        if user.len() > super::MAX_SHORT_STRING {
            return Err(Malformed("the login name is longer than 255 bytes"));
        }
        if user.contains('\0') || password.contains(&0) {
            return Err(Malformed("the login holds a NUL"));
        }
        Ok(Self { user: user.to_owned(), password: password.to_vec() })
    }

    pub fn of(start_ok: &StartOk) -> Result<Self, Malformed> {
        let response = start_ok.response.as_bytes();
        let parts = match start_ok.mechanism.as_str() {
            "PLAIN" => {
                let mut parts = response.splitn(3, |&byte| byte == 0).skip(1);
                parts.next().zip(parts.next())
            }
            "AMQPLAIN" => {
                let part = |name: &[u8]| Table(response).get(name).and_then(Value::as_string);
                part(b"LOGIN").zip(part(b"PASSWORD"))
            }
            _ => return Err(Malformed("the login mechanism must be PLAIN or AMQPLAIN")),
        };
        let (user, password) = parts.ok_or(Malformed("the login lacks a name or a password"))?;
        Self::new(user, password)
    }

    pub fn start_ok(&self, client_properties: FieldTable) -> StartOk {
        let response = [b"\0", self.user.as_bytes(), b"\0", &self.password].concat();
        StartOk {
            client_properties,
            mechanism: "PLAIN".into(),
            response: response.into(),
            locale: "en_US".into(),
        }
    }
}

pub fn start(server_properties: FieldTable) -> Start {
    let (mechanisms, locales) = ("PLAIN AMQPLAIN".into(), "en_US".into());
    Start { version_major: 0, version_minor: 9, server_properties, mechanisms, locales }
}

/// keyway's own properties, as a client or as a server that has not yet met a broker.
pub fn own_properties() -> FieldTable {
    let mut properties = FieldTable::default();
    properties.insert("product".into(), AMQPValue::LongString("keyway".into()));
    properties.insert("version".into(), AMQPValue::LongString(env!("CARGO_PKG_VERSION").into()));
    for capability in [
        "authentication_failure_close",
        "basic.nack",
        "connection.blocked",
        "consumer_cancel_notify",
        "consumer_priorities",
        "direct_reply_to",
        "exchange_exchange_bindings",
        "per_consumer_qos",
        "publisher_confirms",
    ] {
        add_capability(&mut properties, capability);
    }
    properties
}

/// `None` for any other server.
pub fn rabbitmq_version(server_properties: &FieldTable) -> Option<[u32; 3]> {
    let text = |name| Some(server_properties.inner().get(name)?.as_long_string()?.to_string());
    let version = text("version").filter(|_| text("product").is_some_and(|it| it.contains("RabbitMQ")))?;
    let mut numbers = version.split(|c: char| !c.is_ascii_digit()).map_while(|it| it.parse().ok());
    Some([numbers.next()?, numbers.next()?, numbers.next().unwrap_or(0)])
}

/// The smallest `frame_max` that this server takes. RabbitMQ doubled it in 4.1.
pub fn least_frame_max(server_properties: &FieldTable) -> u32 {
    MIN_FRAME_MAX as u32 * if rabbitmq_version(server_properties) >= Some([4, 1, 0]) { 2 } else { 1 }
}

/// What RabbitMQ offers by default.
pub fn usual_offer() -> Tune {
    Tune { channel_max: 2047, frame_max: 128 << 10, heartbeat: 60 }
}

pub fn encoded(properties: &FieldTable) -> Result<Box<[u8]>, Malformed> {
    let written = gen_field_table(properties)(Vec::new().into());
    Ok(written.map_err(|_| Malformed("a property's name holds a NUL"))?.write.into())
}

pub fn decoded(properties: &[u8]) -> Result<FieldTable, Malformed> {
    parse_field_table(properties)
        .map(|(_, table)| table)
        .map_err(|_| Malformed("the client properties are no table"))
}

fn capabilities(properties: &FieldTable) -> Option<&FieldTable> {
    properties.inner().get("capabilities").and_then(AMQPValue::as_field_table)
}

pub fn has_capability(properties: &FieldTable, name: &str) -> bool {
    capabilities(properties).and_then(|table| table.inner().get(name)?.as_bool()) == Some(true)
}

pub fn add_capability(properties: &mut FieldTable, name: &str) {
    let mut capabilities = capabilities(properties).cloned().unwrap_or_default();
    capabilities.insert(name.into(), AMQPValue::Boolean(true));
    properties.insert("capabilities".into(), AMQPValue::FieldTable(capabilities));
}

/// What a connection's owner chooses once the broker has offered its limits.
#[derive(Clone, PartialEq)]
pub struct Tuning {
    pub channel_max: u16,
    pub frame_max: u32,
    pub vhost: String,
}

impl Tuning {
    pub fn as_offered(offer: &Tune, vhost: &str) -> Self {
        Self { channel_max: offer.channel_max, frame_max: offer.frame_max, vhost: vhost.into() }
    }
}
