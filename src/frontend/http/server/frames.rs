//! Finding the starts of HTTP/2 frames in a stream of bytes.

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const END_HEADERS: u8 = 4;
pub const PADDED: u8 = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FrameHead {
    pub len: usize,
    pub kind: u8,
    pub flags: u8,
}

#[derive(Default)]
pub struct Frames {
    /// How much of the preface has come.
    greeted: usize,
    is_http1: bool,
    head: [u8; 9],
    head_len: usize,
    payload_left: usize,
}

impl Frames {
    pub fn is_http1(&self) -> bool {
        self.is_http1
    }

    /// Gives how many of the next `bytes` pass. It stops inside the head of the first frame that `lets_in` turns down.
    pub fn scan(&mut self, bytes: &[u8], mut lets_in: impl FnMut(FrameHead) -> bool) -> usize {
        let mut passed = bytes.len().min(PREFACE.len() - self.greeted);
        self.is_http1 |= !PREFACE[self.greeted..].starts_with(&bytes[..passed]);
        if self.is_http1 {
            return bytes.len();
        }
        self.greeted += passed;
        loop {
            let skipped = self.payload_left.min(bytes.len() - passed);
            (passed, self.payload_left) = (passed + skipped, self.payload_left - skipped);
            let Some(&byte) = bytes.get(passed) else { return passed };
            self.head[self.head_len] = byte;
            if self.head_len + 1 == self.head.len() {
                let [high, middle, low, kind, flags, ..] = self.head;
                let len = u32::from_be_bytes([0, high, middle, low]) as usize;
                if !lets_in(FrameHead { len, kind, flags }) {
                    return passed;
                }
                self.payload_left = len;
            }
            (passed, self.head_len) = (passed + 1, (self.head_len + 1) % self.head.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(500))]

        #[test]
        fn each_frame_is_found_once_whatever_the_pieces_and_the_pauses(
            heads in prop::collection::vec((0..300usize, 0..10u8, any::<u8>()), 0..10),
            piece in 1..400usize,
        ) {
            let heads = Vec::from_iter(heads.into_iter().map(|(len, kind, flags)| FrameHead { len, kind, flags }));
            let mut stream = PREFACE.to_vec();
            for FrameHead { len, kind, flags } in &heads {
                stream.extend([0, (len >> 8) as u8, *len as u8, *kind, *flags, 0, 0, 0, 1]);
                stream.extend(vec![1; *len]);
            }
            let (mut frames, mut rest, mut found, mut is_open) = (Frames::default(), &stream[..], Vec::new(), true);
            while !rest.is_empty() {
                let passed = frames.scan(&rest[..piece.min(rest.len())], |head| {
                    is_open = !is_open;
                    found.extend(is_open.then_some(head));
                    is_open
                });
                rest = &rest[passed..];
            }
            prop_assert_eq!(found, heads);
        }
    }

    #[test]
    fn what_only_begins_like_the_preface_is_http1() {
        let mut frames = Frames::default();
        assert_eq!((frames.scan(b"P", |_| false), frames.is_http1()), (1, false));
        assert_eq!((frames.scan(&[b'O'; 99], |_| false), frames.is_http1()), (99, true));
    }
}
