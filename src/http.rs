//! The HTTP publish API.

mod credentials;
mod problem;
mod publish;
mod request;
pub mod server;

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use hyper::body::Incoming;
use hyper::{Method, Request};

use crate::net::tls::Stream;
use crate::publish::Hub;
use credentials::Remembered;
use problem::Problem;
use server::Response;

pub use credentials::Credentials;

/// What the requests of one connection share.
struct Connection {
    hub: Arc<Hub>,
    peer: IpAddr,
    remembered: Mutex<Remembered>,
}

pub async fn serve(hub: Arc<Hub>, stream: Stream, peer: SocketAddr) {
    let connection = Connection { hub, peer: peer.ip(), remembered: Mutex::default() };
    let answer = |request| async { route(&connection, request).await.unwrap_or_else(Problem::into_response) };
    server::serve(stream, answer, connection.hub.closing()).await;
}

async fn route(connection: &Connection, request: Request<Incoming>) -> Result<Response, Problem> {
    let (head, body) = request.into_parts();
    let Some(path) = head.uri.path().strip_prefix("/v1/publish/") else {
        return Err(Problem::no_such_path());
    };
    if head.method != Method::POST {
        return Err(Problem::only_post());
    }
    publish::publish(connection, path, &head, body).await
}
