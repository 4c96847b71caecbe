//! Moving keys from an old scheme to a new one.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Copies;
use crate::config::Problems;
use crate::config::schema::{self, Deliver};
use crate::key::split::Split;
use crate::key::template::Template;
use crate::key::{self, KeyBuf, Part};
use crate::matcher::{Trie, Walk};

#[derive(Debug)]
pub(super) struct Renames {
    /// Its values index `rules`.
    patterns: Trie,
    rules: Vec<Rename>,
}

#[derive(Debug)]
pub(super) struct Rename {
    /// Its index among the snapshot's rule names.
    pub number: u32,
    pub from: Arc<str>,
    /// Word by word, so that a `#` which matched nothing leaves no empty word behind.
    to: Vec<Template>,
    /// Whether the message goes on with both keys.
    keeps_old: bool,
    deliver: Deliver,
}

/// The key before a rename that keeps it on the message. It is set aside until the new key has passed the checks.
pub(super) struct OldKey {
    key: KeyBuf,
    /// Its position among the message's `CC` and `BCC` keys, or `None` for the routing key.
    position: Option<usize>,
    deliver: Deliver,
}

impl Rename {
    /// `None` if this rule drops the old key.
    pub fn keep(&self, old: &[u8], position: Option<usize>) -> Option<OldKey> {
        self.keeps_old.then(|| OldKey { key: old.into(), position, deliver: self.deliver })
    }
}

impl OldKey {
    /// Adds it to a message that has the new keys. Of the two, the one that consumers must not see goes in `BCC`.
    pub fn restore(self, routing_key: &mut Split, copies: &mut Copies) {
        let hidden = match (self.deliver, self.position) {
            (Deliver::Old, None) => {
                let new = routing_key.key().into();
                routing_key.load(&self.key);
                new
            }
            (Deliver::Old, Some(position)) if position < copies.cc.len() => {
                std::mem::replace(&mut copies.cc[position], self.key)
            }
            _ => self.key,
        };
        copies.bcc.push(hidden);
    }
}

impl Renames {
    pub fn compile(sections: &[schema::Rename], first_rule: u32, problems: &mut Problems) -> Self {
        let rule = |(section, number): (&schema::Rename, u32)| {
            let (from, to) = (section.from.get_ref(), section.to.get_ref());
            let wildcards =
                key::parts(from.as_bytes()).filter(|part| !matches!(part, Part::Literal(_))).count();
            let names: Vec<_> = (1..=wildcards).map(|number| number.to_string()).collect();
            if to.split('.').any(|word| matches!(word, "*" | "#")) {
                problems.add(
                    &section.to,
                    "`to` is a key, not a pattern; write `{1}` for what the first wildcard matched",
                );
            }
            let to =
                to.split('.').filter_map(|word| problems.check(&section.to, Template::parse(word, &names)));
            let (keeps_old, deliver) = (section.keep_old || section.deliver == Deliver::Old, section.deliver);
            Rename { number, from: from.as_str().into(), to: to.collect(), keeps_old, deliver }
        };
        let rules: Vec<_> = sections.iter().zip(first_rule..).map(rule).collect();
        Self { patterns: Trie::new(rules.iter().map(|rule| rule.from.as_bytes()).zip(0..)), rules }
    }

    /// The first rule that matches, and the key that it makes, unless that is `key` again.
    #[inline]
    pub fn apply(&self, key: &Split, walk: &mut Walk) -> Option<(&Rename, KeyBuf)> {
        if self.rules.is_empty() { None } else { self.apply_first(key, walk) }
    }

    fn apply_first(&self, key: &Split, walk: &mut Walk) -> Option<(&Rename, KeyBuf)> {
        let mut first = u32::MAX;
        self.patterns.visit_matches(key, walk, |number| first = first.min(number));
        let rule = self.rules.get(first as usize)?;
        let words: SmallVec<[_; 8]> = key.texts().collect();
        let spans = wildcard_spans(&key::parts(rule.from.as_bytes()).collect::<SmallVec<[_; 8]>>(), &words)?;
        let matched: SmallVec<[_; 4]> = spans.iter().map(|span| key.stretch(span.clone())).collect();
        let kept =
            rule.to.iter().filter(|word| word.sole_value().is_none_or(|index| !spans[index].is_empty()));
        let mut renamed = KeyBuf::new();
        for (position, word) in kept.enumerate() {
            renamed.extend((position > 0).then_some(b'.'));
            word.append(&matched, &mut renamed);
        }
        (*renamed != *key.key()).then_some((rule, renamed))
    }
}

/// The words that each wildcard stands for. An earlier `#` takes as few as it can, so only the latest is ever revisited.
fn wildcard_spans(parts: &[Part<'_>], words: &[&[u8]]) -> Option<SmallVec<[Range<usize>; 4]>> {
    let (mut spans, mut part, mut word) = (SmallVec::<[Range<usize>; 4]>::new(), 0, 0);
    let mut latest_many = None;
    while part < parts.len() || word < words.len() {
        match (parts.get(part), words.get(word)) {
            (Some(Part::Many), _) => {
                latest_many = Some((part, spans.len()));
                spans.push(word..word);
            }
            (Some(Part::One), Some(_)) => {
                spans.push(word..word + 1);
                word += 1;
            }
            (Some(Part::Literal(literal)), Some(found)) if literal == found => word += 1,
            _ => {
                let (many, span) = latest_many.filter(|&(_, span)| spans[span].end < words.len())?;
                spans.truncate(span + 1);
                spans[span].end += 1;
                (part, word) = (many, spans[span].end);
            }
        }
        part += 1;
    }
    Some(spans)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{dotted, naive_match, seeded};

    proptest! {
        #![proptest_config(seeded(4000))]

        #[test]
        fn the_spans_rebuild_the_key_whenever_it_matches(pattern in dotted(&["a", "b", "*", "#"], 5), key in dotted(&["a", "b", ""], 6)) {
            let (parts, words): (Vec<_>, Vec<_>) = (key::parts(pattern.as_bytes()).collect(), key::words(key.as_bytes()).collect());
            let rebuilt = wildcard_spans(&parts, &words).map(|spans| {
                let mut spans = spans.into_iter();
                let expand = |part: &Part<'_>| match part {
                    Part::Literal(word) => vec![word.to_vec()],
                    _ => words[spans.next().unwrap()].iter().map(|word| word.to_vec()).collect(),
                };
                parts.iter().flat_map(expand).collect::<Vec<_>>().join(&b'.')
            });
            prop_assert_eq!(rebuilt, naive_match(&pattern, &key).then(|| key.clone().into_bytes()));
        }
    }
}
