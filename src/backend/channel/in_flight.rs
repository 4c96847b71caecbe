//! The unsettled deliveries on one broker channel, and which of them a return is for.
//!
//! Returns come in the order of the publishes, so a return belongs to the first delivery that it fits.
//! Where that could be the wrong one and the difference would show, a fence must go between the two.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::fingerprint::{Fingerprint, Origin, Precision, Watch};
use super::twins::{Twin, Twins};
use crate::backend::TagMap;
use crate::wire::message::Head;
use crate::wire::method::Ack;

const MOST_FORGOTTEN: usize = 1 << 16;
/// A fence after so many different fingerprints bounds the memory for them.
const MOST_UNFENCED: usize = 1024;

#[derive(Debug)]
pub struct InFlight<T, F = ()> {
    /// The fingerprint is there while the broker may still return the delivery.
    by_tag: TagMap<(Option<Fingerprint>, T)>,
    /// The unanswered fences, each with the last tag before it.
    fences: VecDeque<(u64, F)>,
    /// The last tag before the newest answered fence.
    floor: u64,
    last_returned: u64,
    last_fenced: u64,
    /// Deliveries that were given up on but may still be returned, until a fence after them is answered.
    forgotten: VecDeque<(u64, Fingerprint)>,
    /// Of the mandatory deliveries since the newest fence.
    precision: Option<Precision>,
    /// `None` until a publisher asks for a return.
    asked: Option<Box<Asked>>,
}

#[derive(Debug, Default)]
struct Asked {
    /// The fingerprints since the newest fence.
    unfenced: HashMap<u64, Origin>,
    /// For each transaction whose returns may still come, with the last tag before it.
    transactions: VecDeque<(u64, Twins)>,
    /// Whether this broker has changed a message past recognizing. Every delivery is then fenced.
    is_unrecognizable: bool,
}

/// Which delivery a return is for.
pub enum Returned<'a, T> {
    /// It stays in flight until it is confirmed or taken.
    For { tag: u64, delivery: &'a mut T },
    /// It may be for any of [`InFlight::candidates`], whose fingerprints have this precision.
    Unclear(Precision),
    /// One that nobody waits for any more.
    Forgotten,
}

impl<T, F> Default for InFlight<T, F> {
    fn default() -> Self {
        Self {
            by_tag: TagMap::default(),
            fences: VecDeque::new(),
            floor: 0,
            last_returned: 0,
            last_fenced: 0,
            forgotten: VecDeque::new(),
            precision: None,
            asked: None,
        }
    }
}

impl<T, F> InFlight<T, F> {
    /// Whether the return of `next` could be taken for that of a delivery since the last fence.
    #[inline]
    pub fn needs_fence_before(&mut self, next: Watch) -> bool {
        let is_only_counted = next.fingerprint.precision == Precision::Address;
        !(is_only_counted && self.precision == Some(Precision::Address) && self.forgotten.is_empty())
            && self.is_confusable(next)
    }

    #[inline(never)]
    fn is_confusable(&mut self, Watch { fingerprint: next, origin }: Watch) -> bool {
        let is_idle = self.by_tag.is_empty() && self.forgotten.is_empty();
        let mut is_confusable = self.precision.is_some_and(|last| last != next.precision)
            || self.forgotten.back().is_some_and(|(tag, _)| *tag > self.last_fenced);
        if let Some(asked) = self.asked.as_mut().filter(|_| next.precision != Precision::Address) {
            if is_idle {
                asked.unfenced.clear();
            }
            let twin = asked.unfenced.get(&next.hash);
            is_confusable |= twin.is_some_and(|twin| next.precision == Precision::Body || *twin != origin)
                || asked.unfenced.len() >= if asked.is_unrecognizable { 1 } else { MOST_UNFENCED };
        }
        is_confusable
    }

    /// For a mandatory publish, after the fence that it may need.
    #[inline]
    pub fn note_watched(&mut self, next: Watch) {
        self.precision = Some(next.fingerprint.precision);
        if next.fingerprint.precision != Precision::Address {
            self.note_asked(next);
        }
    }

    #[inline(never)]
    fn note_asked(&mut self, next: Watch) {
        self.asked.get_or_insert_default().unfenced.insert(next.fingerprint.hash, next.origin);
    }

    /// In place of [`InFlight::note_watched`], in a transaction.
    #[cold]
    pub fn note_in_transaction(&mut self, next: Watch, header: &[u8]) {
        let transactions = &mut self.asked.get_or_insert_default().transactions;
        let (_, twins) = match transactions.back_mut() {
            Some(open) if open.0 == self.last_fenced => open,
            _ => transactions.push_back_mut((self.last_fenced, Twins::default())),
        };
        twins.insert(self.by_tag.last_tag() + 1, next, header);
    }

    pub fn note_fence(&mut self, purpose: F) {
        self.last_fenced = self.by_tag.last_tag();
        self.fences.push_back((self.last_fenced, purpose));
        self.precision = None;
        self.asked.iter_mut().for_each(|asked| asked.unfenced.clear());
    }

    /// For a `channel.flow` inside a transaction, where returns wait for the commit. It fences nothing.
    pub fn note_idle_fence(&mut self, purpose: F) {
        self.fences.push_back((self.fences.back().map_or(self.floor, |fence| fence.0), purpose));
    }

    /// The oldest fence was answered. Gives the last tag before it, and its purpose.
    pub fn pass_fence(&mut self) -> Option<(u64, F)> {
        let fence = self.fences.pop_front()?;
        debug_assert!(fence.0 >= self.floor, "fences are answered in order");
        self.floor = fence.0;
        self.forgotten.retain(|(tag, _)| *tag > self.floor);
        if let Some(asked) = &mut self.asked {
            asked.transactions.pop_front_if(|ended| ended.0 < self.floor);
        }
        Some(fence)
    }

    /// How many deliveries were pushed since the newest fence.
    #[inline]
    pub fn unfenced(&self) -> u64 {
        self.by_tag.last_tag() - self.last_fenced
    }

    pub fn open_fences(&self) -> usize {
        self.fences.len()
    }

    /// A delivery with no fingerprint was not mandatory.
    #[inline(always)]
    pub fn push(&mut self, fingerprint: Option<Fingerprint>, value: T) {
        self.by_tag.push(|| (fingerprint, value));
    }

    /// Of the deliveries that the next return can be for. Between two fences, all have the same.
    pub fn next_precision(&self) -> Option<Precision> {
        let forgotten = self.forgotten.front().filter(|(tag, _)| *tag <= self.ceiling()).map(|it| it.1);
        forgotten.or_else(|| self.returnable().next().map(|it| it.1)).map(|first| first.precision)
    }

    /// `queued` is shown the mandatory deliveries before the returned one, which the broker has evidently routed.
    pub fn returned(&mut self, head: &Head, body: &[u8], queued: impl FnMut(&T)) -> Returned<'_, T> {
        let (ceiling, Some(precision)) = (self.ceiling(), self.next_precision()) else {
            return Returned::Forgotten;
        };
        let forgotten = || self.forgotten.iter().take_while(|(tag, _)| *tag <= ceiling).map(|it| it.1);
        let returned = Fingerprint::of_message(head, body, precision);
        if let Some(index) = forgotten().position(|sent| sent == returned) {
            self.forgotten.drain(..=index);
            return Returned::Forgotten;
        }
        let only = || {
            let mut all = self.returnable();
            all.next().filter(|_| all.next().is_none() && forgotten().next().is_none())
        };
        let found = self.returnable().find(|(_, sent, _)| *sent == returned).or_else(only).map(|it| it.0);
        let transaction = self.asked.as_mut().and_then(|asked| asked.transactions.front_mut());
        let found =
            match transaction.map(|(_, twins)| twins.identify(returned, head.header(), self.last_returned)) {
                None | Some(Twin::First) => found,
                Some(Twin::Tag(tag)) => Some(tag),
                Some(Twin::Unclear) => None,
            };
        let Some(tag) = found else {
            if precision != Precision::Address {
                self.asked.get_or_insert_default().is_unrecognizable = true;
            }
            return Returned::Unclear(precision);
        };
        self.returnable().take_while(|it| it.0 < tag).map(|it| it.2).for_each(queued);
        self.last_returned = tag;
        self.by_tag
            .get_mut(tag)
            .map_or(Returned::Forgotten, |entry| Returned::For { tag, delivery: &mut entry.1 })
    }

    /// Visits the deliveries that the next return can be for.
    pub fn candidates(&mut self, mut visit: impl FnMut(&mut T)) {
        for tag in Vec::from_iter(self.returnable().map(|it| it.0)) {
            self.by_tag.get_mut(tag).into_iter().for_each(|entry| visit(&mut entry.1));
        }
    }

    fn returnable(&self) -> impl Iterator<Item = (u64, Fingerprint, &T)> {
        let ceiling = self.ceiling();
        let span =
            self.by_tag.after(self.floor.max(self.last_returned)).take_while(move |it| it.0 <= ceiling);
        span.filter_map(|(tag, (fingerprint, value))| Some((tag, (*fingerprint)?, value)))
    }

    /// The last tag before the oldest unanswered fence.
    fn ceiling(&self) -> u64 {
        self.fences.front().map_or(u64::MAX, |fence| fence.0)
    }

    /// Takes the next delivery that `confirm` covers. A range covers only those still open.
    #[inline]
    pub fn take_confirmed(&mut self, confirm: Ack) -> Option<T> {
        match confirm {
            Ack { multiple: true, tag, .. } => self.take_through(tag),
            Ack { tag, .. } => self.by_tag.take(tag).map(|entry| entry.1),
        }
    }

    /// Takes the oldest delivery, if its tag is at most `tag`.
    #[inline]
    pub fn take_through(&mut self, tag: u64) -> Option<T> {
        self.by_tag.take_through(tag).map(|entry| entry.1)
    }

    /// Takes the oldest delivery before its fate is known. A late return for it will not be taken for another's.
    pub fn give_up_oldest(&mut self) -> Option<T> {
        let (tag, _) = self.by_tag.oldest()?;
        let (fingerprint, value) = self.by_tag.take(tag)?;
        let may_return = tag > self.floor.max(self.last_returned);
        self.forgotten.extend(fingerprint.filter(|_| may_return).map(|fingerprint| (tag, fingerprint)));
        self.forgotten.drain(..self.forgotten.len().saturating_sub(MOST_FORGOTTEN));
        Some(value)
    }

    pub fn holds(&self, tag: u64) -> bool {
        self.by_tag.contains(tag)
    }

    pub fn oldest(&self) -> Option<&T> {
        self.by_tag.oldest().map(|(_, entry)| &entry.1)
    }

    pub fn oldest_tag(&self) -> Option<u64> {
        self.by_tag.oldest().map(|(tag, _)| tag)
    }

    pub fn shrink_to_fit(&mut self) {
        self.by_tag.shrink_to_fit();
        self.fences.shrink_to_fit();
        if let Some(asked) = &mut self.asked {
            if self.by_tag.is_empty() && self.forgotten.is_empty() {
                asked.unfenced.clear();
            }
            asked.unfenced.shrink_to_fit();
            asked.transactions.shrink_to_fit();
        }
    }

    /// Roughly the memory that it holds.
    #[inline]
    pub fn held(&self) -> usize {
        let asked = self.asked.as_ref().map_or(0, |asked| {
            // Earlier transactions are committed, and end by themselves.
            let twins = asked.transactions.back().map_or(0, |(_, twins)| twins.held());
            17 * asked.unfenced.capacity() + 1024 * asked.transactions.len() + twins
        });
        self.by_tag.held() + self.fences.capacity() * size_of::<(u64, F)>() + asked
    }

    pub fn last_tag(&self) -> u64 {
        self.by_tag.last_tag()
    }

    pub fn len(&self) -> usize {
        self.by_tag.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_tag.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::header_with;
    use crate::wire::address::Address;
    use crate::wire::message::Message;

    fn message(key: &str, headers: Value, body: &'static str) -> Message {
        let head = Head::new(Address { exchange: b"e", key: key.as_bytes() }, &header_with(&headers));
        Message { head, body: body.into() }
    }

    fn send(in_flight: &mut InFlight<()>, message: &Message, precision: Precision) {
        let fingerprint = Fingerprint::of_message(&message.head, &message.body, precision);
        let watch = Watch { fingerprint, origin: Origin::UNCHANGED };
        if in_flight.needs_fence_before(watch) {
            in_flight.note_fence(());
        }
        in_flight.note_watched(watch);
        in_flight.push(Some(fingerprint), ());
    }

    fn sent(messages: &[Message]) -> InFlight<()> {
        let mut in_flight = InFlight::default();
        messages.iter().for_each(|message| send(&mut in_flight, message, Precision::Body));
        in_flight
    }

    fn tag_for(in_flight: &mut InFlight<()>, message: &Message) -> Result<u64, &'static str> {
        match in_flight.returned(&message.head, &message.body, |()| {}) {
            Returned::For { tag, .. } => Ok(tag),
            Returned::Unclear(_) => Err("unclear"),
            Returned::Forgotten => Err("forgotten"),
        }
    }

    #[test]
    fn messages_with_other_keys_or_bodies_need_no_fence_whatever_the_broker_adds() {
        let plain = [("a", "1"), ("b", "1"), ("b", "2")].map(|(key, body)| message(key, json!({}), body));
        let mut in_flight = sent(&plain);
        assert_eq!(in_flight.open_fences(), 0);
        assert_eq!(tag_for(&mut in_flight, &message("b", json!({"x-routed-by": "node"}), "2")), Ok(3));
    }

    #[test]
    fn messages_that_differ_only_in_their_headers_or_not_at_all_are_told_apart_by_a_fence() {
        for first in [json!({"BCC": ["routed"]}), json!({"format": "pdf"}), json!({})] {
            let lost = message("a", json!({}), "same");
            let mut in_flight = sent(&[message("a", first, "same"), lost.clone()]);
            assert_eq!(in_flight.pass_fence(), Some((1, ())));
            assert_eq!(tag_for(&mut in_flight, &lost), Ok(2));
        }
    }

    #[test]
    fn a_watched_delivery_does_not_take_the_return_of_one_that_asked() {
        let (mut in_flight, same) = (InFlight::default(), message("a", json!({}), "same"));
        [Precision::Address, Precision::Body].into_iter().for_each(|it| send(&mut in_flight, &same, it));
        assert_eq!(in_flight.pass_fence(), Some((1, ())));
        assert_eq!(tag_for(&mut in_flight, &same), Ok(2));
    }

    #[test]
    fn a_late_return_for_a_delivery_that_timed_out_is_not_taken_for_another() {
        let messages = ["1", "2"].map(|body| message("a", json!({}), body));
        let mut in_flight = sent(&messages);
        in_flight.give_up_oldest();
        assert_eq!(tag_for(&mut in_flight, &messages[0]), Err("forgotten"));
    }

    #[test]
    fn a_return_that_fits_nothing_is_never_guessed_at_and_later_deliveries_are_fenced() {
        let [one, two, changed] = ["1", "2", "compressed"].map(|body| message("a", json!({}), body));
        let mut in_flight = sent(&[one.clone(), two.clone()]);
        assert_eq!(tag_for(&mut in_flight, &changed), Err("unclear"));
        [one, two].iter().for_each(|message| send(&mut in_flight, message, Precision::Body));
        assert_eq!([in_flight.pass_fence(), in_flight.pass_fence()], [Some((2, ())), Some((3, ()))]);
        assert_eq!(tag_for(&mut in_flight, &changed), Ok(4));
    }
}
