//! Each limit lets the last thing within it pass, and gives the documented reply to the next.

use std::fs::File;
use std::sync::mpsc;

use amq_protocol::frame::AMQPFrame;
use serde_json::{Value, json};

use crate::support::amqp::{
    AMQPValue, Amqp, Basic, Channel, Class, Event, FieldTable, Options, basic, channel, encode, message,
    queue,
};
use crate::support::eventually;
use crate::support::process::Keyway;
use crate::support::scripted::{Scripted, State};
use crate::{ACME, DEMO, FAR, NEAR, rules_before};

const MANY: usize = 65_536;

fn before_a_broker(frame_max: u32, limits: &str) -> Keyway {
    Keyway::start(&rules_before(&Scripted::start(frame_max, |received| received.ack()), limits))
}

#[track_caller]
fn assert_closed(client: &mut Amqp, code: &str, words: &str) {
    let event = client.event();
    assert!(
        matches!(&event, Event::ConnectionClosed(reason) if reason.starts_with(code) && reason.contains(words)),
        "{event:?}"
    );
}

#[track_caller]
fn assert_refused(client: &mut Amqp, words: &str) {
    let refusal = client.refusal();
    assert!(refusal.starts_with("406") && refusal.contains(words), "{refusal}");
}

/// Returns once keyway has taken all that was sent, and has refused none of it.
#[track_caller]
fn assert_accepted(client: &mut Amqp) {
    client.call(Class::Basic(Basic::Qos(basic::Qos::default()))).unwrap();
}

#[test]
fn a_frame_is_at_most_as_large_as_negotiated_and_that_is_at_most_a_mebibyte() {
    let keyway = before_a_broker(0, "");
    let connect = |frame_max| Amqp::connect(keyway.amqp, NEAR, Options { frame_max, ..Options::default() });
    assert!(connect((1 << 20) + 1).err().unwrap().contains("frame_max must be 4096 to 1048576"));
    for frame_max in [4096, 1 << 20] {
        let mut client = connect(frame_max).unwrap().with_channel(1).confirming();
        client.publish_acked(message("x", "k", "x".repeat(frame_max as usize - 8)), 1);
        // Like RabbitMQ, keyway forgives a client that does not count a frame's own eight bytes.
        client.write(&[&[3, 0, 1], &(frame_max + 1).to_be_bytes()[..]].concat());
        assert_closed(&mut client, "501", "a frame of");
    }
}

#[test]
fn headers_too_large_for_the_brokers_frames_are_refused_and_its_connections_live_on() {
    let (sender, arrived) = mpsc::channel();
    let broker = Scripted::start(8192, move |received| {
        sender.send(received.message.key.clone()).unwrap();
        received.ack();
    });
    let keyway = Keyway::start(&rules_before(&broker, ""));
    let padded = |bytes| json!({"pad": "x".repeat(bytes)});
    let post = |key: &str, bytes| {
        let headers = padded(bytes).to_string();
        keyway.publish_with(FAR, &format!("events/{key}"), &[("amqp-headers", &headers)], b"").problem()
    };
    let options = Options { frame_max: 8192, ..Options::default() };
    let (mut near, mut far) =
        (Amqp::connect(keyway.amqp, NEAR, options).unwrap().with_channel(1), keyway.client(FAR));
    assert_eq!(post("huge", 20_000), "413 too_large");
    far.publish([message("events", "huge", "").with_headers(padded(20_000))]);
    assert_refused(&mut far, "frame");

    // A key that normalizing changes is kept in a header, and only that does not fit.
    assert_eq!([post("Grows", 8150), post("fits", 8150)], ["413 too_large", "200 "]);
    for client in [&mut near, &mut far] {
        client.publish([message("events", "Grows", "").with_headers(padded(8150))]);
        assert_refused(client, "frame");
    }
    let _open = [near, far].map(|client| {
        let mut client = client.confirming();
        client.publish_acked(message("events", "fits", "").with_headers(padded(8150)), 1);
        client
    });
    assert_eq!(arrived.try_iter().collect::<Vec<_>>(), ["fits"; 3]);
    assert_eq!([broker.links(), broker.connections("test")], [[State::Open]; 2]);
}

/// The AMQP library will not nest so deep. But a string is laid out like a table, so one is turned into the other.
fn nested(depth: usize, frames: impl Fn(FieldTable) -> Vec<AMQPFrame>) -> Vec<u8> {
    let wrap = |inner: Vec<u8>, _| [b"\x01tF", &(inner.len() as u32).to_be_bytes()[..], &inner].concat();
    let mut outermost = FieldTable::default();
    outermost.insert("deep".into(), AMQPValue::LongString((1..depth).fold(Vec::new(), wrap).into()));
    let mut bytes = encode(&frames(outermost));
    let name = bytes.windows(5).position(|window| window == b"deepS").unwrap();
    bytes[name + 4] = b'F';
    bytes
}

#[test]
fn tables_nest_64_deep_on_a_link_and_in_a_declare() {
    let keyway = Keyway::start(
        r#"upstreams = { home.urls = ["stdout:"], other.urls = ["stdout:"] }
        tenants.acme = { secret = "demo", home = "home", unrestricted = true }
        exchanges.far = { type = "fanout", bindings = [{ to = { upstream = "other", exchange = "x" } }] }"#,
    );
    let publish = |headers| message("far", "k", "").with(|it| it.with_headers(headers)).frames(1, 4096);
    let declare = |arguments| {
        let declare = queue::Declare { queue: "q".into(), arguments, nowait: true, ..Default::default() };
        vec![AMQPFrame::Method(1, Class::Queue(queue::AMQPMethod::Declare(declare)))]
    };
    // The table of headers or arguments itself does not count.
    let mut client = keyway.client(ACME).confirming();
    client.write(&nested(64, publish));
    assert_eq!(client.confirms(1..=1).acked(), [1]);
    client.write(&nested(65, publish));
    assert_refused(&mut client, "nest more than 64 deep");

    // The dry run reads a declare with that library, which does count it.
    client.write(&nested(63, declare));
    assert_accepted(&mut client);
    client.write(&nested(65, declare));
    assert_closed(&mut client, "501", "nest more than 64 deep");
}

#[test]
fn a_message_may_be_as_large_as_max_message_bytes() {
    let keyway = before_a_broker(131_072, "max_message_bytes = 1000");
    for login in [NEAR, FAR] {
        let mut client = keyway.client(login).confirming();
        client.publish_acked(message("events", "k", "x".repeat(1000)), 1);
        client.publish([message("events", "k", "x".repeat(1001))]);
        assert_refused(&mut client, "message size 1001");
    }
}

#[test]
fn a_client_that_never_finishes_closing_its_channels_is_closed() {
    let keyway = Keyway::start(DEMO);
    let options = Options { channel_max: 5, ..Options::default() };
    let mut client = Amqp::connect(keyway.amqp, ACME, options).unwrap();
    for number in 1..=10 {
        client.open_channel(number);
        client.write(&encode(&message("events", "denied", "").frames(number, 4096)));
        assert!(matches!(client.event(), Event::ChannelClosed(_)));
    }
    client.send(11, Class::Channel(Channel::Open(channel::Open {})));
    assert_closed(&mut client, "530", "too many channels");
}

#[test]
fn a_channel_has_at_most_65536_consumers() {
    let keyway = Keyway::observing("stdout:");
    let mut client = keyway.client(ACME);
    let consume = basic::Consume { queue: "q".into(), nowait: true, ..Default::default() };
    let consume = encode(&[AMQPFrame::Method(1, Class::Basic(Basic::Consume(consume)))]);
    client.write(&consume.repeat(MANY));
    assert_accepted(&mut client);
    client.write(&consume);
    assert_refused(&mut client, "65536 consumers");
}

#[test]
fn a_transaction_holds_at_most_65536_mandatory_publishes() {
    let keyway = Keyway::observing("stdout:");
    let mut client = keyway.client(ACME);
    client.select_transactions();
    let publish = encode(&message("x", "k", "").mandatory().frames(1, 4096));
    client.write(&publish.repeat(MANY));
    assert_accepted(&mut client);
    client.write(&publish);
    assert_refused(&mut client, "65536 mandatory publishes");
    assert_eq!(keyway.printed(), [] as [Value; 0]);
}

#[test]
fn a_restricted_connection_can_use_its_last_65536_server_named_queues() {
    let keyway = Keyway::start(DEMO);
    let mut client = keyway.client(ACME);
    let declare = AMQPFrame::Method(1, Class::Queue(queue::AMQPMethod::Declare(Default::default())));
    let first = client.declare_queue("", json!({})).unwrap();
    for _ in 0..(MANY - 1) / 255 {
        client.write(&encode(std::slice::from_ref(&declare)).repeat(255));
        assert!((0..255).all(|_| matches!(client.event(), Event::Method(Class::Queue(_)))));
    }
    client.consume(&first).unwrap();
    let last = client.declare_queue("", json!({})).unwrap();
    client.consume(&last).unwrap();
    assert!(client.consume(&first).unwrap_err().starts_with("403"));
}

#[test]
fn a_message_that_stops_arriving_is_refused_and_gives_its_budget_back() {
    let keyway = before_a_broker(131_072, "publish_timeout = '1s'");
    // Heartbeats make keyway look at the connection each second.
    let mut client = keyway.beating_client(FAR, 4);
    client.write(&encode(&message("events", "k", "x".repeat(10_000)).frames(1, 4096)[..3]));
    assert_refused(&mut client, "did not arrive within publish_timeout");
    assert_eq!(keyway.metric("keyway_buffered_bytes", ""), 0);
}

#[test]
fn unfinished_messages_on_one_connection_may_take_three_fifths_of_the_buffer() {
    let keyway = before_a_broker(131_072, "max_buffered_bytes = 1_250_000, publish_timeout = '60s'");
    let mut client = (2..=12).fold(keyway.client(FAR), Amqp::with_channel);
    for number in (1..=12).rev() {
        let frames = message("events", "k", "x".repeat(66_000)).frames(number, 4096);
        client.write(&encode(&frames[..frames.len() - 1]));
    }
    assert_refused(&mut client, "exceed max_buffered_bytes");
    eventually("the rest is held", || {
        (700_000..800_000).contains(&keyway.metric("keyway_buffered_bytes", ""))
    });
}

#[test]
fn a_body_is_charged_as_it_arrives_and_an_empty_frame_is_no_progress() {
    let keyway = before_a_broker(131_072, "publish_timeout = '1s'");
    let mut client = keyway.beating_client(FAR, 4);
    client.write(&encode(&message("events", "k", "x".repeat(16 << 20)).frames(1, 4096)[..3]));
    eventually("it is held", || keyway.metric("keyway_buffered_bytes", "") > 0);
    for _ in 0..30 {
        assert!(keyway.metric("keyway_buffered_bytes", "") < 10_000);
        client.write(b"\x03\x00\x01\x00\x00\x00\x00\xCE");
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    assert_eq!(keyway.metric("keyway_buffered_bytes", ""), 0);
    assert_refused(&mut client, "at 16 KiB a second");
}

#[test]
fn rules_are_not_loaded_from_or_with_a_file_of_over_256_mebibytes() {
    let keyway = Keyway::start(DEMO);
    File::create(keyway.path("huge")).unwrap().set_len((256 << 20) + 1).unwrap();
    let naming_it = keyway.reload(&DEMO.replacen("\"demo\"", "\"${file:huge}\"", 1));
    std::fs::rename(keyway.path("huge"), keyway.path("rules.toml")).unwrap();
    let being_it = keyway.post(keyway.admin, "/-/reload", &[("authorization", "Bearer admin")], b"");
    for reply in [naming_it, being_it] {
        assert!(reply.status == 422 && reply.body.contains("larger than 256 MiB"), "{reply:?}");
    }
    assert_eq!(keyway.publish(ACME, "events/orders.acme", "").status, 200);
}
