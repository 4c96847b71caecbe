//! `GET /v1/tap`: decisions as JSON Lines, for as long as the caller stays.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::body::{Body, Frame};
use tokio::sync::mpsc;
use tokio::time::Interval;

use super::Query;
use crate::frontend::http::server::respond_with;
use crate::matcher::Trie;
use crate::metrics::tap::{Event, Filter};
use crate::state::AppState;

/// A blank line is written this often, to notice a caller that has gone.
const KEEPALIVE: Duration = Duration::from_secs(2);

pub struct Events {
    events: mpsc::Receiver<Event>,
    keepalive: Interval,
}

pub fn listen(app: &AppState, query: &Query) -> Result<hyper::Response<Events>, (StatusCode, &'static str)> {
    let outcome = query.get("outcome").map(|name| serde_json::from_value(name.as_str().into())).transpose();
    let filter = Filter {
        exchange: query.get("exchange").cloned(),
        key: query.get("key").map(|pattern| Trie::new([(pattern, 0)])),
        outcome: outcome
            .map_err(|_| (StatusCode::BAD_REQUEST, "`outcome` is routed, unroutable or refused"))?,
        only_reported: query
            .get("reported")
            .map_or(Ok(false), |text| text.parse())
            .map_err(|_| (StatusCode::BAD_REQUEST, "`reported` is true or false"))?,
    };
    let events =
        app.metrics.tap.listen(filter).ok_or((StatusCode::SERVICE_UNAVAILABLE, "too many taps are open"))?;
    Ok(respond_with(
        StatusCode::OK,
        "application/x-ndjson",
        Events { events, keepalive: tokio::time::interval(KEEPALIVE) },
    ))
}

impl Body for Events {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let mut events = Vec::new();
        let lines = match self.events.poll_recv_many(cx, &mut events, 256) {
            Poll::Ready(0) => return Poll::Ready(None),
            Poll::Ready(_) => {
                events.iter().filter_map(|event| Some(serde_json::to_string(event).ok()? + "\n")).collect()
            }
            Poll::Pending => std::task::ready!(self.keepalive.poll_tick(cx).map(|_| "\n".to_owned())),
        };
        Poll::Ready(Some(Ok(Frame::data(Bytes::from(lines)))))
    }
}
