//! The steps of one publish: normalize, rename, authorize, check the contract, route.

use std::hint::cold_path;

use super::exchange::{Exchange, NameId, Query, Route, Routing};
use super::refusal::Checked;
use super::rename::OldKey;
use super::{Caller, Copies, Decision, Delivery, Note, Refusal, Snapshot, UpstreamId};
use crate::config::schema::Mode;
use crate::key::split::Split;
use crate::key::{self, KeyBuf, shape};
use crate::matcher;
use crate::wire::MAX_SHORT_STRING;
use crate::wire::address::Address;
use crate::wire::content::{BCC, CC, ContentHeader};
use crate::wire::frame::MAX_FRAME_MAX;

/// The most `CC` and `BCC` keys. RabbitMQ has no such limit, but every key is matched at every exchange on the way.
const MAX_COPIES: usize = 1024;

/// Of a key or a name that is refused for its length, the decision keeps this much.
const LONGEST_SHOWN: usize = 1024;

/// Working memory for decisions.
#[derive(Debug, Default)]
pub struct Scratch {
    pub(super) matcher: matcher::Scratch,
    walk: Routing,
    key: Split,
    lookup: LastLookup,
}

/// The exchange and grants of the last publish, cached because the next nearly always has the same tenant and exchange.
#[derive(Debug, Default)]
struct LastLookup {
    caller: Option<u64>,
    name: Vec<u8>,
    exchange: Option<NameId>,
    grants: Vec<u32>,
}

/// One publish on its way through the steps.
struct Evaluation<'a> {
    snapshot: &'a Snapshot,
    caller: &'a Caller,
    address: Address<'a>,
    exchange: Option<&'a Exchange>,
    /// The numbers of the publish grants that name the exchange.
    grants: &'a [u32],
    old_keys: Vec<OldKey>,
    matcher: &'a mut matcher::Scratch,
    decision: &'a mut Decision,
}

/// `CC` and `BCC`, as they were sent and as they go on.
#[derive(Default)]
struct CopyKeys {
    sent: Copies,
    last: Copies,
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
        decision.clear();
        decision.depends_on_headers = header.has_copies;
        if let Err(refusal) = self.fill_in(caller, address, header, scratch, decision) {
            decision.deliveries.clear();
            decision.refusal = Some(refusal);
        }
        if decision.used.len() > 1 {
            decision.used.sort_unstable();
            decision.used.dedup();
        }
    }

    #[inline(always)]
    fn fill_in(
        &self,
        caller: &Caller,
        address: Address<'_>,
        header: &ContentHeader<'_>,
        Scratch { matcher, walk, key, lookup }: &mut Scratch,
        decision: &mut Decision,
    ) -> Checked {
        // Over HTTP these can have any length, and splitting takes memory for each word.
        key.load(&address.key[..address.key.len().min(LONGEST_SHOWN)]);
        if address.exchange.len() > MAX_SHORT_STRING {
            cold_path();
            decision.set_key(key);
            return Err(Refusal::NoExchange(key::text(
                &address.exchange[..address.exchange.len().min(LONGEST_SHOWN)],
            ))
            .into());
        }
        if lookup.caller != Some(caller.id) || lookup.name != address.exchange {
            lookup.change_to(self, caller, address.exchange, matcher);
        }
        let exchange = lookup.exchange.and_then(|name| self.exchanges.by_id(caller.view(), name));
        // Brokers before 4.2 return a direct reply although they delivered it.
        decision.watch_returns = exchange.is_none_or(|exchange| exchange.watch_returns)
            && !address.key.starts_with(key::REPLY_ADDRESS);
        let (grants, old_keys) = (&lookup.grants[..], Vec::new());
        let mut evaluation =
            Evaluation { snapshot: self, caller, address, exchange, grants, old_keys, matcher, decision };
        let is_changed = evaluation.make_final(key, None);
        evaluation.decision.set_key(key);
        if let Some(exchange) = exchange {
            evaluation.decision.prefix = exchange.prefixes.judge(key);
        }
        check_length(address.key)?;
        check_length(key.key())?;
        let is_changed = is_changed && key.key() != address.key;
        evaluation.check_and_route(key, is_changed, header, walk)
    }
}

impl LastLookup {
    #[inline(never)]
    fn change_to(
        &mut self,
        snapshot: &Snapshot,
        caller: &Caller,
        name: &[u8],
        scratch: &mut matcher::Scratch,
    ) {
        (self.caller, self.exchange) = (Some(caller.id), snapshot.exchanges.id_of(name));
        name.clone_into(&mut self.name);
        self.grants.clear();
        if let Some(grants) = &caller.grants {
            self.grants.extend(grants.publish.naming(name, scratch));
        }
    }
}

impl Evaluation<'_> {
    /// Normalizes and renames. False if the key has certainly stayed as it was.
    /// `position` is the key's index among the `CC` and `BCC` keys, or `None` for the routing key.
    #[inline(always)]
    fn make_final(&mut self, key: &mut Split, position: Option<usize>) -> bool {
        let Some(exchange) = self.exchange else { return false };
        let may_change = exchange.normalizer.may_change(key);
        if may_change {
            key.load(&exchange.normalizer.apply(key.key()));
        }
        let Some((rule, renamed)) = exchange.renames.apply(key, &mut self.matcher.walk) else {
            return may_change;
        };
        self.decision.used.push(rule.number);
        self.note(Note::Renamed(rule.from.clone()));
        self.old_keys.extend(rule.keep(key.key(), position));
        key.load(&renamed);
        true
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

    #[inline(always)]
    fn check_and_route(
        &mut self,
        key: &mut Split,
        mut is_changed: bool,
        header: &ContentHeader<'_>,
        walk: &mut Routing,
    ) -> Checked {
        let mut copies = if header.has_copies { Some(self.copy_keys(header)?) } else { None };
        self.check(key, copies.as_ref().map(|copies| &copies.last))?;
        if let Some(copies) = &copies {
            self.decision.notes.push(Note::Copies(copies.last.clone().into()));
        }
        if !self.old_keys.is_empty() {
            self.restore_old_keys(key, &mut copies.get_or_insert_default().last)?;
            is_changed = key.key() != self.address.key;
        }
        let (key, copies) = (&*key, copies.as_deref());

        let Some(exchange) = self.exchange.filter(|exchange| exchange.is_local()) else {
            let to = Address { exchange: self.address.exchange, key: key.key() };
            self.deliver(self.caller.home, to, is_changed, copies);
            return Ok(());
        };
        let query = Query { key, copies: copies.map(|copies| &copies.last), headers: header.headers };
        walk.run(&self.snapshot.exchanges, self.caller.view(), exchange, &query, self.matcher);
        walk.matched.iter().for_each(|&rule| self.decision.used.push(rule));
        self.decision.depends_on_headers |= walk.read_headers;
        if walk.used_alternate && !walk.reached.is_empty() {
            self.decision.notes.push(Note::Alternate);
        }
        for reached in &walk.reached {
            let delivery = match self.snapshot.exchanges.route(reached.route) {
                Route::Exchange { name, key: None } => self.deliver(
                    reached.upstream,
                    Address { exchange: name, key: key.key() },
                    is_changed,
                    copies,
                ),
                route => self.deliver_under_another_key(reached.upstream, route, key.key(), copies)?,
            };
            delivery.is_optional = reached.is_optional;
        }
        Ok(())
    }

    #[inline(never)]
    fn restore_old_keys(&mut self, key: &mut Split, copies: &mut Copies) -> Checked {
        self.old_keys.drain(..).for_each(|old| old.restore(key, copies));
        // Normalizing may have made the old key longer than it was published.
        check_length(key.key())
    }

    #[cold]
    fn copy_keys(&mut self, header: &ContentHeader<'_>) -> Result<Box<CopyKeys>, Refusal> {
        let sent = copies_of(header, self.exchange.is_some() || self.caller.grants.is_some())?;
        let (mut split, mut positions) = (Split::default(), 0..);
        let last = sent.map(|key| {
            split.load(key);
            self.make_final(&mut split, positions.next());
            split.key().into()
        });
        Ok(Box::new(CopyKeys { sent, last }))
    }

    #[inline(always)]
    fn check(&mut self, key: &Split, copies: Option<&Copies>) -> Checked {
        let (name, caller) = (self.address.exchange, self.caller);
        let granted = self.permit(key).and_then(|()| each_split(copies, |key| self.permit(key)));
        granted.or_else(|refusal| self.report_or_refuse(caller.mode(), refusal))?;
        let Some(exchange) = self.exchange else { return Ok(()) };
        if exchange.is_internal {
            cold_path();
            return Err(Refusal::Internal(key::text(name)).into());
        }
        let Some(contract) = &exchange.contract else { return Ok(()) };
        let walk = &mut self.matcher.walk;
        let kept = (contract.check(name, key, &self.decision.ids, walk))
            .and_then(|()| each_split(copies, |key| contract.check(name, key, &shape::ids(key), walk)));
        kept.or_else(|refusal| self.report_or_refuse(contract.mode, refusal))
    }

    #[inline(always)]
    fn permit(&mut self, key: &Split) -> Checked {
        let (exchange, walk) = (self.address.exchange, &mut self.matcher.walk);
        match &self.caller.grants {
            Some(grants) if !grants.may_publish(exchange, self.grants, key, walk) => {
                cold_path();
                let (tenant, exchange, key) =
                    (self.caller.name.clone(), key::text(exchange), key::text(key.key()));
                Err(Refusal::Publish { tenant, exchange, key }.into())
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn report_or_refuse(&mut self, mode: Mode, refusal: Box<Refusal>) -> Checked {
        if mode == Mode::Enforce {
            return Err(refusal);
        }
        self.note(Note::Reported(*refusal));
        Ok(())
    }

    #[inline(never)]
    fn deliver_under_another_key(
        &mut self,
        upstream: UpstreamId,
        route: &Route,
        key: &[u8],
        copies: Option<&CopyKeys>,
    ) -> Result<&mut Delivery, Box<Refusal>> {
        let (key, last) = match route {
            Route::Exchange { key: template, .. } => {
                let tenant = self.caller.name.as_bytes();
                let fill =
                    |key: &[u8]| template.as_ref().map_or_else(|| key.into(), |it| it.fill(&[key, tenant]));
                (fill(key), copies.map(|copies| copies.last.map(fill)))
            }
            // On the default exchange, a leftover key would name another queue.
            Route::Queue(name) => (KeyBuf::from_slice(name), None),
        };
        check_length(&key)?;
        let copies =
            copies.map(|copies| CopyKeys { sent: copies.sent.clone(), last: last.unwrap_or_default() });
        let to = Address { exchange: route.exchange(), key: &key };
        let delivery = self.deliver(upstream, to, to.key != self.address.key, copies.as_ref());
        delivery.is_to_queue = matches!(route, Route::Queue(_));
        Ok(delivery)
    }

    #[inline(always)]
    fn deliver(
        &mut self,
        upstream: UpstreamId,
        to: Address<'_>,
        changes_key: bool,
        copies: Option<&CopyKeys>,
    ) -> &mut Delivery {
        let address = self.decision.addresses.add(to);
        let copies =
            copies.filter(|copies| copies.last != copies.sent).map(|copies| copies.last.clone().into());
        let deliveries = &mut self.decision.deliveries;
        let place = deliveries.len();
        deliveries.push(Delivery {
            upstream,
            address,
            is_to_queue: false,
            is_optional: false,
            changes_key,
            copies,
        });
        &mut deliveries[place]
    }
}

#[inline(always)]
fn each_split(copies: Option<&Copies>, mut check: impl FnMut(&Split) -> Checked) -> Checked {
    let Some(copies) = copies else { return Ok(()) };
    copies.iter().try_for_each(|key| check(&Split::new(key)))
}

fn copies_of(header: &ContentHeader<'_>, will_be_matched: bool) -> Result<Copies, Refusal> {
    if header.payload.len() > MAX_FRAME_MAX {
        return Err(Refusal::HeaderTooLarge { size: header.payload.len(), limit: MAX_FRAME_MAX });
    }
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

#[inline]
fn check_length(key: &[u8]) -> Checked {
    if key.len() <= MAX_SHORT_STRING {
        return Ok(());
    }
    cold_path();
    Err(Refusal::KeyTooLong(key.len()).into())
}
