//! Bad input gets a clear error, and costs only its own connection or request.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use serde_json::json;

use crate::support::amqp::{Amqp, Event, Options, encode, message};
use crate::support::process::Keyway;
use crate::{ACME, DEMO};

#[test]
fn a_bad_frame_closes_its_own_connection_with_the_cause() {
    let keyway = Keyway::start(DEMO);
    let mut bystander = keyway.client(ACME).confirming();
    let frames = message("events", "orders.acme", "body").frames(1, 4096);
    let [method, header, body] = [0, 1, 2].map(|index| encode(&frames[index..=index]));
    for (bytes, expected) in [
        (b"\x03\0\x01\xFF\xFF\xFF\xFF".to_vec(), "501 FRAME_ERROR - a frame of 4294967295 bytes"),
        (b"\x09\0\x01\0\0\0\0\xCE".to_vec(), "501 FRAME_ERROR - unknown frame type 9"),
        ([&method[..method.len() - 1], b"!"].concat(), "501 FRAME_ERROR - a frame does not end"),
        ([&method[..], b"\x02\0\x01\0\0\0\x02\0\x3C\xCE"].concat(), "501 FRAME_ERROR - a field runs past"),
        (body.clone(), "505 UNEXPECTED_FRAME - expected a method"),
        ([&method[..], &body].concat(), "505 UNEXPECTED_FRAME - expected a content header"),
        ([&method[..], &header, &method].concat(), "505 UNEXPECTED_FRAME - expected a content body"),
        (
            [&method[..], &header, b"\x03\0\x01\0\0\0\x05bodyy\xCE"].concat(),
            "505 UNEXPECTED_FRAME - a body is longer",
        ),
        (encode(&message("events", "k", "").frames(9, 4096)), "504 CHANNEL_ERROR - expected 'channel.open'"),
    ] {
        let mut client = keyway.client(ACME);
        client.write(&bytes);
        let event = client.event();
        assert!(
            matches!(&event, Event::ConnectionClosed(reason) if reason.starts_with(expected)),
            "{event:?}"
        );
    }
    bystander.publish([message("events", "orders.acme", "fine")]);
    assert_eq!(bystander.confirms(1..=1).acked(), [1]);
    assert_eq!(keyway.printed().len(), 1);
}

#[test]
fn damaged_traffic_never_panics_or_hangs() {
    let keyway = Keyway::start(DEMO);
    let keys = ["Orders/Acme", "orders.acme.refunded", "lost.acme"];
    let publishes = keys
        .map(|key| message("events", key, "x").mandatory().with_headers(json!({"CC": [key], "t": {"n": 1}})));
    let clean = encode(&publishes.iter().flat_map(|message| message.frames(1, 4096)).collect::<Vec<_>>());
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..400 {
        let (mut client, mut bytes) = (keyway.client(ACME).confirming(), clean.clone());
        (0..random.usize(1..4)).for_each(|_| bytes[random.usize(..clean.len())] = random.u8(..));
        client.write(&bytes);
        client.stream.shutdown(Shutdown::Write).unwrap();
        client.stream.read_to_end(&mut Vec::new()).unwrap();
    }
    assert_eq!(keyway.publish(ACME, "events/orders.acme", "").status, 200);
}

#[test]
fn a_huge_body_is_refused_when_it_is_announced() {
    let keyway = Keyway::start(DEMO);
    let (mut client, baseline) = (keyway.client(ACME), keyway.resident_bytes());
    for size in [4u64 << 30, 1 << 40] {
        let mut bytes = encode(&message("events", "orders.acme", "").frames(1, 4096));
        let size_at = bytes.len() - 11;
        bytes[size_at..size_at + 8].copy_from_slice(&size.to_be_bytes());
        client.write(&bytes);
        let expected = format!("406 PRECONDITION_FAILED - message size {size} is larger than");
        assert!(client.refusal().starts_with(&expected));

        let (mut stream, mut status) = (TcpStream::connect(keyway.http).unwrap(), [0; 12]);
        let start = "POST /v1/publish/events/orders.acme HTTP/1.1\r\nauthorization: Bearer demo";
        write!(stream, "{start}\r\ncontent-length: {size}\r\n\r\n").unwrap();
        stream.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 413");
        keyway.assert_grown_less(baseline, 16);
    }
    assert_eq!(keyway.metric("keyway_refused_total", "reason=too_large"), 4);
    assert_eq!(keyway.metric("keyway_buffered_bytes", ""), 0);
}

#[test]
fn a_bad_handshake_is_told_why() {
    let keyway = Keyway::start(DEMO);
    let refusal = |login, options| Amqp::connect(keyway.amqp, login, options).err().unwrap();
    let usual = Options::default;
    assert_eq!(refusal("acme:wrong", usual()), refusal("nobody:demo", usual()));
    assert!(refusal("acme:wrong", usual()).starts_with("403 ACCESS_REFUSED"));
    assert!(refusal(ACME, Options { mechanism: "EXTERNAL", ..usual() }).contains("PLAIN or AMQPLAIN"));
    assert!(
        refusal(ACME, Options { vhost: "other", ..usual() })
            .starts_with("530 NOT_ALLOWED - access to vhost 'other'")
    );
    assert!(
        refusal(ACME, Options { frame_max: 100, ..usual() }).contains("frame_max must be 4096 to 131072")
    );

    let (mut stream, mut answer) = (TcpStream::connect(keyway.amqp).unwrap(), Vec::new());
    stream.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    stream.read_to_end(&mut answer).unwrap();
    assert_eq!(answer, b"AMQP\0\0\x09\x01");
}

#[test]
fn a_restricted_tenant_is_refused_what_it_has_no_grant_for() {
    let keyway = Keyway::start(&DEMO.replace("publish = ", "queues = ['{tenant}.#']\npublish = "));
    let mut client = keyway.client(ACME);
    client.declare_queue("acme.jobs", json!({})).unwrap();
    for refused in [
        client.declare_queue("globex.jobs", json!({})).map(drop),
        client.declare_queue("acme.door", json!({"x-dead-letter-exchange": ""})).map(drop),
        client.declare_exchange("acme.own", "topic", json!({})).map(drop),
        client.bind("acme.jobs", "orders", "#").map(drop),
        client.consume("globex.jobs").map(drop),
    ] {
        assert!(refused.unwrap_err().starts_with("403 ACCESS_REFUSED - tenant 'acme' may not"));
    }
}

#[test]
fn a_bad_request_says_what_to_fix() {
    let keyway = Keyway::start(DEMO);
    let long = |bytes: usize| format!("events/orders.acme.{}", "x".repeat(bytes - 12));
    assert_eq!(keyway.publish(ACME, &long(255), "").status, 200);
    for (target, header, problem, detail) in [
        (&*long(256), ("a", "b"), "400 bad_key", "256 bytes"),
        ("/key", ("a", "b"), "400 bad_request", "amq.default"),
        ("events/orders.acme?mandatory=maybe", ("a", "b"), "400 bad_request", "`true` or `false`"),
        ("events/orders.acme", ("amqp-headers", "[1]"), "400 bad_request", "not a JSON object"),
        ("events/orders.acme", ("amqp-headers", r#"{"CC": "x"}"#), "400 bad_message", "must be an array"),
        ("events/orders.acme", ("amqp-priority", "256"), "400 bad_request", "from 0 to 255"),
        ("events/orders.acme", ("amqp-colour", "red"), "400 bad_request", "names no such property"),
    ] {
        let reply = keyway.publish_with(ACME, target, &[header], b"");
        assert!(reply.problem() == problem && reply.body.contains(detail), "{reply:?}");
    }
    assert_eq!(keyway.publish("acme:wrong", "events/orders.acme", "").problem(), "401 unauthorized");
    assert_eq!(keyway.post(keyway.http, "/v1/publish/events/k", &[], b"").problem(), "401 unauthorized");
    assert_eq!(keyway.post(keyway.http, "/v2", &[], b"").problem(), "404 not_found");
    let reply = keyway.publish(ACME, "events/lost.acme.%22?mandatory=false", "");
    assert_eq!(reply.json(), json!({"routed": false, "routing_key": "lost.acme.\""}));
    assert_eq!(keyway.printed().len(), 1);
}

#[test]
fn a_client_of_another_protocol_is_named_in_the_log() {
    let keyway = Keyway::start(DEMO);
    for (header, name) in
        [(b"AMQP\x03\x01\0\0", "AMQP 1.0"), (b"GET / HT", "HTTP"), (b"\x16\x03\x01\0\0\0\0\0", "TLS")]
    {
        Amqp::over(std::net::TcpStream::connect(keyway.amqp).unwrap()).write(header);
        let is_named =
            |line: &str| line.contains("WARN") && line.contains(&format!("the client speaks {name}"));
        crate::support::eventually("it is logged", || keyway.logs().lines().any(is_named));
    }
}
