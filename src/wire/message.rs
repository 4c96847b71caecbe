//! Messages that outlive the read buffer.

use bytes::Bytes;

use super::address::{Address, WireAddress};
use super::content::ContentHeader;
use super::frame::{self, Frame, Kind};
use super::method;
use super::output::Output;
use super::{LARGEST_BODY, Malformed};

/// A message without its body: the address and the content header, in one allocation.
#[derive(Debug, Clone)]
pub struct Head {
    bytes: Vec<u8>,
    header_start: usize,
}

impl Head {
    #[inline]
    pub fn new(address: Address<'_>, header: &[u8]) -> Self {
        let mut bytes = Vec::with_capacity(2 + address.exchange.len() + address.key.len() + header.len());
        address.put(&mut bytes);
        let header_start = bytes.len();
        bytes.extend_from_slice(header);
        Self { bytes, header_start }
    }

    #[inline]
    pub fn address(&self) -> WireAddress<'_> {
        WireAddress::from_encoded(&self.bytes[..self.header_start])
    }

    /// The payload of the header frame.
    pub fn header(&self) -> &[u8] {
        &self.bytes[self.header_start..]
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// The frames of the body must follow.
    pub fn put_return(&self, out: &mut Vec<u8>, channel: u16) {
        method::put_return(out, channel, self.address());
        frame::put_payload(out, Kind::Header, channel, self.header());
    }
}

#[derive(Debug, Clone)]
pub struct Message {
    pub head: Head,
    pub body: Bytes,
}

impl Message {
    pub fn size(&self) -> usize {
        self.head.size() + self.body.len()
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub fn put_publish(&self, out: &mut Vec<u8>, channel: u16, mandatory: bool, frame_max: usize) {
        method::Publish::put(out, channel, self.head.address(), mandatory);
        frame::put_content(out, channel, self.head.header(), &self.body, frame_max);
    }

    pub fn put_return(&self, out: &mut Output, channel: u16, frame_max: usize) {
        self.head.put_return(out, channel);
        out.put_body(channel, &self.body, frame_max);
    }
}

/// Collects the content frames that follow a method.
#[derive(Debug)]
pub struct Assembly {
    head: Head,
    body: Vec<u8>,
    body_size: Option<usize>,
}

impl Assembly {
    pub fn new(address: Address<'_>) -> Self {
        Self { head: Head::new(address, &[]), body: Vec::new(), body_size: None }
    }

    /// Whether `frame` completed the message.
    pub fn push(&mut self, frame: Frame<'_>) -> Result<bool, Malformed> {
        let payload = frame.payload();
        match (frame.kind, self.body_size) {
            (Kind::Header, None) => {
                let size = ContentHeader::body_size_of(payload)?;
                if size > LARGEST_BODY as u64 {
                    return Err(Malformed("a message is larger than 512 MiB"));
                }
                self.body_size = Some(size as usize);
                self.head.bytes.extend_from_slice(payload);
            }
            (Kind::Body, Some(size)) if payload.len() <= size - self.body.len() => {
                self.body.extend_from_slice(payload);
            }
            _ => return Err(Malformed::OUT_OF_ORDER),
        }
        Ok(self.body_size == Some(self.body.len()))
    }

    pub fn finish(self) -> Message {
        Message { head: self.head, body: self.body.into() }
    }
}
