//! A message that is held until it is whole, and then sent to each of its destinations.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::{Admitted, ClientFrameState, Sink};
use crate::auth::Principal;
use crate::backend::{Fingerprint, Origin, OutboundMessage, Permit, Precision, PublishId};
use crate::frontend::amqp::channel::{Channel, Mode};
use crate::frontend::amqp::context::{Context, OutBuffers};
use crate::frontend::amqp::ledger::OnReturn;
use crate::metrics::MetricHandle;
use crate::pipeline::{Merge, Rewriter, restore, vet_for_link};
use crate::policy::{Delivery, Refusal, UpstreamId};
use crate::wire::message::{Head, Message};
use crate::wire::method::{Close, Code, MethodId};

pub struct Buffering {
    principal: Arc<Principal>,
    copies: SmallVec<[Copy; 1]>,
    /// As published, if the client wants it returned.
    original: Option<Head>,
    origin: Origin,
    /// How its returns are recognized. `None` if its copies are not mandatory.
    precision: Option<Precision>,
    merge: Merge,
    has_unchecked_user: bool,
    handle: MetricHandle,
    body: Vec<u8>,
    permit: Arc<Permit>,
    /// Set by a tick, and cleared by the next frame.
    stalled_since: Option<Instant>,
}

struct Copy {
    head: Head,
    /// `None` for the client's own channel.
    link: Option<UpstreamId>,
    is_optional: bool,
    is_awaited: bool,
}

impl Buffering {
    #[inline]
    pub(super) fn append(&mut self, piece: &[u8]) {
        self.body.extend_from_slice(piece);
        self.stalled_since = None;
    }
}

impl Channel {
    #[inline(never)]
    pub(super) fn gather(
        &self,
        admitted: &Admitted<'_>,
        context: &Context,
        rewriter: &mut Rewriter,
    ) -> Result<Sink, Refusal> {
        let &Admitted { publish, header, decision, handle, is_watched, .. } = admitted;
        let principal = &context.principal;
        let copy = |delivery: &Delivery| {
            let payload = rewriter.header_for(principal, publish.address, header, delivery);
            let stays = self.stays_on_channel(delivery, principal, header);
            if stays {
                self.check_home_copy(payload, context)?;
            } else if self.mode == Mode::Transaction {
                return Err(Refusal::Unsupported(
                    "a transaction cannot leave the home broker, and this key does",
                ));
            } else {
                vet_for_link(header, decision.address(delivery).parts().exchange)?;
            }
            Ok(Copy {
                head: Head::new(decision.address(delivery).parts(), payload),
                link: (!stays).then_some(delivery.upstream),
                is_optional: delivery.is_optional,
                is_awaited: stays || decision.awaits(delivery, publish.mandatory),
            })
        };
        let copies: SmallVec<_> = decision.deliveries.iter().map(copy).collect::<Result<_, _>>()?;
        let size =
            header.body_size as usize + copies.iter().map(|copy: &Copy| copy.head.size()).sum::<usize>();
        let awaited = copies.iter().filter(|copy| copy.is_awaited);
        let merge = Merge::new(
            awaited.clone().count(),
            awaited.clone().all(|copy| copy.is_optional && copy.link.is_some()),
        );
        let original = || {
            let head = Head::new(publish.address, header.payload);
            // With no copy, this is the return itself, and a return has no `BCC`.
            if copies.is_empty() && header.has_copies { restore(&head, &head) } else { head }
        };
        Ok(Sink::Buffering(Box::new(Buffering {
            principal: principal.clone(),
            original: publish.mandatory.then(original),
            body: Vec::with_capacity(header.body_size as usize),
            permit: context.budget.acquire(size).into(),
            stalled_since: None,
            origin: if publish.mandatory {
                Origin::of(publish.wire_address, header)
            } else {
                Origin::UNCHANGED
            },
            precision: if publish.mandatory {
                Some(Precision::Body)
            } else {
                is_watched.then_some(Precision::Address)
            },
            has_unchecked_user: principal.has_unchecked_user(header),
            copies,
            merge,
            handle,
        })))
    }

    #[inline(never)]
    pub(super) fn dispatch(&mut self, gathering: Buffering, context: &mut Context, out: &mut OutBuffers<'_>) {
        let Buffering {
            principal,
            copies,
            original,
            origin,
            precision,
            merge,
            has_unchecked_user,
            handle,
            body,
            permit,
            ..
        } = gathering;
        let body = bytes::Bytes::from(body);
        if copies.is_empty() {
            match original.map(|head| Message { head, body }) {
                Some(message) if self.mode == Mode::Transaction => {
                    self.uncommitted_returns.push((message, permit))
                }
                message => message.into_iter().for_each(|message| self.ledger.queue_return(message)),
            }
            self.ledger.open_settled();
            return;
        }
        let on_return = original.map_or(OnReturn::Nothing, |head| self.keep_for_return(head, context));
        let publish = match merge.is_settled() {
            true => self.ledger.open_settled(),
            false => self.ledger.open(merge, handle, on_return),
        };
        let publish_id = PublishId { channel: self.number, incarnation: self.incarnation, publish };
        let shared = std::iter::repeat_n((body, permit), copies.len());
        for (Copy { head, link, is_optional, is_awaited }, (body, permit)) in copies.into_iter().zip(shared) {
            let message = Message { head, body };
            if let Some(upstream) = link {
                let parcel = OutboundMessage {
                    message,
                    on_return: precision,
                    has_unchecked_user,
                    is_optional,
                    publish_id: is_awaited.then_some(publish_id),
                    permit,
                };
                context.ship(&principal, upstream, Box::new(parcel));
                self.on_links += usize::from(is_awaited);
                continue;
            }
            let fingerprint = precision.map(|precision| Fingerprint::of_message(&message, precision));
            match fingerprint {
                Some(it) if self.mode == Mode::Transaction => {
                    self.home.note_in_transaction(it, origin, &message)
                }
                Some(it) => self.home.separate(it, origin, out.broker, self.number),
                None => {}
            }
            message.put_publish(out.broker, self.number, fingerprint.is_some(), context.frame_max);
            if self.is_answered(fingerprint.is_some()) {
                self.home.push(fingerprint, publish);
            } else {
                self.settle(publish, Ok(()), context);
            }
        }
    }

    /// A message that stops arriving must not keep its share of the budget from everyone else.
    pub fn expire_gathering(&mut self, now: Instant, timeout: Duration) {
        if let ClientFrameState::Body { sink: Sink::Buffering(gathering), .. } = &mut self.arriving
            && now - *gathering.stalled_since.get_or_insert(now) >= timeout
        {
            let text = "the rest of a message did not arrive within publish_timeout";
            self.refuse(Close::new(Code::PRECONDITION_FAILED, text).caused_by(MethodId::PUBLISH));
        }
    }
}
