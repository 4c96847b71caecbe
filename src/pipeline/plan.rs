//! How an admitted publish is to be sent.

use super::copies::Copies;
use super::merge::{Awaited, Merge};
use crate::backend::channel::Watch;
use crate::policy::Decision;
use crate::wire::address::WireAddress;

pub struct Admitted<'a> {
    pub plan: Plan<'a>,
    pub merge: Merge,
    pub body_size: u64,
    pub decision: &'a Decision,
}

pub enum Plan<'a> {
    /// One copy, on the client's own channel. The body follows frame by frame.
    Stream { address: WireAddress<'a>, header: &'a [u8], watch: Option<Watch> },
    /// The body is held until it is whole, so that no broker gets a part of it and no link waits for a client.
    Buffer(Box<Copies>),
    /// The rules route it nowhere, and its publisher wants no return.
    Discard,
}

impl Plan<'_> {
    #[inline(always)]
    pub(super) fn awaited(&self) -> Awaited {
        match self {
            Self::Stream { .. } => Awaited::All(1),
            Self::Buffer(copies) => copies.awaited(),
            Self::Discard => Awaited::All(0),
        }
    }
}
