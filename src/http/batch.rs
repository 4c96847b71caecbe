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
use crate::publish::Identity;
use crate::upstream::Charge;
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
    let identity = connection.authenticate(&head.headers, &options.vhost).await?;
    // Asking for the body is what sends `100 Continue`, and that must come before the response.
    let first = timeout(body::TIMEOUT, body::next_piece(&mut body, &connection.hub))
        .await
        .map_err(|_| body::too_slow())??;
    let (results, lines) = results::channel();
    let window = Window {
        connection: connection.clone(),
        identity: identity.clone(),
        lines: VecDeque::new(),
        results,
    };
    tokio::spawn(
        Batch { connection, head, options, identity, window, lines: Lines::default(), held: None }
            .run(first, body),
    );
    Ok(respond_with(StatusCode::OK, "application/x-ndjson", lines))
}

struct Batch {
    connection: Arc<Connection>,
    head: Parts,
    options: Options,
    identity: Arc<Identity>,
    window: Window,
    lines: Lines,
    /// For the part of a line that `lines` holds.
    held: Option<Charge>,
}

/// The lines whose results have not been passed on, oldest first.
struct Window {
    connection: Arc<Connection>,
    identity: Arc<Identity>,
    lines: VecDeque<Result<Sent, Problem>>,
    results: Results,
}

impl Batch {
    async fn run(mut self, first: Option<Bytes>, mut body: Incoming) {
        let hub = self.connection.hub.clone();
        let read = async {
            let mut next = first;
            while let Some(piece) = next {
                self.take(&piece).await?;
                next = self
                    .window
                    .meanwhile(timeout(body::TIMEOUT, body::next_piece(&mut body, &hub)))
                    .await
                    .map_err(|_| body::too_slow())??;
            }
            // The last line needs no line break, but only if the body really ended there.
            if self.lines.is_mid_line() { self.take(b"\n").await } else { Ok(()) }
        };
        let broken_off = read.await.err();
        let has_unread_input = broken_off.is_some();
        self.window.lines.extend(broken_off.map(Err));
        while !self.window.lines.is_empty() {
            self.window.pass_on_oldest().await;
        }
        // A caller that is still sending reads no result until it may finish.
        drop(self);
        if has_unread_input {
            drop(
                timeout(body::TIMEOUT, async {
                    while let Ok(Some(_)) = body::next_piece(&mut body, &hub).await {}
                })
                .await,
            );
        }
    }

    /// An error ends the batch, as its last result.
    async fn take(&mut self, mut piece: &[u8]) -> Result<(), Problem> {
        if self.window.results.is_unread() {
            return Err(Problem::bad_request("the caller hung up"));
        }
        if self.connection.hub.is_closing() {
            return Err(Problem::shutting_down());
        }
        timeout(body::TIMEOUT, self.window.results.room())
            .await
            .map_err(|_| Problem::bad_request("too many results are unread"))?;
        let budget = self.connection.hub.budget.clone();
        while !piece.is_empty() {
            while self.window.lines.len() >= WINDOW {
                self.window.pass_on_oldest().await;
            }
            if !self.held.as_ref().map_or_else(|| budget.has_room(), Charge::may_grow) {
                // Two batches that each hold half a line must not wait for one another without end.
                let room = timeout(self.identity.snapshot.limits.publish_timeout, budget.clone().room());
                let waited = self.window.meanwhile(room).await;
                if waited.is_err() && !self.held.as_ref().is_some_and(Charge::may_grow) {
                    return Err(Problem::buffer_full());
                }
            }
            if !self.connection.is_current(&self.identity) {
                self.identity = self.connection.authenticate(&self.head.headers, &self.options.vhost).await?;
            }
            piece = &piece[self.take_line(piece)..];
            if let Some(Ok(sent)) = self.window.lines.back_mut()
                && let Some(share) = sent.full_share.take()
            {
                // Room comes within `publish_timeout`, since what waits that long fails.
                self.window.meanwhile(share.room()).await;
            }
        }
        Ok(())
    }

    /// Gives the bytes used.
    fn take_line(&mut self, piece: &[u8]) -> usize {
        let Self { connection, identity, options, window, .. } = self;
        let limit = body::json_limit(identity.snapshot.limits.max_http_body());
        let used = self.lines.feed(piece, limit, |line| {
            let line = line.map(line_content).map_err(|TooLong| Problem::too_long(limit)).transpose();
            window.lines.extend(line.map(|line| send_line(connection, identity, line?, options)));
        });
        self.held = Some(self.lines.held_bytes())
            .filter(|bytes| *bytes > 0)
            .map(|bytes| connection.hub.budget.charge(bytes));
        used
    }
}

fn send_line(
    connection: &Connection,
    identity: &Arc<Identity>,
    line: &[u8],
    options: &Options,
) -> Result<Sent, Problem> {
    let Parsed { exchange, key, draft, body } = parse_line(line)?;
    let (exchange, key, draft) = (exchange.0.as_bytes(), key.0.as_bytes(), &draft);
    let (size, charge) = (body.len() as u64, connection.hub.budget.charge(body.len()));
    connection.send(
        identity,
        Outgoing {
            exchange,
            key,
            draft,
            body: body.into(),
            size,
            charge,
            mandatory: options.mandatory,
            can_pause: true,
        },
    )
}

impl Window {
    /// It can be dropped and called again.
    async fn pass_on_oldest(&mut self) {
        let insight = &self.connection.hub.insight;
        if let Some(Ok(sent)) = self.lines.front_mut() {
            sent.settled(insight).await;
        }
        if let Some(line) = self.lines.pop_front() {
            self.results.push(line.and_then(|sent| sent.result(&self.identity, insight)));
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
