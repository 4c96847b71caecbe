//! Recognizing a returned message. A return has no delivery tag, only what was published.
//!
//! RabbitMQ returns a message as it would have queued it: with its headers sorted, and without `BCC` or
//! repeated names. It respells `expiration` and fills in `reply_to`, and interceptors set the timestamp or
//! add any header. So a fingerprint takes only the address, the body and the headers that keyway writes.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::LazyLock;

use foldhash::fast::RandomState;

use crate::wire::address::{Address, WireAddress};
use crate::wire::content::{CC, ContentHeader, ORIGINAL_EXCHANGE, ORIGINAL_KEY};
use crate::wire::message::Head;

/// Of a body, only so many bytes are hashed. Two that start alike and are equally long only cost a fence.
pub(super) const HASHED_BODY: usize = 4096;

pub(super) static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Fingerprint {
    pub(super) hash: u64,
    pub(super) precision: Precision,
}

/// What a fingerprint covers. Each also covers what the one before does.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Precision {
    /// Enough for a return that only moves a metric.
    #[default]
    Address,
    /// Enough to pass a return on to a client, as long as it is the publish's only delivery.
    Header,
    /// Needed where it matters which publish it was.
    Body,
}

/// A hash of all that keyway may rewrite in a publish. Returns of the same origin are restored alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Origin(u64);

/// How to recognize the return of a mandatory delivery.
#[derive(Debug, Clone, Copy)]
pub struct Watch {
    pub fingerprint: Fingerprint,
    pub origin: Origin,
}

impl Fingerprint {
    #[inline]
    pub fn of_address(address: WireAddress<'_>) -> Self {
        let mut hasher = HASHER.build_hasher();
        hasher.write(address.bytes());
        Self { hash: hasher.finish(), precision: Precision::Address }
    }

    /// From the fingerprint of an address, and the payload of the header frame.
    pub fn with_header(self, payload: &[u8]) -> Self {
        let mut hasher = HASHER.build_hasher();
        hasher.write_u64(self.hash);
        if let Ok(header) = ContentHeader::parse(payload) {
            hash_rewritten_headers(&header, &mut hasher);
        }
        Self { hash: hasher.finish(), precision: Precision::Header }
    }

    /// `body` may end after [`HASHED_BODY`] bytes.
    #[inline]
    pub fn of_message(head: &Head, body: &[u8], precision: Precision) -> Self {
        let address = Self::of_address(head.address());
        match precision {
            Precision::Address => address,
            Precision::Header => address.with_header(head.header()),
            Precision::Body => {
                let (start, size) =
                    (&body[..body.len().min(HASHED_BODY)], ContentHeader::body_size_of(head.header()).ok());
                Self {
                    hash: HASHER.hash_one((address.with_header(head.header()).hash, size, start)),
                    precision,
                }
            }
        }
    }
}

impl Origin {
    /// Of a publish that reaches the broker as it was.
    pub const UNCHANGED: Self = Self(0);
    /// Of a publish with other deliveries, whose return therefore stands for no other publish's.
    pub const ONE_OF_SEVERAL: Self = Self(2);

    pub fn of(address: Address<'_>, header: &ContentHeader<'_>) -> Self {
        let mut hasher = HASHER.build_hasher();
        (address.exchange, address.key, header.user_id).hash(&mut hasher);
        hash_rewritten_headers(header, &mut hasher);
        Self(hasher.finish() | 1)
    }
}

/// Of a repeated name, the broker keeps the first.
fn hash_rewritten_headers(header: &ContentHeader<'_>, hasher: &mut impl Hasher) {
    if header.headers.0.is_empty() {
        return;
    }
    for name in [ORIGINAL_KEY, ORIGINAL_EXCHANGE] {
        header.headers.get(name).into_iter().for_each(|value| (name, value.bytes).hash(hasher));
    }
    header.copies(CC).into_iter().flat_map(|keys| keys.strings()).for_each(|key| key.hash(hasher));
}
