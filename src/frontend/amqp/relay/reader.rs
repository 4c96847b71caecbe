//! Reading a client's socket: pausing, looking past a pause for its close, and cutting it off.

use std::pin::Pin;
use std::task::{Context, Poll};

use crate::backend::{Claim, Permit};
use crate::net::Socket;
use crate::wire::frame::MAX_FRAME_MAX;

/// More than the kernels at both ends hold of what a client has written.
const MOST_UNREAD: usize = 16 << 20;
/// What Linux lets them hold by default.
const MOST_READ_AHEAD: usize = 10 << 20;
/// Each lasts until the next check, so together they take a second.
const MOST_WAITS_FOR_ROOM: u8 = 50;
/// More than a frame. It bounds what one turn adds to the other buffers, however much was read ahead.
const MOST_AT_ONCE: usize = 2 * MAX_FRAME_MAX;

/// Ends when the buffered input can be offered again.
pub type Resume = Pin<Box<dyn Future<Output = ()> + Send>>;

#[derive(Default)]
pub struct Reader {
    state: State,
    /// Set while the buffered input waits for something, or only for its turn.
    pause: Option<Pause>,
    was_held_up: bool,
    was_held_up_since_check: bool,
    waits_for_room: u8,
}

enum Pause {
    Turn,
    Until(Resume),
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Open,
    /// What the client has written so far is taken in at each check, up to so many bytes more.
    CuttingOff(usize),
    /// There is no memory for that, so only so many bytes more are read, as there is room.
    Limited(usize),
    /// Its last frames are in the buffer.
    Buffered,
    Done,
}

pub enum Read {
    Frames,
    End,
}

impl Reader {
    pub fn is_open(&self) -> bool {
        self.state == State::Open
    }

    pub fn is_cutting_off(&self) -> bool {
        matches!(self.state, State::CuttingOff(_))
    }

    pub fn is_done(&self) -> bool {
        self.state == State::Done
    }

    pub fn is_paused(&self) -> bool {
        self.pause.is_some()
    }

    /// `can_read` is false while there is no room for what the frames would cause.
    pub fn poll(&mut self, client: &mut Socket, can_read: bool, cx: &mut Context<'_>) -> Poll<Read> {
        let is_held_up = !can_read || matches!(self.pause, Some(Pause::Until(_)));
        self.was_held_up |= is_held_up || self.is_paused();
        self.was_held_up_since_check |= is_held_up;
        let has_frames = std::task::ready!(match (&mut self.pause, self.state) {
            _ if !can_read => Poll::Pending,
            (Some(Pause::Turn), _) => Poll::Ready(true),
            (Some(Pause::Until(resume)), _) => resume.as_mut().poll(cx).map(|()| true),
            (None, State::Open) => client.poll_fill(cx).map(|read| read.is_ok()),
            (None, State::CuttingOff(_)) => Poll::Pending,
            (None, State::Limited(left @ 1..)) => {
                let before = client.input.len();
                let has_read = matches!(client.poll_fill(cx), Poll::Ready(Ok(())));
                self.state = State::Limited(left.saturating_sub(client.input.len() - before));
                Poll::Ready(has_read)
            }
            (None, State::Limited(0) | State::Buffered | State::Done) => Poll::Ready(false),
        });
        self.pause = None;
        if !has_frames {
            self.state = State::Done;
        }
        Poll::Ready(if has_frames { Read::Frames } else { Read::End })
    }

    /// Whether the client has died while its next frames had to wait.
    pub fn died_waiting(&mut self, client: &Socket) -> bool {
        std::mem::take(&mut self.was_held_up) && client.has_hung_up()
    }

    /// Whether the client has been read without a pause since the last call.
    pub fn take_was_read(&mut self) -> bool {
        !std::mem::take(&mut self.was_held_up_since_check)
    }

    /// How many of the `pending` bytes to handle now.
    pub fn portion(pending: usize) -> usize {
        pending.min(MOST_AT_ONCE)
    }

    /// After a portion. `has_more` says that it was not all of the buffered input.
    pub fn conclude(&mut self, resume: Option<Resume>, has_more: bool) {
        match resume {
            Some(resume) => self.pause = Some(Pause::Until(resume)),
            None if has_more => self.offer_again(),
            None => {}
        }
    }

    /// Has the buffered input handled as soon as nothing else is in the way.
    pub fn offer_again(&mut self) {
        self.pause.get_or_insert(Pause::Turn);
    }

    /// For a client that is not being read: whether it has closed its socket.
    ///
    /// A close can be stuck behind data that the client has no room to send. Reading ahead brings it out, and
    /// loses nothing. Past the bounds for that, it is sent heartbeats, which a dead client's kernel answers with a reset.
    pub fn check_for_close(
        &mut self,
        client: &mut Socket,
        permit: &mut Permit,
        cx: &mut Context<'_>,
    ) -> bool {
        if !client.has_hung_up() && client.is_full() {
            let before = client.input.len();
            client
                .fill_available(cx, |len, held| len < MOST_READ_AHEAD && covers(permit, held, Claim::Usual));
            if client.input.len() > before { self.offer_again() } else { client.prod() }
        }
        client.has_hung_up()
    }

    /// Takes in what the client has written so far, whatever it waits for, and nothing that it writes later.
    pub fn cut_off(&mut self, client: &mut Socket, permit: &mut Permit, cx: &mut Context<'_>) {
        let limit = match self.state {
            State::Open => MOST_UNREAD,
            State::CuttingOff(limit) => limit,
            State::Limited(_) | State::Buffered | State::Done => return,
        };
        let (before, mut has_room) = (client.input.len(), true);
        let may_have_more = client.fill_available(cx, |len, held| {
            has_room = covers(permit, held, Claim::Overdraft);
            has_room && len - before < limit
        });
        let left = limit.saturating_sub(client.input.len() - before);
        self.state = match may_have_more {
            true => State::CuttingOff(left),
            false if has_room => State::Buffered,
            // The client is held up, so what it has yet to send was written before. Others may be cut off first.
            false if client.is_full() && self.waits_for_room < MOST_WAITS_FOR_ROOM => {
                self.waits_for_room += 1;
                State::CuttingOff(left)
            }
            false => State::Limited(client.unread_bytes()),
        };
        self.offer_again();
        cx.waker().wake_by_ref();
    }
}

fn covers(permit: &mut Permit, bytes: usize, claim: Claim) -> bool {
    bytes <= permit.bytes() || permit.try_grow(bytes - permit.bytes(), claim)
}
