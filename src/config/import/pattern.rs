//! The regex of a permission or a policy, and what it is sure to match on the broker.

use std::sync::LazyLock;

use fancy_regex::Regex;

/// The regexes that mean the same here as in the broker's PCRE. Others, such as `\h` or `[[a]]`, do not.
static COMMON_SYNTAX: LazyLock<Regex> = LazyLock::new(|| {
    let piece = [
        r"[^\\\[\]{}(]",
        r"\\[dDwWsSbB]",
        r"\\[^[:alnum:]<>]",
        r"\((?:\?[:=!]|(?![?*]))",
        r"\[\^?(?:[\w.:/@]|-(?!-)|\\[dw.\-])+\]",
        r"\{\d+(?:,\d*)?\}",
    ];
    Regex::new(&format!(r"^(?:\(\?i\))?(?:{})*$", piece.join("|"))).expect("the pieces are valid")
});

pub fn matches_everything(regex: &str) -> bool {
    matches!(regex, ".*" | "^.*")
}

pub enum Pattern {
    Everything,
    Regex(Regex),
    /// Only the broker can tell what it matches.
    Unknown,
}

impl Pattern {
    pub fn new(text: &str) -> Self {
        if matches_everything(text) {
            Self::Everything
        } else if is_printable_ascii(text) && COMMON_SYNTAX.is_match(text).unwrap_or(false) {
            Regex::new(text).map_or(Self::Unknown, Self::Regex)
        } else {
            Self::Unknown
        }
    }

    fn matches(&self, name: &str) -> Option<bool> {
        match self {
            Self::Everything => Some(true),
            // The broker matches bytes, and `Regex` matches characters.
            Self::Regex(regex) if is_printable_ascii(name) => regex.is_match(name).ok(),
            Self::Regex(_) | Self::Unknown => None,
        }
    }

    pub fn surely_matches(&self, name: &str) -> bool {
        self.matches(name) == Some(true)
    }

    pub fn may_match(&self, name: &str) -> bool {
        self.matches(name) != Some(false)
    }
}

fn is_printable_ascii(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
}
