//! What is wrong with a rules file, and where. Nothing here shows a value that could be a secret.

use std::fmt;
use std::ops::Range;

use super::{Spanned, snippet};

const MOST_SHOWN: usize = 100;

/// The problems found so far, by their bytes in the file.
#[derive(Debug, Clone, Default)]
pub struct Problems(Vec<(Range<usize>, String)>);

impl Problems {
    pub fn add<T>(&mut self, at: &Spanned<T>, message: impl fmt::Display) {
        self.add_at(at.span(), message);
    }

    /// An empty range at the start is for what is missing from the file.
    pub fn add_at(&mut self, span: Range<usize>, message: impl fmt::Display) {
        self.0.push((span, without_logins(&message.to_string())));
    }

    /// Records the error of `result`, if it has one.
    pub fn check<T, V>(&mut self, at: &Spanned<T>, result: Result<V, impl fmt::Display>) -> Option<V> {
        result.map_err(|error| self.add(at, error)).ok()
    }

    /// The text as a name or key for the wire, where it must fit in 255 bytes.
    pub fn short<'t>(&mut self, text: &'t Spanned<String>) -> &'t [u8] {
        let bytes = text.get_ref().as_bytes();
        if bytes.len() > crate::wire::MAX_SHORT_STRING {
            self.add(text, format!("this is {} bytes long; the limit is 255", bytes.len()));
        }
        bytes
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn locate(mut self, name: &str, text: &str) -> Diagnostics {
        self.0.sort_by(|a, b| (a.0.start, &a.1).cmp(&(b.0.start, &b.1)));
        self.0.dedup();
        let locate = |(span, message): &(Range<usize>, String)| {
            let (line, column) = line_and_column(text, span.start);
            let snippet = if span.end > 0 { snippet::render(text, span, line) } else { String::new() };
            Diagnostic { headline: format!("{name}:{line}:{column}: {message}"), snippet }
        };
        let mut shown: Vec<_> = self.0.iter().take(MOST_SHOWN).map(locate).collect();
        if self.0.len() > MOST_SHOWN {
            shown.extend(Diagnostics::whole(name, format!("and {} more", self.0.len() - MOST_SHOWN)).0);
        }
        Diagnostics(shown)
    }
}

/// A message may quote a name, and a URL can have been put in its place by mistake.
fn without_logins(message: &str) -> String {
    let hide = |word: &str| match word.split_once("://").zip(word.rsplit_once('@')) {
        Some(((scheme, _), (_, host))) => format!("{scheme}://***@{host}"),
        None => word.to_owned(),
    };
    Vec::from_iter(message.split(' ').map(hide)).join(" ")
}

/// Both count from 1.
pub(super) fn line_and_column(text: &str, offset: usize) -> (usize, usize) {
    let before = &text[..text.floor_char_boundary(offset)];
    (
        memchr::memchr_iter(b'\n', before.as_bytes()).count() + 1,
        before.rsplit('\n').next().unwrap_or_default().chars().count() + 1,
    )
}

/// The end of a message, if one of `known` is close to `name`.
pub fn did_you_mean<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    crate::key::nearest(name, known.into_iter())
        .map(|near| format!("; did you mean `{near}`?"))
        .unwrap_or_default()
}

#[derive(Debug)]
pub struct Diagnostic {
    /// `file:line:column: what to fix`.
    pub headline: String,
    /// Whole lines, or nothing.
    pub snippet: String,
}

/// As text, it is the headlines alone.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.iter().map(|one| one.headline.as_str()).collect::<Vec<_>>().join("\n"))]
pub struct Diagnostics(pub Vec<Diagnostic>);

impl Diagnostics {
    pub(super) fn whole(name: &str, message: impl fmt::Display) -> Self {
        Self(vec![Diagnostic { headline: format!("{name}: {message}"), snippet: String::new() }])
    }
}
