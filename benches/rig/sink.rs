//! A broker that confirms everything and keeps nothing, and whose queues hold as much as is asked for.

use std::io::Read;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use amq_protocol::protocol::connection::{AMQPMethod, OpenOk, Tune};
use amq_protocol::protocol::{AMQPClass, basic};
use keyway::benching::frame::{Frame, HEARTBEAT, Kind};
use keyway::benching::handshake;
use keyway::benching::method::{self, Ack, Close, Method, MethodId};

use super::peer::{CHANNEL_MAX, FRAME_MAX, Peer, put_connection_method};
use super::workload;

const PREFETCH: u64 = 1000;

pub struct Sink {
    pub address: SocketAddr,
    /// The publishes that it confirmed, and the deliveries that were acked.
    settled: Arc<AtomicU64>,
}

#[derive(Default)]
struct Connection {
    /// By channel: the last tag received, and the last confirmed.
    tags: Vec<(u64, u64)>,
    unconfirmed_channels: Vec<u16>,
    /// For the one consumer: the queue's length, and how many were delivered and acked.
    queue: [u64; 3],
    content: Vec<u8>,
    settled: u64,
}

impl Sink {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let sink = Self { address: listener.local_addr().unwrap(), settled: Arc::default() };
        let settled = sink.settled.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let settled = settled.clone();
                stream.set_nodelay(true).unwrap();
                thread::spawn(move || serve(Peer::new(stream), &settled));
            }
        });
        sink
    }

    /// Checks that `work` brings it exactly so many messages.
    pub fn expect<T>(&self, count: u64, work: impl FnOnce() -> T) -> T {
        let (before, result) = (self.settled.load(SeqCst), work());
        assert_eq!(self.settled.load(SeqCst) - before, count, "the sink's count");
        result
    }
}

fn serve(mut peer: Peer, settled: &AtomicU64) {
    if peer.stream.read_exact(&mut [0; 8]).is_err() {
        return;
    }
    put_connection_method(&mut peer.output, AMQPMethod::Start(handshake::start(handshake::own_properties())));
    let mut connection = Connection::default();
    loop {
        peer.flush();
        if !peer.read(|frame, out| connection.handle(frame, out)) {
            return;
        }
        connection.confirm_and_deliver(&mut peer.output);
        settled.fetch_add(std::mem::take(&mut connection.settled), SeqCst);
    }
}

impl Connection {
    /// A message counts at its body frame: the benchmarks' bodies have exactly one.
    fn handle(&mut self, frame: Frame<'_>, out: &mut Vec<u8>) {
        match frame.kind {
            Kind::Body => {
                let (last, confirmed) = &mut self.tags[usize::from(frame.channel)];
                self.unconfirmed_channels.extend((last == confirmed).then_some(frame.channel));
                *last += 1;
            }
            Kind::Header => {}
            Kind::Heartbeat => out.extend_from_slice(HEARTBEAT),
            Kind::Method => self.answer(frame.channel, frame.payload(), out),
        }
    }

    fn confirm_and_deliver(&mut self, out: &mut Vec<u8>) {
        for channel in self.unconfirmed_channels.drain(..) {
            let (last, confirmed) = &mut self.tags[usize::from(channel)];
            self.settled += *last - std::mem::replace(confirmed, *last);
            Ack { tag: *last, multiple: true, positive: true }.put(out, channel);
        }
        let [length, delivered, acked] = &mut self.queue;
        while *delivered < (*length).min(*acked + PREFETCH) {
            *delivered += 1;
            let mut arguments = *b"\x04ctag--------\0\x06events\x1Dorders.acme.invoice.issued.eu";
            arguments[5..13].copy_from_slice(&delivered.to_be_bytes());
            method::put(out, 1, MethodId::DELIVER, &arguments);
            out.extend_from_slice(&self.content);
        }
    }

    fn answer(&mut self, channel: u16, payload: &[u8], out: &mut Vec<u8>) {
        match Method::parse(payload).unwrap().id {
            MethodId::PUBLISH => {}
            MethodId::ACK => (self.queue[2], self.settled) = (self.queue[2] + 1, self.settled + 1),
            MethodId::CHANNEL_OPEN => method::put(out, channel, MethodId::CHANNEL_OPEN_OK, &[0; 4]),
            MethodId::CONFIRM_SELECT => {
                self.tags.resize(self.tags.len().max(usize::from(channel) + 1), (0, 0));
                self.tags[usize::from(channel)] = (0, 0);
                method::put(out, channel, MethodId::CONFIRM_SELECT_OK, &[]);
            }
            MethodId::FLOW => method::put(out, channel, MethodId::FLOW_OK, &[1]),
            MethodId::EXCHANGE_DECLARE => method::put(out, channel, MethodId::EXCHANGE_DECLARE_OK, &[]),
            MethodId::CONNECTION_OPEN => put_connection_method(out, AMQPMethod::OpenOk(OpenOk {})),
            MethodId::CONNECTION_CLOSE | MethodId::CHANNEL_CLOSE => Close::put_ok(out, channel),
            _ => match method::decode(payload).unwrap() {
                AMQPClass::Connection(AMQPMethod::StartOk(_)) => {
                    let tune = Tune { channel_max: CHANNEL_MAX, frame_max: FRAME_MAX as u32, heartbeat: 0 };
                    put_connection_method(out, AMQPMethod::Tune(tune));
                }
                AMQPClass::Basic(basic::AMQPMethod::Consume(consume)) => {
                    self.queue = [consume.queue.as_str().rsplit('.').next().unwrap().parse().unwrap(), 0, 0];
                    self.content.clear();
                    workload::put_content(
                        &mut self.content,
                        channel,
                        &workload::header(256, &[]),
                        &[b'x'; 256],
                    );
                    method::put(out, channel, MethodId::CONSUME_OK, b"\x04ctag");
                }
                _ => {}
            },
        }
    }
}
