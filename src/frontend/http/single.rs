//! `POST /v1/publish/{exchange}/{key}`: the body is the message, and request headers are its properties.

use std::borrow::Cow;

use hyper::http::request::Parts;
use hyper::{HeaderMap, StatusCode};
use percent_encoding::{percent_decode, percent_decode_str};

use super::authentication::Caller;
use super::body::{WholeBody, read_whole};
use super::draft::Draft;
use super::options::Options;
use super::send::{Outgoing, send};
use super::server::{RequestBody, Response, respond};
use super::{Connection, Problem};
use crate::wire::address::Address;
use crate::wire::content::Property;
use crate::wire::json::OwnedTable;

/// `target` is `{exchange}/{key}`. The key is the rest of the path, slashes and all.
pub async fn publish(
    connection: &Connection,
    target: &str,
    head: &Parts,
    body: RequestBody,
) -> Result<Response, Problem> {
    let Options { mandatory, vhost } = Options::parse(head.uri.query())?;
    let (mut caller, mut charge) = Caller::of(connection, head, &body, &vhost).await?;
    let (exchange, key) = target.split_once('/').unwrap_or((target, ""));
    if exchange.is_empty() {
        return Err(Problem::bad_request("name an exchange, or `amq.default`"));
    }
    let WholeBody { size, content, upload } = read_whole(body, &mut charge, &mut caller).await?;

    let outgoing = {
        let [exchange, key] = &[exchange, key].map(|part| match part.contains('%') {
            true => Cow::from(percent_decode_str(part)),
            false => part.as_bytes().into(),
        });
        Outgoing::new(Address { exchange, key }, &draft_of(&head.headers)?, content, size, mandatory)
    };
    let sent = send(&mut caller, outgoing, upload).await?;
    drop(caller);
    let published = sent.outcome(&connection.app.metrics).await?;
    let mut line = Vec::with_capacity(96);
    line.push(b'{');
    published.finish_line(&mut line);
    Ok(respond(StatusCode::OK, "application/json", line))
}

fn draft_of(headers: &HeaderMap) -> Result<Draft<'_>, Problem> {
    let mut draft = Draft::default();
    for (name, value) in headers {
        let (name, value) = (name.as_str(), value.as_bytes());
        let set = match (name, name.strip_prefix("amqp-")) {
            ("content-type", _) => draft.set_text(Property::ContentType, value.into()),
            ("content-encoding", _) => draft.set_text(Property::ContentEncoding, value.into()),
            ("traceparent" | "tracestate", _) => draft.add_header(name, value),
            // The CloudEvents HTTP binding percent-encodes its values.
            _ if name.starts_with("ce-") => draft.add_header(name, &Cow::from(percent_decode(value))),
            (_, Some("headers")) => serde_json::from_slice(value)
                .map(|OwnedTable(entries)| draft.headers.get_or_insert_default().0.extend(entries))
                .map_err(|error| format!("is not a JSON object of headers: {error}")),
            (_, Some(property)) => match property_named(property) {
                Some(property) => draft.set_text(property, value.into()),
                None => Err("names no such property".into()),
            },
            (_, None) => continue,
        };
        set.map_err(|problem| Problem::bad_request(format!("header `{name}` {problem}")))?;
    }
    Ok(draft)
}

fn property_named(name: &str) -> Option<Property> {
    let dashed = |byte| if byte == b'_' { b'-' } else { byte };
    Property::ALL.into_iter().find(|property| property.name().bytes().map(dashed).eq(name.bytes()))
}
