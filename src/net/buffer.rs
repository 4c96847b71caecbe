//! Large buffers make for few system calls. They are borrowed from the thread only while they hold
//! bytes, so an idle connection owns none.

use std::cell::RefCell;

use bytes::Buf;

use crate::wire::output::Output;

/// How much one read can take.
pub const CAPACITY: usize = 256 << 10;
/// For each thread.
const MOST_POOLED_BYTES: usize = 10 * CAPACITY;

thread_local! {
    static POOL: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// A queue of bytes.
#[derive(Debug, Default)]
pub struct Buffer(Output);

impl Buffer {
    /// For input, which has no borrowed bodies.
    #[inline]
    pub fn pending(&self) -> &[u8] {
        self.0.own()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.remaining()
    }

    /// The memory that it holds.
    #[inline]
    pub fn held(&self) -> usize {
        self.0.held()
    }

    /// The end to append to.
    #[inline]
    pub fn tail(&mut self) -> &mut Output {
        if self.0.capacity() == 0 {
            *self.0 = POOL.with_borrow_mut(Vec::pop).unwrap_or_else(|| Vec::with_capacity(CAPACITY));
        }
        self.0.compact();
        &mut self.0
    }

    /// The end to take from. Call [`Buffer::consume`] afterwards.
    #[inline]
    pub(super) fn head(&mut self) -> &mut Output {
        &mut self.0
    }

    #[inline]
    pub fn consume(&mut self, count: usize) {
        self.0.advance(count);
        if self.len() == 0 && self.0.capacity() != 0 {
            give_back(std::mem::take(&mut *std::mem::take(&mut self.0)));
        }
    }

    pub fn clear(&mut self) {
        self.consume(self.len());
    }

    /// Keeps little more memory than its bytes take.
    pub fn trim(&mut self) {
        self.consume(0);
        let needed = self.pending().len();
        if self.0.capacity() > 2 * needed + 4096 {
            give_back(self.0.move_to(Vec::with_capacity(needed)));
        }
    }
}

#[cfg(any(test, feature = "fuzzing"))]
pub fn empty_pool() {
    POOL.take();
}

fn give_back(mut bytes: Vec<u8>) {
    bytes.clear();
    POOL.with_borrow_mut(|pool| {
        let pooled = pool.iter().map(Vec::capacity).sum::<usize>();
        if (CAPACITY..=4 * CAPACITY).contains(&bytes.capacity())
            && pooled + bytes.capacity() <= MOST_POOLED_BYTES
        {
            pool.push(bytes);
        }
    });
}
