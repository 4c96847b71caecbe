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
use crate::backend::channel::{Origin, Precision};
use crate::backend::link::{OutboundMessage, PublishId};
use crate::backend::{Budget, Claim, MESSAGE_OVERHEAD, Permit};
use crate::policy::UpstreamId;
use crate::wire::message::{Head, Message};

pub struct Copies {
    pub(super) list: SmallVec<[Copy; 1]>,
    /// How their returns are recognized. `None` if they are not mandatory.
    pub(super) precision: Option<Precision>,
    pub(super) has_unchecked_user: bool,
    pub(super) charges: Charges,
    /// As published, if the client wants it returned.
    pub(super) original: Option<Head>,
    pub origin: Origin,
}

pub(super) struct Copy {
    pub head: Head,
    pub upstream: UpstreamId,
    pub route: Route,
    pub is_optional: bool,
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
        (!self.is_optional || self.route == Route::Home).then_some(self.upstream)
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
        let size = more + list.iter().map(|copy| copy.head.size() + MESSAGE_OVERHEAD).sum::<usize>();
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
}

impl Copies {
    pub(super) fn awaited(&self) -> Awaited {
        let mut awaited = self.list.iter().filter(|copy| copy.is_awaited);
        let count = awaited.clone().count() as u32;
        let are_optional = awaited.all(|copy| copy.is_optional && copy.route != Route::Home);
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
    #[inline]
    pub fn with_body(self, body: Vec<u8>) -> (Option<Message>, WholeCopies) {
        let Self { list, precision, has_unchecked_user, charges, original, .. } = self;
        let Charges { first, first_upstream, others } = charges;
        let mut bodies = SmallVec::<[(Option<UpstreamId>, Bytes); 1]>::new();
        if list.iter().all(|copy| copy.charged_to().is_some_and(|it| Some(it) == first_upstream)) {
            bodies.push((first_upstream, first.cover(body)));
        } else {
            let (plain, size) = (Bytes::from(body), first.bytes());
            bodies.push((first_upstream, first.cover(plain.clone())));
            for (upstream, mut permit) in others {
                permit.resize(size);
                bodies.push((Some(upstream), permit.cover(plain.clone())));
            }
            bodies.push((None, plain));
        }
        let original = original.map(|head| Message { head, body: bodies[0].1.clone() });
        (original, WholeCopies { list, bodies, precision, has_unchecked_user })
    }
}

pub struct WholeCopies {
    list: SmallVec<[Copy; 1]>,
    /// The same bytes for each upstream, under its own permit. The last is for copies that are charged to none.
    bodies: SmallVec<[(Option<UpstreamId>, Bytes); 1]>,
    precision: Option<Precision>,
    has_unchecked_user: bool,
}

impl WholeCopies {
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Those that the publisher's answer waits for get `id`.
    #[inline]
    pub fn for_each(self, id: PublishId, mut send: impl FnMut(Route, OutboundMessage)) {
        let Self { list, mut bodies, precision, has_unchecked_user } = self;
        let is_only = list.len() == 1;
        for copy in list {
            let Some((_, body)) = bodies.iter_mut().rfind(|it| it.0 == copy.charged_to()) else { continue };
            let body = if is_only { std::mem::take(body) } else { body.clone() };
            let Copy { head, route, is_optional, is_awaited, .. } = copy;
            let (message, publish_id) = (Message { head, body }, is_awaited.then_some(id));
            send(
                route,
                OutboundMessage {
                    message,
                    precision,
                    has_unchecked_user,
                    is_optional,
                    publish_id,
                    was_sent: false,
                },
            );
        }
    }
}
