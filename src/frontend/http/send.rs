//! One message on its way from any of the endpoints to the brokers.

use std::io::Write;
use std::sync::Arc;

use bytes::Bytes;
use hyper::StatusCode;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::draft::Draft;
use super::{Connection, Problem};
use crate::auth::Principal;
use crate::backend::{Budget, Confirm, Failure, OutboundMessage, Permit, Precision, PublishId, Reply};
use crate::key::{KeyBuf, text};
use crate::metrics::{MetricHandle, Metrics, Protocol};
use crate::pipeline::{Merge, Outcome, WorkerScratch, vet_for_link};
use crate::policy::Refusal;
use crate::wire::MAX_SHORT_STRING;
use crate::wire::address::{Address, Addresses};
use crate::wire::content::ContentHeader;
use crate::wire::handshake::rabbitmq_version;
use crate::wire::message::{Head, Message};

pub struct Outgoing<'a, 'request> {
    pub exchange: &'a [u8],
    pub key: &'a [u8],
    pub draft: &'a Draft<'request>,
    pub body: Bytes,
    /// More than `body` holds, if reading stopped at the limit.
    pub size: u64,
    /// It covers the body.
    pub permit: Permit,
    pub mandatory: Option<bool>,
    /// Whether the sender waits for [`Sent::full_share`]. If not, it is turned away while a share is full.
    pub can_pause: bool,
}

/// A publish whose copies are on their links.
pub struct Sent {
    /// The final key, then the exchange.
    address: Box<[u8]>,
    key_len: usize,
    handle: MetricHandle,
    may_be_unroutable: bool,
    answers: SmallVec<[oneshot::Receiver<Confirm>; 1]>,
    merge: Merge,
    /// An upstream's share of the budget that was used up already.
    pub full_share: Option<Arc<Budget>>,
}

/// A publish that the brokers confirmed.
pub struct Published {
    pub is_routed: bool,
    key: Vec<u8>,
}

impl Connection {
    pub(super) fn send(
        &self,
        principal: &Arc<Principal>,
        outgoing: Outgoing<'_, '_>,
    ) -> Result<Sent, Problem> {
        let Outgoing { exchange, key, draft, body, size, mut permit, mandatory, can_pause } = outgoing;
        let address = Address { exchange: if exchange == b"amq.default" { b"" } else { exchange }, key };
        let metrics = &self.app.metrics;
        WorkerScratch::with(metrics, |WorkerScratch { cache, rewriter, header, .. }| {
            let mut encoded = Addresses::default();
            let place = (exchange.len().max(key.len()) <= MAX_SHORT_STRING).then(|| encoded.add(address));
            let lookup =
                cache.lookup(principal, Protocol::Http, address, place.map(|place| encoded.get(place)));
            header.clear();
            draft.put(header, size);
            let header = &ContentHeader::parse(header).map_err(Problem::bad_request)?;
            let mut verdict = cache.evaluate(lookup, principal, metrics, header);
            let full_share = |delivery| principal.full_share(&self.app.backends.shares, delivery).cloned();
            let full_share = verdict.decision.deliveries.iter().find_map(full_share);
            if full_share.is_some() && !can_pause {
                return Err(Problem::unavailable(
                    "an upstream of this message has its share of max_buffered_bytes waiting already",
                ));
            }
            let limit = principal.snapshot.limits.max_http_body();
            let handle = verdict.admit(principal, metrics, header, limit).map_err(|refusal| *refusal)?;
            let decision = verdict.decision;
            let bucket = self.app.rates.bucket(principal);
            (decision.addressed().try_for_each(|(_, to)| vet_for_link(header, to.exchange)))
                .and_then(|()| bucket.map_or(Ok(()), |bucket| bucket.take().map_err(Refusal::RateLimited)))
                .map_err(|refusal| *verdict.refuse(principal, metrics, refusal))?;

            let returns_replies = |upstream| {
                let properties =
                    self.app.probes.server_properties(&principal.snapshot.upstream(upstream).name);
                properties.as_ref().and_then(rabbitmq_version) < Some([4, 2, 0])
            };
            let is_asked = !decision.direct_replies(header).any(returns_replies)
                && (mandatory == Some(true)
                    || !principal.snapshot.may_be_delayed(&principal.caller, decision, header));
            permit.grow(decision.deliveries.len() * header.payload.len());
            let mut answers = SmallVec::new();
            let shared = std::iter::repeat_n((body, Arc::new(permit)), decision.deliveries.len());
            for (delivery, (body, permit)) in decision.deliveries.iter().zip(shared) {
                let head = Head::new(
                    decision.address(delivery).parts(),
                    rewriter.header_for(principal, address, header, delivery),
                );
                let (reply, answer) = oneshot::channel();
                let parcel = OutboundMessage {
                    message: Message { head, body },
                    on_return: is_asked.then_some(Precision::Body),
                    has_unchecked_user: principal.has_unchecked_user(header),
                    is_optional: delivery.is_optional,
                    publish_id: Some(PublishId::default()),
                    permit,
                };
                let (parcels, reply) = ([Box::new(parcel)].into(), Reply::Once(Some(reply)));
                self.remembered.lock().links.send(&self.app, principal, delivery.upstream, parcels, reply);
                answers.extend(decision.awaits(delivery, true).then_some(answer));
            }

            Ok(Sent {
                address: [&decision.key, address.exchange].concat().into(),
                key_len: decision.key.len(),
                handle,
                may_be_unroutable: mandatory == Some(false),
                merge: Merge::new(answers.len(), decision.deliveries.iter().all(|it| it.is_optional)),
                answers,
                full_share,
            })
        })
    }
}

impl Sent {
    /// Waits for the brokers. It can be dropped and called again.
    pub async fn settled(&mut self, metrics: &Metrics) {
        while let Some(answer) = self.answers.last_mut() {
            let answer = answer
                .await
                .unwrap_or_else(|_| Confirm::Failed(Failure::Unknown("its link ended".into()).into()));
            self.answers.pop();
            if matches!(answer, Confirm::Returned(_)) && self.merge.note_return() {
                metrics.count_returned(self.handle, &self.address[..self.key_len]);
            }
            self.merge.settle(if let Confirm::Failed(failure) = answer { Err(failure) } else { Ok(()) });
        }
    }

    /// Call after [`Sent::settled`].
    pub fn result(mut self, principal: &Principal, metrics: &Metrics) -> Result<Published, Problem> {
        let mut key = self.address.into_vec();
        let exchange = KeyBuf::from_slice(&key[self.key_len..]);
        key.truncate(self.key_len);
        match self.merge.outcome() {
            Outcome::Routed => {
                metrics.note_routed(self.handle);
                Ok(Published { is_routed: true, key })
            }
            Outcome::Unroutable if self.may_be_unroutable => Ok(Published { is_routed: false, key }),
            Outcome::Unroutable => {
                let detail =
                    format!("no binding of exchange '{}' takes key '{}'", text(&exchange), text(&key));
                Err(Problem::new(StatusCode::UNPROCESSABLE_ENTITY, "unroutable", detail))
            }
            Outcome::Failed(failure) => Err(Problem::of_failure(&failure, principal)),
            Outcome::Partial(failure) => Err(Problem::unknown(format!(
                "some destinations confirmed it, and another failed: {failure}"
            ))),
        }
    }

    pub async fn outcome(mut self, principal: &Principal, metrics: &Metrics) -> Result<Published, Problem> {
        self.settled(metrics).await;
        self.result(principal, metrics)
    }
}

impl Published {
    /// Appends the members of a JSON object that has been begun, and ends the line.
    pub fn finish_line(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(if self.is_routed {
            b"\"routed\":true,\"routing_key\":"
        } else {
            b"\"routed\":false,\"routing_key\":"
        });
        let key = str::from_utf8(&self.key).map_or_else(|_| text(&self.key).into(), std::borrow::Cow::from);
        serde_json::to_writer(out.by_ref(), &key).expect("a string can be written to memory");
        out.extend_from_slice(b"}\n");
    }
}
