//! A return whose frames are still arriving. Its body is passed on or dropped frame by frame, and never held whole.

use super::fingerprint::HASHED_BODY;
use crate::wire::Malformed;
use crate::wire::address::Address;
use crate::wire::content::ContentHeader;
use crate::wire::frame::{Frame, Kind};
use crate::wire::message::Head;

pub struct Returning {
    pub head: Head,
    /// `None` until the header is there.
    left: Option<u64>,
    pub body: BodyUse,
}

pub enum BodyUse {
    /// It is not known yet which delivery this is for. These are the first bytes of the body.
    Identify(Vec<u8>),
    Relay,
    Drop,
}

impl Returning {
    pub fn new(address: Address<'_>) -> Self {
        Self { head: Head::new(address, &[]), left: None, body: BodyUse::Identify(Vec::new()) }
    }

    pub fn push(&mut self, frame: Frame<'_>) -> Result<(), Malformed> {
        let payload = frame.payload();
        self.left = Some(match (frame.kind, self.left) {
            (Kind::Header, None) => {
                self.head = Head::new(self.head.address().parts(), payload);
                ContentHeader::body_size_of(payload)?
            }
            (Kind::Body, Some(left)) => {
                if let BodyUse::Identify(start) = &mut self.body {
                    start.extend_from_slice(&payload[..payload.len().min(HASHED_BODY - start.len())]);
                }
                left.checked_sub(payload.len() as u64).ok_or(Malformed::OUT_OF_ORDER)?
            }
            _ => return Err(Malformed::OUT_OF_ORDER),
        });
        Ok(())
    }

    pub fn is_whole(&self) -> bool {
        self.left == Some(0)
    }
}
