//! Bad neighbours that speak AMQP.

use std::io;
use std::sync::LazyLock;
use std::time::Duration;

use amq_protocol::frame::AMQPFrame;
use amq_protocol::types::DecimalValue;

use super::Storm;
use super::rules::{BULK, HOARDER, LOST, ODD, STUCK};
use super::socket::Socket;
use super::stage::GUEST_PASSWORD;
use crate::support::amqp::{
    AMQPValue, Amqp, Basic, Channel, Class, FieldTable, Message, basic, channel, encode, message, queue,
};
use crate::support::memory::MIB;

const FRAME_MAX: usize = 131_072;
/// The default of `max_message_bytes`.
const LARGEST: usize = 16 * MIB;
const SECOND: Duration = Duration::from_secs(1);
/// keyway may close a hog's channel after `publish_timeout`, so such a hog starts again after so long.
const PAST_THE_TIMEOUT: Duration = Duration::from_secs(17);

/// Made once, since many clients send the same.
type Shared = LazyLock<Vec<u8>>;

fn sized(exchange: &str, key: &str, size: usize) -> Message {
    Message { body: vec![0; size], ..message(exchange, key, "") }
}

fn wire(message: Message) -> Vec<u8> {
    encode(&message.frames(1, FRAME_MAX))
}

fn socket<'a>(storm: &'a Storm, client: Amqp) -> Socket<'a> {
    Socket::new(storm, client.stream)
}

static UNROUTABLE: Shared = Shared::new(|| wire(sized("routed", "nowhere", LARGEST).mandatory()));

pub fn unread_returns_from_the_rules(storm: &Storm, _: usize) -> io::Result<()> {
    socket(storm, storm.keyway.client(HOARDER)).deaf().repeat(&UNROUTABLE, 5 * SECOND)
}

pub fn unread_returns_from_the_broker(storm: &Storm, _: usize) -> io::Result<()> {
    static WIRE: Shared = Shared::new(|| wire(sized("amq.direct", "nowhere", LARGEST).mandatory()));
    let mut socket = socket(storm, storm.keyway.client(HOARDER)).deaf();
    socket.send(&WIRE)?;
    socket.stay()
}

/// The messages take turns frame by frame, so none ends before all have nearly arrived.
pub fn unread_returns_on_seven_channels(storm: &Storm, _: usize) -> io::Result<()> {
    static WIRE: Shared = Shared::new(|| {
        let message = sized("routed", "nowhere", LARGEST / 4).mandatory();
        let channels: Vec<_> = (1..=7).map(|number| message.frames(number, FRAME_MAX)).collect();
        let turns =
            (0..channels[0].len()).flat_map(|at| channels.iter().map(move |frames| frames[at].clone()));
        encode(&turns.collect::<Vec<_>>())
    });
    let mut socket = socket(storm, (2..=7).fold(storm.keyway.client(HOARDER), Amqp::with_channel)).deaf();
    socket.send(&WIRE)?;
    socket.stay()
}

pub fn announced_body(storm: &Storm, _: usize) -> io::Result<()> {
    static HEAD: Shared = Shared::new(|| encode(&sized("to-sink", "k", LARGEST).frames(1, FRAME_MAX)[..2]));
    let mut socket = socket(storm, storm.keyway.client(HOARDER));
    socket.send(&HEAD)?;
    let empty = encode(&[AMQPFrame::Body(1, Vec::new())]);
    (0..PAST_THE_TIMEOUT.as_secs()).try_for_each(|_| socket.send(&empty).and_then(|()| socket.pause(SECOND)))
}

/// Its returns wait for a commit that never comes.
pub fn open_transaction(storm: &Storm, _: usize) -> io::Result<()> {
    let mut client = storm.keyway.client(HOARDER);
    client.select_transactions();
    let mut socket = socket(storm, client);
    (0..4).try_for_each(|_| socket.send(&UNROUTABLE))?;
    socket.pause(PAST_THE_TIMEOUT)
}

/// The key is rewritten, so keyway keeps each original for a return.
pub fn mandatory_to_a_blocked_broker(storm: &Storm, _: usize) -> io::Result<()> {
    static WIRE: Shared = Shared::new(|| wire(sized("stuck", "Key", 50).mandatory()).repeat(5000));
    socket(storm, storm.keyway.client(STUCK)).repeat(&WIRE, SECOND)
}

pub fn small_to_a_broker_that_is_down(storm: &Storm, _: usize) -> io::Result<()> {
    static WIRE: Shared = Shared::new(|| wire(sized("to-down", "k", 500)).repeat(2000));
    socket(storm, storm.keyway.client(LOST).confirming()).repeat(&WIRE, SECOND)
}

pub fn large_to_a_broker_that_is_down(storm: &Storm, _: usize) -> io::Result<()> {
    static WIRE: Shared = Shared::new(|| wire(sized("to-down", "k", LARGEST)));
    socket(storm, storm.keyway.client(LOST).confirming()).repeat(&WIRE, SECOND)
}

/// A burst of all these clients is more than their share. The pauses leave the broker some CPU.
pub fn bulk_over_a_link(storm: &Storm, _: usize) -> io::Result<()> {
    let burst = wire(sized("to-sink", "k", 4096)).repeat(8000 / storm.size);
    socket(storm, storm.keyway.client(BULK)).repeat(&burst, 4 * SECOND)
}

fn with_own_queue(storm: &Storm) -> (Amqp, String) {
    let mut client = storm.keyway.client(ODD);
    let declare = queue::Declare { exclusive: true, ..Default::default() };
    match client.call(Class::Queue(queue::AMQPMethod::Declare(declare))) {
        Ok(Class::Queue(queue::AMQPMethod::DeclareOk(ok))) => (client, ok.queue.into()),
        other => panic!("unexpected {other:?}"),
    }
}

/// It is hard to tell whether a grant covers this pattern. Each bind has a channel, since a refusal closes that.
pub fn costly_binds(storm: &Storm, _: usize) -> io::Result<()> {
    let (client, queue) = with_own_queue(storm);
    let bind = queue::Bind {
        queue: queue.into(),
        exchange: "amq.topic".into(),
        routing_key: format!("odd.#.a{}", ".*".repeat(110)).into(),
        nowait: true,
        ..Default::default()
    };
    let methods =
        [Class::Channel(Channel::Open(channel::Open {})), Class::Queue(queue::AMQPMethod::Bind(bind))];
    let frames = (2..22).flat_map(|number| methods.clone().map(|method| AMQPFrame::Method(number, method)));
    let mut socket = socket(storm, client);
    socket.send(&encode(&frames.collect::<Vec<_>>()))?;
    socket.pause(5 * SECOND)
}

/// Each cancel names none of the channel's many consumers.
pub fn flood_of_cancels(storm: &Storm, _: usize) -> io::Result<()> {
    let (client, queue) = with_own_queue(storm);
    let frame = |method| AMQPFrame::Method(1, Class::Basic(method));
    let consumers = (0..1000).map(|number| {
        let (queue, consumer_tag) = (queue.as_str().into(), format!("{number:04}").into());
        frame(Basic::Consume(basic::Consume { queue, consumer_tag, nowait: true, ..Default::default() }))
    });
    let cancel = frame(Basic::Cancel(basic::Cancel { consumer_tag: "none".into(), nowait: true }));
    let mut socket = socket(storm, client);
    socket.send(&encode(&consumers.collect::<Vec<_>>()))?;
    socket.repeat(&encode(&[cancel]).repeat(5000), 5 * SECOND)
}

/// A stream cannot store a decimal, and the broker closes the connection that brings one.
pub fn closing_a_link(storm: &Storm, _: usize) -> io::Result<()> {
    let mut headers = FieldTable::default();
    headers.insert("price".into(), AMQPValue::DecimalValue(DecimalValue { scale: 2, value: 1999 }));
    let poison = message("to-stream", "k", "").with(|properties| properties.with_headers(headers));
    let mut client = storm.keyway.client(ODD).confirming();
    for tag in (1..).take_while(|_| storm.sleep(5 * SECOND)) {
        client.publish([poison.clone()]);
        assert_eq!(client.confirms(tag..=tag).answers, [(tag, false)].into());
    }
    Ok(())
}

pub fn mirrored_with_a_stale_password(storm: &Storm, _: usize) -> io::Result<()> {
    socket(storm, storm.keyway.client(ODD).confirming())
        .repeat(&wire(sized("mirrored", "k", 100)), SECOND / 20)
}

pub fn idle_with_a_link(storm: &Storm, number: usize) -> io::Result<()> {
    let mut client = storm.keyway.client(&format!("guest{number}:{GUEST_PASSWORD}")).confirming();
    // A guest does no harm by itself, so it must be served too.
    client.publish_acked(message("to-sink", "k", ""), 1);
    storm.sleep(super::LENGTH);
    Ok(())
}
