//! What the keys of an exchange must look like.

use super::Refusal;
use crate::config::schema::{self, Forbidden, Mode};
use crate::key::shape::{self, Id};
use crate::key::{self, text};
use crate::matcher::{Scratch, Trie};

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

    pub fn check(&self, exchange: &[u8], key: &[u8], scratch: &mut Scratch) -> Result<(), Refusal> {
        let broken = |rule: String, word: Option<&[u8]>| {
            let culprit =
                word.map_or_else(|| "it ends too early".into(), |word| format!("word '{}'", text(word)));
            Err(Refusal::Contract { exchange: text(exchange), key: text(key), rule, culprit })
        };
        for &forbidden in &self.forbid {
            if let found @ Some(_) = find_forbidden(forbidden, key) {
                return broken(format!("forbid {}", forbidden.name()), found);
            }
        }
        if let Some(most) = self.max_words
            && let extra @ Some(_) = key::words(key).nth(most)
        {
            return broken(format!("max_words {most}"), extra);
        }
        match &self.keys {
            Some(keys) if !keys.is_match(key, scratch) => {
                broken("keys".into(), key::words(key).nth(keys.words_followed(key, scratch)))
            }
            _ => Ok(()),
        }
    }
}

/// The first part of `key` that is of the forbidden kind.
pub fn find_forbidden(forbidden: Forbidden, key: &[u8]) -> Option<&[u8]> {
    let word = |test: fn(&[u8]) -> bool| key::words(key).find(|word| test(word));
    let id = |test: fn(Id, usize) -> bool| {
        shape::ids(key).find(|(id, at)| test(*id, at.len())).map(|(_, at)| &key[at])
    };
    match forbidden {
        Forbidden::Uppercase => {
            word(|word| word.utf8_chunks().any(|chunk| chunk.valid().contains(char::is_uppercase)))
        }
        Forbidden::EmptyWord => word(<[u8]>::is_empty),
        Forbidden::NonAscii => word(|word| !word.is_ascii()),
        Forbidden::Uuid => id(|id, len| id == Id::Uuid || (id, len) == (Id::Hex, 32)),
        Forbidden::Number => word(|word| !word.is_empty() && word.iter().all(u8::is_ascii_digit))
            .or_else(|| id(|id, _| id == Id::Number)),
        Forbidden::Timestamp => id(|id, _| id == Id::Timestamp),
        Forbidden::Email => id(|id, _| id == Id::Email),
    }
}
