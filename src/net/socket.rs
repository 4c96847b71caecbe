//! A byte stream with a buffer for each direction.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BufMut};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::task::unconstrained;
use tokio::time::{Instant, timeout};

use super::Stream;
use super::buffer::{Buffer, CAPACITY};
use super::heartbeat::{Activity, Beat, Heartbeat, Peer};
use crate::wire::frame;

/// How long a closing peer is waited for.
pub(super) const LINGER: Duration = Duration::from_secs(3);
/// With less than this unread, a peer has had room to send all that it has written.
const FULL_WINDOW: usize = 32 << 10;
/// How much a frugal socket reads at once, and how much waiting output makes it congested.
pub const FRUGAL_BYTES: usize = 8 << 10;

pub struct Socket {
    stream: Stream,
    pub input: Buffer,
    pub output: Buffer,
    /// Whether memory is short, so that it must do with small buffers. It is, until its owner has a budget for more.
    pub is_frugal: bool,
    activity: Activity,
    heartbeat: Heartbeat,
}

impl Socket {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            input: Buffer::default(),
            output: Buffer::default(),
            is_frugal: true,
            activity: Activity::default(),
            heartbeat: Heartbeat::new(0, Peer::Client, Instant::now()),
        }
    }

    /// Reads once. The end of the stream is an error.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let polled = self.poll_read(cx);
        if self.is_frugal {
            if self.input.len() >= FRUGAL_BYTES / 2 {
                let input = self.input.tail();
                let start = input.len() - input.remaining();
                frame::finish_partial_body(input, start);
            }
            self.input.trim();
        }
        polled
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let (tail, most) = (&mut **self.input.tail(), if self.is_frugal { FRUGAL_BYTES } else { CAPACITY });
        tail.reserve(most / 4);
        let read = tokio_util::io::poll_read_buf(Pin::new(&mut self.stream), cx, &mut tail.limit(most));
        self.input.consume(0);
        if ready!(read)? == 0 {
            return Poll::Ready(Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the peer closed the socket",
            )));
        }
        self.activity.heard = true;
        Poll::Ready(Ok(()))
    }

    /// Writes all pending output.
    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.output.consume(0);
        while self.backlog() > 0 {
            let (stream, output) = (Pin::new(&mut self.stream), self.output.head());
            let written = match output.chunk().len() == output.remaining() {
                true => {
                    stream.poll_write(cx, output.chunk()).map_ok(|count| (output.advance(count), count).1)
                }
                false => tokio_util::io::poll_write_buf(stream, cx, output),
            };
            if ready!(written)? == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.output.consume(0);
            self.activity.wrote = true;
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    /// Reads all that has arrived, while `may_read` allows. That is given the length of the input and the memory that it
    /// may hold after the next read. True if the peer may have been waiting to send more.
    pub fn fill_available(
        &mut self,
        cx: &mut Context<'_>,
        mut may_read: impl FnMut(usize, usize) -> bool,
    ) -> bool {
        let before = self.input.len();
        let fill = unconstrained(poll_fn(|cx| {
            while may_read(self.input.len(), self.held().max(2 * self.input.len()) + CAPACITY) {
                ready!(self.poll_read(cx))?;
            }
            Poll::Ready(io::Result::Ok(()))
        }));
        let is_empty = pin!(fill).poll(cx).is_pending();
        is_empty && self.input.len() - before >= FULL_WINDOW
    }

    pub fn unread_bytes(&self) -> usize {
        self.stream.unread_bytes()
    }

    /// Whether the peer has closed its side, although some of its data may be unread.
    pub fn has_hung_up(&self) -> bool {
        self.stream.has_hung_up()
    }

    /// Whether the peer may have more data, or its close, waiting for room.
    pub fn is_full(&self) -> bool {
        self.stream.unread_bytes() >= FULL_WINDOW
    }

    /// A peer that has closed its socket answers this with a reset, and drops what it had yet to send.
    pub fn prod(&mut self) {
        if self.backlog() == 0 {
            self.output.tail().extend_from_slice(frame::HEARTBEAT);
        }
    }

    /// Ends the connection at once, so that the peer's next write fails.
    pub fn reset(&mut self) {
        self.stream.reset_on_drop();
        self.stream = Box::new(tokio::io::empty());
    }

    pub fn backlog(&self) -> usize {
        self.output.len()
    }

    /// The memory that its buffers hold.
    #[inline]
    pub fn held(&self) -> usize {
        self.input.held() + self.output.held()
    }

    pub fn trim(&mut self) {
        self.input.trim();
        self.output.trim();
    }

    /// The size of the next frame, if that cannot pass through a frugal socket in pieces.
    pub fn large_unfinished_frame(&self) -> Option<usize> {
        frame::unfinished_size(self.input.pending()).filter(|_| self.input.len() > FRUGAL_BYTES)
    }

    /// Whether so much output waits that its source should not be read.
    pub fn is_congested(&self) -> bool {
        self.backlog() >= if self.is_frugal { FRUGAL_BYTES } else { CAPACITY }
    }

    pub fn start_heartbeats(&mut self, seconds: u16, peer: Peer) {
        self.heartbeat = Heartbeat::new(seconds, peer, Instant::now());
    }

    /// A peer that takes none of its data is still noticed.
    pub fn stop_heartbeats(&mut self) {
        self.heartbeat.stop();
    }

    pub fn tick_period(&self) -> Duration {
        self.heartbeat.period()
    }

    /// A peer that is not being read cannot be heard, so its silence is excused.
    pub fn excuse_silence(&mut self) {
        self.activity.heard = true;
    }

    /// Queues a heartbeat when one is due.
    pub fn tick(&mut self, now: Instant) -> Beat {
        let activity = Activity { has_backlog: self.backlog() > 0, ..std::mem::take(&mut self.activity) };
        let beat = self.heartbeat.tick(now, activity);
        if beat == Beat::Send {
            self.output.tail().extend_from_slice(frame::HEARTBEAT);
        }
        beat
    }

    /// Sends heartbeats while `step` takes its time.
    pub async fn beating_during<T>(&mut self, step: impl Future<Output = T>) -> T {
        let beat = async {
            loop {
                tokio::time::sleep(self.tick_period()).await;
                self.excuse_silence();
                self.tick(Instant::now());
                let _shows_at_the_next_use = self.flush().await;
            }
        };
        tokio::select! { biased; done = step => done, never = beat => never }
    }

    pub async fn fill(&mut self) -> io::Result<()> {
        poll_fn(|cx| self.poll_fill(cx)).await
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    /// Sends what is pending, and reads until the peer has closed too: closing with unread input
    /// resets the connection, and the peer could lose our last words.
    ///
    /// [`Lingering`](super::Lingering) does the same for HTTP, where our side must be shut first.
    pub async fn finish(mut self) {
        let _gone_either_way = timeout(LINGER, async {
            self.flush().await?;
            // A client that meets the end of the stream before it has answered a close may report that instead.
            if timeout(LINGER / 3, self.discard_input()).await.is_err() {
                self.stream.shutdown().await?;
            }
            self.discard_input().await
        })
        .await;
    }

    /// For a peer that has nothing more to say.
    pub async fn flush_and_close(mut self) {
        let _gone_either_way = timeout(LINGER, self.flush()).await;
    }

    async fn discard_input(&mut self) -> io::Result<u64> {
        tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await
    }
}
