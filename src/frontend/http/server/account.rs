//! Charging what the HTTP library holds for one connection.
//!
//! The library does not say what that is, so it is worked out from the frames that it is given. Its tables grow to the
//! most that a connection has had at one time, and never shrink.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::backend::{Budget, Claim, Permit, Purpose, Share};

/// How much of an HTTP/2 request's body can wait unread. A request that lets it wait is charged for that by itself.
pub const STREAM_WINDOW: u32 = 64 << 10;
/// What a connection may hold uncharged.
const ALLOWANCE: usize = 24 << 10;
/// So much of a body comes with its request.
pub const COVERED_BODY: usize = 1 << 10;
/// For a request's task and its reply.
const REQUEST: usize = (5 << 10) + COVERED_BODY;
/// For a place in the table of streams, and in that of unread DATA frames.
const STREAM_SLOT: usize = 1536;
const FRAME_SLOT: usize = 256;
/// For an unfinished head, with as many fields as it can have.
const LONG_HEAD: usize = 256 << 10;
/// A request with a smaller head is never refused for that.
const USUAL_HEAD: usize = 8 << 10;
/// An unread frame keeps the whole buffer that it was read into.
const READ_BUFFER: usize = 16 << 10;
/// Larger frames fill most of their buffers.
pub const SMALL_FRAME: usize = 8 << 10;

pub struct Account {
    books: Mutex<Books>,
    /// Counts the polls of the connection. After each, the library has handed over every request that it was given.
    turn: AtomicUsize,
    has_had_long_head: AtomicBool,
}

struct Books {
    permit: Permit,
    has_tenant: bool,
    requests: usize,
    /// Those that the library has been given, and has not handed over yet.
    arriving: usize,
    most_requests: usize,
    head_bytes: usize,
    has_long_head: bool,
    /// Whether requests with no room are refused without a wait, because the last one waited in vain.
    is_refusing: bool,
    /// Whether the last of `arriving` was let in only to be refused.
    must_refuse: bool,
    /// The requests under way that were. Until they are answered, no other is.
    refused: usize,
    frames: UnreadFrames,
    is_clogged: bool,
    /// The bodies that are not waiting for their next frame.
    busy_bodies: usize,
}

#[derive(Default)]
struct UnreadFrames {
    all: usize,
    most: usize,
    small: usize,
    /// Of the buffers that the small ones keep. Which frames are taken is not known, so each takes the average along.
    kept_bytes: usize,
}

/// A request over HTTP/2 or with a long head, until its reply is written and its body is dropped.
pub struct Ticket {
    pub account: Arc<Account>,
    head_bytes: usize,
    /// There is no room for it.
    pub is_refused: bool,
}

impl Books {
    fn bytes(&self) -> usize {
        let requests = self.requests + self.arriving;
        requests * REQUEST
            + self.most_requests * STREAM_SLOT
            + self.head_bytes
            + usize::from(self.has_long_head) * LONG_HEAD
            + self.frame_bytes()
    }

    fn frame_bytes(&self) -> usize {
        self.frames.most * FRAME_SLOT + self.kept_past_windows()
    }

    fn kept_past_windows(&self) -> usize {
        self.frames.kept_bytes.saturating_sub(self.busy_bodies * STREAM_WINDOW as usize)
    }

    fn has_room_for(&mut self, more: usize) -> bool {
        let missing = (self.bytes() + more).saturating_sub(ALLOWANCE + self.permit.bytes());
        missing == 0 || self.permit.try_grow(missing, Claim::Optional)
    }

    fn charge(&mut self) {
        self.most_requests = self.most_requests.max(self.requests + self.arriving);
        self.permit.resize(self.bytes().saturating_sub(ALLOWANCE));
    }
}

impl Account {
    pub fn new(budget: &Arc<Budget>) -> Arc<Self> {
        let books = Books {
            permit: Permit::new(budget.share(Purpose::Anonymous, "")),
            has_tenant: false,
            requests: 0,
            arriving: 0,
            most_requests: 0,
            head_bytes: 0,
            has_long_head: false,
            is_refusing: false,
            must_refuse: false,
            refused: 0,
            frames: UnreadFrames::default(),
            is_clogged: false,
            busy_bodies: 0,
        };
        Arc::new(Self { books: books.into(), turn: 0.into(), has_had_long_head: false.into() })
    }

    /// For the first login that holds. Anyone can claim a tenant's name, so until then it is charged to none.
    pub fn move_to(&self, share: &Arc<Share>) {
        let mut books = self.books.lock();
        if !std::mem::replace(&mut books.has_tenant, true) {
            books.permit = Permit::of(share.clone(), books.permit.bytes());
        }
    }

    pub fn share(&self) -> Arc<Share> {
        self.books.lock().permit.share().clone()
    }

    #[inline]
    pub fn next_turn(&self) {
        self.turn.store(self.turn().wrapping_add(1), Relaxed);
    }

    #[inline]
    pub fn turn(&self) -> usize {
        self.turn.load(Relaxed)
    }

    /// Before a turn's first frame. It forgets the frames that the library has thrown away.
    pub fn begin_reading(&self) {
        let mut books = self.books.lock();
        (books.arriving, books.must_refuse) = (0, false);
        if books.busy_bodies == 0 {
            books.frames = UnreadFrames { most: books.frames.most, ..UnreadFrames::default() };
        }
        books.charge();
    }

    /// For a head that does not fit in one HTTP/2 frame, or in the usual buffer of HTTP/1.1.
    pub fn let_in_long_head(&self) -> bool {
        let mut books = self.books.lock();
        books.has_long_head = books.has_long_head || books.has_room_for(LONG_HEAD);
        self.has_had_long_head.fetch_or(books.has_long_head, Relaxed);
        books.has_long_head
    }

    #[inline]
    pub fn has_had_long_head(&self) -> bool {
        self.has_had_long_head.load(Relaxed)
    }

    /// For a HEADERS frame. False if it must wait.
    ///
    /// The open requests may need frames from behind it. So once it `is_overdue`, a tenant's are let in to be refused.
    pub fn let_in_request(&self, is_overdue: bool) -> bool {
        let mut books = self.books.lock();
        let count = books.requests + books.arriving;
        let more = REQUEST + usize::from(count >= books.most_requests) * STREAM_SLOT;
        if books.must_refuse {
            return false;
        }
        let has_room = count == 0 || books.has_room_for(more);
        books.is_refusing = !has_room && books.has_tenant && (books.is_refusing || is_overdue);
        books.must_refuse = books.is_refusing && books.refused == 0;
        let is_let_in = has_room || books.must_refuse;
        books.arriving += usize::from(is_let_in);
        books.charge();
        is_let_in
    }

    /// For a DATA frame. False if it must wait. A small one comes with the bytes between the ends of the last and of it.
    pub fn let_in_data(&self, small: Option<usize>) -> bool {
        let mut books = self.books.lock();
        let more = usize::from(books.frames.all >= books.frames.most) * FRAME_SLOT;
        let has_much = books.frames.all > 0 && (more > 0 || books.kept_past_windows() > 0);
        books.is_clogged = has_much && books.frame_bytes() > ALLOWANCE && !books.permit.share().fits(more);
        if !books.is_clogged {
            let frames = &mut books.frames;
            (frames.all, frames.small) = (frames.all + 1, frames.small + usize::from(small.is_some()));
            frames.kept_bytes += small.unwrap_or(0).min(READ_BUFFER);
            frames.most = frames.most.max(frames.all);
            books.charge();
        }
        !books.is_clogged
    }

    /// Whether the connection is not read until some of its unread frames are gone.
    pub fn is_clogged(&self) -> bool {
        self.books.lock().is_clogged
    }

    pub fn note_taken(&self, frame_len: usize) {
        let mut books = self.books.lock();
        let frames = &mut books.frames;
        frames.all = frames.all.saturating_sub(1);
        if frame_len < SMALL_FRAME && frames.small > 0 {
            frames.kept_bytes -= frames.kept_bytes / frames.small;
            frames.small -= 1;
        }
        books.charge();
    }

    pub fn note_busy_body(&self, is_busy: bool) {
        let mut books = self.books.lock();
        books.busy_bodies = if is_busy { books.busy_bodies + 1 } else { books.busy_bodies - 1 };
    }

    /// For a request that the library hands over.
    pub fn open(self: &Arc<Self>, head_bytes: usize) -> Ticket {
        let mut books = self.books.lock();
        (books.requests, books.arriving) = (books.requests + 1, books.arriving.saturating_sub(1));
        books.has_long_head &= books.arriving > 0;
        let is_refused = (books.arriving == 0 && std::mem::take(&mut books.must_refuse))
            || (head_bytes > USUAL_HEAD && !books.has_room_for(head_bytes));
        let head_bytes = if is_refused { 0 } else { head_bytes };
        books.head_bytes += head_bytes;
        books.refused += usize::from(is_refused);
        books.charge();
        Ticket { account: self.clone(), head_bytes, is_refused }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut books = self.account.books.lock();
        books.requests -= 1;
        books.refused -= usize::from(self.is_refused);
        books.head_bytes -= self.head_bytes;
        books.charge();
    }
}
