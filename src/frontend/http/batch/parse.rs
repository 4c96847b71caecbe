//! From one line of a batch to a message.

use serde::Deserialize;

use crate::frontend::http::Problem;
use crate::frontend::http::draft::Draft;
use crate::wire::json::{Text, decode_base64};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with exchange, routing_key and payload")]
struct Line<'a> {
    #[serde(borrow)]
    exchange: Text<'a>,
    routing_key: Text<'a>,
    payload: Text<'a>,
    payload_encoding: Option<Encoding>,
    properties: Option<Draft<'a>>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    String,
    Base64,
}

/// The message that a line describes.
pub struct Parsed<'a> {
    pub exchange: Text<'a>,
    pub key: Text<'a>,
    pub draft: Draft<'a>,
    pub body: Vec<u8>,
}

/// `long_payload` is one that has been taken out of the line.
#[inline]
pub fn parse_line(line: &[u8], long_payload: Option<String>) -> Result<Parsed<'_>, Problem> {
    // serde's error would quote all of it.
    if line.starts_with(b"\"") {
        return Err(Problem::bad_request("the line is a string, not an object"));
    }
    let line = str::from_utf8(line).map_err(|_| Problem::bad_request("the line is not UTF-8"))?;
    let line: Line<'_> = serde_json::from_str(line)
        .map_err(|error| Problem::bad_request(error.to_string().replace(" line 1 ", " ")))?;
    let draft = line.properties.unwrap_or_default();
    if let Some(name) = &draft.unknown {
        return Err(Problem::bad_request(format!("there is no property `{name}`")));
    }
    let payload = long_payload.map_or(line.payload, |payload| Text(payload.into())).into_bytes();
    let body = match line.payload_encoding {
        Some(Encoding::Base64) => decode_base64(payload)
            .map_err(|error| Problem::bad_request(format!("the payload is not base64: {error}")))?,
        Some(Encoding::String) | None => payload.into_owned(),
    };
    Ok(Parsed { exchange: line.exchange, key: line.routing_key, draft, body })
}
