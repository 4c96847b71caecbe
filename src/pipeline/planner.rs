//! From the rules' decision on a publish to its plan: the checks that need its header, and each copy's way and bytes.

use std::hint::cold_path;
use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use super::copies::{Charges, Copies, Copy, Route};
use super::merge::OnReturn;
use super::plan::Plan;
use super::request::{ClientChannel, Request, Via};
use super::rewrite::{Rewriter, changes_header, restore};
use super::stop::Stop;
use super::vet::vet_for_link;
use crate::auth::Principal;
use crate::backend::channel::{Fingerprint, Origin, Precision, Watch};
use crate::backend::link::OutboundMessage;
use crate::backend::{Budget, MESSAGE_OVERHEAD, Permit, Probes};
use crate::key::{self, REPLY_QUEUE};
use crate::policy::{Decision, Delivery, Refusal};
use crate::wire::content::{ContentHeader, Property};
use crate::wire::handshake::rabbitmq_version;
use crate::wire::message::{Head, Message};

/// Their returns come only at the commit, so waiting would not make room for more.
const MAX_MANDATORY_IN_TRANSACTION: usize = 65_536;

/// `'a` is for what a plan may borrow.
#[derive(Clone, Copy)]
pub struct Planner<'a, 'p> {
    pub principal: &'p Principal,
    pub request: Request<'a>,
    pub header: &'p ContentHeader<'a>,
    pub decision: &'a Decision,
}

impl<'a> Planner<'a, '_> {
    /// `newer` is the decision of the client's successor, if it has one.
    #[inline(always)]
    pub fn authorize(&self, newer: Option<&Decision>) -> Result<(), Box<Refusal>> {
        let Self { principal, header, .. } = *self;
        let limit = match self.request.via {
            Via::Amqp { .. } => principal.snapshot.limits.max_message_bytes.get(),
            Via::Http { .. } => principal.snapshot.limits.max_http_body(),
        };
        if header.body_size > limit as u64 {
            cold_path();
            return Err(Refusal::TooLarge { size: header.body_size, limit }.into());
        }
        if let Some(refusal) = &self.decision.refusal {
            cold_path();
            return Err(refusal.clone());
        }
        // Under the client's own login the broker checks this, and knows who may impersonate.
        if let Some(claimed) = header.user_id
            && principal.borrows_logins()
            && !principal.is_called(claimed)
        {
            cold_path();
            return Err(Refusal::ForgedUser {
                claimed: key::text(claimed),
                login: principal.login.user.clone(),
            }
            .into());
        }
        newer.and_then(|it| it.refusal.clone()).map_or(Ok(()), Err)
    }

    /// The client's own channel, if the delivery takes that.
    ///
    /// An optional copy takes a link even to home, so that its failure cannot close the client's channel.
    /// The exceptions are what only that channel can do.
    #[inline(always)]
    fn channel_for(&self, delivery: &Delivery) -> Option<ClientChannel> {
        let channel = self.request.via.channel()?;
        let needs_channel =
            || channel.is_transactional || self.header.property(Property::ReplyTo) == Some(REPLY_QUEUE);
        (delivery.upstream == self.principal.caller.home && (!delivery.is_optional || needs_channel()))
            .then_some(channel)
    }

    /// What the plan holds is charged to the budget. `fingerprint` is that of the first delivery's address.
    #[inline(always)]
    pub fn plan(
        &self,
        fingerprint: Fingerprint,
        rewriter: &'a mut Rewriter,
        budget: &Arc<Budget>,
        probes: &Probes,
    ) -> Result<(Plan<'a>, OnReturn), Box<Stop>> {
        let wants_return = self.request.via.wants_return();
        let (delivery, channel) = match &self.decision.deliveries[..] {
            [only] if let Some(channel) = self.channel_for(only) => (only, channel),
            [] if !wants_return => return Ok((Plan::Discard, OnReturn::Nothing)),
            _ => return Ok((Plan::Buffer(self.copies(rewriter, budget, probes)?), OnReturn::Nothing)),
        };
        let address = self.decision.address(delivery);
        let header = rewriter.header_for(self.principal, self.request.address, self.header, delivery);
        check_home_copy(header, channel)?;
        if !wants_return {
            let watch = self.is_watched().then_some(Watch { fingerprint, origin: Origin::UNCHANGED });
            return Ok((Plan::Stream { address, header, watch }, OnReturn::Nothing));
        }
        let is_changed = Some(address) != self.request.wire_address
            || changes_header(self.principal, self.header, delivery);
        // `UNCHANGED` saves a hash but can cost a fence, and a transaction has no fences.
        let origin = if is_changed || channel.is_transactional { self.origin() } else { Origin::UNCHANGED };
        let on_return = if is_changed { self.keep_original(budget)? } else { OnReturn::AsIs };
        let watch = Some(Watch { fingerprint: fingerprint.with_header(header), origin });
        Ok((Plan::Stream { address, header, watch }, on_return))
    }

    /// To undo the rewriting in a return.
    #[inline(never)]
    fn keep_original(self, budget: &Arc<Budget>) -> Result<OnReturn, Box<Stop>> {
        let head = Head::new(self.request.address, self.header.payload);
        let mut permit = Permit::new(self.principal.share_of(self.principal.caller.home, budget).clone());
        self.request.urgency.room.take(&mut permit, head.size() + MESSAGE_OVERHEAD)?;
        Ok(OnReturn::Restore(Box::new((head, permit))))
    }

    /// Takes `self` by value, so that the streaming path need not keep it in memory.
    #[inline(never)]
    fn copies(
        self,
        rewriter: &mut Rewriter,
        budget: &Arc<Budget>,
        probes: &Probes,
    ) -> Result<Box<Copies>, Box<Stop>> {
        let Self { principal, request: Request { address, via, arrived, urgency, .. }, header, decision } =
            self;
        let (mut list, precision) = (SmallVec::<[Copy; 1]>::new(), self.precision(probes));
        for delivery in &decision.deliveries {
            let (to, payload) = (
                decision.address(delivery).parts(),
                rewriter.header_for(principal, address, header, delivery),
            );
            let route = match self.channel_for(delivery) {
                Some(channel) => check_home_copy(payload, channel).map(|()| Route::Home)?,
                None if via.is_transactional() => {
                    return Err(Refusal::Unsupported(
                        "a transaction cannot leave the home broker, and this key does",
                    )
                    .into());
                }
                None => vet_for_link(header, to.exchange).map(|()| Route::Link(delivery.upstream))?,
            };
            let is_awaited = route == Route::Home || decision.awaits(delivery, via.asks_if_routed());
            let outbound = Box::new(OutboundMessage {
                message: Message { head: Head::new(to, payload), body: Bytes::new() },
                precision,
                has_unchecked_user: principal.has_unchecked_user(header),
                is_optional: delivery.is_optional,
                publish_id: None,
                was_sent: false,
            });
            list.push(Copy { outbound, upstream: delivery.upstream, route, is_awaited });
        }
        let original = via.wants_return().then(|| {
            let head = Head::new(address, header.payload);
            // With no copy, this is the return itself, and a return has no `BCC`.
            if list.is_empty() && header.has_copies { restore(&head, &head, header.body_size) } else { head }
        });
        let more = arrived.min(header.body_size as usize) + original.as_ref().map_or(0, Head::size);
        Ok(Box::new(Copies {
            charges: Charges::take(&list, more, urgency.room, principal, budget)?,
            list,
            original,
            origin: match decision.deliveries.len() {
                _ if !via.wants_return() => Origin::UNCHANGED,
                0 | 1 => self.origin(),
                _ => Origin::ONE_OF_SEVERAL,
            },
        }))
    }

    /// For the copies of a message that is held whole.
    fn precision(&self, probes: &Probes) -> Option<Precision> {
        match self.request.via {
            // No fence can go between the publishes of a transaction, so all are matched as the streamed ones are.
            Via::Amqp { mandatory: true, channel, .. } if channel.is_transactional => Some(Precision::Header),
            Via::Amqp { mandatory: true, .. } => Some(Precision::Body),
            Via::Amqp { mandatory: false, .. } => self.is_watched().then_some(Precision::Address),
            Via::Http { mandatory } => {
                let returns_replies = |upstream| {
                    let properties =
                        probes.server_properties(&self.principal.snapshot.upstream(upstream).name);
                    properties.as_ref().and_then(rabbitmq_version) < Some([4, 2, 0])
                };
                let may_return_falsely = self.decision.direct_replies(self.header).any(returns_replies)
                    || (mandatory != Some(true) && self.may_be_delayed());
                (!may_return_falsely).then_some(Precision::Body)
            }
        }
    }

    /// Whether keyway makes a publish mandatory on its own, to count what the broker drops.
    #[inline(always)]
    fn is_watched(&self) -> bool {
        self.decision.watch_returns && !self.request.via.is_transactional() && !self.may_be_delayed()
    }

    #[inline(always)]
    fn may_be_delayed(&self) -> bool {
        self.principal.snapshot.may_be_delayed(&self.principal.caller, self.decision, self.header)
    }

    #[inline(always)]
    fn origin(&self) -> Origin {
        Origin::of(self.request.address, self.header)
    }
}

#[inline(always)]
fn check_home_copy(header: &[u8], channel: ClientChannel) -> Result<(), Box<Refusal>> {
    if header.len() > channel.frame_max {
        cold_path();
        return Err(Refusal::HeaderTooLarge { size: header.len(), limit: channel.frame_max }.into());
    }
    if channel.is_transactional && channel.in_flight >= MAX_MANDATORY_IN_TRANSACTION {
        cold_path();
        return Err(Refusal::Unsupported("a transaction can hold at most 65536 mandatory publishes").into());
    }
    Ok(())
}
