//! A stand-in broker, for what a real one will not do on demand. A script decides the fate of each publish.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::Duration;

use amq_protocol::frame::AMQPFrame;
use amq_protocol::types::ShortString;
use rustix::net::sockopt::set_socket_recv_buffer_size;

use super::PATIENCE;
use super::amqp::{
    Amqp, Basic, Channel, Class, Connection, Event, Message, basic, channel, confirm, connection, encode,
    queue,
};

/// Small, so that a script which takes its time makes keyway's writes short.
const RECEIVE_BUFFER: usize = 64 << 10;

pub struct Scripted {
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    visits: Mutex<Vec<Visit>>,
    refuses_logins: AtomicBool,
    declares: Mutex<()>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum State {
    Open,
    /// With `connection.close`.
    Closed,
    Cut,
}

struct Visit {
    name: String,
    state: State,
}

#[derive(Clone)]
struct Writer(Arc<Mutex<TcpStream>>);

/// A publish that awaits its answer.
pub struct Received {
    pub message: Message,
    pub tag: u64,
    channel: u16,
    writer: Writer,
}

/// The publishes that a broker has left for the test to answer.
pub struct Held(mpsc::Receiver<Received>);

impl Scripted {
    /// The script runs on the connection's thread, and nothing is read meanwhile.
    pub fn start(frame_max: u32, script: impl Fn(Received) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        set_socket_recv_buffer_size(&listener, RECEIVE_BUFFER).unwrap();
        let broker = Self { address: listener.local_addr().unwrap(), shared: Arc::default() };
        let (shared, script) = (broker.shared.clone(), Arc::new(script));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (shared, script) = (shared.clone(), script.clone());
                thread::spawn(move || serve(stream, frame_max, &shared, &*script));
            }
        });
        broker
    }

    /// Answers no publish by itself.
    pub fn holding() -> (Self, Held) {
        let (sender, receiver) = mpsc::channel();
        (Self::start(131_072, move |received| drop(sender.send(received))), Held(receiver))
    }

    /// Of each connection that has had this name, in the order of their logins.
    pub fn connections(&self, name: &str) -> Vec<State> {
        self.shared
            .visits
            .lock()
            .unwrap()
            .iter()
            .filter(|visit| visit.name == name)
            .map(|visit| visit.state)
            .collect()
    }

    pub fn links(&self) -> Vec<State> {
        self.connections("keyway link")
    }

    pub fn refuse_logins(&self, refuses: bool) {
        self.shared.refuses_logins.store(refuses, SeqCst);
    }

    /// No `queue.declare` is answered until the result is dropped.
    pub fn hold_declares(&self) -> MutexGuard<'_, ()> {
        self.shared.declares.lock().unwrap()
    }
}

impl Held {
    #[track_caller]
    pub fn next(&self) -> Received {
        self.0.recv_timeout(PATIENCE).expect("a publish reaches the broker")
    }

    pub fn take(&self, count: usize) -> Vec<Received> {
        (0..count).map(|_| self.next()).collect()
    }
}

impl Received {
    pub fn ack(&self) {
        self.answer(Basic::Ack(basic::Ack { delivery_tag: self.tag, multiple: false }));
    }

    pub fn ack_with_earlier(&self) {
        self.answer(Basic::Ack(basic::Ack { delivery_tag: self.tag, multiple: true }));
    }

    pub fn nack(&self) {
        self.answer(Basic::Nack(basic::Nack { delivery_tag: self.tag, multiple: false, requeue: false }));
    }

    pub fn give_back(&self) {
        let (exchange, routing_key) =
            (self.message.exchange.as_str().into(), self.message.key.as_str().into());
        let method = basic::Return { reply_code: 312, reply_text: "NO_ROUTE".into(), exchange, routing_key };
        self.writer.send(&self.message.frames_after(Basic::Return(method), self.channel, 4096));
    }

    /// As RabbitMQ does over a message that it cannot store.
    pub fn close_connection(&self) {
        self.writer.close(541, "INTERNAL_ERROR");
    }

    pub fn shares_connection_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.writer.0, &other.writer.0)
    }

    fn answer(&self, method: Basic) {
        self.writer.method(self.channel, Class::Basic(method));
    }
}

impl Writer {
    /// False once the peer has gone.
    fn send(&self, frames: &[AMQPFrame]) -> bool {
        self.0.lock().unwrap().write_all(&encode(frames)).is_ok()
    }

    fn method(&self, channel: u16, method: Class) {
        self.send(&[AMQPFrame::Method(channel, method)]);
    }

    fn close(&self, reply_code: u16, text: &str) {
        let close = connection::Close { reply_code, reply_text: text.into(), ..Default::default() };
        self.method(0, Class::Connection(Connection::Close(close)));
    }
}

fn serve(stream: TcpStream, frame_max: u32, shared: &Shared, script: &dyn Fn(Received)) {
    let (writer, mut peer) = (Writer(Mutex::new(stream.try_clone().unwrap()).into()), Amqp::over(stream));
    peer.stream.set_read_timeout(None).unwrap();
    let Some(name) = greet(&mut peer, &writer, frame_max, shared) else { return };
    let index = {
        let mut visits = shared.visits.lock().unwrap();
        visits.push(Visit { name, state: State::Open });
        visits.len() - 1
    };
    let state = converse(&mut peer, &writer, shared, script);
    shared.visits.lock().unwrap()[index].state = state;
    writer.method(0, Class::Connection(Connection::CloseOk(connection::CloseOk {})));
    drop(peer.stream.shutdown(std::net::Shutdown::Both));
}

/// Gives the connection's name.
fn greet(peer: &mut Amqp, writer: &Writer, frame_max: u32, shared: &Shared) -> Option<String> {
    peer.stream.read_exact(&mut [0; 8]).ok()?;
    let (mechanisms, locales) = ("PLAIN".into(), "en_US".into());
    let start = connection::Start { version_minor: 9, mechanisms, locales, ..Default::default() };
    writer.method(0, Class::Connection(Connection::Start(start)));
    let Event::Method(Class::Connection(Connection::StartOk(start_ok))) = peer.event() else { return None };
    if shared.refuses_logins.load(SeqCst) {
        writer.close(403, "ACCESS_REFUSED - Login was refused");
        return None;
    }
    let tune = connection::Tune { channel_max: 2047, frame_max, heartbeat: 60 };
    writer.method(0, Class::Connection(Connection::Tune(tune)));
    let Event::Method(Class::Connection(Connection::TuneOk(tune))) = peer.event() else { return None };
    peer.frame_max = tune.frame_max as usize;
    if tune.heartbeat > 0 {
        let (writer, period) = (writer.clone(), Duration::from_secs(tune.heartbeat.into()) / 4);
        thread::spawn(move || {
            thread::sleep(period);
            while writer.send(&[AMQPFrame::Heartbeat]) {
                thread::sleep(period);
            }
        });
    }
    Some(start_ok.client_properties.inner().get("connection_name")?.as_long_string()?.to_string())
}

/// Every exchange exists. As on RabbitMQ 4.2.6 for a user who may only write, asking about one is refused.
/// As after a timeout on 4.3, a consumer is sent a cancel and yet kept. It gets what its connection publishes to
/// the queue `slow`.
fn converse(peer: &mut Amqp, writer: &Writer, shared: &Shared, script: &dyn Fn(Received)) -> State {
    let (mut tags, mut consumer) = (HashMap::new(), None);
    loop {
        let (channel, event) = peer.channel_event();
        let reply = match event {
            Event::EndOfStream => return State::Cut,
            Event::ConnectionClosed(_) | Event::Method(Class::Connection(Connection::CloseOk(_))) => {
                return State::Closed;
            }
            Event::Message(message) if message.exchange.is_empty() && message.key == "slow" => {
                if let Some((channel, consumer_tag)) = consumer.clone() {
                    let deliver = basic::Deliver { consumer_tag, delivery_tag: 1, ..Default::default() };
                    writer.send(&message.frames_after(Basic::Deliver(deliver), channel, 4096));
                }
                continue;
            }
            Event::Method(Class::Basic(Basic::Consume(_))) => {
                let consumer_tag = consumer.insert((channel, ShortString::from("tag"))).1.clone();
                let started = basic::ConsumeOk { consumer_tag: consumer_tag.clone() };
                writer.method(channel, Class::Basic(Basic::ConsumeOk(started)));
                Class::Basic(Basic::Cancel(basic::Cancel { consumer_tag, nowait: true }))
            }
            Event::Method(Class::Basic(Basic::Cancel(basic::Cancel { consumer_tag, .. }))) => {
                consumer = None;
                Class::Basic(Basic::CancelOk(basic::CancelOk { consumer_tag }))
            }
            Event::Method(Class::Channel(Channel::CloseOk(_))) => continue,
            Event::Message(message) => {
                let tag = *tags.entry(channel).and_modify(|tag| *tag += 1).or_insert(1);
                script(Received { message: *message, tag, channel, writer: writer.clone() });
                continue;
            }
            Event::ChannelClosed(_) => Class::Channel(Channel::CloseOk(channel::CloseOk {})),
            Event::Method(Class::Connection(Connection::Open(_))) => {
                Class::Connection(Connection::OpenOk(connection::OpenOk {}))
            }
            Event::Method(Class::Channel(Channel::Open(_))) => {
                Class::Channel(Channel::OpenOk(channel::OpenOk {}))
            }
            Event::Method(Class::Channel(Channel::Flow(_))) => {
                Class::Channel(Channel::FlowOk(channel::FlowOk { active: true }))
            }
            Event::Method(Class::Confirm(_)) => {
                tags.remove(&channel);
                Class::Confirm(confirm::AMQPMethod::SelectOk(confirm::SelectOk {}))
            }
            Event::Method(Class::Queue(queue::AMQPMethod::Declare(queue::Declare { queue, .. }))) => {
                drop(shared.declares.lock());
                Class::Queue(queue::AMQPMethod::DeclareOk(queue::DeclareOk { queue, ..Default::default() }))
            }
            Event::Method(Class::Exchange(_)) => {
                let reply_text = "ACCESS_REFUSED - configure access to exchange refused".into();
                Class::Channel(Channel::Close(channel::Close {
                    reply_code: 403,
                    reply_text,
                    class_id: 40,
                    method_id: 10,
                }))
            }
            other => panic!("unexpected {other:?}"),
        };
        writer.method(channel, reply);
    }
}
