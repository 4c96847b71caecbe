//! The rules and the messages of the benchmark. Both come from a fixed seed.

use std::fmt::Write;
use std::net::SocketAddr;

use keyway::wire::content::{Properties, Property};
use keyway::wire::table::{self, Value};

const DOMAINS: usize = 20;
const ENTITIES: usize = 50;
const ACTIONS: usize = 10;
const REGIONS: [&str; 4] = ["eu", "us", "apac", "latam"];

/// A word of six letters. Digits would be folded in shapes, and make the metrics' work easier.
fn word(kind: u64, index: usize) -> String {
    let mut random = fastrand::Rng::with_seed(kind << 32 | index as u64);
    (0..6).map(|_| random.lowercase()).collect()
}

/// The domain, entity and action of one of the 10,000 kinds of event.
fn event(number: usize) -> [String; 3] {
    [word(1, number % DOMAINS), word(2, number / DOMAINS % ENTITIES), word(3, number / DOMAINS / ENTITIES)]
}

/// A restricted tenant, normalizing, and one wildcard binding for each kind of event, in four forms.
pub fn rules(sink: SocketAddr, upstream: &str) -> String {
    let mut rules = format!(
        r##"
        upstreams.home.urls = ["amqp://keyway:keyway@{sink}/%2F"]
        upstreams.far.urls = ["amqp://keyway:keyway@{sink}/far"]

        [tenants.acme]
        secret = "secret"
        home = "home"
        publish = [{{ exchange = "events", keys = ["*.{{tenant}}.#"], except = ["#.internal"] }}]

        [exchanges.events]
        type = "topic"
        normalize = ["trim", "lowercase", "nfc", "slashes-to-dots", "drop-empty-words"]
        bindings = [
        "##
    );
    for number in 0..DOMAINS * ENTITIES * ACTIONS {
        let [domain, entity, action] = event(number);
        let key = match number / 7 % 4 {
            0 => format!("{domain}.*.{entity}.{action}.*"),
            1 => format!("{domain}.*.{entity}.{action}.#"),
            2 => format!("{domain}.#.{entity}.{action}.*"),
            _ => format!("{domain}.acme.{entity}.#.{action}.#"),
        };
        writeln!(rules, "{{ key = '{key}', to = {{ upstream = '{upstream}', exchange = '{domain}' }} }},")
            .unwrap();
    }
    rules + "]\n"
}

/// A content type and two headers.
pub fn header(body_bytes: usize) -> Vec<u8> {
    let (mut properties, mut headers, mut payload) = (Properties::default(), Vec::new(), Vec::new());
    table::put_entry(&mut headers, b"source", Value::string(b"checkout"));
    table::put_entry(&mut headers, b"attempt", Value { letter: b'I', bytes: &[0, 0, 0, 1] });
    properties.set(Property::ContentType, b"application/json");
    properties.set(Property::Headers, &headers);
    properties.put(&mut payload, body_bytes as u64);
    payload
}

/// Either way, one key in ten needs normalizing.
#[derive(Clone, Copy)]
pub enum Keys {
    Recurring(usize),
    /// Each ends in a number that is used once.
    Unique,
}

pub struct KeySource {
    stems: Vec<String>,
    /// The order in which the stems are used, long enough to defeat branch prediction.
    order: Vec<u16>,
    serial: Option<u64>,
    key: String,
}

impl Keys {
    pub fn source(self) -> KeySource {
        let mut random = fastrand::Rng::with_seed(1);
        let mut events: Vec<_> = (0..DOMAINS * ENTITIES * ACTIONS).collect();
        random.shuffle(&mut events);
        let stem = |(index, &number): (usize, &usize)| {
            let [domain, entity, action] = event(number);
            let region = if let Self::Recurring(_) = self { REGIONS[number % REGIONS.len()] } else { "" };
            let stem = format!("{domain}.acme.{entity}.{action}.{region}");
            if index % 10 == 0 { stem.to_uppercase().replace('.', "/") } else { stem }
        };
        let count = if let Self::Recurring(count) = self { count } else { events.len() };
        KeySource {
            stems: events.iter().take(count).enumerate().map(stem).collect(),
            order: (0..1 << 16).map(|_| random.u16(..count as u16)).collect(),
            serial: matches!(self, Self::Unique).then(|| fastrand::u64(2..100_000) * 10_000_000),
            key: String::new(),
        }
    }
}

impl KeySource {
    pub fn key(&mut self, number: u64) -> &[u8] {
        let stem = &self.stems[usize::from(self.order[number as usize % self.order.len()])];
        let Some(serial) = self.serial else { return stem.as_bytes() };
        self.key.clear();
        write!(self.key, "{stem}{}", serial + number).unwrap();
        self.key.as_bytes()
    }
}
