//! The copies of a message that is held whole, and what they are charged to.
//!
//! Each upstream that must take the message is charged for it, for as long as its own copies wait. So one that is slow
//! holds nothing of another's share.

use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use super::merge::Awaited;
use super::room::Room;
use super::stop::Stop;
use crate::auth::Principal;
use crate::backend::channel::Origin;
use crate::backend::link::{OutboundMessage, PublishId};
use crate::backend::{Budget, Claim, MESSAGE_OVERHEAD, Permit};
use crate::policy::UpstreamId;
use crate::wire::message::{Head, Message};

pub struct Copies {
    pub(super) list: SmallVec<[Copy; 1]>,
    pub(super) charges: Charges,
    /// As published, if the client wants it returned.
    pub(super) original: Option<Head>,
    pub origin: Origin,
}

pub(super) struct Copy {
    /// It gets its body and its id where it is. Moving it would cost more than all the rest.
    pub outbound: Box<OutboundMessage>,
    pub upstream: UpstreamId,
    pub route: Route,
    pub is_awaited: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// The client's own channel.
    Home,
    Link(UpstreamId),
}

pub(super) struct Charges {
    /// The body is charged here while it arrives. It is the fullest share of those that the message goes to.
    first: Permit,
    /// `None` if no upstream must take the message.
    first_upstream: Option<UpstreamId>,
    others: Vec<(UpstreamId, Permit)>,
}

impl Copy {
    /// An optional copy on a link is charged by the link, which drops it if there is no room.
    fn charged_to(&self) -> Option<UpstreamId> {
        (!self.outbound.is_optional || self.route == Route::Home).then_some(self.upstream)
    }
}

impl Charges {
    /// `more` is for what the message holds besides the heads of its copies.
    #[inline]
    pub fn take(
        list: &[Copy],
        more: usize,
        room: Room,
        principal: &Principal,
        budget: &Arc<Budget>,
    ) -> Result<Self, Box<Stop>> {
        let share_of = |upstream| principal.share_of(upstream, budget);
        let size = more
            + list.iter().map(|copy| copy.outbound.message.head.size() + MESSAGE_OVERHEAD).sum::<usize>();
        let upstreams = || list.iter().filter_map(Copy::charged_to);
        let first_upstream =
            upstreams().reduce(|a, b| if share_of(b).load() > share_of(a).load() { b } else { a });
        let mut others = Vec::<(UpstreamId, Permit)>::new();
        for upstream in upstreams().filter(|&it| Some(it) != first_upstream) {
            if others.iter().all(|other| other.0 != upstream) {
                // It takes no turn here, or two messages could each hold one that the other needs.
                let mut permit = Permit::new(share_of(upstream).clone());
                if room.claim() != Claim::Overdraft && !permit.try_grow(MESSAGE_OVERHEAD, Claim::Optional) {
                    return Err(room.stop(permit.share(), size));
                }
                others.push((upstream, permit));
            }
        }
        let mut first =
            Permit::new(first_upstream.map_or_else(|| principal.clients_share(budget), share_of).clone());
        room.take(&mut first, size.max(MESSAGE_OVERHEAD))?;
        Ok(Self { first, first_upstream, others })
    }

    /// Gives each copy the same bytes under its own upstream's permit, and gives them back under the first.
    fn share_out(self, plain: Bytes, list: &mut [Copy]) -> Bytes {
        let size = self.first.bytes();
        let mut hand_out = |upstream, body: &Bytes| {
            let copies = list.iter_mut().filter(|copy| copy.charged_to() == upstream);
            copies.for_each(|copy| copy.outbound.message.body = body.clone());
        };
        for (upstream, mut permit) in self.others {
            permit.resize(size);
            hand_out(Some(upstream), &permit.cover(plain.clone()));
        }
        let first = self.first.cover(plain.clone());
        hand_out(self.first_upstream, &first);
        hand_out(None, &plain);
        first
    }
}

impl Copies {
    pub(super) fn awaited(&self) -> Awaited {
        let mut awaited = self.list.iter().filter(|copy| copy.is_awaited);
        let count = awaited.clone().count() as u32;
        let are_optional = awaited.all(|copy| copy.outbound.is_optional && copy.route != Route::Home);
        if are_optional { Awaited::Any(count) } else { Awaited::All(count) }
    }

    /// Adds to a body that will have `size` bytes.
    #[inline]
    pub fn append(
        &mut self,
        body: &mut Vec<u8>,
        piece: &[u8],
        size: usize,
        room: Room,
    ) -> Result<(), Box<Stop>> {
        if !self.charges.first.try_reserve(body, piece.len(), size, room.claim()) {
            return Err(room.stop(
                self.charges.first.share(),
                body.capacity().max(piece.len()).min(size - body.capacity()),
            ));
        }
        body.extend_from_slice(piece);
        Ok(())
    }

    pub fn held(&self) -> usize {
        self.charges.first.bytes()
    }

    /// After [`Room::Move`], with the permit that has covered the body so far.
    pub fn take_over(&mut self, from: &Permit) {
        self.charges.first.take_over(from);
    }

    /// Gives the message as it was published, if the client wants it returned, and the copies.
    #[inline(always)]
    pub fn with_body(self, body: Vec<u8>) -> (Option<Message>, WholeCopies) {
        let Self { mut list, charges, original, .. } = self;
        let original = match (&mut list[..], original) {
            ([only], None) if only.charged_to().is_some() => {
                only.outbound.message.body = charges.first.cover(body);
                None
            }
            (list, original) => {
                let body = charges.share_out(body.into(), list);
                original.map(|head| Message { head, body })
            }
        };
        (original, WholeCopies(list))
    }
}

pub struct WholeCopies(SmallVec<[Copy; 1]>);

impl WholeCopies {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Those that the publisher's answer waits for get `id`.
    #[inline(always)]
    pub fn for_each(self, id: PublishId, mut send: impl FnMut(Route, Box<OutboundMessage>)) {
        for Copy { mut outbound, route, is_awaited, .. } in self.0 {
            outbound.publish_id = is_awaited.then_some(id);
            send(route, outbound);
        }
    }
}
