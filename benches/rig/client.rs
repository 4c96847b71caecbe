//! A client that keeps a window of unconfirmed messages full, or consumes.

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use amq_protocol::protocol::connection::{AMQPMethod, Open, TuneOk};
use amq_protocol::protocol::{AMQPClass, basic};
use keyway::benching::frame::{self, Kind};
use keyway::benching::handshake::{self, Login};
use keyway::benching::method::{self, Ack, Close, Code, Method, MethodId};

use super::peer::{CHANNEL_MAX, FRAME_MAX, Peer, put_connection_method};
use super::workload::Messages;

pub struct Client {
    peer: Peer,
    /// By number, less one.
    channels: Vec<Acks>,
    sent: u64,
    acked: u64,
}

/// Every tag through `in_order` is acked, and so are the `early` ones beyond it.
#[derive(Clone, Default)]
struct Acks {
    in_order: u64,
    early: BTreeSet<u64>,
}

#[derive(Clone)]
pub struct Dial {
    pub login: [&'static str; 2],
    /// Messages take turns on them.
    pub channels: u16,
    pub tls: Option<Arc<rustls::ClientConfig>>,
}

impl Default for Dial {
    fn default() -> Self {
        Self { login: ["acme", "secret"], channels: 1, tls: None }
    }
}

#[derive(Clone, Copy)]
pub struct Pace {
    pub messages: u64,
    pub in_flight: u64,
    /// How many messages one write may hold.
    pub batch: u64,
}

impl Pace {
    pub const fn batched(messages: u64) -> Self {
        Self { messages, in_flight: 1000, batch: 1000 }
    }
}

impl Client {
    pub fn connect(address: SocketAddr, dial: &Dial) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream
            .set_nodelay(true)
            .and_then(|()| stream.set_read_timeout(Some(Duration::from_secs(30))))
            .unwrap();
        let peer = match dial.tls.clone() {
            None => Peer::new(stream),
            Some(config) => {
                let tls = rustls::ClientConnection::new(config, "localhost".try_into().unwrap()).unwrap();
                Peer::new(rustls::StreamOwned::new(tls, stream))
            }
        };
        let mut client =
            Self { peer, channels: vec![Acks::default(); dial.channels.into()], sent: 0, acked: 0 };
        let [user, password] = dial.login.map(str::as_bytes);
        let start_ok = Login::new(user, password).unwrap().start_ok(handshake::own_properties());
        client.call(|out| out.extend_from_slice(frame::PROTOCOL_HEADER));
        client.call(|out| put_connection_method(out, AMQPMethod::StartOk(start_ok)));
        client.call(|out| {
            let tune = TuneOk { channel_max: CHANNEL_MAX, frame_max: FRAME_MAX as u32, heartbeat: 0 };
            put_connection_method(out, AMQPMethod::TuneOk(tune));
            put_connection_method(out, AMQPMethod::Open(Open { virtual_host: "/".into() }));
        });
        for channel in 1..=dial.channels {
            client.call(|out| method::put(out, channel, MethodId::CHANNEL_OPEN, &[0]));
            client.call(|out| method::put(out, channel, MethodId::CONFIRM_SELECT, &[0]));
        }
        client
    }

    fn call(&mut self, request: impl FnOnce(&mut Vec<u8>)) {
        request(&mut self.peer.output);
        self.peer.flush();
        let mut is_answered = false;
        while !is_answered {
            assert!(
                self.peer.read(|frame, _| is_answered |= frame.kind == Kind::Method),
                "the proxy hung up"
            );
        }
    }

    /// In one write.
    pub fn send(&mut self, messages: &mut Messages, count: u64) {
        for _ in 0..count {
            messages.put_publish(&mut self.peer.output, (self.sent % self.channels.len() as u64) as u16 + 1);
            self.sent += 1;
        }
        self.peer.flush();
    }

    /// Reads until at most so many messages are unacked.
    pub fn await_acks(&mut self, most_open: u64) {
        while self.sent - self.acked > most_open {
            let is_open = self.peer.read(|frame, _| {
                let method = Method::parse(frame.payload()).unwrap();
                assert_eq!(method.id, MethodId::ACK, "{}", String::from_utf8_lossy(method.arguments));
                self.acked += self.channels[usize::from(frame.channel) - 1].take(Ack::parse(method).unwrap());
            });
            assert!(is_open, "the proxy hung up");
        }
    }

    /// Ends when all are acked.
    pub fn publish(&mut self, messages: &mut Messages, pace: Pace) {
        let last = self.sent + pace.messages;
        while self.sent < last {
            self.await_acks(pace.in_flight - 1);
            let window_end = last.min(self.acked + pace.in_flight);
            while self.sent < window_end {
                self.send(messages, pace.batch.min(window_end - self.sent));
            }
        }
        self.await_acks(0);
    }

    /// The microseconds from each publish to its ack, one at a time.
    pub fn round_trips(&mut self, messages: &mut Messages) -> impl Iterator<Item = f64> {
        std::iter::repeat_with(|| {
            let start = Instant::now();
            self.send(messages, 1);
            self.await_acks(0);
            start.elapsed().as_secs_f64() * 1e6
        })
    }

    /// Acks each delivery by itself. The sink takes the end of the queue's name for its length.
    pub fn consume(&mut self, count: u64) {
        let consume = basic::Consume { queue: format!("acme.{count}").into(), ..Default::default() };
        method::encode(&mut self.peer.output, 1, &AMQPClass::Basic(basic::AMQPMethod::Consume(consume)))
            .unwrap();
        let mut tag = 0;
        while tag < count {
            self.peer.flush();
            let is_open = self.peer.read(|frame, out| {
                if frame.kind == Kind::Body {
                    tag += 1;
                    Ack { tag, multiple: false, positive: true }.put(out, 1);
                }
            });
            assert!(is_open, "the proxy hung up");
        }
        // Its answer comes after the sink has seen the last ack.
        self.call(|out| method::put(out, 1, MethodId::FLOW, &[1]));
    }

    pub fn close(mut self) {
        self.call(|out| Close::new(Code::SUCCESS, "done").put(out, 0));
    }
}

impl Acks {
    /// Gives how many messages it covers.
    fn take(&mut self, confirm: Ack) -> u64 {
        assert!(confirm.tag > self.in_order, "a tag was acked twice");
        let count = if confirm.multiple {
            let known = self.early.extract_if(..=confirm.tag, |_| true).count() as u64;
            confirm.tag - std::mem::replace(&mut self.in_order, confirm.tag) - known
        } else {
            assert!(self.early.insert(confirm.tag), "a tag was acked twice");
            1
        };
        while self.early.remove(&(self.in_order + 1)) {
            self.in_order += 1;
        }
        count
    }
}
