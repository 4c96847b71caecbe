//! The batch reader: from pieces of a body to lines, and from a line to a message.

use amq_protocol::frame::{AMQPFrame, parse_frame};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value as Json, json};

use super::frames::compare_properties;
use super::written;
use super::{json_tree, pieces};
use crate::frontend::http::batch::lines::Lines;
use crate::frontend::http::batch::parse::{Parsed, parse_line};
use crate::frontend::http::long_json::Limits;
use crate::wire::content::ContentHeader;
use crate::wire::frame::{Kind, put_payload};
use crate::wire::json::{from_properties, line_content};

const LINE_LIMIT: usize = 1500;
/// A problem quotes its line, but waits outside the budget.
const MAX_DETAIL: usize = 1024 + "...".len();

/// Gives the number of lines that were messages.
pub fn check(data: &[u8]) -> usize {
    let lines = read_lines(pieces(data));
    assert_eq!(lines, read_lines([data].into_iter()), "the cuts changed the lines");
    let expected = data.split_inclusive(|&byte| byte == b'\n').map(|line| {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        (line.len() <= LINE_LIMIT).then(|| line.to_vec())
    });
    assert_eq!(lines, expected.collect::<Vec<_>>());
    lines.iter().flatten().filter_map(|line| line_content(line)).filter(|line| check_line(line)).count()
}

/// `None` for one that is too long.
fn read_lines<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> Vec<Option<Vec<u8>>> {
    let (mut reader, mut lines) = (Lines::default(), Vec::new());
    let mut feed = |reader: &mut Lines, mut piece: &[u8]| {
        while !piece.is_empty() {
            lines.extend(
                reader
                    .feed(&mut piece, Limits::of_short_text(LINE_LIMIT))
                    .map(|line| Some(line.ok()?.text.to_vec())),
            );
            assert!(reader.held_bytes() <= LINE_LIMIT);
        }
    };
    pieces.for_each(|piece| feed(&mut reader, piece));
    if reader.received() > 0 {
        feed(&mut reader, b"\n");
    }
    lines
}

fn check_line(line: &[u8]) -> bool {
    let message = match parse_line(line, None) {
        Ok(message) => message,
        Err(problem) => {
            assert_eq!(problem.kind.status_and_code().0, 400);
            assert!((1..=MAX_DETAIL).contains(&problem.detail.len()));
            return false;
        }
    };
    // The header goes to a shared link, where a bad one would cost everybody's connection.
    let payload = written(|out| message.draft.put(out, message.body.len() as u64));
    let header = ContentHeader::parse(&payload).unwrap();
    assert_eq!((header.body_size, header.headers.validate()), (message.body.len() as u64, Ok(())));
    if let Ok((_, AMQPFrame::Header(_, theirs))) =
        parse_frame(&written(|out| put_payload(out, Kind::Header, 1, &payload))[..])
    {
        compare_properties(&header, &theirs.properties);
    }
    json_tree(line).inspect(|tree| compare(&message, &header, tree));
    true
}

fn compare(message: &Parsed<'_>, header: &ContentHeader<'_>, tree: &Json) {
    assert_eq!(tree["exchange"], *message.exchange.0);
    assert_eq!(tree["routing_key"], *message.key.0);
    let payload = tree["payload"].as_str().unwrap();
    // serde also takes a variant's name as the one member of an object.
    if tree["payload_encoding"] == "base64" || tree["payload_encoding"].get("base64").is_some() {
        let (ours, given) = (BASE64_STANDARD.encode(&message.body), payload.replace(char::is_whitespace, ""));
        // The last character before padding has unused bits.
        let certain = ours.find('=').map_or(ours.len(), |padding| padding - 1);
        assert_eq!((ours.len(), &ours[..certain]), (given.len(), &given[..certain]));
    } else {
        assert_eq!(message.body, payload.as_bytes());
    }
    let mut expected = tree["properties"].as_object().cloned().unwrap_or_default();
    expected.entry("delivery_mode").or_insert(2.into());
    expected.retain(|_, value| !value.is_null());
    expected.values_mut().filter(|value| **value == json!([])).for_each(|value| *value = json!({}));
    assert_eq!(from_properties(&header.properties()), Json::Object(expected));
}
