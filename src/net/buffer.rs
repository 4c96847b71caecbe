//! Large buffers make for few system calls. They are borrowed from the thread only while they hold
//! bytes, so an idle connection owns none.

use std::cell::RefCell;

/// How much one read can take.
pub const CAPACITY: usize = 256 << 10;
const MOST_POOLED: usize = 8;

thread_local! {
    static POOL: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// A queue of bytes.
#[derive(Debug, Default)]
pub struct Buffer {
    bytes: Vec<u8>,
    consumed: usize,
}

impl Buffer {
    pub fn pending(&self) -> &[u8] {
        &self.bytes[self.consumed..]
    }

    /// The end to append to.
    pub fn tail(&mut self) -> &mut Vec<u8> {
        if self.bytes.capacity() == 0 {
            self.bytes = POOL.with_borrow_mut(Vec::pop).unwrap_or_else(|| Vec::with_capacity(CAPACITY));
        }
        // Moving no more than was consumed keeps the cost linear, however slowly the bytes leave.
        if self.consumed > 0 && self.consumed >= self.pending().len() {
            self.bytes.drain(..self.consumed);
            self.consumed = 0;
        }
        &mut self.bytes
    }

    pub fn consume(&mut self, count: usize) {
        self.consumed += count;
        if self.pending().is_empty() && self.bytes.capacity() != 0 {
            let mut bytes = std::mem::take(self).bytes;
            bytes.clear();
            POOL.with_borrow_mut(|pool| {
                if pool.len() < MOST_POOLED && bytes.capacity() <= 4 * CAPACITY {
                    pool.push(bytes);
                }
            });
        }
    }

    pub fn clear(&mut self) {
        self.consume(self.pending().len());
    }
}
