//! `POST /v1/batch`: JSON Lines in, one result line out for each, in order.

pub mod lines;
pub mod parse;
mod results;

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::http::request::Parts;
use tokio::time::timeout;

use super::options::Options;
use super::send::{Outgoing, Sent};
use super::server::respond_with;
use super::{Connection, Problem, body};
use crate::auth::Principal;
use crate::backend::Permit;
use crate::wire::json::line_content;
use lines::{Lines, TooLong};
use parse::{Parsed, parse_line};
use results::Results;

pub use results::ResultLines;

/// How many lines may await their brokers.
const WINDOW: usize = 1024;

pub(super) async fn publish(
    connection: Arc<Connection>,
    head: Parts,
    mut body: Incoming,
) -> Result<hyper::Response<ResultLines>, Problem> {
    let options = Options::parse(head.uri.query())?;
    let principal = connection.authenticate(&head.headers, &options.vhost).await?;
    // Asking for the body is what sends `100 Continue`, and that must come before the response.
    let first = timeout(body::TIMEOUT, body::next_piece(&mut body, &connection.app))
        .await
        .map_err(|_| body::too_slow())??;
    let (results, lines) = results::channel();
    let pending = PendingLines {
        connection: connection.clone(),
        principal: principal.clone(),
        lines: VecDeque::new(),
        results,
    };
    tokio::spawn(
        BatchReader { connection, head, options, principal, pending, lines: Lines::default(), held: None }
            .run(first, body),
    );
    Ok(respond_with(StatusCode::OK, "application/x-ndjson", lines))
}

struct BatchReader {
    connection: Arc<Connection>,
    head: Parts,
    options: Options,
    principal: Arc<Principal>,
    pending: PendingLines,
    lines: Lines,
    /// For the part of a line that `lines` holds.
    held: Option<Permit>,
}

/// The lines whose results have not been passed on, oldest first.
struct PendingLines {
    connection: Arc<Connection>,
    principal: Arc<Principal>,
    lines: VecDeque<Result<Sent, Problem>>,
    results: Results,
}

impl BatchReader {
    async fn run(mut self, first: Option<Bytes>, mut body: Incoming) {
        let app = self.connection.app.clone();
        let read = async {
            let mut next = first;
            while let Some(piece) = next {
                self.take(&piece).await?;
                next = self
                    .pending
                    .meanwhile(timeout(body::TIMEOUT, body::next_piece(&mut body, &app)))
                    .await
                    .map_err(|_| body::too_slow())??;
            }
            // The last line needs no line break, but only if the body really ended there.
            if self.lines.is_mid_line() { self.take(b"\n").await } else { Ok(()) }
        };
        let broken_off = read.await.err();
        let has_unread_input = broken_off.is_some();
        self.pending.lines.extend(broken_off.map(Err));
        while !self.pending.lines.is_empty() {
            self.pending.pass_on_oldest().await;
        }
        // A caller that is still sending reads no result until it may finish.
        drop(self);
        if has_unread_input {
            drop(
                timeout(body::TIMEOUT, async {
                    while let Ok(Some(_)) = body::next_piece(&mut body, &app).await {}
                })
                .await,
            );
        }
    }

    /// An error ends the batch, as its last result.
    async fn take(&mut self, mut piece: &[u8]) -> Result<(), Problem> {
        if self.pending.results.is_unread() {
            return Err(Problem::bad_request("the caller hung up"));
        }
        if self.connection.app.is_closing() {
            return Err(Problem::shutting_down());
        }
        timeout(body::TIMEOUT, self.pending.results.room())
            .await
            .map_err(|_| Problem::bad_request("too many results are unread"))?;
        let budget = self.connection.app.budget.clone();
        while !piece.is_empty() {
            while self.pending.lines.len() >= WINDOW {
                self.pending.pass_on_oldest().await;
            }
            if !self.held.as_ref().map_or_else(|| budget.has_room(), Permit::may_grow) {
                // Two batches that each hold half a line must not wait for one another without end.
                let room = timeout(self.principal.snapshot.limits.publish_timeout, budget.clone().room());
                let waited = self.pending.meanwhile(room).await;
                if waited.is_err() && !self.held.as_ref().is_some_and(Permit::may_grow) {
                    return Err(Problem::buffer_full());
                }
            }
            if !self.connection.is_current(&self.principal) {
                self.principal =
                    self.connection.authenticate(&self.head.headers, &self.options.vhost).await?;
            }
            piece = &piece[self.take_line(piece)..];
            if let Some(Ok(sent)) = self.pending.lines.back_mut()
                && let Some(share) = sent.full_share.take()
            {
                // Room comes within `publish_timeout`, since what waits that long fails.
                self.pending.meanwhile(share.room()).await;
            }
        }
        Ok(())
    }

    /// Gives the bytes used.
    fn take_line(&mut self, piece: &[u8]) -> usize {
        let Self { connection, principal, options, pending, .. } = self;
        let limit = body::json_limit(principal.snapshot.limits.max_http_body());
        let used = self.lines.feed(piece, limit, |line| {
            let line = line.map(line_content).map_err(|TooLong| Problem::too_long(limit)).transpose();
            pending.lines.extend(line.map(|line| send_line(connection, principal, line?, options)));
        });
        self.held = Some(self.lines.held_bytes())
            .filter(|bytes| *bytes > 0)
            .map(|bytes| connection.app.budget.acquire(bytes));
        used
    }
}

fn send_line(
    connection: &Connection,
    principal: &Arc<Principal>,
    line: &[u8],
    options: &Options,
) -> Result<Sent, Problem> {
    let Parsed { exchange, key, draft, body } = parse_line(line)?;
    let (exchange, key, draft) = (exchange.0.as_bytes(), key.0.as_bytes(), &draft);
    let (size, body, mandatory) = (body.len() as u64, body.into(), options.mandatory);
    connection.send(
        principal,
        Outgoing { exchange, key, draft, body, size, permit: None, mandatory, can_pause: true },
    )
}

impl PendingLines {
    /// It can be dropped and called again.
    async fn pass_on_oldest(&mut self) {
        let metrics = &self.connection.app.metrics;
        if let Some(Ok(sent)) = self.lines.front_mut() {
            sent.settled(metrics).await;
        }
        if let Some(line) = self.lines.pop_front() {
            self.results.push(line.and_then(|sent| sent.result(&self.principal, metrics)));
        }
    }

    /// Passes results on while `step` takes its time.
    async fn meanwhile<T>(&mut self, step: impl Future<Output = T>) -> T {
        let pass_on_all = async {
            while !self.lines.is_empty() {
                self.pass_on_oldest().await;
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            done = step => done,
            never = pass_on_all => never,
        }
    }
}
