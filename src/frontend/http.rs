//! The HTTP publish API.
//!
//! [`single`], [`batch`] and [`management`] each read their own kind of request, and all end in [`send`].

mod authentication;
pub mod batch;
mod body;
mod credentials;
mod draft;
pub mod long_json;
mod management;
mod options;
mod problem;
mod send;
pub mod server;
mod single;
mod upload;
mod window_charge;

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Once};

use http_body_util::Either;
use hyper::{Method, Request, StatusCode};
use parking_lot::Mutex;
use tracing::{Instrument, Span};

use crate::metrics::Protocol;
use crate::net::Stream;
use crate::state::AppState;
use authentication::Remembered;
use problem::Problem;
use server::{RequestBody, respond};

pub use credentials::Credentials;

const OPENAPI: &str = include_str!("http/openapi.json");

type Response = hyper::Response<Either<server::Whole, batch::ResultLines>>;

/// What the requests of one connection share.
struct Connection {
    app: Arc<AppState>,
    peer: IpAddr,
    remembered: Mutex<Remembered>,
    span: Span,
    /// A span cannot change a field, so it has the first tenant only.
    names_span: Once,
}

pub async fn serve(app: Arc<AppState>, stream: Stream, peer: SocketAddr) {
    let (span, remembered) = (super::connection_span(Protocol::Http, peer), Mutex::default());
    let connection =
        Arc::new(Connection { app: app.clone(), peer: peer.ip(), remembered, span, names_span: Once::new() });
    let closing = async {
        loop {
            let changed = app.changed();
            if app.is_closing() {
                return;
            }
            changed.await;
            // An idle connection must not keep the old rules in memory.
            connection.remembered.lock().last = None;
        }
    };
    let span = &connection.span;
    tracing::debug!(parent: span, to = "Open", "client connection");
    // Over HTTP/2 each request is a task of its own.
    let answer = |request| route(connection.clone(), request).instrument(span.clone());
    server::serve(stream, &app.budget, answer, closing).instrument(span.clone()).await;
    tracing::debug!(parent: span, to = "Closed", "client connection");
}

async fn route(connection: Arc<Connection>, request: Request<RequestBody>) -> Response {
    let (head, body) = request.into_parts();
    let (path, is_post) = (head.uri.path(), head.method == Method::POST);
    let result = if let Some(target) = path.strip_prefix("/v1/publish/").filter(|_| is_post) {
        single::publish(&connection, target, &head, body).await
    } else if path == "/v1/batch" && is_post {
        match Box::pin(batch::publish(connection, head, body)).await {
            Ok(response) => return response.map(Either::Right),
            Err(problem) => Err(problem),
        }
    } else if let Some(target) = management::target(path).filter(|_| is_post) {
        Ok(Box::pin(management::publish(&connection, target, &head, body)).await)
    } else if path == "/openapi.json" && matches!(head.method, Method::GET | Method::HEAD) {
        Ok(respond(StatusCode::OK, "application/json", OPENAPI))
    } else if path.starts_with("/v1/publish/") || path == "/v1/batch" || management::target(path).is_some() {
        Err(Problem::only_post())
    } else {
        Err(Problem::no_such_path())
    };
    result.unwrap_or_else(Problem::into_response).map(Either::Left)
}
