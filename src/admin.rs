//! The admin listener: probes, metrics and reloads.

use std::net::IpAddr;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{HeaderValue, WWW_AUTHENTICATE};
use hyper::{Method, Request, StatusCode};
use tokio::sync::{mpsc, oneshot};

use crate::http::Credentials;
use crate::http::server::{self, Response, respond};
use crate::net::tls::Stream;
use crate::publish::Hub;

/// Asks for a reload. The error says why the old rules still stand.
pub type ReloadRequest = oneshot::Sender<Result<(), String>>;

pub struct Admin {
    pub hub: Arc<Hub>,
    pub reloads: mpsc::Sender<ReloadRequest>,
    pub is_on_loopback: bool,
}

impl Admin {
    pub async fn serve(self: Arc<Self>, stream: Stream, peer: IpAddr) {
        server::serve(stream, move |request| self.clone().answer(request, peer), std::future::pending())
            .await;
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>, peer: IpAddr) -> Response {
        let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
        match request.uri().path() {
            "/healthz" if is_read => text(StatusCode::OK, "ok"),
            "/readyz" if is_read => report(self.hub.readiness(), "ready", StatusCode::SERVICE_UNAVAILABLE),
            "/metrics" if is_read => match self.hub.insight.render() {
                Ok(metrics) => respond(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", metrics),
                Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
            },
            "/healthz" | "/readyz" | "/metrics" => {
                text(StatusCode::METHOD_NOT_ALLOWED, "this path takes GET")
            }
            "/-/reload" if request.method() != Method::POST => {
                text(StatusCode::METHOD_NOT_ALLOWED, "this path takes POST")
            }
            "/-/reload" => match self.denial(&request) {
                Some(denial) => {
                    self.hub.throttle.after_failure(peer).await;
                    denial
                }
                None => report(self.reload().await, "reloaded", StatusCode::UNPROCESSABLE_ENTITY),
            },
            _ => text(StatusCode::NOT_FOUND, "there are /metrics, /healthz, /readyz and /-/reload"),
        }
    }

    fn denial(&self, request: &Request<Incoming>) -> Option<Response> {
        let rules = self.hub.rules();
        let Some(token) = rules.listen.admin_token else {
            // Tenants share the loopback interface, so it protects nothing from a restricted one.
            let is_open = self.is_on_loopback && !rules.has_restricted_tenant();
            return (!is_open)
                .then(|| text(StatusCode::FORBIDDEN, "set `admin_token` under [listen] to use this path"));
        };
        if Credentials::of(request.headers()).is_some_and(|credentials| token.accepts(credentials.secret())) {
            return None;
        }
        let mut denial = text(StatusCode::UNAUTHORIZED, "send the admin token as a Bearer token");
        denial.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        Some(denial)
    }

    async fn reload(&self) -> Result<(), String> {
        let (request, result) = oneshot::channel();
        drop(self.reloads.send(request).await);
        result
            .await
            .unwrap_or_else(|_| Err("keyway was started with --upstream, so there is no file to read".into()))
    }
}

fn report(result: Result<(), String>, success: &str, failure: StatusCode) -> Response {
    result.map_or_else(|cause| text(failure, &cause), |()| text(StatusCode::OK, success))
}

fn text(status: StatusCode, line: &str) -> Response {
    respond(status, "text/plain; charset=utf-8", format!("{line}\n"))
}
