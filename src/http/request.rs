//! The message that a request describes with its path, query and headers.

use std::borrow::Cow;

use hyper::HeaderMap;
use percent_encoding::percent_decode_str;

use super::Problem;
use crate::wire::content::{Properties, Property};
use crate::wire::method::Address;
use crate::wire::table::{self, Value};
use crate::wire::{MAX_SHORT_STRING, json};

const PERSISTENT: &[u8] = &[2];

pub struct Target<'a> {
    exchange: Cow<'a, [u8]>,
    key: Cow<'a, [u8]>,
}

impl<'a> Target<'a> {
    /// From `{exchange}/{key}`. The key is the rest of the path, slashes and all.
    pub fn parse(path: &'a str) -> Result<Self, Problem> {
        let (exchange, key) = path.split_once('/').unwrap_or((path, ""));
        let exchange = match Cow::from(percent_decode_str(exchange)) {
            name if name.is_empty() => {
                return Err(Problem::bad_request("name an exchange, or `amq.default`"));
            }
            name if *name == *b"amq.default" => Cow::default(),
            name => name,
        };
        Ok(Self { exchange, key: percent_decode_str(key).into() })
    }

    pub fn address(&self) -> Address<'_> {
        Address { exchange: &self.exchange, key: &self.key }
    }
}

#[derive(Default)]
pub struct Options {
    pub mandatory: Option<bool>,
    pub vhost: Option<String>,
}

impl Options {
    pub fn parse(query: Option<&str>) -> Result<Self, Problem> {
        let mut options = Self::default();
        for (name, value) in url::form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
            match &*name {
                "vhost" => options.vhost = Some(value.into()),
                "mandatory" => {
                    let flag = value
                        .parse()
                        .map_err(|_| Problem::bad_request("`mandatory` is `true` or `false`"))?;
                    options.mandatory = Some(flag);
                }
                _ => {
                    return Err(Problem::bad_request(format!(
                        "unknown parameter `{name}`; there are `mandatory` and `vhost`"
                    )));
                }
            }
        }
        Ok(options)
    }
}

/// The payload of the message's header frame.
pub fn content_header(headers: &HeaderMap, body_size: u64) -> Result<Vec<u8>, Problem> {
    let (mut properties, mut table, mut integers) = (Properties::default(), Vec::new(), Vec::new());
    properties.set(Property::DeliveryMode, PERSISTENT);
    for (name, value) in headers {
        let (name, value) = (name.as_str(), value.as_bytes());
        let invalid = |what: &dyn std::fmt::Display| Problem::bad_request(format!("header `{name}`: {what}"));
        let property = match name {
            "content-type" => Property::ContentType,
            "content-encoding" => Property::ContentEncoding,
            "traceparent" | "tracestate" => {
                table::put_entry(&mut table, name.as_bytes(), Value::string(value));
                continue;
            }
            _ => match name.strip_prefix("amqp-") {
                Some(property) => {
                    property_named(property).ok_or_else(|| invalid(&"there is no such property"))?
                }
                None => continue,
            },
        };
        match property.integer_width() {
            _ if property == Property::Headers => {
                let object = serde_json::from_slice(value)
                    .map_err(|error| invalid(&format!("not a JSON object: {error}")))?;
                json::put_entries(&mut table, &object).map_err(|error| invalid(&error))?;
            }
            Some(width) => {
                let range =
                    if property == Property::DeliveryMode { 1..=2 } else { 0..=u64::MAX >> (64 - 8 * width) };
                let number = str::from_utf8(value)
                    .ok()
                    .and_then(|text| text.parse().ok())
                    .filter(|n| range.contains(n));
                let wanted =
                    || invalid(&format!("must be a number from {} to {}", range.start(), range.end()));
                integers.push((property, u64::to_be_bytes(number.ok_or_else(wanted)?), width));
            }
            None if value.len() > MAX_SHORT_STRING => return Err(invalid(&"longer than 255 bytes")),
            None => properties.set(property, value),
        }
    }
    integers.iter().for_each(|(property, bytes, width)| properties.set(*property, &bytes[8 - width..]));
    if !table.is_empty() {
        properties.set(Property::Headers, &table);
    }
    let mut payload = Vec::with_capacity(128 + table.len());
    properties.put(&mut payload, body_size);
    Ok(payload)
}

fn property_named(name: &str) -> Option<Property> {
    let dashed = |byte| if byte == b'_' { b'-' } else { byte };
    Property::ALL.into_iter().find(|property| property.name().bytes().map(dashed).eq(name.bytes()))
}
