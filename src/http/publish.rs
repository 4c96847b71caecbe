//! `POST /v1/publish/{exchange}/{key}`, answered after the brokers' confirms.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::{Body, Incoming};
use hyper::http::request::Parts;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::request::{Options, Target, content_header};
use super::server::{Response, respond};
use super::{Connection, Problem};
use crate::insight::{Protocol, Stage, Tally};
use crate::key::{KeyBuf, text};
use crate::policy::Refusal;
use crate::publish::{Desk, Identity, Merge, Outcome, vet_for_link};
use crate::upstream::{Answer, Budget, Charge, Failure, Reply};
use crate::wire::content::ContentHeader;
use crate::wire::message::{Head, Message};
use crate::wire::method::Address;

const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn publish(
    connection: &Connection,
    path: &str,
    head: &Parts,
    body: Incoming,
) -> Result<Response, Problem> {
    let (target, options) = (Target::parse(path)?, Options::parse(head.uri.query())?);
    let identity = connection.authenticate(&head.headers, options.vhost).await?;
    let reading = read_body(body, identity.snapshot.limits.max_message_bytes.get(), &connection.hub.budget);
    let too_slow =
        |_| Problem::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body did not arrive within 30 s");
    let body = tokio::time::timeout(BODY_TIMEOUT, reading).await.map_err(too_slow)??;
    let header = content_header(&head.headers, body.size)?;
    let header = ContentHeader::parse(&header).map_err(Problem::bad_request)?;

    let sent = send(connection, &identity, target.address(), &header, body, options.mandatory)?;
    let key = text(&sent.key);
    let routed = match sent.outcome(connection).await {
        Outcome::Routed => true,
        Outcome::Unroutable if options.mandatory == Some(false) => false,
        Outcome::Unroutable => {
            let detail =
                format!("no binding of exchange '{}' takes key '{key}'", text(target.address().exchange));
            return Err(Problem::new(StatusCode::UNPROCESSABLE_ENTITY, "unroutable", detail));
        }
        Outcome::Failed(failure) => return Err(Problem::of_failure(&failure, &identity)),
        Outcome::Partial(failure) => {
            return Err(Problem::unknown(format!(
                "some destinations confirmed it, and another failed: {failure}"
            )));
        }
    };
    let body = format!("{{\"routed\":{routed},\"routing_key\":{}}}\n", serde_json::Value::from(key));
    Ok(respond(StatusCode::OK, "application/json", body))
}

struct ReadBody {
    /// Past the limit, this is only as much as was announced or seen, and `bytes` is incomplete.
    size: u64,
    bytes: Bytes,
    charge: Charge,
}

/// The budget is charged as bytes arrive, so a caller that only announces a body takes none of it.
async fn read_body(mut body: Incoming, limit: usize, budget: &Arc<Budget>) -> Result<ReadBody, Problem> {
    let (mut size, mut bytes, mut charge) = (body.size_hint().lower(), Vec::new(), None::<Charge>);
    while size <= limit as u64 {
        if !charge.as_ref().map_or_else(|| budget.has_room(), Charge::may_grow) {
            return Err(Problem::unavailable("keyway holds max_buffered_bytes of messages already"));
        }
        let charge = charge.get_or_insert_with(|| budget.charge(0));
        let Some(frame) = body.frame().await else { break };
        if let Some(data) =
            frame.map_err(|error| Problem::bad_request(format!("the body broke off: {error}")))?.data_ref()
        {
            charge.grow(data.len());
            bytes.extend_from_slice(data);
            size = size.max(bytes.len() as u64);
        }
    }
    Ok(ReadBody { size, bytes: bytes.into(), charge: charge.unwrap_or_else(|| budget.charge(0)) })
}

/// A publish whose copies are on their links.
struct Sent {
    key: KeyBuf,
    tally: Tally,
    answers: SmallVec<[oneshot::Receiver<Answer>; 2]>,
}

fn send(
    connection: &Connection,
    identity: &Arc<Identity>,
    address: Address<'_>,
    header: &ContentHeader<'_>,
    mut body: ReadBody,
    mandatory: Option<bool>,
) -> Result<Sent, Problem> {
    let insight = &connection.hub.insight;
    Desk::with(insight, |desk| {
        let mut verdict = desk.judge.weigh(identity, insight, Protocol::Http, address, header);
        let (tally, decision) = (verdict.admit(identity, insight, header)?, verdict.decision);
        let vetted =
            decision.deliveries.iter().try_for_each(|delivery| vet_for_link(identity, header, delivery));
        let bucket = connection.hub.rates.bucket(&identity.caller);
        let vetted =
            vetted.and_then(|()| bucket.map_or(Ok(()), |bucket| bucket.take().map_err(Refusal::RateLimited)));
        vetted.map_err(|refusal| verdict.refuse(identity, insight, refusal))?;

        // A delayed message is returned although it is kept, so by default it is not asked about.
        let mandatory = mandatory == Some(true) || !header.is_delayed;
        body.charge.grow(decision.deliveries.len() * header.payload.len());
        let (charge, mut remembered) = (Arc::new(body.charge), connection.remembered());
        let answers = decision.deliveries.iter().filter_map(|delivery| {
            let head =
                Head::new(delivery.address(), desk.rewriter.header_for(identity, address, header, delivery));
            let (reply, answer) = oneshot::channel();
            let message = Message { head, body: body.bytes.clone() };
            let parcel =
                identity.parcel(message, mandatory, delivery.is_optional, Reply::Once(reply), &charge);
            remembered.links.send(&connection.hub, identity, delivery.upstream, parcel);
            decision.awaits(delivery, true).then_some(answer)
        });
        Ok(Sent { key: decision.key.clone(), tally, answers: answers.collect() })
    })
}

impl Sent {
    async fn outcome(self, connection: &Connection) -> Outcome {
        let (insight, mut merge) = (&connection.hub.insight, Merge::new(self.answers.len()));
        for answer in self.answers {
            let answer = answer
                .await
                .unwrap_or_else(|_| Answer::Failed(Failure::Unknown("its link ended".into()).into()));
            if matches!(answer, Answer::Returned(_)) && merge.note_return() {
                insight.count_unroutable(self.tally, Stage::Broker, &self.key);
            }
            merge.settle(if let Answer::Failed(failure) = answer { Err(failure) } else { Ok(()) });
        }
        let outcome = merge.outcome();
        if outcome == Outcome::Routed {
            insight.note_routed(self.tally);
        }
        outcome
    }
}
