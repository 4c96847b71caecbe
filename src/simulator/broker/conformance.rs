//! Holds the model against a real RabbitMQ: each conversation goes to both, and both must say the same.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use amq_protocol::protocol::AMQPClass;
use amq_protocol::protocol::connection::AMQPMethod;
use amq_protocol::types::{AMQPValue, FieldTable};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Broker;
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

fn real() -> Exchange {
    let addresses = std::env::var("KEYWAY_TEST_BROKERS").expect("this test needs brokers; run scripts/test");
    let mut stream = TcpStream::connect(addresses.split(' ').next().unwrap()).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    Box::new(move |bytes, reads| {
        stream.write_all(bytes).unwrap();
        let mut buffer = [0; 4096];
        let count = if reads { stream.read(&mut buffer).unwrap() } else { 0 };
        buffer[..count].into()
    })
}

fn model() -> Exchange {
    let (runtime, network) = (clock::start(), Network::new(Vec::new(), 0));
    let (mut broker, mut history) = (Broker::new(0, Habits::default(), 0), History::default());
    let (socket, mut stream) =
        network.pair("test".into(), Path { latency: 0, window: 1 << 20, is_choppy: false });
    broker.accept(Dialed { node: 0, socket }, &mut history, 0);
    Box::new(move |bytes, reads| {
        runtime.block_on(async {
            stream.write_all(bytes).await.unwrap();
            network.advance(0);
            broker.poll(&mut history, 0);
            network.advance(0);
            let mut answer = Vec::new();
            if reads {
                let read = tokio::time::timeout(Duration::from_secs(1), stream.read_buf(&mut answer));
                read.await.expect("the model has more to say").unwrap();
            }
            answer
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
        let wanted = self.heard.len() + count;
        while self.heard.len() < wanted {
            match self.decoder.next_frame().unwrap() {
                Some(command) => self.heard.extend(command.map(observation)),
                None => {
                    let bytes = (self.exchange)(&[], true);
                    assert!(!bytes.is_empty(), "the broker hung up after {:#?}", self.heard);
                    self.decoder.push(&bytes);
                }
            }
        }
        self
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

/// Whether a lone confirm is written as a range is left to chance.
fn observation(command: Command) -> String {
    command.to_string().replace(", multiple: true", "").replace(", multiple: false", "")
}

fn returns_and_confirms(talk: &mut Talk) {
    talk.publish("lost").publish("kept").publish("lost.too").fence().hear(3);
    talk.ask(amqp!(Confirm, confirm::Select { nowait: false }))
        .publish("lost")
        .hear(2)
        .publish("kept")
        .hear(1);
    let mut full = FieldTable::default();
    full.insert("x-max-length".into(), AMQPValue::LongInt(0));
    full.insert("x-overflow".into(), AMQPValue::LongString("reject-publish".into()));
    talk.bind_queue(&format!("{}.full", talk.name), "#.full.#", full).publish("kept.full").hear(1);
    talk.get().get().get().get().ask(amqp!(Tx, tx::Select {}));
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

#[test]
fn the_model_broker_answers_as_rabbitmq_does() {
    let conversations = [returns_and_confirms, headers, transactions, consumers, errors];
    for (index, conversation) in conversations.into_iter().enumerate() {
        let [real, model] = [real, model].map(|connect| {
            let mut talk = Talk::open(connect(), &format!("model.{}.{index}", std::process::id()));
            conversation(&mut talk);
            talk.heard
        });
        assert!(real.len() > 8, "conversation {index} is too short");
        real.iter().zip(&model).for_each(|(real, model)| assert_eq!(model, real, "in conversation {index}"));
    }
}
