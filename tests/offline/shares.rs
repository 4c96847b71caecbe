//! What a tenant meets at the end of its share of memory.

use std::io::Write;
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::amqp::{Amqp, Channel, Class, Event, channel, encode, message};
use crate::support::eventually;
use crate::support::memory::MIB;
use crate::support::process::Keyway;
use crate::support::scripted::Scripted;
use crate::support::tunnel::{Tunnel, Weather};
use crate::{FAR, NEAR, rules_before};

const BUDGET: usize = 4 * MIB;
const OVER_A_SHARE: usize = BUDGET / 2;

fn start(broker: &Scripted, publish_timeout: &str) -> Keyway {
    let limits = format!("max_buffered_bytes = {BUDGET}, publish_timeout = '{publish_timeout}'");
    Keyway::start(&rules_before(broker, &limits))
}

#[test]
fn a_request_waits_for_room_while_another_tenant_is_served_and_then_succeeds() {
    let (broker, held) = Scripted::holding();
    let keyway = &start(&broker, "60s");
    let mut client = keyway.client(FAR).confirming();
    client.publish([message("events", "k", "x".repeat(OVER_A_SHARE))]);
    let filler = held.next();
    let confirm = |body: &str| {
        let received = held.next();
        assert_eq!(received.message.text(), body);
        received.ack();
    };
    thread::scope(|scope| {
        let waiting = scope.spawn(|| keyway.publish(FAR, "events/k", "waiting"));
        eventually("it has connected", || keyway.metric("keyway_connections", "protocol=http") == 1);
        // Time enough to reach the broker first, if it did not wait.
        thread::sleep(Duration::from_millis(300));
        let other = scope.spawn(|| keyway.publish(NEAR, "events/k", "other"));
        confirm("other");
        assert_eq!((other.join().unwrap().status, waiting.is_finished()), (200, false));
        filler.ack();
        confirm("waiting");
        assert_eq!(waiting.join().unwrap().status, 200);
    });
}

#[test]
fn a_request_that_finds_no_room_gets_503_after_publish_timeout() {
    let broker = Scripted::start(131_072, |received| received.ack());
    let keyway = start(&broker, "1s");
    // A body that lacks its last byte holds the share for longer than `publish_timeout`.
    let mut unfinished = TcpStream::connect(keyway.http).unwrap();
    let head = "POST /v1/publish/events/k HTTP/1.1\r\nHost: k\r\nAuthorization: Bearer f\r\nContent-Length";
    let request = format!("{head}: {}\r\n\r\n{}", OVER_A_SHARE + 1, "x".repeat(OVER_A_SHARE));
    unfinished.write_all(request.as_bytes()).unwrap();
    eventually("it is held", || keyway.metric("keyway_buffered_bytes", "") as usize >= OVER_A_SHARE);

    let (body, asked) = ("x".repeat(50_000), Instant::now());
    let reply = keyway.publish(FAR, "events/k", &body);
    assert_eq!(reply.problem(), "503 unavailable");
    assert!(
        asked.elapsed() >= Duration::from_secs(1) && reply.body.contains("max_buffered_bytes"),
        "{reply:?}"
    );
    assert_eq!(broker.links(), [], "something was sent");
    assert_eq!(keyway.publish(NEAR, "events/k", &body).status, 200);
    drop(unfinished);
    eventually("there is room again", || keyway.publish(FAR, "events/k", &body).status == 200);
}

#[test]
fn a_body_past_its_share_does_not_wait_for_an_upstream_that_is_down() {
    let broker = Scripted::start(131_072, |received| received.ack());
    let tunnel = Tunnel::to(broker.address);
    tunnel.set(Weather::Down);
    let rules = rules_before(&broker, &format!("max_buffered_bytes = {BUDGET}, publish_timeout = '600s'"));
    let keyway = Keyway::start(&rules.replace(&broker.address.to_string(), &tunnel.address.to_string()));
    let (body, mut client) = ("x".repeat(OVER_A_SHARE), keyway.client(FAR));
    client.publish([message("events", "k", &body)]);
    eventually("it is held", || keyway.metric("keyway_buffered_bytes", "") as usize >= OVER_A_SHARE);
    let reply = keyway.publish(FAR, "events/k", &body);
    assert!(reply.status == 503 && reply.body.contains("down or blocked"), "{reply:?}");
}

#[test]
fn long_json_takes_little_more_memory_than_its_text() {
    let (broker, held) = Scripted::holding();
    let keyway = &Keyway::start(&rules_before(&broker, ""));
    let post = |path: &str, text: &str| {
        keyway.post(keyway.http, path, &[("Authorization", "Bearer f")], text.as_bytes())
    };
    let line = |properties: &str, payload: &str| {
        let fixed = r#""exchange":"events","routing_key":"k","payload_encoding":"string""#;
        format!(r#"{{{fixed},"properties":{properties},"payload":{payload}}}"#)
    };
    let (baseline, payload) = (keyway.peak_resident_bytes(), "é\"xxxx\n".repeat(MIB / 2));
    let string = json!("\x7f".repeat(16 * MIB)).to_string();
    let numbers = format!(r#"{{"priority":[{}0]}}"#, "0,".repeat(8 * MIB));
    for path in ["/v1/batch", "/api/exchanges/%2F/events/publish"] {
        for bad in [&string, &line(&string, "\"\""), &line(&numbers, "\"\"")] {
            let reply = post(path, bad);
            assert!(reply.body.contains("longer than 1 MiB"), "{reply:?}");
        }
        thread::scope(|scope| {
            let reply = scope.spawn(|| post(path, &line("{}", &json!(payload).to_string())));
            let received = held.next();
            assert!(received.message.text() == payload);
            received.ack();
            assert_eq!(reply.join().unwrap().json()["routed"], true);
        });
    }
    let grown = (keyway.peak_resident_bytes() - baseline) / MIB;
    assert!(grown < 40, "{grown} MiB");
}

#[test]
fn requests_whose_headers_outgrow_their_text_do_not_all_wait() {
    let (broker, _held) = Scripted::holding();
    let keyway = start(&broker, "600s");
    // Each zero takes two bytes here, and nine in a message.
    let headers = format!("Amqp-Headers: {{\"a\":[{}0]}}", "0,".repeat(12_000));
    let request = format!(
        "POST /v1/publish/events/k HTTP/1.1\r\nHost: k\r\nAuthorization: Bearer f\r\n{headers}\r\n\r\n"
    );
    let send =
        |_| TcpStream::connect(keyway.http).inspect(|mut it| it.write_all(request.as_bytes()).unwrap());
    let callers = Vec::from_iter((0..100).map(send).map(Result::unwrap));
    let is_refused = |caller: &&TcpStream| {
        let mut status = [0; 12];
        caller.set_nonblocking(true).unwrap();
        caller.peek(&mut status).is_ok() && &status == b"HTTP/1.1 503"
    };
    eventually("most are refused", || callers.iter().filter(is_refused).count() > 70);
    assert!((keyway.metric("keyway_buffered_bytes", "") as usize) < BUDGET);
}

#[test]
fn a_large_header_does_not_wait_behind_connections_that_stall_in_theirs() {
    let broker = Scripted::start(131_072, |received| received.ack());
    let keyway = start(&broker, "600s");
    let with_header = |size| message("events", "k", "").with_headers(json!({"large": "x".repeat(size)}));
    let frames = encode(&with_header(130_000).frames(1, 131_072));
    let stall = |_| {
        let mut client = keyway.client(FAR);
        client.write(&frames[..frames.len() - 30]);
        client
    };
    let _stalled = Vec::from_iter((0..60).map(stall));
    eventually("the share is full", || keyway.metric("keyway_buffered_bytes", "") as usize >= 4 * MIB);
    keyway.client(FAR).confirming().publish_acked(with_header(20_000), 1);
}

/// Opens all the channels that a connection can have. The error is the connection's close.
fn open_every_channel(client: &mut Amqp) -> Result<(), String> {
    (2..=2047).try_for_each(|number| {
        client.send(number, Class::Channel(Channel::Open(channel::Open {})));
        match client.event() {
            Event::Method(Class::Channel(Channel::OpenOk(_))) => Ok(()),
            Event::ConnectionClosed(reason) => Err(reason),
            other => panic!("unexpected {other:?}"),
        }
    })
}

#[test]
fn the_connection_with_too_many_channels_gets_506_and_the_others_go_on() {
    let broker = Scripted::start(131_072, |received| received.ack());
    let keyway = start(&broker, "15s");
    let mut earlier = Vec::new();
    let reason = (0..10).find_map(|_| {
        let mut client = keyway.client(FAR).confirming();
        open_every_channel(&mut client).map(|()| earlier.push(client)).err()
    });
    let reason = reason.expect("20,000 channels are more than the share");
    assert!(reason.starts_with("506 RESOURCE_ERROR") && reason.contains("max_buffered_bytes"), "{reason}");

    earlier[0].publish_acked(message("events", "k", ""), 1);
    let mut other = (2..=50).fold(keyway.client(NEAR), Amqp::with_channel).confirming();
    other.publish_acked(message("events", "k", ""), 1);
}

#[test]
fn headers_of_over_a_mebibyte_get_400() {
    // Its frames have room for them, so only keyway's own limit can refuse them.
    let broker = Scripted::start(4 * MIB as u32, |received| received.ack());
    let keyway = Keyway::start(&rules_before(&broker, ""));
    let line = |size| {
        let properties = json!({"headers": {"large": "x".repeat(size)}});
        json!({"exchange": "events", "routing_key": "k", "payload": "", "properties": properties})
    };
    let results = keyway.batch(FAR, &format!("{}\n{}\n{}\n", line(MIB), line(MIB - 100), line(1)));
    let statuses: Vec<_> = results.iter().map(|result| &result["status"]).collect();
    assert_eq!(statuses, [400, 200, 200], "{results:?}");
}

#[test]
fn long_heads_are_served_one_after_another_however_small_the_budget() {
    let broker = Scripted::start(131_072, |received| received.ack());
    let keyway = start(&broker, "15s");
    let headers = json!({"large": "x".repeat(60_000)}).to_string();
    let publish = || keyway.publish_with(FAR, "events/k", &[("Amqp-Headers", &headers)], b"").status;
    thread::scope(|scope| {
        let callers = Vec::from_iter((0..20).map(|_| scope.spawn(publish)));
        callers.into_iter().for_each(|caller| assert_eq!(caller.join().unwrap(), 200));
    });
    eventually("nothing is held", || keyway.metric("keyway_buffered_bytes", "") == 0);
}
