//! What becomes of one publish.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Refusal, UpstreamId};
use crate::config::schema::Outcome;
use crate::key::KeyBuf;
use crate::key::shape::{self, Found};
use crate::key::split::Split;
use crate::wire::address::{Address, AddressPlace, Addresses, WireAddress};

/// Filled by [`Snapshot::decide`](super::Snapshot::decide), which reuses its memory.
/// The fields that every publish reads come first.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Decision {
    pub refusal: Option<Box<Refusal>>,
    /// With no refusal and no deliveries, the publish is unroutable.
    pub deliveries: SmallVec<[Delivery; 1]>,
    pub(super) addresses: Addresses,
    /// The bindings and renames that applied, as indexes into the snapshot's rule names.
    pub used: SmallVec<[u32; 4]>,
    /// Whether keyway may set `mandatory` to learn what the broker drops.
    pub watch_returns: bool,
    /// If false, the decision holds for every message to the same address that has no `CC` or `BCC`.
    pub depends_on_headers: bool,
    pub prefix: Prefix,
    /// Whether the final key is known to be printable ASCII.
    pub is_printable: bool,
    /// What else is worth counting or explaining. Most publishes have none.
    pub notes: Vec<Note>,
    /// The final key: the one that grants, contracts, bindings and metrics speak of. Under a rename with
    /// `deliver = "old"`, the deliveries have it in `BCC`.
    pub key: Vec<u8>,
    /// The ids in the final key.
    pub ids: Vec<Found>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Note {
    /// The key was renamed by the rule with this `from`.
    Renamed(Arc<str>),
    /// A rule in report mode would have refused it.
    Reported(Refusal),
    /// An exchange on its way matched no binding, and used its alternate.
    Alternate,
    /// It has these final `CC` and `BCC` keys.
    Copies(Box<Copies>),
}

/// Whether the exchange's rules know the final key's first word.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Prefix {
    Known,
    Unknown,
    /// The rules list no first words. A prefix then counts as known once it has routed.
    #[default]
    Unlisted,
}

/// One copy of the message, for one broker.
#[derive(Debug)]
pub struct Delivery {
    pub upstream: UpstreamId,
    pub(super) address: AddressPlace,
    /// Whether the rules name a queue. Its name is then the key, on the default exchange.
    pub is_to_queue: bool,
    pub is_optional: bool,
    /// Whether consumers will see another key than the one published.
    pub changes_key: bool,
    /// What replaces the message's `CC` and `BCC`, if anything does.
    pub copies: Option<Box<Copies>>,
}

/// The extra routing keys of a message.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Copies {
    pub cc: Vec<KeyBuf>,
    pub bcc: Vec<KeyBuf>,
}

impl Decision {
    #[inline(always)]
    pub(super) fn clear(&mut self) {
        self.deliveries.clear();
        self.addresses.clear();
        self.notes.clear();
        self.used.clear();
        (self.refusal, self.prefix) = (None, Prefix::Unlisted);
    }

    #[inline(always)]
    pub(super) fn set_key(&mut self, key: &Split) {
        self.key.clear();
        self.key.extend_from_slice(key.key());
        self.is_printable = !key.is_unusual();
        shape::find_ids(key, &mut self.ids);
    }

    /// Frees spare capacity before the decision is cached. An earlier, larger decision may have left a lot.
    pub fn shrink(&mut self) {
        self.deliveries.shrink_to_fit();
        self.used.shrink_to_fit();
        self.addresses.shrink_to_fit();
        self.notes.shrink_to(4);
        self.ids.shrink_to(4);
    }

    pub fn outcome(&self) -> Outcome {
        match (&self.refusal, &self.deliveries[..]) {
            (Some(_), _) => Outcome::Refused,
            (None, []) => Outcome::Unroutable,
            (None, _) => Outcome::Routed,
        }
    }

    /// What rules in report mode would have refused it for.
    pub fn reported(&self) -> impl Iterator<Item = &Refusal> {
        self.notes
            .iter()
            .filter_map(|note| if let Note::Reported(refusal) = note { Some(refusal) } else { None })
    }

    /// Where one of the deliveries is published to.
    #[inline]
    pub fn address(&self, delivery: &Delivery) -> WireAddress<'_> {
        self.addresses.get(delivery.address)
    }

    pub fn addressed(&self) -> impl Iterator<Item = (&Delivery, Address<'_>)> {
        self.deliveries.iter().map(|delivery| (delivery, self.address(delivery).parts()))
    }

    /// The keys that renames have added to the `BCC` of one of the deliveries.
    pub fn added_keys<'a>(&self, delivery: &'a Delivery) -> &'a [KeyBuf] {
        let sent = self.notes.iter().find_map(|note| match note {
            Note::Copies(copies) => Some(copies.bcc.len()),
            _ => None,
        });
        delivery.copies.as_ref().and_then(|copies| copies.bcc.get(sent.unwrap_or(0)..)).unwrap_or_default()
    }

    /// Whether the publisher's answer waits for `delivery`. An optional copy holds it up only when the
    /// publisher asks if the message was routed, and nothing else can say.
    pub fn awaits(&self, delivery: &Delivery, is_asked: bool) -> bool {
        !delivery.is_optional || (is_asked && self.deliveries.iter().all(|delivery| delivery.is_optional))
    }
}

impl Copies {
    pub(super) fn map(&self, mut change: impl FnMut(&[u8]) -> KeyBuf) -> Self {
        let mut each = |keys: &[KeyBuf]| keys.iter().map(|key| change(key)).collect();
        Self { cc: each(&self.cc), bcc: each(&self.bcc) }
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.cc.iter().chain(&self.bcc).map(|key| &key[..])
    }
}
