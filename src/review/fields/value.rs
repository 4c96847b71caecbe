//! A field's value, in a form that can be compared and printed without giving a secret away.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::config::emit;

const LONGEST_SUMMARY: usize = 200;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Value<'a> {
    Absent,
    Flag(bool),
    /// Printed in quotes.
    Text(Cow<'a, str>),
    /// Printed as it is.
    Literal(String),
    /// A hash that is only ever compared.
    Hidden(u64),
    /// A list whose order means something.
    List(Vec<Self>),
    Set(BTreeSet<Self>),
    Table(Vec<(&'a str, Self)>),
}

impl<'a> Value<'a> {
    pub fn hidden(secret: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        secret.hash(&mut hasher);
        Self::Hidden(hasher.finish())
    }

    /// Only the start of the value, since a whole tenant or exchange can have thousands of bindings.
    pub fn summary(&self) -> String {
        let text = self.to_string();
        match text.char_indices().nth(LONGEST_SUMMARY) {
            Some((end, _)) => format!("{}…", &text[..end]),
            None => text,
        }
    }

    /// Whether leaving it out of a table would mean the same.
    fn is_blank(&self) -> bool {
        match self {
            Self::Absent | Self::Flag(false) => true,
            Self::List(items) => items.is_empty(),
            Self::Set(items) => items.is_empty(),
            Self::Table(members) => members.iter().all(|member| member.1.is_blank()),
            Self::Flag(true) | Self::Text(_) | Self::Literal(_) | Self::Hidden(_) => false,
        }
    }
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list =
            |items: &mut dyn Iterator<Item = &Self>| Vec::from_iter(items.map(Self::to_string)).join(", ");
        match self {
            Self::Absent => Ok(()),
            Self::Flag(flag) => flag.fmt(f),
            Self::Text(text) => write!(f, "{text:?}"),
            Self::Literal(text) => f.write_str(text),
            Self::Hidden(_) => f.write_str("(hidden)"),
            Self::List(items) => write!(f, "[{}]", list(&mut items.iter())),
            Self::Set(items) => write!(f, "[{}]", list(&mut items.iter())),
            Self::Table(members) => {
                let shown = members.iter().filter(|member| !member.1.is_blank());
                let shown = shown.map(|(name, value)| format!("{} = {value}", emit::key(name)));
                f.write_str(&emit::table(&Vec::from_iter(shown)))
            }
        }
    }
}
