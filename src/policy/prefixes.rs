//! The first words that an exchange's rules know.

use hashbrown::HashTable;

use super::Prefix;
use crate::key::split::{Spelling, Split, Word};

#[derive(Debug, Default)]
pub(super) struct Prefixes(HashTable<Spelling>);

impl<'a> FromIterator<&'a [u8]> for Prefixes {
    fn from_iter<I: IntoIterator<Item = &'a [u8]>>(words: I) -> Self {
        let mut table = HashTable::<Spelling>::new();
        let hash = |text: &[u8]| Word::whole(text).hash;
        for text in words {
            let entry = table.entry(hash(text), |known| *known.text == *text, |known| hash(&known.text));
            entry.or_insert_with(|| Spelling::new(text));
        }
        Self(table)
    }
}

impl Prefixes {
    #[inline]
    pub fn judge(&self, key: &Split) -> Prefix {
        let knows = |word: &Word| self.0.iter_hash(word.hash).any(|known| known.is(word, || key.text(word)));
        match key.words().first() {
            _ if self.0.is_empty() => Prefix::Unlisted,
            Some(first) if knows(first) => Prefix::Known,
            None if self.iter().any(<[u8]>::is_empty) => Prefix::Known,
            _ => Prefix::Unknown,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().map(|known| &*known.text)
    }
}
