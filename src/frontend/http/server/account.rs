//! Charging what the HTTP library holds for one connection.
//!
//! The library does not say what that is, so it is worked out from the frames that it is given. Its tables grow to the
//! most that a connection has had at one time, and never shrink.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::backend::{Budget, Claim, Permit, Purpose, Share};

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
/// Larger frames fill most of their buffers, and the request that leaves them unread is charged for its window.
pub const SMALL_FRAME: usize = 8 << 10;

pub struct Account {
    books: Mutex<Books>,
    /// Counts the polls of the connection. After each, the library has handed over every request that it was given.
    turn: AtomicUsize,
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
    /// Whether the last of `arriving` was let in only to be refused.
    must_refuse: bool,
    /// The requests under way that were. Until they are answered, no other is.
    refused: usize,
    frames: UnreadFrames,
    /// The bodies that are not waiting for their next frame.
    busy_bodies: usize,
}

#[derive(Default)]
struct UnreadFrames {
    all: usize,
    most: usize,
    small: usize,
    /// What has been read since there was no small one.
    read_since: usize,
}

/// One HTTP/2 request, until its reply is written and its body is dropped.
pub struct Ticket {
    pub account: Arc<Account>,
    head_bytes: usize,
    /// There is no room for it.
    pub is_refused: bool,
}

impl UnreadFrames {
    fn bytes(&self) -> usize {
        self.most * FRAME_SLOT + self.read_since.min(self.small * READ_BUFFER)
    }
}

impl Books {
    fn bytes(&self) -> usize {
        let requests = self.requests + self.arriving;
        requests * REQUEST
            + self.most_requests * STREAM_SLOT
            + self.head_bytes
            + usize::from(self.has_long_head) * LONG_HEAD
            + self.frames.bytes()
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
            must_refuse: false,
            refused: 0,
            frames: UnreadFrames::default(),
            busy_bodies: 0,
        };
        Arc::new(Self { books: books.into(), turn: 0.into() })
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
        books.has_long_head
    }

    pub fn end_long_head(&self) {
        let mut books = self.books.lock();
        books.has_long_head = false;
        books.charge();
    }

    /// For a HEADERS frame. False if it must wait.
    pub fn let_in_request(&self) -> bool {
        let mut books = self.books.lock();
        let count = books.requests + books.arriving;
        let more = REQUEST + usize::from(count >= books.most_requests) * STREAM_SLOT;
        if books.must_refuse {
            return false;
        }
        if count > 0 && !books.has_room_for(more) {
            // A tenant's open requests may need frames from behind this one, so it cannot wait for them to end.
            books.must_refuse = books.has_tenant && books.refused == 0;
            if !books.must_refuse {
                return false;
            }
        }
        books.arriving += 1;
        books.charge();
        true
    }

    /// For a DATA frame. False if it must wait.
    pub fn let_in_data(&self, is_small: bool) -> bool {
        let mut books = self.books.lock();
        if books.frames.all > 0 && books.frames.bytes() > ALLOWANCE && !books.has_room_for(FRAME_SLOT) {
            return false;
        }
        let frames = &mut books.frames;
        (frames.all, frames.small) = (frames.all + 1, frames.small + usize::from(is_small));
        frames.most = frames.most.max(frames.all);
        true
    }

    /// After the frames in them were let in.
    pub fn note_read(&self, bytes: usize) {
        let mut books = self.books.lock();
        books.frames.read_since = if books.frames.small > 0 { books.frames.read_since + bytes } else { 0 };
        books.charge();
    }

    pub fn note_taken(&self, frame_len: usize) {
        let mut books = self.books.lock();
        let frames = &mut books.frames;
        frames.all = frames.all.saturating_sub(1);
        frames.small = frames.small.saturating_sub(usize::from(frame_len < SMALL_FRAME));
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
