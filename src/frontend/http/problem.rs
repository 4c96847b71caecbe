//! Errors as `application/problem+json` (RFC 9457), each with a stable `code`.

use std::fmt::Display;

use hyper::StatusCode;
use hyper::header::{ALLOW, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};
use serde_json::json;

use super::server::{Response, respond};
use crate::auth::LoginError;
use crate::backend::{BrokerError, CloseKind, Failure};
use crate::policy::{Reason, Refusal};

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
    pub kind: Kind,
    pub detail: String,
    /// If `detail` is a broker's own text: the code and the kind of its close.
    pub from_broker: Option<(u16, CloseKind)>,
    retry_seconds: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    BadRequest,
    NoSuchPath,
    OnlyPost,
    TooSlow,
    Unauthorized,
    NoVhost,
    Refused(Reason),
    Unroutable,
    Nacked,
    Unavailable,
    Unknown,
}

impl Kind {
    pub fn status_and_code(self) -> (StatusCode, &'static str) {
        match self {
            Self::BadRequest => (StatusCode::BAD_REQUEST, "bad_request"),
            Self::NoSuchPath => (StatusCode::NOT_FOUND, "not_found"),
            Self::OnlyPost => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"),
            Self::TooSlow => (StatusCode::REQUEST_TIMEOUT, "timeout"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized"),
            Self::NoVhost => (StatusCode::FORBIDDEN, "no_vhost"),
            Self::Refused(reason) => (status_for(reason), reason.name()),
            Self::Unroutable => (StatusCode::UNPROCESSABLE_ENTITY, "unroutable"),
            Self::Nacked => (StatusCode::SERVICE_UNAVAILABLE, "rejected"),
            Self::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            Self::Unknown => (StatusCode::GATEWAY_TIMEOUT, "unknown"),
        }
    }
}

fn status_for(reason: Reason) -> StatusCode {
    match reason {
        Reason::Forbidden => StatusCode::FORBIDDEN,
        Reason::NoExchange => StatusCode::NOT_FOUND,
        Reason::Contract => StatusCode::UNPROCESSABLE_ENTITY,
        Reason::RateLimited => StatusCode::TOO_MANY_REQUESTS,
        Reason::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Reason::BadKey | Reason::BadMessage | Reason::Unsupported => StatusCode::BAD_REQUEST,
    }
}

impl Problem {
    pub fn new(kind: Kind, detail: impl Display) -> Self {
        let retry_seconds = matches!(kind, Kind::Nacked | Kind::Unavailable).then_some(1);
        Self { kind, detail: shortened(&detail.to_string()), from_broker: None, retry_seconds }
    }

    pub fn bad_request(detail: impl Display) -> Self {
        Self::new(Kind::BadRequest, detail)
    }

    pub fn no_such_path() -> Self {
        Self::new(
            Kind::NoSuchPath,
            "publish with POST /v1/publish/{exchange}/{key}; /openapi.json describes the rest, and metrics and probes are on the admin port",
        )
    }

    pub fn only_post() -> Self {
        Self::new(Kind::OnlyPost, "this path takes POST")
    }

    pub fn no_credentials() -> Self {
        Self::new(
            Kind::Unauthorized,
            "send a login as Basic authorization, or a tenant's secret as a Bearer token",
        )
    }

    pub fn unavailable(detail: impl Display) -> Self {
        Self::new(Kind::Unavailable, detail)
    }

    pub fn shutting_down() -> Self {
        Self::unavailable(format!("{}; this message and any after it were not sent", Failure::SHUTTING_DOWN))
    }

    pub fn buffer_full() -> Self {
        Self::unavailable("this tenant's share of max_buffered_bytes is in use, and no room came in time")
    }

    pub fn too_many_streams() -> Self {
        Self::unavailable("the open requests exceed their share of max_buffered_bytes")
    }

    pub fn too_long(limit: usize) -> Self {
        Self::new(
            Kind::Refused(Reason::TooLarge),
            format!("the JSON for one message is longer than {limit} bytes"),
        )
    }

    pub fn unknown(detail: impl Display) -> Self {
        Self::new(Kind::Unknown, format!("the message may have arrived: {detail}"))
    }

    pub fn of_failure(failure: &Failure, borrows_logins: bool) -> Self {
        let from_broker = |kind, error: &BrokerError| Self {
            from_broker: Some((error.code, error.kind)),
            ..Self::new(kind, error)
        };
        match failure {
            Failure::Nacked => Self::new(Kind::Nacked, failure),
            Failure::Unavailable(_) => Self::unavailable(failure),
            Failure::Unknown(_) => Self::unknown(failure),
            Failure::Unsendable(refusal) => refusal.clone().into(),
            Failure::Login(_) if borrows_logins => {
                Self::unavailable(format!("the broker turned down keyway's own login: {failure}"))
            }
            Failure::Login(error) if error.kind == CloseKind::AccessRefused => {
                from_broker(Kind::Unauthorized, error)
            }
            Failure::Login(error) => from_broker(Kind::NoVhost, error),
            Failure::Refused(error) => {
                let reason = match error.kind {
                    CloseKind::AccessRefused | CloseKind::ExchangeRefused => Reason::Forbidden,
                    CloseKind::NotFound => Reason::NoExchange,
                    CloseKind::MessageTooLarge => Reason::TooLarge,
                    _ => Reason::BadMessage,
                };
                from_broker(Kind::Refused(reason), error)
            }
        }
    }

    pub fn is_failed_login(&self) -> bool {
        self.kind == Kind::Unauthorized
    }

    fn status(&self) -> StatusCode {
        self.kind.status_and_code().0
    }

    pub fn line(&self) -> String {
        let ((status, code), detail) = (self.kind.status_and_code(), &self.detail);
        format!(
            "{}\n",
            json!({"title": status.canonical_reason(), "status": status.as_u16(), "code": code, "detail": detail})
        )
    }

    pub fn into_response(self) -> Response {
        self.with_hints(respond(self.status(), "application/problem+json", self.line()))
    }

    /// Adds the headers that tell a client what to do next.
    pub fn with_hints(&self, mut response: Response) -> Response {
        let status = response.status();
        let retry_seconds = self.retry_seconds.filter(|_| status == self.status());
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
        Self { retry_seconds, ..Self::new(Kind::Refused(refusal.reason()), refusal) }
    }
}

impl From<LoginError> for Problem {
    fn from(error: LoginError) -> Self {
        match error {
            LoginError::Vhost { .. } => Self::new(Kind::NoVhost, error),
            LoginError::Unknown | LoginError::OtherUser | LoginError::Name(_) => {
                Self::new(Kind::Unauthorized, error)
            }
        }
    }
}
