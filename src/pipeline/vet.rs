//! The checks that keep a shared link alive.

use crate::key::text;
use crate::policy::Refusal;
use crate::wire::content::{ContentHeader, Property};

/// Ten years, as in RabbitMQ.
const MAX_EXPIRATION_MILLIS: i64 = 315_360_000_000;

/// Refuses what the broker would close a channel or a connection over, since others share those on a link.
pub fn vet_for_link(header: &ContentHeader<'_>, exchange: &[u8]) -> Result<(), Refusal> {
    if let Some(expiration) = header.property(Property::Expiration) {
        let millis = str::from_utf8(expiration).ok().and_then(|text| text.parse::<i64>().ok());
        if !millis.is_some_and(|millis| (0..=MAX_EXPIRATION_MILLIS).contains(&millis)) {
            return Err(Refusal::Expiration(text(expiration)));
        }
    }
    if header.property(Property::ReplyTo) == Some(crate::key::REPLY_QUEUE) {
        return Err(Refusal::Unsupported(
            "direct reply-to works only over AMQP, and only on the home broker",
        ));
    }
    // On its way into a stream the broker converts a message, and drops the connection if these do not convert.
    let mut is_unconvertible = header.property(Property::Type) == Some(b"amqp-1.0");
    for (name, value) in header.headers.entries() {
        value.validate_as_entry().map_err(|error| Refusal::Invalid(error.to_string()))?;
        is_unconvertible |= name.starts_with(b"x-amqp-1.0-")
            || (name == b"x-stream-filter-value" && value.as_string().is_none());
    }
    if is_unconvertible {
        return Err(Refusal::Unsupported(
            "a wrapped AMQP 1.0 message, or an x-stream-filter-value that is not text, can only go to the home broker over AMQP",
        ));
    }
    // The broker strips line breaks from the names that it declares, and drops the connection over bad UTF-8.
    let can_exist = |name: &str| !name.contains(['\r', '\n']);
    if !str::from_utf8(exchange).is_ok_and(can_exist) {
        return Err(Refusal::NoExchange(text(exchange)));
    }
    Ok(())
}
