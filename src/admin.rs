//! The admin listener: probes, metrics, reloads, the status page and the data behind it.

mod status;
mod suggest;
mod tap;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use http_body_util::Either;
use hyper::header::{ALLOW, CONTENT_SECURITY_POLICY, HeaderValue, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use hyper::{Method, Request, StatusCode};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

use crate::config::schema::Secret;
use crate::frontend::http::Credentials;
use crate::frontend::http::server::{self, RequestBody, Response, respond};
use crate::net::Stream;
use crate::state::AppState;

const TEXT: &str = "text/plain; charset=utf-8";
/// The page needs nothing from elsewhere, and no script runs but its own file.
const PAGE_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'";
const HOW_TO_SET_A_TOKEN: &str = "start `keyway run` with KEYWAY_ADMIN_TOKEN or --admin-token, or set `admin_token` under [listen] in the rules";

/// Asks for a reload. The error says why the old rules still stand.
pub type ReloadRequest = oneshot::Sender<Result<(), String>>;

type Query = HashMap<String, String>;

pub struct Admin {
    pub app: Arc<AppState>,
    pub reloads: mpsc::Sender<ReloadRequest>,
    /// The token from the command line. It overrides `admin_token` in the rules, also after a reload.
    pub token: Option<Secret>,
    pub is_on_loopback: bool,
    pub runtimes: [Handle; 2],
}

impl Admin {
    pub async fn serve(self: Arc<Self>, stream: Stream, peer: IpAddr) {
        server::serve(
            stream,
            &self.app.budget,
            |request| self.clone().answer(request, peer),
            std::future::pending(),
        )
        .await;
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<RequestBody>,
        peer: IpAddr,
    ) -> hyper::Response<Either<server::Whole, tap::Events>> {
        let path = request.uri().path();
        let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
        let query: Query = url::form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes())
            .into_owned()
            .collect();
        let denial = if matches!(path, "/healthz" | "/readyz" | "/metrics") {
            None
        } else {
            self.denial(&request, peer).await
        };
        let response = match (path, denial) {
            (_, Some(denial)) => denial,
            ("/-/reload", _) if request.method() == Method::POST => {
                report(self.reload().await, "reloaded", StatusCode::UNPROCESSABLE_ENTITY)
            }
            ("/-/reload", _) => wrong_method("POST"),
            _ if !is_read => wrong_method("GET, HEAD"),
            ("/v1/tap", _) => match tap::listen(&self.app, &query) {
                Ok(events) => return guarded(events).map(Either::Right),
                Err((status, cause)) => text(status, cause),
            },
            _ => self.read(path, &query),
        };
        guarded(response).map(Either::Left)
    }

    fn read(&self, path: &str, query: &Query) -> Response {
        let app = &*self.app;
        let ok = |content_type, body: &'static str| respond(StatusCode::OK, content_type, body);
        match path {
            "/healthz" => text(StatusCode::OK, "ok"),
            "/readyz" => report(app.readiness(), "ready", StatusCode::SERVICE_UNAVAILABLE),
            "/metrics" => match app.metrics.render(app.budget.used(), self.tasks()) {
                Ok(metrics) => respond(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", metrics),
                Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
            },
            "/" => ok("text/html; charset=utf-8", include_str!("admin/page/index.html")),
            "/page.css" => ok("text/css; charset=utf-8", include_str!("admin/page/page.css")),
            "/page.js" => ok("text/javascript; charset=utf-8", include_str!("admin/page/page.js")),
            "/v1/suggest" => respond(StatusCode::OK, TEXT, suggest::rules(app)),
            _ => match status::answer(app, path, query) {
                Some(Ok(json)) => respond(StatusCode::OK, "application/json", format!("{json}\n")),
                Some(Err(cause)) => text(StatusCode::BAD_REQUEST, &cause),
                None => text(StatusCode::NOT_FOUND, "no such path; the status page is at /"),
            },
        }
    }

    fn tasks(&self) -> usize {
        self.runtimes.iter().map(|runtime| runtime.metrics().num_alive_tasks()).sum()
    }

    async fn denial(&self, request: &Request<RequestBody>, peer: IpAddr) -> Option<Response> {
        let rules = self.app.snapshot();
        let Some(token) = self.token.or(rules.listen.admin_token) else {
            // Tenants connect over loopback too, so listening there does not keep a restricted one out.
            let cause = match (self.is_on_loopback, rules.has_restricted_tenant()) {
                (true, false) => return None,
                (true, true) => "a tenant is restricted",
                (false, _) => "the admin listener is not on loopback",
            };
            let advice = format!("this path needs an admin token, because {cause}; {HOW_TO_SET_A_TOKEN}");
            return Some(text(StatusCode::FORBIDDEN, &advice));
        };
        match Credentials::of(request.headers()) {
            Some(credentials) if token.accepts(credentials.secret()) => return None,
            Some(_) => self.app.throttle.after_failure(peer).await,
            None => {}
        }
        let mut denial = text(
            StatusCode::UNAUTHORIZED,
            "send the admin token, as a Bearer token or as the password of any user",
        );
        denial
            .headers_mut()
            .insert(WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"keyway admin token\""));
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

/// Replies hold keys that tenants chose, which a browser must never run.
fn guarded<B>(mut response: hyper::Response<B>) -> hyper::Response<B> {
    let headers = [(CONTENT_SECURITY_POLICY, PAGE_POLICY), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

fn wrong_method(allowed: &'static str) -> Response {
    let mut response = text(StatusCode::METHOD_NOT_ALLOWED, &format!("this path takes {allowed}"));
    response.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
    response
}

fn report(result: Result<(), String>, success: &str, failure: StatusCode) -> Response {
    result.map_or_else(|cause| text(failure, &cause), |()| text(StatusCode::OK, success))
}

fn text(status: StatusCode, line: &str) -> Response {
    respond(status, TEXT, format!("{line}\n"))
}
