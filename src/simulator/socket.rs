//! A TCP connection in memory, between keyway and a simulated peer.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;

use super::clock::{self, Millis, NEVER};
use super::pipe::{End, Pipe};
use super::trace::{self, Detail, note};
use crate::net::Transport;

/// Less than keyway's buffers have room for, so that a large message takes several reads.
const LARGEST_READ: usize = 32 << 10;

#[derive(Debug, Clone, Copy)]
pub struct Path {
    pub latency: Millis,
    pub window: usize,
    /// Whether keyway's reads end anywhere.
    pub is_choppy: bool,
}

/// The peer's end. A clone is the same end.
#[derive(Clone)]
pub struct Socket(Arc<Mutex<State>>);

/// keyway's end.
pub struct Stream(Socket);

pub struct State {
    name: String,
    pub path: Path,
    pub to_keyway: Pipe,
    pub to_peer: Pipe,
    /// Or [`NEVER`].
    pub keyway_closed_at: Millis,
    is_peer_closed: bool,
    resets_on_drop: bool,
    /// Nothing arrives at either end before then.
    silent_until: Millis,
    /// For a choppy path.
    cuts: Option<Rng>,
    reader: Option<Waker>,
    writer: Option<Waker>,
    /// Tells the simulator that keyway has done something.
    activity: Arc<Notify>,
}

pub fn pair(name: String, path: Path, seed: u64, activity: Arc<Notify>) -> (Socket, Stream) {
    let socket = Socket(Arc::new(Mutex::new(State {
        name,
        path,
        to_keyway: Pipe::new(path.latency, path.window),
        to_peer: Pipe::new(path.latency, path.window),
        keyway_closed_at: NEVER,
        is_peer_closed: false,
        resets_on_drop: false,
        silent_until: 0,
        cuts: path.is_choppy.then(|| Rng::with_seed(seed)),
        reader: None,
        writer: None,
        activity,
    })));
    (socket.clone(), Stream(socket))
}

impl Socket {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    /// The peer's own buffer has no bound. Gives how many bytes it has written in all.
    pub fn write(&self, bytes: &[u8], now: Millis) -> usize {
        let state = &mut *self.state();
        let cut = state.cuts.as_mut().map_or(bytes.len(), |cuts| cuts.usize(..=2 * bytes.len()));
        let (first, second) = bytes.split_at(cut.min(bytes.len()));
        state.to_keyway.write(first, 0, now);
        state.to_keyway.write(second, 1, now);
        state.to_keyway.written.total()
    }

    /// All that has arrived, and the end if that has too.
    pub fn read(&self, now: Millis) -> (Vec<u8>, Option<End>) {
        let pipe = &mut self.state().to_peer;
        (if pipe.unread() > 0 { pipe.read(usize::MAX, now) } else { Vec::new() }, pipe.end.map(|end| end.1))
    }

    /// The peer can still read.
    pub fn shut_down(&self, now: Millis) {
        self.state().to_keyway.finish(End::Close, now);
    }

    pub fn close(&self, end: End, now: Millis) {
        let mut state = self.state();
        let end = if state.to_peer.unread() > 0 { End::Reset } else { end };
        state.is_peer_closed = true;
        state.to_keyway.finish(end, now);
    }

    pub fn silence(&self, until: Millis) {
        self.state().silent_until = until;
    }

    /// As when keyway drops its end, or exits.
    pub fn close_keyways_end(&self, now: Millis) {
        let mut state = self.state();
        if state.keyway_closed_at == NEVER {
            let end =
                if state.resets_on_drop || state.to_keyway.unread() > 0 { End::Reset } else { End::Close };
            note!("keyway ends {} with a {end:?}", state.name);
            state.keyway_closed_at = now;
            state.to_peer.finish(end, now);
            state.wake_keyway();
            state.activity.notify_one();
        }
    }

    /// Lets arrive what is due. Gives whether anything did, and when to call again. `None` once both have closed.
    pub fn advance(&self, now: Millis) -> Option<(bool, Millis)> {
        let state = &mut *self.state();
        let is_keyway_closed = state.keyway_closed_at != NEVER;
        if is_keyway_closed && state.is_peer_closed {
            return None;
        }
        let next = state.to_keyway.next_arrival().min(state.to_peer.next_arrival()).max(state.silent_until);
        if next > now {
            return Some((false, next));
        }
        let has_arrived = state.to_keyway.advance(now) | state.to_peer.advance(now);
        // Data for a closed socket is answered with a reset.
        if is_keyway_closed && state.to_keyway.unread() > 0 {
            state.to_peer.finish(End::Reset, now);
        }
        if state.is_peer_closed && state.to_peer.unread() > 0 {
            state.to_keyway.finish(End::Reset, now);
        }
        state.wake_keyway();
        Some((has_arrived, state.to_keyway.next_arrival().min(state.to_peer.next_arrival())))
    }
}

impl State {
    fn wake_keyway(&mut self) {
        let has_news = self.to_keyway.unread() > 0 || self.to_keyway.end.is_some();
        let reader = self.reader.take_if(|_| has_news || self.keyway_closed_at != NEVER);
        reader.into_iter().chain(self.writer.take()).for_each(Waker::wake);
    }

    fn note_activity(&self, verb: &str, count: usize) {
        if trace::detail() == Detail::Exact {
            note!("keyway {verb} {count} bytes on {}", self.name);
        }
        self.activity.notify_one();
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let state = &mut *self.0.state();
        let most = state.to_keyway.unread().min(buffer.remaining()).min(LARGEST_READ);
        if state.keyway_closed_at != NEVER || (most == 0 && state.to_keyway.is_reset()) {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        if most > 0 {
            let count = state.cuts.as_mut().map_or(most, |cuts| cuts.usize(1..=2 * most).min(most));
            buffer.put_slice(&state.to_keyway.read(count, clock::now()));
            state.note_activity("reads", count);
        } else if state.to_keyway.end.is_none() {
            state.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let mut state = self.0.state();
        if state.to_keyway.is_reset() || !state.to_peer.is_writable() {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        let count = bytes.len().min(state.to_peer.window.saturating_sub(state.to_peer.under_way()));
        if count == 0 {
            state.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }
        state.to_peer.write(&bytes[..count], 0, clock::now());
        state.note_activity("writes", count);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.0.state();
        state.to_peer.finish(End::Close, clock::now());
        state.activity.notify_one();
        Poll::Ready(Ok(()))
    }
}

impl Transport for Stream {
    fn has_hung_up(&self) -> bool {
        self.0.state().to_keyway.end.is_some()
    }

    fn unread_bytes(&self) -> usize {
        self.0.state().to_keyway.unread()
    }

    fn reset_on_drop(&self) {
        self.0.state().resets_on_drop = true;
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.0.close_keyways_end(clock::now());
    }
}
