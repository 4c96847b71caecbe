//! What becomes of one publish: normalize, authorize, route.

use smallvec::SmallVec;

use super::exchange::{Exchange, Router};
use super::{Caller, Refusal, Snapshot, UpstreamId};
use crate::key::normalize::Normalizer;
use crate::key::{self, KeyBuf};
use crate::matcher;
use crate::wire::MAX_SHORT_STRING;
use crate::wire::content::{BCC, CC, ContentHeader};
use crate::wire::method::Address;

/// Filled by [`Snapshot::decide`], which reuses its memory.
#[derive(Debug, Default)]
pub struct Decision {
    pub refusal: Option<Box<Refusal>>,
    /// With no refusal and no deliveries, the publish is unroutable.
    pub deliveries: SmallVec<[Delivery; 1]>,
    /// The final key: the one that grants, bindings and metrics speak of.
    pub key: KeyBuf,
    pub prefix: Prefix,
    /// Whether keyway may set `mandatory` to learn what the broker drops.
    pub watch_returns: bool,
}

/// Whether the exchange's rules know the final key's first word.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Prefix {
    Known,
    Unknown,
    /// The rules name no first words, so only the traffic can tell.
    #[default]
    Unjudged,
}

/// One copy of the message, for one broker.
#[derive(Debug)]
pub struct Delivery {
    pub upstream: UpstreamId,
    pub exchange: KeyBuf,
    pub key: KeyBuf,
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

/// Working memory for decisions.
#[derive(Debug, Default)]
pub struct Scratch {
    pub(super) matcher: matcher::Scratch,
    reached: Vec<(UpstreamId, u32)>,
}

impl Delivery {
    #[inline]
    pub fn address(&self) -> Address<'_> {
        Address { exchange: &self.exchange, key: &self.key }
    }
}

impl Copies {
    fn of(header: &ContentHeader<'_>) -> Result<Self, Refusal> {
        let keys = |name| match header.copies(name) {
            None => Ok(Vec::new()),
            Some(value) if value.letter == b'A' => Ok(value.strings().map(KeyBuf::from_slice).collect()),
            Some(_) => Err(Refusal::Invalid(format!("the {} header must be an array", key::text(name)))),
        };
        Ok(Self { cc: keys(CC)?, bcc: keys(BCC)? })
    }

    fn map(&self, change: impl Fn(&[u8]) -> KeyBuf) -> Self {
        let each = |keys: &[KeyBuf]| keys.iter().map(|key| change(key)).collect();
        Self { cc: each(&self.cc), bcc: each(&self.bcc) }
    }

    fn iter(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.cc.iter().chain(&self.bcc).map(|key| &key[..])
    }
}

impl Snapshot {
    /// The one decision behind every interface. Without `CC` and `BCC` it does not depend on `header`.
    pub fn decide(
        &self,
        caller: &Caller,
        address: Address<'_>,
        header: &ContentHeader<'_>,
        scratch: &mut Scratch,
        decision: &mut Decision,
    ) {
        let exchange = self.exchanges.get(address.exchange);
        let normalizer = exchange.map_or(Normalizer::default(), |exchange| exchange.normalizer);
        decision.key = normalizer.apply(address.key);
        decision.prefix = exchange.map_or(Prefix::Unjudged, |exchange| exchange.prefix_of(&decision.key));
        // Brokers before 4.0 return a direct reply although they delivered it.
        decision.watch_returns = exchange.is_none_or(|exchange| exchange.watch_returns)
            && !address.key.starts_with(key::REPLY_ADDRESS);
        decision.deliveries.clear();

        let judged = Copies::of(header).and_then(|sent| {
            let copies = sent.map(|key| normalizer.apply(key));
            let keys = std::iter::once(&decision.key[..]).chain(copies.iter());
            check_length(address.key)?;
            check_length(&decision.key)?;
            keys.clone().try_for_each(|key| authorize(caller, address.exchange, key, scratch))?;
            let delivery = |upstream, exchange: &[u8]| Delivery {
                upstream,
                exchange: KeyBuf::from_slice(exchange),
                key: KeyBuf::from_slice(&decision.key),
                changes_key: *decision.key != *address.key,
                copies: (copies != sent).then(|| Box::new(copies.clone())),
            };
            match exchange.and_then(|exchange| exchange.router.as_ref()) {
                None => decision.deliveries.push(delivery(caller.home, address.exchange)),
                Some(router) => {
                    for &(upstream, route) in router.reach(caller, keys, scratch) {
                        decision
                            .deliveries
                            .push(delivery(upstream, &self.exchanges.routes[route as usize].exchange));
                    }
                }
            }
            Ok(())
        });
        decision.refusal = judged.err().map(Box::new);
    }
}

fn check_length(key: &[u8]) -> Result<(), Refusal> {
    if key.len() > MAX_SHORT_STRING { Err(Refusal::KeyTooLong(key.len())) } else { Ok(()) }
}

fn authorize(caller: &Caller, exchange: &[u8], key: &[u8], scratch: &mut Scratch) -> Result<(), Refusal> {
    if caller.grants.as_ref().is_none_or(|grants| grants.may_publish(exchange, key, &mut scratch.matcher)) {
        return Ok(());
    }
    Err(Refusal::Publish { tenant: caller.name.clone(), exchange: key::text(exchange), key: key::text(key) })
}

impl Exchange {
    fn prefix_of(&self, key: &[u8]) -> Prefix {
        match self.prefixes.contains(key::first_word(key)) {
            true => Prefix::Known,
            false if self.prefixes.is_empty() => Prefix::Unjudged,
            false => Prefix::Unknown,
        }
    }
}

impl Router {
    /// Each distinct destination once.
    fn reach<'k, 's>(
        &self,
        caller: &Caller,
        keys: impl Iterator<Item = &'k [u8]>,
        scratch: &'s mut Scratch,
    ) -> &'s [(UpstreamId, u32)] {
        scratch.reached.clear();
        for key in keys {
            let matched = self
                .bindings
                .matches(key, &mut scratch.matcher)
                .map(|index| self.destinations[index as usize]);
            scratch.reached.extend(matched.map(|to| (to.upstream.unwrap_or(caller.home), to.route)));
            scratch.reached.sort_unstable();
            scratch.reached.dedup();
        }
        &scratch.reached
    }
}
