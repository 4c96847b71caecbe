//! The way of one publish: normalize, rename, authorize, check the contract, route.

use super::exchange::{Exchange, Route, Walk};
use super::{Caller, Copies, Decision, Delivery, Note, Prefix, Refusal, Snapshot, UpstreamId};
use crate::config::schema::Mode;
use crate::key::{self, KeyBuf};
use crate::matcher;
use crate::wire::MAX_SHORT_STRING;
use crate::wire::content::{BCC, CC, ContentHeader};
use crate::wire::method::Address;

/// RabbitMQ has no such limit, but every key is matched at every exchange on the way.
const MAX_COPIES: usize = 1024;

/// Working memory for decisions.
#[derive(Debug, Default)]
pub struct Scratch {
    pub(super) matcher: matcher::Scratch,
    walk: Walk,
}

/// One publish on its way through the steps.
struct Case<'a> {
    caller: &'a Caller,
    address: Address<'a>,
    exchange: Option<&'a Exchange>,
    /// The keys that were renamed with `keep_old`. They join `BCC` after the checks.
    old_keys: Vec<KeyBuf>,
    scratch: &'a mut Scratch,
    decision: &'a mut Decision,
}

impl Snapshot {
    /// The one decision behind every interface.
    pub fn decide(
        &self,
        caller: &Caller,
        address: Address<'_>,
        header: &ContentHeader<'_>,
        scratch: &mut Scratch,
        decision: &mut Decision,
    ) {
        let exchange = self.exchanges.get(caller, address.exchange);
        decision.deliveries.clear();
        decision.notes.clear();
        decision.used.clear();
        decision.refusal = None;
        decision.depends_on_headers = header.has_copies;
        // Brokers before 4.0 return a direct reply although they delivered it.
        decision.watch_returns = exchange.is_none_or(|exchange| exchange.watch_returns)
            && !address.key.starts_with(key::REPLY_ADDRESS);
        let mut case = Case { caller, address, exchange, old_keys: Vec::new(), scratch, decision };
        case.decision.key = case.final_key(address.key);
        case.decision.prefix =
            exchange.map_or(Prefix::Unjudged, |exchange| prefix_of(exchange, &case.decision.key));
        if let Some(refusal) = case.check_and_route(self, header).err().map(Box::new) {
            case.decision.deliveries.clear();
            case.decision.refusal = Some(refusal);
        }
        decision.used.sort_unstable();
        decision.used.dedup();
    }
}

impl Case<'_> {
    fn final_key(&mut self, key: &[u8]) -> KeyBuf {
        let Some(exchange) = self.exchange else { return KeyBuf::from_slice(key) };
        let key = exchange.normalizer.apply(key);
        let Some((rule, renamed)) = exchange.renames.apply(&key, &mut self.scratch.matcher) else {
            return key;
        };
        self.decision.used.push(rule.number);
        self.note(Note::Renamed(rule.from.clone()));
        self.old_keys.extend(rule.keep_old.then_some(key));
        renamed
    }

    fn note(&mut self, note: Note) {
        let is_same_kind = |known: &Note| match (known, &note) {
            (Note::Reported(known), Note::Reported(new)) => known.reason() == new.reason(),
            (known, new) => known == new,
        };
        if !self.decision.notes.iter().any(is_same_kind) {
            self.decision.notes.push(note);
        }
    }

    fn check_and_route(&mut self, snapshot: &Snapshot, header: &ContentHeader<'_>) -> Result<(), Refusal> {
        check_length(self.address.key)?;
        check_length(&self.decision.key)?;
        let sent = copies_of(header, self.exchange.is_some() || self.caller.grants.is_some())?;
        let mut copies = sent.map(|key| self.final_key(key));
        let key = KeyBuf::from_slice(&self.decision.key);
        self.check(std::iter::once(&key[..]).chain(copies.iter()))?;
        if header.has_copies {
            self.decision.notes.push(Note::Copies(copies.clone().into()));
        }
        copies.bcc.append(&mut self.old_keys);

        let Some(exchange) = self.exchange.filter(|exchange| exchange.is_local()) else {
            let route = Route::Exchange { name: KeyBuf::from_slice(self.address.exchange), key: None };
            return self.deliver(self.caller.home, &route, false, &sent, &copies);
        };
        let Scratch { matcher, walk } = &mut *self.scratch;
        let keys = std::iter::once(&key[..]).chain(copies.iter());
        walk.run(&snapshot.exchanges, self.caller, exchange, keys, header.headers, matcher);
        self.decision.used.extend_from_slice(&walk.matched);
        self.decision.depends_on_headers |= walk.read_headers;
        if walk.used_alternate && !walk.reached.is_empty() {
            self.decision.notes.push(Note::Alternate);
        }
        for index in 0..walk.reached.len() {
            let reached = self.scratch.walk.reached[index];
            self.deliver(
                reached.upstream,
                snapshot.exchanges.route(reached.route),
                reached.is_optional,
                &sent,
                &copies,
            )?;
        }
        Ok(())
    }

    fn check<'k>(&mut self, keys: impl Iterator<Item = &'k [u8]> + Clone) -> Result<(), Refusal> {
        let name = self.address.exchange;
        let granted =
            keys.clone().try_for_each(|key| self.caller.permit_publish(name, key, &mut self.scratch.matcher));
        self.apply(self.caller.mode(), granted)?;
        let Some(exchange) = self.exchange else { return Ok(()) };
        if exchange.is_internal {
            return Err(Refusal::Internal(key::text(name)));
        }
        let Some(contract) = &exchange.contract else { return Ok(()) };
        let kept = keys.clone().try_for_each(|key| contract.check(name, key, &mut self.scratch.matcher));
        self.apply(contract.mode, kept)
    }

    fn apply(&mut self, mode: Mode, verdict: Result<(), Refusal>) -> Result<(), Refusal> {
        match (mode, verdict) {
            (Mode::Report, Err(refusal)) => self.note(Note::Reported(refusal)),
            (_, verdict) => return verdict,
        }
        Ok(())
    }

    fn deliver(
        &mut self,
        upstream: UpstreamId,
        route: &Route,
        is_optional: bool,
        sent: &Copies,
        copies: &Copies,
    ) -> Result<(), Refusal> {
        let (key, copies) = match route {
            Route::Exchange { key: None, .. } => (KeyBuf::from_slice(&self.decision.key), copies.clone()),
            Route::Exchange { key: Some(template), .. } => {
                let fill = |key: &[u8]| template.fill(&[key, self.caller.name.as_bytes()]);
                (fill(&self.decision.key), copies.map(fill))
            }
            // On the default exchange, a leftover key would name another queue.
            Route::Queue(name) => (name.clone(), Copies::default()),
        };
        check_length(&key)?;
        self.decision.deliveries.push(Delivery {
            upstream,
            exchange: KeyBuf::from_slice(route.exchange()),
            is_to_queue: matches!(route, Route::Queue(_)),
            is_optional,
            changes_key: *key != *self.address.key,
            copies: (copies != *sent).then(|| Box::new(copies)),
            key,
        });
        Ok(())
    }
}

fn copies_of(header: &ContentHeader<'_>, will_be_matched: bool) -> Result<Copies, Refusal> {
    let keys = |name| match header.copies(name) {
        None => Ok(Vec::new()),
        Some(value) if value.letter != b'A' => {
            Err(Refusal::Invalid(format!("the {} header must be an array", key::text(name))))
        }
        Some(value) if will_be_matched && value.strings().count() > MAX_COPIES => {
            Err(Refusal::Invalid(format!("the {} header has more than {MAX_COPIES} keys", key::text(name))))
        }
        Some(value) => Ok(value.strings().map(KeyBuf::from_slice).collect()),
    };
    Ok(Copies { cc: keys(CC)?, bcc: keys(BCC)? })
}

fn check_length(key: &[u8]) -> Result<(), Refusal> {
    if key.len() > MAX_SHORT_STRING { Err(Refusal::KeyTooLong(key.len())) } else { Ok(()) }
}

fn prefix_of(exchange: &Exchange, key: &[u8]) -> Prefix {
    match exchange.prefixes.contains(key::first_word(key)) {
        true => Prefix::Known,
        false if exchange.prefixes.is_empty() => Prefix::Unjudged,
        false => Prefix::Unknown,
    }
}
