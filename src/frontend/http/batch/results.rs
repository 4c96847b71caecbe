//! The result lines of a batch, between being known and being read.
//!
//! Many clients send a whole request before they read. Waiting for one would deadlock, and keeping its
//! lines would take memory without end. So past a backlog, or the tenant's share of the budget,
//! results are kept as runs of short lines.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use hyper::body::{Body, Frame};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::backend::{Permit, Share};
use crate::frontend::http::Problem;
use crate::frontend::http::send::Published;

/// How many bytes of full lines may wait.
const MAX_FULL_BYTES: usize = 4 << 20;
/// How many changes of outcome may wait after those. Each takes four bytes.
const MAX_RUNS: usize = 1 << 20;
/// So much is covered by the batch itself, and is handed to the connection at a time.
const PIECE_BYTES: usize = 16 << 10;

struct Shared {
    backlog: Mutex<Backlog>,
    taken: Notify,
}

struct Backlog {
    permit: Permit,
    /// Pieces of full lines. They come before `runs`.
    full: VecDeque<Vec<u8>>,
    /// An index into `short_lines`, and how often it repeats.
    runs: VecDeque<(u16, u16)>,
    /// One for each status and code that has come up.
    short_lines: Vec<String>,
    is_finished: bool,
    is_unread: bool,
    reader: Option<Waker>,
}

pub struct Results(Arc<Shared>);

/// The response's body.
pub struct ResultLines(Arc<Shared>);

pub fn channel(share: Arc<Share>) -> (Results, ResultLines) {
    let shared = Arc::new(Shared { backlog: Mutex::new(Backlog::new(share)), taken: Notify::new() });
    (Results(shared.clone()), ResultLines(shared))
}

impl Results {
    pub fn push(&self, result: Result<Published, Problem>) {
        let mut backlog = self.0.backlog.lock();
        match result {
            _ if backlog.is_unread => {}
            Ok(published) if backlog.takes_full_lines() => {
                let piece = backlog.last_piece();
                piece.extend_from_slice(b"{\"status\":200,");
                published.finish_line(piece);
            }
            Err(problem) if backlog.takes_full_lines() => {
                backlog.last_piece().extend(problem.line().into_bytes())
            }
            Ok(published) => {
                backlog.push_short(format!("{{\"status\":200,\"routed\":{}}}\n", published.is_routed))
            }
            Err(problem) => {
                let (status, code) = problem.kind.status_and_code();
                backlog.push_short(format!("{{\"status\":{},\"code\":\"{code}\"}}\n", status.as_u16()))
            }
        }
        backlog.charge();
        backlog.wake_reader();
    }

    /// Whether the caller has hung up.
    pub fn is_unread(&self) -> bool {
        self.0.backlog.lock().is_unread
    }

    pub async fn room(&self) {
        while !self.0.backlog.lock().takes_runs() {
            self.0.taken.notified().await;
        }
    }
}

impl Backlog {
    fn wake_reader(&mut self) {
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
    }

    fn new(share: Arc<Share>) -> Self {
        let (full, runs, short_lines) = Default::default();
        Self {
            permit: Permit::new(share),
            full,
            runs,
            short_lines,
            is_finished: false,
            is_unread: false,
            reader: None,
        }
    }

    #[inline]
    fn charge(&mut self) {
        self.permit.resize(
            (self.full.len() * PIECE_BYTES + 4 * self.runs.capacity()).saturating_sub(2 * PIECE_BYTES),
        );
    }

    fn has_room(&self) -> bool {
        self.permit.bytes() == 0 || self.permit.share().fits(PIECE_BYTES)
    }

    fn takes_full_lines(&self) -> bool {
        self.runs.is_empty() && self.full.len() < MAX_FULL_BYTES / PIECE_BYTES && self.has_room()
    }

    fn takes_runs(&self) -> bool {
        self.runs.len() < MAX_RUNS && (self.runs.len() < PIECE_BYTES / 4 || self.has_room())
    }

    /// It has room for another line.
    fn last_piece(&mut self) -> &mut Vec<u8> {
        match self.full.back().is_none_or(|piece| piece.len() > PIECE_BYTES - 2048) {
            true => self.full.push_back_mut(Vec::with_capacity(if self.full.is_empty() {
                1024
            } else {
                PIECE_BYTES
            })),
            false => self.full.back_mut().expect("there is a piece"),
        }
    }

    fn push_short(&mut self, line: String) {
        let index = self.short_lines.iter().position(|known| *known == line).unwrap_or_else(|| {
            self.short_lines.push(line);
            self.short_lines.len() - 1
        }) as u16;
        match self.runs.back_mut() {
            Some((last, count)) if *last == index && *count < u16::MAX => *count += 1,
            _ => self.runs.push_back((index, 1)),
        }
    }

    fn take_piece(&mut self) -> Vec<u8> {
        let mut piece = self.full.pop_front().unwrap_or_default();
        while piece.len() < PIECE_BYTES - 2048
            && self.full.is_empty()
            && let Some((index, count)) = self.runs.front_mut()
        {
            piece.extend_from_slice(self.short_lines[usize::from(*index)].as_bytes());
            *count -= 1;
            self.runs.pop_front_if(|run| run.1 == 0);
        }
        if self.runs.is_empty() {
            self.runs.shrink_to_fit();
        }
        self.charge();
        piece
    }
}

impl Drop for Results {
    fn drop(&mut self) {
        let mut backlog = self.0.backlog.lock();
        backlog.is_finished = true;
        backlog.wake_reader();
    }
}

impl Drop for ResultLines {
    fn drop(&mut self) {
        let mut backlog = self.0.backlog.lock();
        *backlog = Backlog { is_unread: true, ..Backlog::new(backlog.permit.share().clone()) };
        self.0.taken.notify_one();
    }
}

impl Body for ResultLines {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let mut backlog = self.0.backlog.lock();
        let piece = backlog.take_piece();
        self.0.taken.notify_one();
        if piece.is_empty() && !backlog.is_finished {
            backlog.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready((!piece.is_empty()).then(|| Ok(Frame::data(piece.into()))))
    }
}
