//! A message that is held until it is whole, and then sent to each of its destinations.

use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::{Admitted, Arriving, Sink};
use crate::amqp::channel::{Channel, Mode};
use crate::amqp::context::{Context, Wires};
use crate::insight::Tally;
use crate::policy::{Delivery, Refusal, UpstreamId};
use crate::publish::{Identity, Merge, OnReturn, Rewriter, restore, vet_for_link};
use crate::upstream::{Charge, Fingerprint, Origin, Parcel, Precision, Ticket};
use crate::wire::message::{Head, Message};
use crate::wire::method::{Close, Code, MethodId};

pub struct Gathering {
    identity: Arc<Identity>,
    copies: SmallVec<[Copy; 1]>,
    /// As published, if the client wants it returned.
    original: Option<Head>,
    origin: Origin,
    /// How its returns are recognized. `None` if its copies are not mandatory.
    precision: Option<Precision>,
    merge: Merge,
    has_unchecked_user: bool,
    tally: Tally,
    body: Vec<u8>,
    charge: Arc<Charge>,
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

impl Gathering {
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
        let &Admitted { publish, header, decision, tally, is_watched, .. } = admitted;
        let identity = &context.identity;
        let copy = |delivery: &Delivery| {
            let payload = rewriter.header_for(identity, publish.address, header, delivery);
            let stays = self.stays_on_channel(delivery, identity, header);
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
        Ok(Sink::Gathering(Box::new(Gathering {
            identity: identity.clone(),
            original: publish.mandatory.then(original),
            body: Vec::with_capacity(header.body_size as usize),
            charge: context.budget.charge(size).into(),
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
            has_unchecked_user: identity.has_unchecked_user(header),
            copies,
            merge,
            tally,
        })))
    }

    #[inline(never)]
    pub(super) fn dispatch(&mut self, gathering: Gathering, context: &mut Context, wires: &mut Wires<'_>) {
        let Gathering {
            identity,
            copies,
            original,
            origin,
            precision,
            merge,
            has_unchecked_user,
            tally,
            body,
            charge,
            ..
        } = gathering;
        let body = bytes::Bytes::from(body);
        if copies.is_empty() {
            match original.map(|head| Message { head, body }) {
                Some(message) if self.mode == Mode::Transaction => {
                    self.uncommitted_returns.push((message, charge))
                }
                message => message.into_iter().for_each(|message| self.ledger.queue_return(message)),
            }
            self.ledger.open_settled();
            return;
        }
        let on_return = original.map_or(OnReturn::Nothing, |head| self.keep_for_return(head, context));
        let publish = match merge.is_settled() {
            true => self.ledger.open_settled(),
            false => self.ledger.open(merge, tally, on_return),
        };
        let ticket = Ticket { channel: self.number, incarnation: self.incarnation, publish };
        let shared = std::iter::repeat_n((body, charge), copies.len());
        for (Copy { head, link, is_optional, is_awaited }, (body, charge)) in copies.into_iter().zip(shared) {
            let message = Message { head, body };
            if let Some(upstream) = link {
                let parcel = Parcel {
                    message,
                    on_return: precision,
                    has_unchecked_user,
                    is_optional,
                    ticket: is_awaited.then_some(ticket),
                    charge,
                };
                context.ship(&identity, upstream, Box::new(parcel));
                self.on_links += usize::from(is_awaited);
                continue;
            }
            let fingerprint = precision.map(|precision| Fingerprint::of_message(&message, precision));
            match fingerprint {
                Some(it) if self.mode == Mode::Transaction => {
                    self.home.note_in_transaction(it, origin, &message)
                }
                Some(it) => self.home.separate(it, origin, wires.broker, self.number),
                None => {}
            }
            message.put_publish(wires.broker, self.number, fingerprint.is_some(), context.frame_max);
            if self.is_answered(fingerprint.is_some()) {
                self.home.push(fingerprint, publish);
            } else {
                self.settle(publish, Ok(()), context);
            }
        }
    }

    /// A message that stops arriving must not keep its share of the budget from everyone else.
    pub fn expire_gathering(&mut self, now: Instant, timeout: Duration) {
        if let Arriving::Body { sink: Sink::Gathering(gathering), .. } = &mut self.arriving
            && now - *gathering.stalled_since.get_or_insert(now) >= timeout
        {
            let text = "the rest of a message did not arrive within publish_timeout";
            self.refuse(Close::new(Code::PRECONDITION_FAILED, text).caused_by(MethodId::PUBLISH));
        }
    }
}
