//! A short run of each harness on the same inputs every time, so that none rots between fuzzing runs.

use serde_json::json;

use super::written;
use super::{batch, connection, frames, tables};
use crate::testing::header_with;
use crate::wire::address::Address;
use crate::wire::content::ContentHeader;
use crate::wire::message::{Head, Message};
use crate::wire::method::{self, Ack, Close, Code, MethodId};

const MUTANTS: usize = 1000;

fn headers() -> serde_json::Value {
    json!({"CC": ["a", 1], "n": {"d": 1.5, "i": -4, "v": null, "t": true}})
}

/// `seed` must score `expected`. Some of its mutants must score too, and some must be turned down.
fn mutate(check: fn(&[u8]) -> usize, seed: &[u8], expected: usize) {
    assert_eq!(check(seed), expected);
    let mut random = fastrand::Rng::with_seed(5673);
    let mutant = |_| {
        let (mut bytes, at) = (seed.to_vec(), random.usize(..seed.len()));
        let (end, new) =
            (seed.len().min(at + random.usize(..3)), [random.u8(..), seed[random.usize(..seed.len())]]);
        bytes.splice(at..end, new.into_iter().skip(random.usize(..=2)));
        bytes
    };
    let accepted = (0..MUTANTS).map(mutant).filter(|bytes| check(bytes) == expected).count();
    assert!((MUTANTS / 10..MUTANTS * 9 / 10).contains(&accepted), "{accepted} mutants were accepted");
}

#[test]
fn damaged_frames_are_read_as_another_codec_reads_them() {
    let mut header = Vec::new();
    ContentHeader::parse(&header_with(&headers())).unwrap().properties().put(&mut header, 11);
    let head = Head::new(Address { exchange: b"e", key: b"a.b" }, &header);
    let seed = written(|out| {
        Message { head, body: "hello world".into() }.put_publish(out, 1, true, 16);
        Ack { tag: 7, multiple: true, positive: false }.put(out, 1);
        method::put(out, 2, MethodId::EXCHANGE_DECLARE, b"\0\0\x01e\x06direct\x01\0\0\0\0");
        Close::new(Code::NOT_FOUND, "gone").put(out, 2);
    });
    mutate(frames::check, &seed, 7);
}

#[test]
fn damaged_tables_are_read_as_another_codec_reads_them() {
    mutate(tables::check, ContentHeader::parse(&header_with(&headers())).unwrap().headers.0, 1);
    mutate(tables::check, headers().to_string().as_bytes(), 1);
}

#[test]
fn damaged_batches_are_read_as_their_json_says() {
    let plain =
        json!({"exchange": "events", "routing_key": "orders.new", "payload": "a long enough héllo\n"});
    let properties = json!({"priority": 3, "type": "t", "headers": headers()});
    let full = json!({"exchange": "", "routing_key": "q", "payload": "aGk=", "payload_encoding": "base64", "properties": properties});
    mutate(batch::check, format!("{plain}\r\n\n{full}").as_bytes(), 2);
}

#[test]
fn any_bytes_choose_a_scenario_for_the_simulator() {
    for bytes in [&[][..], &[0; 600], &[255; 600], b"any other bytes"] {
        assert!(connection(bytes) > 0);
    }
}
