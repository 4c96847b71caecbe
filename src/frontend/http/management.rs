//! `POST /api/exchanges/{vhost}/{name}/publish`, with the requests and replies of RabbitMQ's management API.

mod request;

use std::borrow::Cow;

use hyper::StatusCode;
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};

use super::authentication::Caller;
use super::body::{self, WholeBody};
use super::draft::Draft;
use super::long_json::{JsonBuffer, Limits};
use super::problem::{Kind, shortened};
use super::send::{Outgoing, send};
use super::server::{RequestBody, Response, respond};
use super::{Connection, Problem};
use crate::backend::CloseKind;
use crate::policy::Reason;
use crate::wire::address::Address;
use request::Request;

/// The vhost and the exchange, still percent-encoded. RabbitMQ also takes a closing slash, `.` and `..`.
pub fn target(path: &str) -> Option<(&str, &str)> {
    let is = |segment, word: &str| percent_decode_str(segment).eq(word.bytes());
    let mut segments = Vec::new();
    for segment in path.strip_prefix('/')?.split_terminator('/').filter(|segment| !is(segment, ".")) {
        if is(segment, "..") {
            segments.pop();
        } else {
            segments.push(segment);
        }
    }
    let [api, exchanges, vhost, name, publish] = segments[..] else { return None };
    (is(api, "api") && is(exchanges, "exchanges") && is(publish, "publish")).then_some((vhost, name))
}

enum Rejection {
    /// The `reason` of a 400.
    BadRequest(Value),
    Problem(Problem),
}

impl From<Problem> for Rejection {
    fn from(problem: Problem) -> Self {
        Self::Problem(problem)
    }
}

fn bad(reason: impl Into<Value>) -> Rejection {
    Rejection::BadRequest(reason.into())
}

pub async fn publish(
    connection: &Connection,
    target: (&str, &str),
    head: &Parts,
    body: RequestBody,
) -> Response {
    let reply = |status, body: Value| respond(status, "application/json", body.to_string());
    let error = |status, error: &str, reason: Value| reply(status, json!({"error": error, "reason": reason}));
    match try_publish(connection, target, head, body).await {
        Ok(routed) => reply(StatusCode::OK, json!({ "routed": routed })),
        Err(Rejection::BadRequest(reason)) => error(StatusCode::BAD_REQUEST, "bad_request", reason),
        Err(Rejection::Problem(problem)) => {
            let (status, name, reason) = translate(&problem);
            problem.with_hints(error(status, name, reason.into()))
        }
    }
}

/// What the management API has no reply for keeps the status and the code of `/v1/publish`.
fn translate(problem: &Problem) -> (StatusCode, &'static str, String) {
    let Problem { kind, detail, from_broker, .. } = problem;
    let (status, code) = kind.status_and_code();
    let bad_request = |reason| (StatusCode::BAD_REQUEST, "bad_request", reason);
    let channel_error = |code| match from_broker {
        Some((number, _)) => bad_request(format!("{number} {detail}")),
        None => bad_request(format!("{code} - {detail}")),
    };
    match kind {
        Kind::Unauthorized => (status, "not_authorized", "Not_Authorized".into()),
        Kind::NoVhost if matches!(from_broker, Some((_, CloseKind::NoSuchVhost))) => {
            (StatusCode::NOT_FOUND, "not_found", "vhost_not_found".into())
        }
        Kind::NoVhost => {
            (StatusCode::UNAUTHORIZED, "not_authorised", "User not authorised to access virtual host".into())
        }
        Kind::Nacked => bad_request("rejected Unable to publish message. Check queue limits.".into()),
        Kind::Refused(Reason::NoExchange) => (status, "not_found", "exchange_not_found".into()),
        Kind::Refused(Reason::Forbidden) => channel_error("403 ACCESS_REFUSED"),
        Kind::Refused(reason) if *reason != Reason::RateLimited => channel_error("406 PRECONDITION_FAILED"),
        _ => (status, code, detail.clone()),
    }
}

async fn try_publish(
    connection: &Connection,
    (vhost, exchange): (&str, &str),
    head: &Parts,
    body: RequestBody,
) -> Result<bool, Rejection> {
    let vhost = Some(percent_decode_str(vhost).decode_utf8_lossy().into_owned());
    let (mut caller, mut charge) = Caller::of(connection, head, &body, &vhost).await?;
    let WholeBody { size, content, upload } =
        body::read_whole::<JsonBuffer>(body, &mut charge, &mut caller).await?;
    let limits = Limits::of(caller.principal.snapshot.limits.max_http_body());
    if size > limits.text as u64 {
        return Err(Problem::too_long(limits.text).into());
    }

    let parse = async move {
        let mut request = Request::parse(content.finish(limits)?)?;
        let key = request.routing_key.take();
        let key = key.as_str().ok_or_else(|| bad("routing_key_not_string"))?;
        let body = request.take_body()?;
        let draft =
            Draft::deserialize(&request.properties).map_err(|error| bad(shortened(&error.to_string())))?;
        let (exchange, size) = (&Cow::from(percent_decode_str(exchange)), body.len() as u64);
        Ok::<_, Rejection>(Outgoing::new(
            Address { exchange, key: key.as_bytes() },
            &draft,
            body,
            size,
            Some(false),
        ))
    };
    let outgoing = connection.app.backends.metered(&caller.principal.caller.name).run(parse).await?;
    caller.renew().await?;
    let sent = send(&mut caller, outgoing, upload).await?;
    drop(caller);
    Ok(sent.outcome(&connection.app.metrics).await?.is_routed)
}
