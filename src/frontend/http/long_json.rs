//! Taking the payload out of the JSON for a large message.
//!
//! A JSON parser would copy it twice, outside the budget and without a pause. So it is unescaped where it lies, a piece at
//! a time, and the parser gets only the rest.

use std::borrow::Cow;

use super::Problem;
use crate::wire::json::line_content;

/// The most that the parser is given.
const MOST_PARSED: usize = 1 << 20;
const PIECE: usize = 64 << 10;

pub struct Json<'a> {
    /// If there is a `payload`, it is `""` here.
    pub text: Cow<'a, [u8]>,
    pub payload: Option<String>,
}

#[inline]
pub async fn split(text: Cow<'_, [u8]>) -> Result<Json<'_>, Problem> {
    if text.len() <= MOST_PARSED || line_content(&text).is_none() {
        return Ok(Json { text, payload: None });
    }
    Box::pin(take_payload(text.into_owned(), PIECE)).await
}

async fn take_payload(mut text: Vec<u8>, piece: usize) -> Result<Json<'static>, Problem> {
    let too_much =
        || Problem::bad_request("apart from the text of its payload, the JSON is longer than 1 MiB");
    let no_string = || Problem::bad_request("the payload is not a well-formed JSON string");
    let start = payload_start(&text[..text.len().min(MOST_PARSED)]).ok_or_else(too_much)?;
    let (mut rest, mut read, mut written) = (text[..start].to_vec(), start, 0);
    while *text.get(read).ok_or_else(no_string)? != b'"' {
        let end = read + piece_len(&text[read..], piece);
        let quoted = [b"\"", &text[read..end], b"\""].concat();
        let plain: String = serde_json::from_slice(&quoted).map_err(|_| no_string())?;
        text[written..][..plain.len()].copy_from_slice(plain.as_bytes());
        (read, written) = (end, written + plain.len());
        tokio::task::yield_now().await;
    }
    if start + text.len() - read > MOST_PARSED {
        return Err(too_much());
    }
    rest.extend_from_slice(&text[read..]);
    text.truncate(written);
    text.shrink_to_fit();
    Ok(Json { text: rest.into(), payload: Some(String::from_utf8(text).map_err(|_| no_string())?) })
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

    fn rejoined(text: &str, piece: usize) -> Option<Value> {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let Json { text, payload } = runtime.block_on(take_payload(text.into(), piece)).ok()?;
        let mut value: Value = serde_json::from_slice(&text).ok()?;
        assert_eq!(std::mem::replace(&mut value["payload"], payload.into()), "");
        Some(value)
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(2000))]

        #[test]
        fn it_reads_what_the_parser_would_have_read(
            before in r#"(|"a":"payload",|"p":\{"payload":"\}"\},|"\\"\[":\["payload"\], )"#,
            payload in r#"(a|é|😀|\\n|\\\\|\\"|\\u00e9|\\ud83d\\uDE00){0,9}(|||\\|"|\\ud83d|\\u0|\t)a?"#,
            piece in 1..20usize,
        ) {
            let text = format!(r#"{{{before}"payload" : "{payload}","z":1}}"#);
            prop_assert_eq!(rejoined(&text, piece), serde_json::from_str(&text).ok());
        }
    }
}
