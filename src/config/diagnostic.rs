//! What is wrong with a rules file, and where. Messages never quote a value that could be a secret.

use std::fmt;

use toml::Spanned;

/// The problems found so far, by byte offset.
#[derive(Debug, Default)]
pub struct Problems(Vec<(usize, String)>);

impl Problems {
    pub fn add<T>(&mut self, at: &Spanned<T>, message: impl fmt::Display) {
        self.0.push((at.span().start, message.to_string()));
    }

    /// For what is missing from the file, and so has no place in it.
    pub fn add_at_start(&mut self, message: &str) {
        self.0.push((0, message.to_owned()));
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

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add_toml(&mut self, error: &toml::de::Error) {
        let mut message = error.message().to_owned();
        // serde quotes a value of the wrong type, and that may be a password or a URL that holds one.
        if let Some(rest) = message.strip_prefix("invalid type: ")
            && let Some((found, expected)) = rest.rsplit_once(", expected ")
        {
            let kind = found.split(['"', '`']).next().unwrap_or_default().trim_end();
            message = format!("expected {expected}, found {kind}");
        }
        self.0.push((error.span().map_or(0, |span| span.start), message));
    }

    pub(super) fn locate(mut self, name: &str, text: &str) -> ConfigError {
        self.0.sort();
        self.0.dedup();
        let mut lines: Vec<_> = (self.0.iter().take(MOST_SHOWN))
            .map(|(offset, message)| {
                let before = &text[..text.floor_char_boundary(*offset)];
                let line = before.matches('\n').count() + 1;
                let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
                format!("{name}:{line}:{column}: {message}")
            })
            .collect();
        if self.0.len() > MOST_SHOWN {
            lines.push(format!("{name}: and {} more problems", self.0.len() - MOST_SHOWN));
        }
        ConfigError(lines)
    }
}

const MOST_SHOWN: usize = 100;

/// One line for each problem: `file:line:column: what to fix`.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct ConfigError(Vec<String>);

impl ConfigError {
    pub(super) fn whole(name: &str, message: impl fmt::Display) -> Self {
        Self(vec![format!("{name}: {message}")])
    }
}
