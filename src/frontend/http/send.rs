//! One message on its way from any of the endpoints to the brokers.

use std::io::Write;
use std::sync::Arc;

use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::Connection;
use super::authentication::Caller;
use super::draft::Draft;
use super::problem::{Kind, Problem};
use super::upload::Upload;
use crate::auth::Principal;
use crate::backend::link::{Confirm, PublishId, Reply};
use crate::backend::{Failure, Permit, Turn};
use crate::key::{KeyBuf, text};
use crate::metrics::Metrics;
use crate::pipeline::{
    Admitted, Merge, Outcome, Pause, Plan, Request, Room, Route, Stop, Urgency, Via, WorkerScratch,
};
use crate::wire::MAX_SHORT_STRING;
use crate::wire::address::{Address, Addresses};

/// It owns all its parts, so that its request's text can go while it waits for room.
pub struct Outgoing {
    /// The exchange, the key and the payload of the header frame.
    head: Vec<u8>,
    exchange_len: usize,
    key_len: usize,
    body: Vec<u8>,
    mandatory: Option<bool>,
}

impl Outgoing {
    /// `size` is more than `body` holds, if reading stopped at the limit.
    #[inline]
    pub fn new(
        to: Address<'_>,
        draft: &Draft<'_>,
        body: Vec<u8>,
        size: u64,
        mandatory: Option<bool>,
    ) -> Self {
        let exchange = if to.exchange == b"amq.default" { b"" } else { to.exchange };
        let mut head = Vec::with_capacity(exchange.len() + to.key.len() + 256);
        head.extend_from_slice(exchange);
        head.extend_from_slice(to.key);
        draft.put(&mut head, size);
        Self { head, exchange_len: exchange.len(), key_len: to.key.len(), body, mandatory }
    }

    pub fn held(&self) -> usize {
        self.head.capacity() + self.body.capacity()
    }
}

/// A publish whose copies are on their links.
pub struct Sent {
    /// The final key, then the exchange.
    address: Box<[u8]>,
    key_len: usize,
    may_be_unroutable: bool,
    confirms: SmallVec<[oneshot::Receiver<Confirm>; 1]>,
    merge: Merge,
    borrows_logins: bool,
}

/// A publish that the brokers confirmed.
pub struct Published {
    pub is_routed: bool,
    key: Vec<u8>,
}

/// Waits for room in the budget, for up to `publish_timeout`. `upload` has covered the message so far.
#[inline]
pub(super) async fn send(
    caller: &mut Caller<'_>,
    mut outgoing: Outgoing,
    mut upload: Upload,
) -> Result<Sent, Problem> {
    let (connection, mut turn) = (caller.connection, None);
    loop {
        let may_wait = upload.cover(outgoing.held(), caller);
        match try_send(connection, &caller.principal, &mut outgoing, &mut upload, turn).map_err(|stop| *stop)
        {
            Ok(sent) => return Ok(sent),
            Err(Stop::Pause(Pause::ForRoom { share, .. })) if upload.is_in_the_way(&share) => {
                return Err(Problem::unavailable(
                    "the upstream is down or blocked, and this tenant's share of max_buffered_bytes is in use",
                ));
            }
            // The message that it waits for may be waiting for it. This comes second, so a sick upstream never gets the turn.
            Err(Stop::Pause(_))
                if turn.is_none()
                    && let own @ Some(_) = upload.permit.as_ref().and_then(Permit::awaited_turn) =>
            {
                turn = own;
                continue;
            }
            Err(Stop::Pause(_)) if !may_wait => return Err(Problem::buffer_full()),
            Err(Stop::Pause(pause)) => Box::pin(upload.wait(pause.wait(), caller)).await?,
            Err(Stop::Refusal(refusal)) => return Err((*refusal).into()),
            Err(Stop::Malformed(error)) => return Err(Problem::bad_request(error)),
        }
        turn = None;
    }
}

fn try_send(
    connection: &Connection,
    principal: &Arc<Principal>,
    outgoing: &mut Outgoing,
    upload: &mut Upload,
    turn: Option<Turn>,
) -> Result<Sent, Box<Stop>> {
    let (app, Outgoing { head, exchange_len, key_len, body, mandatory }) = (&connection.app, outgoing);
    let (exchange, rest) = head.split_at(*exchange_len);
    let ((key, header), mut encoded) = (rest.split_at(*key_len), Addresses::default());
    let address = Address { exchange, key };
    let place = (exchange.len().max(key.len()) <= MAX_SHORT_STRING).then(|| encoded.add(address));
    let request = Request {
        address,
        wire_address: place.map(|place| encoded.get(place)),
        header,
        via: Via::Http { mandatory: *mandatory },
        arrived: body.len(),
        urgency: Urgency {
            room: if upload.permit.is_some() { Room::Move(turn) } else { Room::Wait },
            skips_rate: false,
        },
    };
    WorkerScratch::with(&app.metrics, |worker| {
        let Admitted { plan, merge, decision, .. } = app.pipeline.admit(worker, principal, request)?;
        debug_assert!(!matches!(plan, Plan::Stream { .. }), "HTTP has no home channel");
        let mut confirms = SmallVec::new();
        if let Plan::Buffer(mut copies) = plan {
            upload.permit.iter().for_each(|permit| copies.take_over(permit));
            // Only its length is charged from here on.
            if body.capacity() > body.len() + body.len() / 4 + 64 {
                body.shrink_to_fit();
            }
            copies.with_body(std::mem::take(body)).1.for_each(PublishId::default(), |route, copy| {
                let Route::Link(upstream) = route else { unreachable!("HTTP has no home channel") };
                let (sender, receiver) = copy.publish_id.map(|_| oneshot::channel()).unzip();
                let (messages, reply) = ([copy].into(), Reply::Once(sender));
                connection.remembered.lock().links.send(
                    app,
                    principal,
                    upstream,
                    messages,
                    reply,
                    upload.waited,
                );
                confirms.extend(receiver);
            });
        }
        Ok(Sent {
            address: [&decision.key, exchange].concat().into(),
            key_len: decision.key.len(),
            may_be_unroutable: *mandatory == Some(false),
            borrows_logins: principal.borrows_logins(),
            confirms,
            merge,
        })
    })
}

impl Sent {
    /// Waits for the brokers. It can be dropped and called again.
    pub async fn settled(&mut self, metrics: &Metrics) {
        while let Some(confirm) = self.confirms.last_mut() {
            let ended = |_| Confirm::Failed(Failure::Unknown("its link ended".into()).into());
            let (returned, result) = confirm.await.unwrap_or_else(ended).into_parts();
            self.confirms.pop();
            if let Some(head) = returned {
                self.merge.note_return(&head, Some(&self.address[..self.key_len]), metrics);
            }
            self.merge.settle(result);
        }
    }

    /// Call after [`Sent::settled`].
    pub fn result(mut self, metrics: &Metrics) -> Result<Published, Problem> {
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
            Outcome::Failed(failure) => Err(Problem::of_failure(&failure, self.borrows_logins)),
            Outcome::Partial(failure) => Err(Problem::unknown(format!(
                "some destinations confirmed it, and another failed: {failure}"
            ))),
        }
    }

    pub async fn outcome(mut self, metrics: &Metrics) -> Result<Published, Problem> {
        self.settled(metrics).await;
        self.result(metrics)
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
