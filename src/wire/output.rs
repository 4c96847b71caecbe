//! Bytes on their way to a socket. A large body is not copied into them, but written from where it is.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::{Deref, DerefMut};

use bytes::{Buf, Bytes};

use super::frame::{self, Kind};

/// Up to this size, a copy is cheaper than another piece for the kernel to gather.
const LARGEST_COPIED: usize = 32 << 10;
/// Past so many waiting bytes no body is copied, so that each stays charged to its own message until it is written.
const MOST_COPIED: usize = 256 << 10;

/// It dereferences to the bytes that are not borrowed, which can be appended to.
#[derive(Debug, Default)]
pub struct Output {
    own: Vec<u8>,
    /// How many of `own` are gone already.
    consumed: usize,
    /// Each goes before the byte of `own` with that index.
    borrowed: VecDeque<(usize, Bytes)>,
    borrowed_len: usize,
}

impl Output {
    /// Appends the frames of a message's body. An empty body has none.
    #[inline]
    pub fn put_body(&mut self, channel: u16, body: &Bytes, frame_max: usize) {
        if body.len() <= LARGEST_COPIED && self.remaining() < MOST_COPIED {
            return frame::put_body(&mut self.own, channel, body, frame_max);
        }
        for chunk in body.chunks(frame_max - frame::OVERHEAD) {
            self.own.extend_from_slice(&frame::prefix(Kind::Body, channel, chunk.len()));
            self.borrowed.push_back((self.own.len(), body.slice_ref(chunk)));
            self.borrowed_len += chunk.len();
            self.own.push(frame::END);
        }
    }

    /// The memory that it holds, apart from borrowed bodies.
    #[inline]
    pub fn held(&self) -> usize {
        self.own.capacity() + self.borrowed.capacity() * size_of::<(usize, Bytes)>()
    }

    /// Forgets what is consumed, if that moves no more bytes than were. So the cost stays linear.
    #[inline]
    pub fn compact(&mut self) {
        if self.consumed > 0 && self.consumed >= self.own.len() - self.consumed {
            self.own.drain(..self.consumed);
            self.rebase();
        }
    }

    /// Moves the remaining bytes into `next`, which must be empty, and gives back the vector that had them.
    pub fn move_to(&mut self, mut next: Vec<u8>) -> Vec<u8> {
        next.extend_from_slice(&self.own[self.consumed..]);
        self.rebase();
        self.borrowed.shrink_to_fit();
        std::mem::replace(&mut self.own, next)
    }

    fn rebase(&mut self) {
        self.borrowed.iter_mut().for_each(|(at, _)| *at -= self.consumed);
        self.consumed = 0;
    }

    /// The remaining bytes that are not borrowed.
    #[inline]
    pub fn own(&self) -> &[u8] {
        &self.own[self.consumed..]
    }

    fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let starts = [self.consumed].into_iter().chain(self.borrowed.iter().map(|it| it.0));
        let last = &self.own[self.borrowed.back().map_or(self.consumed, |it| it.0)..];
        let pairs = starts.zip(&self.borrowed).flat_map(|(start, (at, body))| [&self.own[start..*at], body]);
        pairs.chain([last]).filter(|piece| !piece.is_empty())
    }
}

impl Buf for Output {
    #[inline]
    fn remaining(&self) -> usize {
        self.own.len() - self.consumed + self.borrowed_len
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        if self.borrowed.is_empty() { self.own() } else { self.pieces().next().unwrap_or_default() }
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        slices.iter_mut().zip(self.pieces()).map(|(slice, piece)| *slice = IoSlice::new(piece)).count()
    }

    #[inline]
    fn advance(&mut self, mut count: usize) {
        while let Some((at, body)) = self.borrowed.front_mut()
            && count > *at - self.consumed
        {
            count -= *at - std::mem::replace(&mut self.consumed, *at);
            let taken = count.min(body.len());
            body.advance(taken);
            (count, self.borrowed_len) = (count - taken, self.borrowed_len - taken);
            self.borrowed.pop_front_if(|(_, body)| body.is_empty());
        }
        self.consumed += count;
    }
}

impl Deref for Output {
    type Target = Vec<u8>;

    #[inline]
    fn deref(&self) -> &Vec<u8> {
        &self.own
    }
}

impl DerefMut for Output {
    #[inline]
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.own
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(60))]

        #[test]
        fn it_gives_the_bytes_of_a_plain_vector(steps in prop::collection::vec((0..100_000usize, 0..90_000usize, 0..3), 1..12)) {
            let (mut output, mut expected, mut written) = (Output::default(), Vec::new(), Vec::new());
            for (size, taken, tidying) in steps {
                let body = Bytes::from_iter((0..size).map(|index| (index % 251) as u8));
                output.put_body(1, &body, 20_000);
                frame::put_body(&mut expected, 1, &body, 20_000);
                written.extend(output.copy_to_bytes(taken.min(output.remaining())));
                match tidying {
                    0 => output.compact(),
                    1 => drop(output.move_to(Vec::new())),
                    _ => {}
                }
            }
            written.extend(output.pieces().flatten());
            prop_assert!(written == expected);
        }
    }
}
