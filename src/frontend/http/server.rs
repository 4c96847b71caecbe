//! HTTP/1.1 and HTTP/2 on one socket, for the publish API and the admin listener alike.

mod account;
mod bodies;
mod frames;
mod intake;

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http_body_util::Full;
use hyper::body::{Body, Incoming};
use hyper::header::{CONNECTION, CONTENT_TYPE, HeaderValue};
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, StatusCode, Version};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;

use crate::backend::Budget;
use crate::net::{Lingering, Stream};
use account::Ticket;
use bodies::ReplyBody;
use intake::Intake;

pub use account::{Account, COVERED_BODY, STREAM_WINDOW};
pub use bodies::RequestBody;

/// For the head of a connection's first request.
const FIRST_HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection that begins no request for a whole such period is closed, once those under way are answered.
/// hyper's own timeout would set a timer for every request.
const IDLE_PERIOD: Duration = Duration::from_secs(75);
const LAST_WRITE_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_STREAMS: u32 = 256;
const STREAM_SEND_BYTES: usize = 16 << 10;

pub type Whole = Full<Bytes>;
pub type Response = hyper::Response<Whole>;

/// Once `closing` is ready, the requests under way are answered and the connection is closed.
pub async fn serve<F, B>(
    stream: Stream,
    budget: &Arc<Budget>,
    answer: impl Fn(Request<RequestBody>) -> F,
    closing: impl Future<Output = ()>,
) where
    F: Future<Output = hyper::Response<B>> + Send + 'static,
    B: Body<Data = Bytes, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + Unpin + 'static,
{
    let has_asked = AtomicBool::new(false);
    let (under_way, account) = (Arc::new(()), Account::new(budget));
    let service = service_fn(|mut request: Request<Incoming>| {
        has_asked.store(true, Relaxed);
        let is_http2 = request.version() == Version::HTTP_2;
        let ticket = (is_http2 || account.has_had_long_head()).then(|| open_ticket(&mut request, &account));
        let (request, _under_way) =
            (request.map(|body| RequestBody::new(body, ticket.clone())), under_way.clone());
        answer(request).map(move |mut reply| {
            // hyper would keep the buffer that the long head has grown.
            if ticket.is_some() && !is_http2 {
                reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(reply.map(|body| ReplyBody { body, ticket, _under_way }))
        })
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    // One buffer for a reply's head and body is cheaper than a vectored write, for bodies as small as ours.
    builder
        .http1()
        .header_read_timeout(None)
        .max_buf_size(MAX_HEAD_BYTES)
        .half_close(true)
        .writev(false)
        .auto_date_header(false);
    let mut http2 = builder.http2();
    http2.timer(TokioTimer::new()).keep_alive_interval(IDLE_PERIOD);
    // The connection's window is never the limit, or requests that wait for room would hold up the one that has it.
    http2
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(MAX_STREAMS * STREAM_WINDOW);
    http2.max_send_buf_size(STREAM_SEND_BYTES);
    http2.max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEAD_BYTES as u32);

    let intake = Intake::new(Lingering::new(stream), account.clone(), Arc::downgrade(&under_way));
    let mut connection = pin!(builder.serve_connection(TokioIo::new(intake), service));
    // Gives the time that is left for writing the last reply.
    let ending = async {
        let idleness = async {
            tokio::time::sleep(FIRST_HEAD_TIMEOUT).await;
            let grace = if has_asked.load(Relaxed) { LAST_WRITE_TIMEOUT } else { Duration::ZERO };
            while has_asked.swap(false, Relaxed) {
                tokio::time::sleep(IDLE_PERIOD).await;
            }
            grace
        };
        tokio::select! { biased; grace = idleness => grace, () = closing => LAST_WRITE_TIMEOUT }
    };
    // This polls `ending` only when it was woken itself, not each time that the connection is.
    let mut ending = FuturesUnordered::from_iter([ending]);
    let result = tokio::select! {
        biased;
        result = in_turns(connection.as_mut(), &account) => result,
        Some(grace) = ending.next() => {
            connection.as_mut().graceful_shutdown();
            // hyper would wait for ever for the rest of a request's head.
            let is_done = async {
                while Arc::strong_count(&under_way) > 1 {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                tokio::time::sleep(grace).await;
            };
            tokio::select! { biased; result = in_turns(connection, &account) => result, () = is_done => Ok(()) }
        }
    };
    if let Err(error) = result {
        tracing::debug!(cause = error.to_string(), "HTTP connection broken off");
    }
}

fn in_turns<F: Future>(mut connection: Pin<&mut F>, account: &Account) -> impl Future<Output = F::Output> {
    poll_fn(move |cx| {
        account.next_turn();
        connection.as_mut().poll(cx)
    })
}

fn open_ticket(request: &mut Request<Incoming>, account: &Arc<Account>) -> Arc<Ticket> {
    let fields = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len() + 128);
    let path = request.uri().path_and_query().map_or(0, |it| it.as_str().len());
    let ticket = account.open(path + fields.sum::<usize>());
    if ticket.is_refused {
        *request.headers_mut() = HeaderMap::new();
    }
    // Copies, since each part of the head keeps the whole buffer that it was read into.
    for value in request.headers_mut().values_mut() {
        *value = HeaderValue::from_bytes(value.as_bytes()).unwrap_or_else(|_| value.clone());
    }
    if let Some(Ok(uri)) = request.uri().path_and_query().map(|it| it.as_str().parse()) {
        *request.uri_mut() = uri;
    }
    ticket.into()
}

pub fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    respond_with(status, content_type, Full::new(body.into()))
}

pub fn respond_with<B>(status: StatusCode, content_type: &'static str, body: B) -> hyper::Response<B> {
    let mut response = hyper::Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
