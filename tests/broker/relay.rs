//! Through keyway, the home broker behaves as it does directly.

use std::time::{Duration, Instant};

use amq_protocol::frame::AMQPFrame;
use serde_json::json;

use crate::support::amqp::{Amqp, Channel, Class, Event, Message, Options, channel, encode, message, value};
use crate::support::broker::{brokers, url};
use crate::support::eventually;
use crate::support::process::Keyway;
use crate::support::tunnel::{Tunnel, Weather};
use crate::{ACME, start};

const ZOE: &str = "zoe:zoe-password";

fn observing() -> Keyway {
    Keyway::observing(&format!("amqp://{}", brokers()[0].0))
}

#[test]
fn the_broker_judges_a_login_that_has_no_secret() {
    let keyway = observing();
    eventually("keyway is ready", || keyway.admin_get("/readyz").status == 200);
    let connect = |login, options| Amqp::connect(keyway.amqp, login, options);
    let client = connect(ZOE, Options { mechanism: "AMQPLAIN", ..Options::default() }).unwrap();
    assert_eq!(client.server_properties.inner()["product"], value("RabbitMQ".into()));
    for (login, vhost) in [("zoe:wrong", "/"), (ZOE, "shop"), (ZOE, "nowhere")] {
        let options = Options { vhost, ..Options::default() };
        let direct = Amqp::connect(brokers()[0].0, login, options.clone()).err();
        assert!(direct.is_some() && connect(login, options).err() == direct, "{direct:?}");
    }
}

#[test]
fn bodies_of_any_size_and_every_property_pass_unchanged() {
    let keyway = observing();
    let options = Options { frame_max: 8192, ..Options::default() };
    let mut client = Amqp::connect(keyway.amqp, ZOE, options).unwrap().with_channel(1).confirming();
    client.declare_queue("relay.sizes", json!({})).unwrap();
    let sent = [0, 1, 8184, 8185, 16 << 20].map(|size| {
        let body = std::iter::repeat_with(|| fastrand::u8(..)).take(size).collect();
        let message = Message { body, ..message("", "relay.sizes", "") }
            .with_headers(json!({"n": [1, 2.5, {"k": null}]}));
        message.with(|properties| properties.with_user_id("zoe".into()).with_priority(3).with_timestamp(9))
    });
    client.publish(sent.clone());
    assert_eq!(client.confirms(1..=5).acked().len(), 5);
    assert!(client.drain("relay.sizes") == sent);
}

#[test]
fn channels_may_interleave_inside_messages_on_every_path() {
    let [mut home, mut other] = brokers().map(|broker| broker.with_queue("interleaved", "#"));
    let keyway = start(
        r##"
        tenants.acme = { secret = "s3", home = "a", unrestricted = true }
        exchanges.far = { type = "topic", bindings = [{ key = "#", to = { upstream = "b", exchange = "interleaved" } }] }"##,
    );
    let mut client = keyway.client(ACME).with_channel(2).with_channel(3);
    let bodies = ["1", "2", "3"].map(|digit| digit.repeat(300_000));
    let frames = [(1, "interleaved"), (2, "far"), (3, "far")].map(|(channel, exchange)| {
        message(exchange, "k", &bodies[channel as usize - 1]).frames(channel, 4096)
    });
    let mixed =
        (0..frames[0].len()).flat_map(|index| frames.iter().map(move |of_channel| of_channel[index].clone()));
    client.write(&encode(&mixed.flat_map(|frame| [frame, AMQPFrame::Heartbeat]).collect::<Vec<_>>()));
    assert_eq!(client.close(), []);
    assert!(
        home.drain_bodies("interleaved") == bodies[..1] && other.drain_bodies("interleaved") == bodies[1..]
    );
}

#[test]
fn a_channel_error_in_the_middle_of_the_next_message_spares_the_connection() {
    let keyway = observing();
    let mut client = keyway.client(ZOE);
    let next = message("", "anywhere", "x".repeat(10_000)).frames(1, 4096);
    client.write(&encode(&[&message("relay.missing", "k", "").frames(1, 4096)[..], &next[..3]].concat()));
    // Long enough for the broker's close to arrive first. The test holds in either order.
    std::thread::sleep(Duration::from_millis(300));
    client.write(&encode(&next[3..]));
    assert_eq!(client.refusal(), "404 NOT_FOUND - no exchange 'relay.missing' in vhost '/'");
    assert_eq!(client.close(), []);
}

#[test]
fn a_channel_past_channel_max_gets_the_brokers_answer() {
    let keyway = observing();
    let [direct, relayed] = [brokers()[0].0, keyway.amqp].map(|address| {
        let client = Amqp::connect(address, ZOE, Options { channel_max: 2, ..Options::default() }).unwrap();
        let mut client = client.with_channel(1).with_channel(2);
        client.send(3, Class::Channel(Channel::Open(channel::Open {})));
        client.event()
    });
    assert!(matches!(&direct, Event::ConnectionClosed(reason) if reason.starts_with("530")), "{direct:?}");
    assert_eq!(relayed, direct);
}

#[test]
fn direct_reply_to_works() {
    let keyway = observing();
    let (mut caller, mut server) = (keyway.client(ZOE), keyway.client(ZOE));
    server.declare_queue("relay.rpc", json!({})).unwrap();
    server.consume("relay.rpc").unwrap();
    caller.consume("amq.rabbitmq.reply-to").unwrap();
    caller.publish([
        message("", "relay.rpc", "ping").with(|p| p.with_reply_to("amq.rabbitmq.reply-to".into()))
    ]);
    let address = server.delivery().properties.reply_to().clone().unwrap();
    server.publish([message("", address.as_str(), "pong")]);
    assert_eq!(caller.delivery().text(), "pong");
    assert_eq!(keyway.metric("keyway_key_publishes_total", "shape=amq.rabbitmq.reply-to.{id}"), 1);
}

#[test]
fn a_tenants_user_id_is_checked_and_then_replaced() {
    let mut direct = brokers()[0].with_queue("relay.user", "#");
    let keyway =
        start(r#"tenants.acme = { secret = "s3", home = "a", publish = [{ exchange = "relay.user" }] }"#);
    let mut client = keyway.client(ACME);
    client.publish(
        ["acme", "zoe"].map(|user| message("relay.user", "k", user).with(|p| p.with_user_id(user.into()))),
    );
    assert!(client.refusal().contains("user_id property set to 'zoe' but authenticated user was 'acme'"));
    let [arrived] = &direct.drain("relay.user")[..] else { panic!("not one message") };
    assert_eq!((arrived.text(), arrived.properties.user_id()), ("acme", &Some("keyway".into())));
}

#[test]
fn only_a_silent_client_that_agreed_to_heartbeats_is_dropped() {
    let keyway = observing();
    let [mut silent, mut busy, exempt] = [1, 1, 0].map(|seconds| keyway.beating_client(ZOE, seconds));
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(4) {
        busy.publish([message("", "nowhere", "")]);
        std::thread::sleep(Duration::from_millis(200));
    }
    assert_eq!(silent.event(), Event::EndOfStream);
    assert!(silent.heartbeats_seen >= 2);
    assert_eq!((busy.close(), exempt.close()), (vec![], vec![]));
}

#[test]
fn a_lost_or_silent_home_is_reported_and_keyway_recovers() {
    let tunnel = Tunnel::to(brokers()[0].0);
    let keyway = Keyway::observing(&(url(tunnel.address) + "?heartbeat=1"));
    for (weather, cause) in [(Weather::Frozen, "missed its heartbeats"), (Weather::Down, "lost upstream")] {
        tunnel.set(Weather::Clear);
        eventually("keyway is ready", || keyway.admin_get("/readyz").status == 200);
        let mut client = keyway.client(ZOE);
        tunnel.set(weather);
        let event = client.event();
        assert!(
            matches!(&event, Event::ConnectionClosed(why) if why.starts_with("320") && why.contains(cause)),
            "{event:?}"
        );
    }
    eventually("keyway is unready", || keyway.admin_get("/readyz").status == 503);
    assert_eq!((keyway.admin_get("/healthz").status, keyway.metric("keyway_upstream_up", "")), (200, 0));
    let refusal = Amqp::connect(keyway.amqp, ZOE, Options::default()).err().unwrap();
    assert!(refusal.starts_with("320 CONNECTION_FORCED - upstream 'default' is unavailable"), "{refusal}");
}
