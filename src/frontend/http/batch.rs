//! `POST /v1/batch`: JSON Lines in, one result line out for each, in order.

pub mod lines;
pub mod parse;
mod pending;
mod results;

use std::sync::Arc;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::http::request::Parts;
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::authentication::Caller;
use super::long_json::{Json, Limits};
use super::options::Options;
use super::send::{Outgoing, send};
use super::server::{RequestBody, respond_with};
use super::upload::Upload;
use super::{Connection, Problem, body};
use crate::backend::{Claim, LEAST_BYTES_PER_SECOND, Permit};
use crate::wire::address::Address;
use crate::wire::json::line_content;
use lines::Lines;
use parse::{Parsed, parse_line};
use pending::PendingLines;

pub use results::ResultLines;

/// What a batch holds past its connection's allowance, whatever its lines are: a piece of its body and one of its results.
const OVERHEAD: usize = 64 << 10;

pub(super) async fn publish(
    connection: Arc<Connection>,
    head: Parts,
    mut body: RequestBody,
) -> Result<hyper::Response<ResultLines>, Problem> {
    let (Options { mandatory, vhost }, app) = (Options::parse(head.uri.query())?, connection.app.clone());
    let (mut caller, mut request_charge) = Caller::of(&connection, &head, &body, &vhost).await?;
    request_charge.cover_body(usize::MAX)?;
    let (mut charge, mut start) =
        (Permit::new(caller.principal.state_share(&app.budget).clone()), Upload::default());
    while !charge.try_grow(OVERHEAD, Claim::Optional) {
        start.wait(charge.share().clone().changed(), &mut caller).await?;
    }
    // Asking for the body is what sends `100 Continue`, and that must come before the response.
    let first = timeout(body::TIMEOUT, body::next_piece(&mut body, &app));
    let first = caller.renewing_during(first).await.map_err(|_| body::too_slow())??;
    let Caller { principal, account, .. } = caller;
    let share = principal.clients_share(&app.budget);
    let (results, lines) = results::channel(share.clone());
    let (pending, metered) = (
        PendingLines::new(results, share.clone(), app.metrics.clone()),
        app.backends.metered(&principal.caller.name),
    );
    let read = metered.run(async move {
        let (_charges, caller) = (
            (request_charge, charge),
            Caller { connection: &connection, principal, headers: &head.headers, vhost: &vhost, account },
        );
        let (lines, upload, checkpoint) = (Lines::default(), Upload::default(), None);
        BatchReader { caller, mandatory, pending, lines, upload, checkpoint }.run(first, body).await;
    });
    tokio::spawn(read.in_current_span());
    Ok(respond_with(StatusCode::OK, "application/x-ndjson", lines))
}

struct BatchReader<'a> {
    caller: Caller<'a>,
    mandatory: Option<bool>,
    pending: PendingLines,
    lines: Lines,
    /// For the part of a line that `lines` holds.
    upload: Upload,
    /// When that line's progress was last judged, and how much had arrived by then.
    checkpoint: Option<(Instant, usize)>,
}

impl BatchReader<'_> {
    async fn run(mut self, first: Option<Bytes>, mut body: RequestBody) {
        let app = self.caller.app();
        let read = async {
            let mut next = first;
            while let Some(piece) = next {
                self.take(&piece).await?;
                drop(piece);
                let piece = timeout(body::TIMEOUT, body::next_piece(&mut body, app));
                next = self
                    .caller
                    .renewing_during(self.pending.meanwhile(piece))
                    .await
                    .map_err(|_| body::too_slow())??;
            }
            // The last line needs no line break, but only if the body really ended there.
            if self.lines.received() > 0 { self.take(b"\n").await } else { Ok(()) }
        };
        let broken_off = read.await.err();
        let (has_unread_input, Self { mut pending, .. }) = (broken_off.is_some(), { self });
        broken_off.into_iter().for_each(|problem| pending.push(Err(problem)));
        while !pending.is_empty() {
            pending.pass_on_oldest().await;
        }
        // A caller that is still sending reads no result until it may finish.
        drop(pending);
        if has_unread_input {
            let discard = async { while let Ok(Some(_)) = body::next_piece(&mut body, app).await {} };
            drop(timeout(body::TIMEOUT, discard).await);
        }
    }

    /// An error ends the batch, as its last result.
    async fn take(&mut self, mut piece: &[u8]) -> Result<(), Problem> {
        if self.pending.results.is_unread() {
            return Err(Problem::bad_request("the caller hung up"));
        }
        if self.caller.app().is_closing() {
            return Err(Problem::shutting_down());
        }
        let room = self.caller.renewing_during(timeout(body::TIMEOUT, self.pending.results.room())).await;
        room.map_err(|_| Problem::bad_request("too many results are unread"))?;
        while !piece.is_empty() {
            while self.pending.is_full() {
                self.caller.renewing_during(self.pending.pass_on_oldest()).await;
            }
            let limits = Limits::of(self.caller.principal.snapshot.limits.max_http_body());
            if let Some((buffer, more)) = self.lines.buffer_for(piece) {
                self.pending
                    .meanwhile(self.upload.reserve(buffer, more, limits.held, &mut self.caller))
                    .await?;
            }
            self.caller.renew().await?;
            let Some(json) = self.lines.feed(&mut piece, limits) else { break };
            let upload = std::mem::take(&mut self.upload);
            self.checkpoint = None;
            match json.and_then(|json| outgoing_of(json, self.mandatory)).transpose() {
                None => {}
                Some(Ok(outgoing)) => {
                    let sent = self.pending.meanwhile(send(&mut self.caller, outgoing, upload)).await;
                    self.pending.push(sent);
                }
                Some(Err(problem)) => self.pending.push(Err(problem)),
            }
            tokio::task::coop::consume_budget().await;
        }
        self.check_progress()
    }

    /// A long line that arrives too slowly must not keep its part of the budget.
    fn check_progress(&mut self) -> Result<(), Problem> {
        let received = self.lines.received();
        self.upload.permit.take_if(|_| !self.lines.is_holding());
        if self.upload.permit.is_some() {
            // Its waits for room are not its own fault.
            let now = Instant::now() - self.upload.waited;
            let (since, before) = *self.checkpoint.get_or_insert((now, received));
            if received - before >= LEAST_BYTES_PER_SECOND * body::TIMEOUT.as_secs() as usize {
                self.checkpoint = Some((now, received));
            } else if now - since >= body::TIMEOUT {
                return Err(body::line_too_slow());
            }
        }
        Ok(())
    }
}

/// `None` for a blank line.
#[inline]
fn outgoing_of(
    Json { text, payload }: Json<'_>,
    mandatory: Option<bool>,
) -> Result<Option<Outgoing>, Problem> {
    let Some(line) = line_content(&text) else { return Ok(None) };
    let Parsed { exchange, key, draft, body } = parse_line(line, payload)?;
    let (to, size) = (Address { exchange: exchange.0.as_bytes(), key: key.0.as_bytes() }, body.len() as u64);
    Ok(Some(Outgoing::new(to, &draft, body, size, mandatory)))
}
