//! Errors as `application/problem+json` (RFC 9457), each with a stable `code`.

use std::fmt::Display;

use hyper::StatusCode;
use hyper::header::{ALLOW, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};
use serde_json::json;

use super::server::{Response, respond};
use crate::auth::LoginError;
use crate::auth::Principal;
use crate::backend::Failure;
use crate::policy::{Reason, Refusal};
use crate::wire::method::Code;

/// For text that quotes a request. Replies wait outside the memory budget, so they must be small.
pub fn shortened(text: &str) -> String {
    const MOST_BYTES: usize = 1024;
    if text.len() <= MOST_BYTES {
        text.to_owned()
    } else {
        format!("{}...", &text[..text.floor_char_boundary(MOST_BYTES)])
    }
}

#[derive(Debug)]
pub struct Problem {
    pub status: StatusCode,
    pub code: &'static str,
    pub detail: String,
    retry_seconds: Option<u64>,
}

impl Problem {
    pub fn new(status: StatusCode, code: &'static str, detail: impl Display) -> Self {
        Self {
            status,
            code,
            detail: shortened(&detail.to_string()),
            retry_seconds: (status == StatusCode::SERVICE_UNAVAILABLE).then_some(1),
        }
    }

    pub fn bad_request(detail: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad_request", detail)
    }

    pub fn no_such_path() -> Self {
        Self::new(
            StatusCode::NOT_FOUND,
            "not_found",
            "publish with POST /v1/publish/{exchange}/{key}; /openapi.json describes the rest, and metrics and probes are on the admin port",
        )
    }

    pub fn only_post() -> Self {
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", "this path takes POST")
    }

    pub fn no_credentials() -> Self {
        Self::unauthorized("send a login as Basic authorization, or a tenant's secret as a Bearer token")
    }

    fn unauthorized(detail: impl Display) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "unauthorized", detail)
    }

    pub fn unavailable(detail: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", detail)
    }

    pub fn shutting_down() -> Self {
        Self::unavailable("keyway is shutting down; this message and any after it were not sent")
    }

    pub fn buffer_full() -> Self {
        Self::unavailable("keyway holds max_buffered_bytes of messages already")
    }

    pub fn too_long(limit: usize) -> Self {
        Self::of_reason(Reason::TooLarge, format!("the JSON for one message is longer than {limit} bytes"))
    }

    fn no_vhost(detail: impl Display) -> Self {
        Self::new(StatusCode::FORBIDDEN, "no_vhost", detail)
    }

    pub fn unknown(detail: impl Display) -> Self {
        Self::new(StatusCode::GATEWAY_TIMEOUT, "unknown", format!("the message may have arrived: {detail}"))
    }

    fn of_reason(reason: Reason, detail: impl Display) -> Self {
        let status = match reason {
            Reason::Forbidden => StatusCode::FORBIDDEN,
            Reason::NoExchange => StatusCode::NOT_FOUND,
            Reason::Contract => StatusCode::UNPROCESSABLE_ENTITY,
            Reason::RateLimited => StatusCode::TOO_MANY_REQUESTS,
            Reason::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Reason::BadKey | Reason::BadMessage | Reason::Unsupported => StatusCode::BAD_REQUEST,
        };
        Self::new(status, reason.name(), detail)
    }

    pub fn of_failure(failure: &Failure, principal: &Principal) -> Self {
        match failure {
            Failure::Nacked => Self::new(StatusCode::SERVICE_UNAVAILABLE, "rejected", failure),
            Failure::Unavailable(_) => Self::unavailable(failure),
            Failure::Unknown(_) => Self::unknown(failure),
            Failure::Login(_) if principal.borrows_logins() => {
                Self::unavailable(format!("the broker turned down keyway's own login: {failure}"))
            }
            Failure::Login(close) if close.is(Code::ACCESS_REFUSED) => Self::unauthorized(failure),
            Failure::Login(_) => Self::no_vhost(failure),
            Failure::Refused(close) if close.is(Code::ACCESS_REFUSED) => {
                Self::of_reason(Reason::Forbidden, failure)
            }
            Failure::Refused(close) if close.is(Code::NOT_FOUND) => {
                Self::of_reason(Reason::NoExchange, failure)
            }
            Failure::Refused(close) if close.text.contains("is larger than") => {
                Self::of_reason(Reason::TooLarge, failure)
            }
            Failure::Refused(_) => Self::of_reason(Reason::BadMessage, failure),
        }
    }

    pub fn is_failed_login(&self) -> bool {
        self.status == StatusCode::UNAUTHORIZED
    }

    pub fn line(&self) -> String {
        let Self { status, code, detail, .. } = self;
        format!(
            "{}\n",
            json!({"title": status.canonical_reason(), "status": status.as_u16(), "code": code, "detail": detail})
        )
    }

    pub fn into_response(self) -> Response {
        self.with_hints(respond(self.status, "application/problem+json", self.line()))
    }

    /// Adds the headers that tell a client what to do next.
    pub fn with_hints(&self, mut response: Response) -> Response {
        let status = response.status();
        let retry_seconds = self.retry_seconds.filter(|_| status == self.status);
        let hint = match status {
            StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, "Basic realm=\"keyway\"")),
            StatusCode::METHOD_NOT_ALLOWED => Some((ALLOW, "POST")),
            _ => None,
        };
        response.headers_mut().extend(hint.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response.headers_mut().extend(retry_seconds.map(|seconds| (RETRY_AFTER, seconds.into())));
        response
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        let retry_seconds =
            if let Refusal::RateLimited(wait) = refusal { Some(wait.as_secs() + 1) } else { None };
        Self { retry_seconds, ..Self::of_reason(refusal.reason(), refusal) }
    }
}

impl From<LoginError> for Problem {
    fn from(error: LoginError) -> Self {
        match error {
            LoginError::Vhost { .. } => Self::no_vhost(error),
            LoginError::Unknown | LoginError::OtherUser | LoginError::Name(_) => Self::unauthorized(error),
        }
    }
}
