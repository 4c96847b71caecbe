//! A connection's socket as the HTTP library sees it. It is given only what its [`Account`] has room for, and a little
//! at a time, so that other connections have their turn.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::time::Instant;

use super::account::{Account, SMALL_FRAME};
use super::frames::{DATA, END_HEADERS, FrameHead, Frames, HEADERS, PADDED};
use crate::net::Lingering;

/// hyper doubles its buffer for HTTP/1.1 whenever a read fills it.
const LONGEST_READ: usize = (16 << 10) - 1;
const USUAL_HTTP1_HEAD: usize = 2 * LONGEST_READ;
const FRAMES_IN_A_TURN: usize = 64;
const BYTES_IN_A_TURN: usize = 32 << 10;
const LONGEST_PADDING: usize = 256;
/// How long a request waits for others to end, before it is refused.
const PATIENCE: Duration = Duration::from_secs(1);
/// Then the connection is closed. By then the requests that wait for room have given up.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

pub struct Intake {
    stream: Lingering,
    account: Arc<Account>,
    /// It has a strong handle for the server, and one for each request.
    under_way: Weak<()>,
    frames: Frames,
    /// Read, but not let in yet.
    held: Vec<u8>,
    turn: Turn,
    /// Of HTTP/1.1: what has been read since a request was under way.
    head_bytes: usize,
    filter: Filter,
    /// Since when there has been no room, and the next time to ask.
    wait: Option<(Instant, BoxFuture<'static, ()>)>,
}

/// Decides on each frame.
#[derive(Default)]
struct Filter {
    is_write_blocked: bool,
    /// The bytes of the frames since the last small DATA frame.
    since_small_frame: usize,
}

#[derive(Default)]
struct Turn {
    number: usize,
    frames: usize,
    bytes: usize,
}

impl Turn {
    fn is_over(&self) -> bool {
        self.frames >= FRAMES_IN_A_TURN || self.bytes >= BYTES_IN_A_TURN
    }
}

impl Intake {
    pub fn new(stream: Lingering, account: Arc<Account>, under_way: Weak<()>) -> Self {
        Self {
            stream,
            account,
            under_way,
            frames: Frames::default(),
            held: Vec::new(),
            turn: Turn::default(),
            head_bytes: 0,
            filter: Filter::default(),
            wait: None,
        }
    }

    /// Gives how many bytes it has added.
    #[inline]
    fn poll_socket(&mut self, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<usize>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut (&mut self.stream).take(LONGEST_READ as u64)).poll_read(cx, buffer))?;
        Poll::Ready(Ok(buffer.filled().len() - before))
    }

    #[inline]
    fn poll_http1(&mut self, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.head_bytes >= USUAL_HTTP1_HEAD && !self.account.let_in_long_head() {
            return self.poll_room(cx);
        }
        let read = ready!(self.poll_socket(cx, buffer))?;
        self.wait = None;
        self.head_bytes = if self.under_way.strong_count() == 1 { self.head_bytes + read } else { 0 };
        Poll::Ready(Ok(()))
    }

    fn poll_frames(&mut self, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.turn.number != self.account.turn() {
            self.turn = Turn { number: self.account.turn(), ..Turn::default() };
            self.account.begin_reading();
        }
        let start = buffer.filled().len();
        match self.held.len().min(buffer.remaining()) {
            _ if self.turn.is_over() => {}
            0 if ready!(self.poll_socket(cx, buffer))? == 0 => return Poll::Ready(Ok(())),
            len => buffer.put_slice(self.held.drain(..len).as_slice()),
        }
        let is_overdue = self.wait.as_ref().is_some_and(|(since, _)| since.elapsed() >= PATIENCE);
        let (Self { account, frames, turn, filter, .. }, bytes) = (&mut *self, &buffer.filled()[start..]);
        let passed = frames.scan(bytes, |head| {
            let is_let_in = !turn.is_over() && filter.lets_in(head, account, is_overdue);
            turn.frames += usize::from(is_let_in);
            is_let_in
        });
        self.held = [&bytes[passed..], &self.held].concat();
        buffer.set_filled(start + passed);
        match passed {
            // What was let in may make room once it is handed over.
            0 if self.turn.bytes > 0 => {
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            0 => self.poll_room(cx),
            _ => {
                (self.turn.bytes, self.wait) = (self.turn.bytes + passed, None);
                Poll::Ready(Ok(()))
            }
        }
    }

    /// Pending, with a wake-up for the next try.
    #[cold]
    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let since = self.wait.take().map_or_else(Instant::now, |(since, _)| since);
        if since.elapsed() >= LONGEST_WAIT {
            return Poll::Ready(Err(io::Error::other("its share of max_buffered_bytes has no room")));
        }
        let (_, changed) = self.wait.insert((since, Box::pin(self.account.share().changed())));
        if changed.as_mut().poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl Filter {
    fn lets_in(
        &mut self,
        FrameHead { len, kind, flags }: FrameHead,
        account: &Account,
        is_overdue: bool,
    ) -> bool {
        let is_small = kind == DATA && len < SMALL_FRAME + usize::from(flags & PADDED != 0) * LONGEST_PADDING;
        let bytes = self.since_small_frame + len;
        let is_let_in = match kind {
            // A reply with no body has no ticket while it waits for the socket.
            HEADERS if self.is_write_blocked => false,
            HEADERS => {
                (flags & END_HEADERS != 0 || account.let_in_long_head()) && account.let_in_request(is_overdue)
            }
            DATA if len > 0 => account.let_in_data(is_small.then_some(bytes)),
            _ => true,
        };
        if is_let_in {
            self.since_small_frame = if is_small && len > 0 { 0 } else { bytes };
        }
        is_let_in
    }
}

impl AsyncRead for Intake {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.frames.is_http1() { this.poll_http1(cx, buffer) } else { this.poll_frames(cx, buffer) }
    }
}

impl AsyncWrite for Intake {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let polled = Pin::new(&mut self.stream).poll_write(cx, bytes);
        (self.filter.is_write_blocked, self.head_bytes) = (polled.is_pending(), 0);
        // A reply that is written makes room.
        if polled.is_ready() && self.wait.is_some() {
            cx.waker().wake_by_ref();
        }
        polled
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
