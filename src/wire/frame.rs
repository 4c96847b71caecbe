//! Splitting a byte stream into frames, and writing them.

use super::reader::put_sized;

pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x00\x09\x01";
pub const HEARTBEAT: &[u8; 8] = b"\x08\x00\x00\x00\x00\x00\x00\xCE";
/// Type, channel and size before the payload, and the end marker after it.
pub const OVERHEAD: usize = PREFIX + 1;
/// The smallest `frame_max` that a peer may negotiate.
pub const MIN_FRAME_MAX: usize = 4096;
/// The largest that keyway negotiates, whatever the broker allows.
pub const MAX_FRAME_MAX: usize = 1 << 20;
/// RabbitMQ sends content headers larger than the negotiated `frame_max`, so this limit applies to its frames.
pub const MAX_BROKER_PAYLOAD: usize = 8 << 20;

const PREFIX: usize = 7;
pub(super) const END: u8 = 0xCE;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Method = 1,
    Header = 2,
    Body = 3,
    Heartbeat = 8,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("unknown frame type {0}")]
    UnknownKind(u8),
    #[error("a frame of {size} bytes is larger than the limit of {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("a frame does not end with the end marker")]
    BadEnd,
}

#[derive(Debug, Clone, Copy)]
pub struct Frame<'a> {
    pub kind: Kind,
    pub channel: u16,
    /// The whole frame, as it arrived.
    pub bytes: &'a [u8],
}

impl<'a> Frame<'a> {
    /// The first frame of `input`, or `None` until all of it is there.
    /// An oversized frame is refused as soon as it is announced.
    #[inline]
    pub fn split(input: &'a [u8], max_payload: usize) -> Result<Option<Self>, FrameError> {
        let Some(&[kind, c0, c1, s0, s1, s2, s3]) = input.first_chunk::<PREFIX>() else { return Ok(None) };
        let kind = match kind {
            1 => Kind::Method,
            2 => Kind::Header,
            3 => Kind::Body,
            8 => Kind::Heartbeat,
            other => return Err(FrameError::UnknownKind(other)),
        };
        let size = u32::from_be_bytes([s0, s1, s2, s3]) as usize;
        if size > max_payload {
            return Err(FrameError::TooLarge { size, limit: max_payload });
        }
        match input.get(..size + OVERHEAD) {
            None => Ok(None),
            Some(bytes @ [.., END]) => Ok(Some(Self { kind, channel: u16::from_be_bytes([c0, c1]), bytes })),
            Some(_) => Err(FrameError::BadEnd),
        }
    }

    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        &self.bytes[PREFIX..self.bytes.len() - 1]
    }
}

/// Whether `input` starts with a whole body frame of this size.
#[inline]
pub fn starts_with_body(input: &[u8], channel: u16, size: u64) -> bool {
    let prefix = (Kind::Body as u64) << 48 | u64::from(channel) << 32 | size;
    size < u64::from(u32::MAX)
        && input.len() as u64 >= size + OVERHEAD as u64
        && input.first_chunk().is_some_and(|&start| u64::from_be_bytes(start) >> 8 == prefix)
}

/// If `input` from `start` on is an unfinished body frame, makes a whole frame of what is there and begins another.
/// A body can be cut into frames anywhere, so this lets a large frame pass through a small buffer.
pub fn finish_partial_body(input: &mut Vec<u8>, start: usize) {
    let Some(&[3, c0, c1, s0, s1, s2, s3]) = input[start..].first_chunk::<PREFIX>() else { return };
    let (channel, size) = (u16::from_be_bytes([c0, c1]), u32::from_be_bytes([s0, s1, s2, s3]) as usize);
    let present = input.len() - start - PREFIX;
    if (1..size).contains(&present) && size <= MAX_FRAME_MAX {
        input[start..start + PREFIX].copy_from_slice(&prefix(Kind::Body, channel, present));
        input.push(END);
        input.extend_from_slice(&prefix(Kind::Body, channel, size - present));
    }
}

/// The size of the frame that `input` starts with, if that is unfinished and is no body frame.
pub fn unfinished_size(input: &[u8]) -> Option<usize> {
    let &[kind, _, _, s0, s1, s2, s3] = input.first_chunk::<PREFIX>()?;
    let size = u32::from_be_bytes([s0, s1, s2, s3]) as usize + OVERHEAD;
    (kind != Kind::Body as u8 && input.len() < size).then_some(size)
}

pub(super) fn prefix(kind: Kind, channel: u16, size: usize) -> [u8; PREFIX] {
    let ([c0, c1], [s0, s1, s2, s3]) = (channel.to_be_bytes(), (size as u32).to_be_bytes());
    [kind as u8, c0, c1, s0, s1, s2, s3]
}

/// Appends one frame whose payload is what `fill` writes.
#[inline(always)]
pub fn put(out: &mut Vec<u8>, kind: Kind, channel: u16, fill: impl FnOnce(&mut Vec<u8>)) {
    let [high, low] = channel.to_be_bytes();
    out.extend_from_slice(&[kind as u8, high, low]);
    put_sized(out, fill);
    out.push(END);
}

/// Appends a frame whose payload is these three in a row. Knowing their sizes spares steps on the data path.
#[inline(always)]
pub fn put_parts<const START: usize, const FINISH: usize>(
    out: &mut Vec<u8>,
    kind: Kind,
    channel: u16,
    start: [u8; START],
    middle: &[u8],
    finish: [u8; FINISH],
) {
    let size = START + middle.len() + FINISH;
    let prefix = (kind as u64) << 56 | u64::from(channel) << 40 | (size as u64) << 8;
    let (mut before, mut after) = ([0; 16], [END; 2]);
    before[..8].copy_from_slice(&prefix.to_be_bytes());
    before[PREFIX..PREFIX + START].copy_from_slice(&start);
    after[..FINISH].copy_from_slice(&finish);
    out.extend_from_slice(&before[..PREFIX + START]);
    out.extend_from_slice(middle);
    out.extend_from_slice(&after[..=FINISH]);
}

#[inline(always)]
pub fn put_payload(out: &mut Vec<u8>, kind: Kind, channel: u16, payload: &[u8]) {
    put_parts(out, kind, channel, [], payload, []);
}

/// Appends a message's header frame and its body frames. An empty body has none.
pub fn put_content(out: &mut Vec<u8>, channel: u16, header: &[u8], body: &[u8], frame_max: usize) {
    put_payload(out, Kind::Header, channel, header);
    put_body(out, channel, body, frame_max);
}

#[inline]
pub fn put_body(out: &mut Vec<u8>, channel: u16, body: &[u8], frame_max: usize) {
    for chunk in body.chunks(frame_max - OVERHEAD) {
        put_payload(out, Kind::Body, channel, chunk);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_frame_can_be_finished_at_any_byte() {
        let mut whole = Vec::new();
        put_payload(&mut whole, Kind::Body, 513, b"hello");
        for cut in 0..=whole.len() {
            let (mut input, mut body, mut used) = ([b"x", &whole[..cut]].concat(), Vec::new(), 1);
            finish_partial_body(&mut input, 1);
            assert_eq!(Frame::split(&input[1..], 5).unwrap().is_some(), matches!(cut, 8..=11 | 13), "{cut}");
            input.extend_from_slice(&whole[cut..]);
            while let Some(frame) = Frame::split(&input[used..], 5).unwrap() {
                assert!(frame.channel == 513 && !frame.payload().is_empty());
                body.extend_from_slice(frame.payload());
                used += frame.bytes.len();
            }
            assert_eq!((&body[..], used), (&b"hello"[..], input.len()));
        }
    }

    #[test]
    fn a_frame_appears_only_once_it_is_whole() {
        let mut bytes = Vec::new();
        put(&mut bytes, Kind::Body, 513, |out| out.extend_from_slice(b"hello"));
        for cut in 0..bytes.len() {
            assert!(Frame::split(&bytes[..cut], 4096).unwrap().is_none());
        }
        let frame = Frame::split(&bytes, 4096).unwrap().unwrap();
        assert_eq!((frame.kind, frame.channel, frame.payload()), (Kind::Body, 513, &b"hello"[..]));
    }

    #[test]
    fn bad_frames_are_named() {
        let error = |bytes: &[u8]| Frame::split(bytes, 4096).unwrap_err();
        assert_eq!(error(b"\x03\0\x01\0\0\x10\x01"), FrameError::TooLarge { size: 4097, limit: 4096 });
        assert_eq!(error(b"GET / HTTP/1.1"), FrameError::UnknownKind(b'G'));
        assert_eq!(error(b"\x08\0\0\0\0\0\0\0"), FrameError::BadEnd);
    }
}
