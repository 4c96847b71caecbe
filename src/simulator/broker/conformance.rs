//! Holds the model against a real RabbitMQ: each conversation goes to both, and both must say the same.

#[path = "../../../tests/support/node.rs"]
#[expect(dead_code, reason = "the broker suite uses the rest")]
mod node;

/// What [`node`] needs of the broker suite's support.
mod broker {
    pub struct Broker(pub std::net::SocketAddr);
}

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use amq_protocol::protocol::AMQPClass;
use amq_protocol::protocol::connection::AMQPMethod;
use amq_protocol::types::{AMQPValue, FieldTable};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::Broker;
use super::publishing::INTERCEPTED;
use crate::simulator::clock;
use crate::simulator::codec::{self, Command, Decoder, FRAME_MAX, Header, Message, amqp};
use crate::simulator::history::History;
use crate::simulator::network::{Dialed, Network};
use crate::simulator::scenario::Habits;
use crate::simulator::socket::Path;
use crate::wire::frame::PROTOCOL_HEADER;
use crate::wire::handshake::Login;

/// Sends bytes to a broker, and gives at least one byte of its answer if that is asked for.
type Exchange = Box<dyn FnMut(&[u8], bool) -> Vec<u8>>;

fn real(address: SocketAddr) -> Exchange {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    Box::new(move |bytes, reads| {
        stream.write_all(bytes).unwrap();
        let mut buffer = [0; 4096];
        let count = if reads { stream.read(&mut buffer).unwrap() } else { 0 };
        buffer[..count].into()
    })
}

fn model(habits: Habits) -> Exchange {
    let (runtime, network) = (clock::start(), Network::new(Vec::new(), 0));
    let (mut broker, mut history) = (Broker::new(0, habits, 0), History::default());
    let (socket, mut stream) =
        network.pair("test".into(), Path { latency: 0, window: 1 << 20, is_choppy: false });
    broker.accept(Dialed { node: 0, socket }, &mut history, 0);
    Box::new(move |bytes, reads| {
        runtime.block_on(async {
            stream.write_all(bytes).await.unwrap();
            let mut answer = Vec::new();
            for _ in 0..1000 {
                network.advance(clock::now());
                broker.poll(&mut history, clock::now());
                network.advance(clock::now());
                if !reads || timeout(Duration::from_millis(1), stream.read_buf(&mut answer)).await.is_ok() {
                    return answer;
                }
            }
            panic!("the model has no more to say");
        })
    })
}

/// A client on channel 1, with an exchange and a queue of this name.
struct Talk {
    exchange: Exchange,
    decoder: Decoder,
    name: String,
    heard: Vec<String>,
}

impl Talk {
    fn open(exchange: Exchange, name: &str) -> Self {
        let mut talk = Self { exchange, decoder: Decoder::default(), name: name.into(), heard: Vec::new() };
        let start_ok = Login::new(b"keyway", b"broker-password").unwrap().start_ok(FieldTable::default());
        (talk.exchange)(PROTOCOL_HEADER, false);
        talk.hear(1).send_on(0, AMQPClass::Connection(AMQPMethod::StartOk(start_ok))).hear(1);
        talk.send_on(
            0,
            amqp!(
                Connection,
                connection::TuneOk { channel_max: 9, frame_max: FRAME_MAX as u32, heartbeat: 0 }
            ),
        );
        talk.send_on(0, amqp!(Connection, connection::Open { virtual_host: "/".into() }))
            .hear(1)
            .heard
            .clear();
        talk.ask(amqp!(Channel, channel::Open {}));
        talk.ask(amqp!(
            Exchange,
            exchange::Declare {
                exchange: name.into(),
                kind: "topic".into(),
                auto_delete: true,
                ..Default::default()
            }
        ));
        talk.bind_queue(name, "#.kept.#", FieldTable::default());
        talk
    }

    fn bind_queue(&mut self, queue: &str, key: &str, arguments: FieldTable) -> &mut Self {
        let (exchange, routing_key) = (self.name.as_str().into(), key.into());
        self.ask(amqp!(
            Queue,
            queue::Declare { queue: queue.into(), exclusive: true, arguments, ..Default::default() }
        ));
        self.ask(amqp!(
            Queue,
            queue::Bind { queue: queue.into(), exchange, routing_key, ..Default::default() }
        ))
    }

    fn send_on(&mut self, channel: u16, method: AMQPClass) -> &mut Self {
        (self.exchange)(&codec::encode(channel, &method), false);
        self
    }

    fn send(&mut self, method: AMQPClass) -> &mut Self {
        self.send_on(1, method)
    }

    fn ask(&mut self, method: AMQPClass) -> &mut Self {
        self.send(method).hear(1)
    }

    fn hear(&mut self, count: usize) -> &mut Self {
        for _ in 0..count {
            let command = self.next_command();
            self.heard.push(observation(command));
        }
        self
    }

    fn next_command(&mut self) -> Command {
        loop {
            match self.decoder.next_frame().unwrap() {
                Some(Some(command)) => return command,
                Some(None) => {}
                None => {
                    let bytes = (self.exchange)(&[], true);
                    assert!(!bytes.is_empty(), "the broker hung up after {:#?}", self.heard);
                    self.decoder.push(&bytes);
                }
            }
        }
    }

    /// It rejects every message with the word `full` in its key.
    fn bind_full_queue(&mut self) -> &mut Self {
        let mut full = FieldTable::default();
        full.insert("x-max-length".into(), AMQPValue::LongInt(0));
        full.insert("x-overflow".into(), AMQPValue::LongString("reject-publish".into()));
        self.bind_queue(&format!("{}.full", self.name), "#.full.#", full)
    }

    fn message(&self, key: &str) -> Message {
        Message { exchange: self.name.clone(), key: key.into(), body: key.into(), ..Message::default() }
    }

    fn publish_message(&mut self, message: Message) -> &mut Self {
        self.send(message.publish(true));
        (self.exchange)(&message.content_frames(1, FRAME_MAX).concat(), false);
        self
    }

    fn publish(&mut self, key: &str) -> &mut Self {
        self.publish_message(self.message(key))
    }

    fn get(&mut self) -> &mut Self {
        self.ask(amqp!(Basic, basic::Get { queue: self.name.as_str().into(), no_ack: false }))
    }

    fn consume(&mut self, no_ack: bool) -> &mut Self {
        let (queue, consumer_tag) = (self.name.as_str().into(), "c".into());
        self.ask(amqp!(Basic, basic::Consume { queue, consumer_tag, no_ack, ..Default::default() }))
    }

    fn fence(&mut self) -> &mut Self {
        self.send(amqp!(Channel, channel::Flow { active: true }))
    }

    fn reopen(&mut self) -> &mut Self {
        self.send(amqp!(Channel, channel::CloseOk {})).ask(amqp!(Channel, channel::Open {}))
    }
}

/// Leaves out what is up to chance: the interceptors' values, and whether a lone confirm is written as a range.
fn observation(mut command: Command) -> String {
    let has_timestamp = command.message.as_ref().is_some_and(|message| message.timestamp.is_some());
    let headers = command.message.iter_mut().flat_map(|message| &mut message.headers);
    headers.filter(|it| INTERCEPTED.contains(&&*it.0)).for_each(|it| it.1 = Header::Text(String::new()));
    let text = command.to_string().replace(", multiple: true", "").replace(", multiple: false", "");
    format!("{text} has_timestamp={has_timestamp}")
}

fn returns_and_confirms(talk: &mut Talk) {
    talk.publish("lost").publish("kept").publish("lost.too").fence().hear(3);
    talk.ask(amqp!(Confirm, confirm::Select { nowait: false }))
        .publish("lost")
        .hear(2)
        .publish("kept")
        .hear(1);
    talk.bind_full_queue().publish("kept.full").hear(1);
    talk.get().get().get().get().ask(amqp!(Tx, tx::Select {}));
}

/// The order of confirms is up to chance. So this compares each tag's answer, and wants some ranged and reordered.
fn bursts(talk: &mut Talk) {
    talk.bind_full_queue().ask(amqp!(Confirm, confirm::Select { nowait: false }));
    let keys = ["kept", "kept", "kept", "kept", "lost", "lost", "kept", "full"].repeat(8);
    let (mut tags, mut answers, mut seen) = (1.., BTreeMap::new(), BTreeSet::new());
    for _ in 0..20 {
        let mut open = BTreeSet::new();
        for (key, tag) in keys.iter().zip(&mut tags) {
            talk.publish_message(Message { id: Some(tag), ..talk.message(key) });
            open.insert(tag as u64);
        }
        while let Some(&oldest) = open.first() {
            let Command { method, message, .. } = talk.next_command();
            let (tag, multiple, answer) = match method {
                amqp!(Basic, basic::Ack { delivery_tag, multiple }) => (delivery_tag, multiple, "ack"),
                amqp!(Basic, basic::Nack { delivery_tag, multiple, .. }) => (delivery_tag, multiple, "nack"),
                _ => {
                    let tag = message.and_then(|it| it.id).expect("all else is a return") as u64;
                    talk.heard.push(format!("{tag} returns, before its ack: {}", open.contains(&tag)));
                    continue;
                }
            };
            assert!(open.contains(&tag), "tag {tag} is confirmed, but is not open");
            let covered = Vec::from_iter(open.extract_if(.., |&it| it == tag || (multiple && it < tag)));
            seen.extend((covered.len() > 1).then_some("a range"));
            seen.extend((covered[0] > oldest).then_some("out of order"));
            answers.extend(covered.into_iter().map(|tag| (tag, answer)));
        }
    }
    talk.heard.extend(answers.iter().map(|(tag, answer)| format!("{tag}: {answer}")));
    assert_eq!(Vec::from_iter(seen), ["a range", "out of order"]);
}

fn headers(talk: &mut Talk) {
    let keys = |key: &str| Header::Keys(vec![key.into()]);
    for (cc, bcc) in [("lost", "lost"), ("kept", "lost"), ("lost", "kept")] {
        let headers =
            [("z", Header::Text("1".into())), ("CC", keys(cc)), ("BCC", keys(bcc)), ("a", keys("2"))];
        let headers = headers.map(|(name, value)| (name.into(), value)).into();
        talk.publish_message(Message {
            headers,
            id: Some(7),
            user_id: Some("keyway".into()),
            ..talk.message("k")
        });
    }
    talk.hear(1).get().get().get();
    talk.publish_message(Message { body: vec![b'x'; 2 * FRAME_MAX], ..talk.message("lost") }).hear(1);
    talk.publish_message(Message { exchange: String::new(), ..talk.message(&talk.name) }).get();
}

fn transactions(talk: &mut Talk) {
    talk.ask(amqp!(Tx, tx::Commit {})).reopen().ask(amqp!(Tx, tx::Select {}));
    talk.publish("lost").publish("kept").fence().hear(1).get().ask(amqp!(Tx, tx::Commit {})).hear(1).get();
    talk.publish("lost").publish("kept").send(amqp!(Basic, basic::Ack { delivery_tag: 1, multiple: false }));
    talk.ask(amqp!(Tx, tx::Rollback {})).get();
    talk.ask(amqp!(Confirm, confirm::Select { nowait: false })).reopen().get();
}

fn consumers(talk: &mut Talk) {
    talk.publish("kept.1").publish("kept.2").publish("kept.3").publish("kept.4");
    talk.ask(amqp!(Basic, basic::Qos { prefetch_count: 2, global: false }))
        .consume(false)
        .hear(2)
        .fence()
        .hear(1);
    talk.ask(amqp!(Basic, basic::Reject { delivery_tag: 2, requeue: true }));
    talk.ask(amqp!(Basic, basic::Ack { delivery_tag: 1, multiple: false }));
    talk.ask(amqp!(Basic, basic::Cancel { consumer_tag: "c".into(), nowait: false }));
    talk.ask(amqp!(Basic, basic::Cancel { consumer_tag: "unknown".into(), nowait: false }));
    talk.ask(amqp!(Basic, basic::Recover { requeue: true })).consume(true).hear(3);
    talk.ask(amqp!(Basic, basic::Ack { delivery_tag: 99, multiple: false }));
}

fn errors(talk: &mut Talk) {
    let missing = Message { exchange: "model.missing".into(), ..talk.message("kept") };
    talk.publish_message(missing.clone()).publish("kept").hear(1).reopen().get();
    talk.publish_message(Message { user_id: Some("other".into()), ..talk.message("kept") }).hear(1).reopen();
    talk.ask(amqp!(Basic, basic::Get { queue: "model.missing".into(), no_ack: true })).reopen();
    // The closes cross.
    talk.publish_message(missing)
        .hear(1)
        .ask(amqp!(Channel, channel::Close { ..Default::default() }))
        .reopen();
    talk.send_on(
        0,
        amqp!(Connection, connection::UpdateSecret { new_secret: "x".into(), reason: "".into() }),
    );
    talk.hear(1).ask(amqp!(Channel, channel::Open {}));
}

fn compare(address: SocketAddr, has_interceptors: bool) {
    let conversations = [returns_and_confirms, bursts, headers, transactions, consumers, errors];
    for (index, conversation) in conversations.into_iter().enumerate() {
        let brokers = [real(address), model(Habits { has_interceptors, slowest_confirm: 3 })];
        let [real, model] = brokers.map(|broker| {
            let mut talk = Talk::open(broker, &format!("model.{}.{index}", std::process::id()));
            conversation(&mut talk);
            talk.heard
        });
        assert!(real.len() > 8, "conversation {index} is too short");
        real.iter().zip(&model).for_each(|(real, model)| assert_eq!(model, real, "in conversation {index}"));
    }
}

#[test]
fn the_model_broker_answers_as_rabbitmq_does() {
    let addresses = std::env::var("KEYWAY_TEST_BROKERS").expect("this test needs brokers; run scripts/test");
    compare(addresses.split(' ').next().unwrap().parse().unwrap(), false);
}

#[test]
fn its_interceptors_add_what_rabbitmqs_do() {
    let settings = "message_interceptors.incoming.set_header_timestamp.overwrite = true\n\
                    message_interceptors.incoming.set_header_routing_node.overwrite = true";
    let node = node::Node::start(settings, "");
    compare(node.broker.0, true);
}
