//! One message on its way from any of the endpoints to the brokers.

use std::io::Write;
use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::Connection;
use super::draft::Draft;
use super::problem::{Kind, Problem};
use crate::auth::Principal;
use crate::backend::link::{Confirm, PublishId, Reply};
use crate::backend::{Budget, Failure, Permit};
use crate::key::{KeyBuf, text};
use crate::metrics::Metrics;
use crate::pipeline::{
    Admitted, Merge, Outcome, Pause, Plan, Request, Route, Stop, Via, Waivers, WorkerScratch,
};
use crate::wire::MAX_SHORT_STRING;
use crate::wire::address::{Address, Addresses};

pub struct Outgoing<'a, 'request> {
    pub exchange: &'a [u8],
    pub key: &'a [u8],
    pub draft: &'a Draft<'request>,
    pub body: Bytes,
    /// More than `body` holds, if reading stopped at the limit.
    pub size: u64,
    /// What has covered the body while it was read.
    pub permit: Option<Permit>,
    pub mandatory: Option<bool>,
    /// Whether the sender waits for [`Sent::full_share`]. If not, it is turned away while a share is full.
    pub can_pause: bool,
}

/// A publish whose copies are on their links.
pub struct Sent {
    /// The final key, then the exchange.
    address: Box<[u8]>,
    key_len: usize,
    may_be_unroutable: bool,
    confirms: SmallVec<[oneshot::Receiver<Confirm>; 1]>,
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
        let Outgoing { exchange, key, draft, body, size, permit, mandatory, can_pause } = outgoing;
        let address = Address { exchange: if exchange == b"amq.default" { b"" } else { exchange }, key };
        let mut encoded = Addresses::default();
        let place = (exchange.len().max(key.len()) <= MAX_SHORT_STRING).then(|| encoded.add(address));
        let (wire_address, via) = (place.map(|place| encoded.get(place)), Via::Http { mandatory });
        // The pipeline charges the message anew.
        drop(permit);
        WorkerScratch::with(&self.app.metrics, |worker| {
            let (mut header, mut full_share) = (std::mem::take(&mut worker.header), None);
            header.clear();
            draft.put(&mut header, size);
            let Admitted { plan, merge, decision, .. } = loop {
                let waivers = Waivers { share: full_share.is_some(), ..Waivers::default() };
                let request = Request { address, wire_address, header: &header, via, waivers };
                match self.app.pipeline.admit(worker, principal, request).map_err(|stop| *stop) {
                    Ok(admitted) => break admitted,
                    Err(Stop::Pause(Pause::ForShare(share))) if can_pause => full_share = Some(share),
                    Err(Stop::Pause(_)) => {
                        return Err(Problem::unavailable(
                            "an upstream of this message has its share of max_buffered_bytes waiting already",
                        ));
                    }
                    Err(Stop::Refusal(refusal)) => return Err((*refusal).into()),
                    Err(Stop::Malformed(error)) => return Err(Problem::bad_request(error)),
                }
            };
            let sent = Sent {
                address: [&decision.key, address.exchange].concat().into(),
                key_len: decision.key.len(),
                may_be_unroutable: mandatory == Some(false),
                confirms: self.send_copies(principal, plan, body),
                merge,
                full_share,
            };
            worker.header = header;
            Ok(sent)
        })
    }

    /// Gives the confirms that the caller waits for.
    fn send_copies(
        &self,
        principal: &Arc<Principal>,
        plan: Plan<'_>,
        body: Bytes,
    ) -> SmallVec<[oneshot::Receiver<Confirm>; 1]> {
        debug_assert!(!matches!(plan, Plan::Stream { .. }), "HTTP has no home channel");
        let mut confirms = SmallVec::new();
        let Plan::Buffer(copies) = plan else { return confirms };
        for (route, copy) in copies.with_body(body, PublishId::default()) {
            let Route::Link(upstream) = route else { unreachable!("HTTP has no home channel") };
            let (sender, receiver) = copy.publish_id.map(|_| oneshot::channel()).unzip();
            self.remembered.lock().links.send(
                &self.app,
                principal,
                upstream,
                [Box::new(copy)].into(),
                Reply::Once(sender),
            );
            confirms.extend(receiver);
        }
        confirms
    }
}

impl Sent {
    /// Waits for the brokers. It can be dropped and called again.
    pub async fn settled(&mut self, metrics: &Metrics) {
        while let Some(confirm) = self.confirms.last_mut() {
            let ended = |_| Confirm::Failed(Failure::Unknown("its link ended".into()).into());
            let (returned, result) = confirm.await.unwrap_or_else(ended).into_parts();
            self.confirms.pop();
            if let Some(message) = returned {
                self.merge.note_return(*message, Some(&self.address[..self.key_len]), metrics);
            }
            self.merge.settle(result);
        }
    }

    /// Call after [`Sent::settled`].
    pub fn result(mut self, principal: &Principal, metrics: &Metrics) -> Result<Published, Problem> {
        let mut key = self.address.into_vec();
        let exchange = KeyBuf::from_slice(&key[self.key_len..]);
        key.truncate(self.key_len);
        match self.merge.outcome(metrics) {
            Outcome::Routed => Ok(Published { is_routed: true, key }),
            Outcome::Unroutable if self.may_be_unroutable => Ok(Published { is_routed: false, key }),
            Outcome::Unroutable => {
                let detail =
                    format!("no binding of exchange '{}' takes key '{}'", text(&exchange), text(&key));
                Err(Problem::new(Kind::Unroutable, detail))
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
