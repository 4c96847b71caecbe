//! Collecting the JSON for one message, and taking the payload out of a long one.
//!
//! A JSON parser would copy the payload twice, outside the budget and without a pause. So it is unescaped where it lies,
//! as it arrives, and the parser gets only the rest.

use std::borrow::Cow;

use super::Problem;
use crate::wire::json::line_content;

/// The most that the parser is given.
const MOST_PARSED: usize = 1 << 20;
const PIECE: usize = 64 << 10;
/// A surrogate pair, and a character after it.
const LONGEST_ESCAPE: usize = 16;

pub struct Json<'a> {
    /// If there is a `payload`, it is `""` here.
    pub text: Cow<'a, [u8]>,
    pub payload: Option<String>,
}

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub text: usize,
    /// With the payload unescaped.
    pub held: usize,
    parsed: usize,
}

#[derive(Default)]
pub struct JsonBuffer {
    pub bytes: Vec<u8>,
    /// The length of the text so far.
    received: usize,
    state: State,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum State {
    #[default]
    Short,
    /// The payload lies unescaped between `start` and `end`.
    InPayload {
        start: usize,
        end: usize,
    },
    AfterPayload {
        start: usize,
        end: usize,
    },
    /// The bytes are dropped.
    Bad(Flaw),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Flaw {
    TooLong,
    TooMuchBesidePayload,
    BadString,
}

impl Limits {
    /// The text has room for many escapes, and what is held for base64 with line breaks.
    #[inline]
    pub fn of(max_message_bytes: usize) -> Self {
        let text = max_message_bytes.saturating_mul(2).saturating_add(128 << 10);
        let held = (max_message_bytes / 5).saturating_mul(7).saturating_add(MOST_PARSED + 2 * LONGEST_ESCAPE);
        Self { text, held: held.min(text), parsed: MOST_PARSED }
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub fn of_short_text(text: usize) -> Self {
        Self { text, held: text, parsed: text }
    }

    /// Whether text of this length goes to the parser as it is.
    #[inline]
    pub fn is_short(self, len: usize) -> bool {
        len <= self.text.min(self.parsed)
    }
}

impl JsonBuffer {
    pub fn received(&self) -> usize {
        self.received
    }

    /// Whether it keeps what it is given.
    pub fn is_collecting(&self) -> bool {
        !matches!(self.state, State::Bad(_))
    }

    pub fn push(&mut self, piece: &[u8], limits: Limits) {
        self.received += piece.len();
        if self.received > limits.text {
            (self.state, self.bytes) = (State::Bad(Flaw::TooLong), Vec::new());
        } else if self.is_collecting() {
            self.bytes.extend_from_slice(piece);
            self.advance(LONGEST_ESCAPE, limits);
        }
    }

    /// Up to `unfinished` bytes at the end are left for later.
    fn advance(&mut self, unfinished: usize, limits: Limits) {
        if let Err(flaw) = self.try_advance(unfinished, limits) {
            (self.state, self.bytes) = (State::Bad(flaw), Vec::new());
        }
    }

    fn try_advance(&mut self, unfinished: usize, limits: Limits) -> Result<(), Flaw> {
        let text = &mut self.bytes;
        if self.state == State::Short && text.len() > limits.parsed {
            if line_content(text).is_none() {
                text.clear();
                return Ok(());
            }
            let start = payload_start(&text[..limits.parsed]).ok_or(Flaw::TooMuchBesidePayload)?;
            self.state = State::InPayload { start, end: start };
        }
        if let State::InPayload { start, mut end } = self.state {
            let mut read = end;
            while read + unfinished < text.len() && text[read] != b'"' {
                let next = read + piece_len(&text[read..], PIECE.min(text.len() - read - unfinished));
                let quoted = [b"\"", &text[read..next], b"\""].concat();
                let plain: String = serde_json::from_slice(&quoted).map_err(|_| Flaw::BadString)?;
                text[end..][..plain.len()].copy_from_slice(plain.as_bytes());
                (read, end) = (next, end + plain.len());
            }
            text.drain(end..read);
            self.state = match text.get(end) {
                Some(b'"') => State::AfterPayload { start, end },
                _ => State::InPayload { start, end },
            };
        }
        match self.state {
            State::AfterPayload { start, end } if start + text.len() - end > limits.parsed => {
                Err(Flaw::TooMuchBesidePayload)
            }
            _ if text.len() > limits.held => Err(Flaw::TooLong),
            _ => Ok(()),
        }
    }

    pub fn finish(mut self, limits: Limits) -> Result<Json<'static>, Problem> {
        self.advance(0, limits);
        let no_string = || Problem::bad_request("the payload is not a well-formed JSON string");
        match self.state {
            State::Short => Ok(Json { text: self.bytes.into(), payload: None }),
            State::AfterPayload { start, end } => {
                let mut payload = self.bytes;
                let text = [&payload[..start], &payload[end..]].concat();
                payload.truncate(end);
                payload.drain(..start);
                Ok(Json {
                    text: text.into(),
                    payload: Some(String::from_utf8(payload).map_err(|_| no_string())?),
                })
            }
            State::InPayload { .. } | State::Bad(Flaw::BadString) => Err(no_string()),
            State::Bad(Flaw::TooLong) if self.received > limits.text => Err(Problem::too_long(limits.text)),
            State::Bad(Flaw::TooLong) => Err(Problem::too_long(limits.held)),
            State::Bad(Flaw::TooMuchBesidePayload) => {
                Err(Problem::bad_request("apart from the text of its payload, the JSON is longer than 1 MiB"))
            }
        }
    }
}

/// The place after the opening quote of the outermost object's `payload`.
fn payload_start(text: &[u8]) -> Option<usize> {
    let (mut rest, mut depth) = (text, 0);
    loop {
        let mut tokens = [&b"\"payload\""[..], b":", b"\""].into_iter();
        if depth == 1
            && rest.starts_with(b"\"")
            && let Some(value) =
                tokens.try_fold(rest, |rest, token| rest.trim_ascii_start().strip_prefix(token))
        {
            return Some(text.len() - value.len());
        }
        match rest.split_off_first()? {
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            b'"' => rest = rest.get(piece_len(rest, rest.len()) + 1..)?,
            _ => {}
        }
    }
}

/// Of a string's inside: the length up to its closing quote, or about `most` bytes that end with a whole character.
fn piece_len(text: &[u8], most: usize) -> usize {
    let (mut len, most) = (0, most.min(text.len()));
    while len < most {
        len += memchr::memchr2(b'"', b'\\', &text[len..most]).unwrap_or(most - len);
        len += match text[len..] {
            [b'"', ..] => return len,
            // The first half of a surrogate pair.
            [b'\\', b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..] => 12,
            [b'\\', b'u', ..] => 6,
            [b'\\', ..] => 2,
            _ => 0,
        };
    }
    let len = len.min(text.len());
    len + text[len..].iter().take(3).take_while(|&&byte| byte & 0xC0 == 0x80).count()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    fn collected(text: &str, piece: usize, limits: Limits) -> Result<Json<'static>, Problem> {
        let mut buffer = JsonBuffer::default();
        for piece in text.as_bytes().chunks(piece) {
            buffer.push(piece, limits);
            assert!(buffer.bytes.len() <= limits.held);
        }
        buffer.finish(limits)
    }

    fn rejoined(text: &str, piece: usize) -> Option<Value> {
        let Json { text, payload } =
            collected(text, piece, Limits { text: 999, held: 999, parsed: 60 }).ok()?;
        let mut value: Value = serde_json::from_slice(&text).ok()?;
        assert_eq!(std::mem::replace(&mut value["payload"], payload.into()), "");
        Some(value)
    }

    #[test]
    fn escapes_take_no_room_and_a_payload_that_cannot_fit_is_dropped() {
        let status = |payload: String| {
            let json = collected(&format!(r#"{{"payload":"{payload}"}}"#), 16 << 10, Limits::of(4 << 20));
            json.map(|json| json.payload.unwrap().len())
                .map_err(|problem| problem.kind.status_and_code().0.as_u16())
        };
        assert_eq!(status("\\n".repeat(4 << 20)), Ok(4 << 20));
        assert_eq!(status("x".repeat(7 << 20)), Err(413));
        assert_eq!(status("\\n".repeat(5 << 20)), Err(413));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(2000))]

        #[test]
        fn it_reads_what_the_parser_would_have_read(
            before in r#"(|"a":"payload",|"p":\{"payload":"\}"\},|"\\"\[":\["payload"\], )"#,
            payload in r#"(a|é|😀|\\n|\\\\|\\"|\\u00e9|\\ud83d\\uDE00){0,9}(|||\\|"|\\ud83d|\\u0|\t)a?"#,
            piece in 1..20usize,
        ) {
            let text = format!(r#"{{{before}"payload" : "{start}{payload}","z":1}}"#, start = "b".repeat(60));
            prop_assert_eq!(rejoined(&text, piece), serde_json::from_str(&text).ok());
        }
    }
}
