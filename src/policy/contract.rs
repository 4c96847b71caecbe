//! What the keys of an exchange must look like.

use std::fmt::Arguments;

use super::Refusal;
use super::refusal::Checked;
use crate::config::schema::{self, Forbidden, Mode};
use crate::key::shape::{self, Found, Id};
use crate::key::split::Split;
use crate::key::text;
use crate::matcher::{Trie, Walk};

#[derive(Debug)]
pub(super) struct Contract {
    keys: Option<Trie>,
    max_words: Option<usize>,
    forbid: Vec<Forbidden>,
    pub mode: Mode,
}

impl Contract {
    pub fn compile(section: &schema::Contract) -> Self {
        let keys = section.keys.as_ref().map(|keys| Trie::new(keys.iter().map(|key| (key.get_ref(), 0))));
        Self { keys, max_words: section.max_words, forbid: section.forbid.clone(), mode: section.mode }
    }

    #[inline(always)]
    pub fn check(&self, exchange: &[u8], key: &Split, ids: &[Found], walk: &mut Walk) -> Checked {
        let broken = |rule: Arguments<'_>, word: Option<&[u8]>| Err(breach(exchange, key.key(), rule, word));
        for &forbidden in &self.forbid {
            if let found @ Some(_) = find_forbidden(forbidden, key, ids) {
                return broken(format_args!("forbid {}", forbidden.name()), found);
            }
        }
        if let Some(most) = self.max_words.filter(|most| key.words().len() > *most) {
            return broken(format_args!("max_words {most}"), key.texts().nth(most));
        }
        match &self.keys {
            Some(keys) if !keys.takes(key, walk) => {
                broken(format_args!("keys"), key.texts().nth(keys.words_followed(key.key())))
            }
            _ => Ok(()),
        }
    }
}

#[cold]
fn breach(exchange: &[u8], key: &[u8], rule: Arguments<'_>, word: Option<&[u8]>) -> Box<Refusal> {
    let culprit = word.map_or_else(|| "it ends too early".into(), |word| format!("word '{}'", text(word)));
    Refusal::Contract { exchange: text(exchange), key: text(key), rule: rule.to_string(), culprit }.into()
}

pub fn has_forbidden(forbidden: Forbidden, key: &[u8]) -> bool {
    let key = &Split::new(key);
    find_forbidden(forbidden, key, &shape::ids(key)).is_some()
}

/// The first part of `key` that is of the forbidden kind.
#[inline(always)]
fn find_forbidden<'k>(forbidden: Forbidden, key: &'k Split, ids: &[Found]) -> Option<&'k [u8]> {
    let word = |test: fn(&[u8]) -> bool| key.texts().find(|word| test(word));
    let id = |test: fn(Id, usize) -> bool| {
        ids.iter().find(|found| test(found.id, found.range().len())).map(|found| &key.key()[found.range()])
    };
    match forbidden {
        Forbidden::Uppercase | Forbidden::NonAscii if !key.is_unusual() => None,
        Forbidden::Uppercase => {
            word(|word| word.utf8_chunks().any(|chunk| chunk.valid().contains(char::is_uppercase)))
        }
        Forbidden::EmptyWord => key.has_empty_word().then_some(&[]),
        Forbidden::NonAscii => word(|word| !word.is_ascii()),
        Forbidden::Uuid => id(|id, len| id == Id::Uuid || (id, len) == (Id::Hex, 32)),
        Forbidden::Number => word(|word| !word.is_empty() && word.iter().all(u8::is_ascii_digit))
            .or_else(|| id(|id, _| id == Id::Number)),
        Forbidden::Timestamp => id(|id, _| id == Id::Timestamp),
        Forbidden::Email => id(|id, _| id == Id::Email),
    }
}
