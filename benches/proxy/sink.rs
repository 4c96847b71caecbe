//! A broker that confirms everything and keeps nothing.

use std::io::Read;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use amq_protocol::protocol::AMQPClass;
use amq_protocol::protocol::connection::{AMQPMethod, OpenOk, Tune};
use keyway::wire::frame::{HEARTBEAT, Kind};
use keyway::wire::handshake;
use keyway::wire::method::{self, Close, Confirm, Method, MethodId};

use crate::amqp::{FRAME_MAX, Peer, put_connection_method};

pub struct Sink {
    pub address: SocketAddr,
    pub received: Arc<AtomicU64>,
}

impl Sink {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let sink = Self { address: listener.local_addr().unwrap(), received: Arc::default() };
        let received = sink.received.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let received = received.clone();
                thread::spawn(move || serve(Peer::new(stream), &received));
            }
        });
        sink
    }
}

/// A message counts at its body frame: the benchmark's bodies have exactly one.
fn serve(mut peer: Peer, received: &AtomicU64) {
    if peer.stream.read_exact(&mut [0; 8]).is_err() {
        return;
    }
    put_connection_method(&mut peer.output, AMQPMethod::Start(handshake::start(handshake::own_properties())));
    // For each channel: the last tag received, and the last confirmed.
    let mut tags = [(0, 0); 64];
    loop {
        peer.flush();
        let is_open = peer.read(|frame, out| match frame.kind {
            Kind::Body => tags[usize::from(frame.channel)].0 += 1,
            Kind::Header => {}
            Kind::Heartbeat => out.extend_from_slice(HEARTBEAT),
            Kind::Method => {
                answer(frame.channel, frame.payload(), &mut tags[usize::from(frame.channel)], out)
            }
        });
        if !is_open {
            return;
        }
        for (channel, (last, confirmed)) in (0..).zip(&mut tags).filter(|(_, tags)| tags.0 > tags.1) {
            received.fetch_add(*last - std::mem::replace(confirmed, *last), SeqCst);
            Confirm { tag: *last, multiple: true, positive: true }.put(&mut peer.output, channel);
        }
    }
}

fn answer(channel: u16, payload: &[u8], tags: &mut (u64, u64), out: &mut Vec<u8>) {
    match Method::parse(payload).unwrap().id {
        MethodId::PUBLISH => {}
        MethodId::CHANNEL_OPEN => method::put(out, channel, MethodId::CHANNEL_OPEN_OK, &[0; 4]),
        MethodId::CONFIRM_SELECT => {
            *tags = (0, 0);
            method::put(out, channel, MethodId::CONFIRM_SELECT_OK, &[]);
        }
        MethodId::EXCHANGE_DECLARE => method::put(out, channel, MethodId::EXCHANGE_DECLARE_OK, &[]),
        MethodId::CONNECTION_OPEN => put_connection_method(out, AMQPMethod::OpenOk(OpenOk {})),
        MethodId::CONNECTION_CLOSE | MethodId::CHANNEL_CLOSE => Close::put_ok(out, channel),
        _ => {
            if let Ok(AMQPClass::Connection(AMQPMethod::StartOk(_))) = method::decode(payload) {
                let tune = Tune { channel_max: 63, frame_max: FRAME_MAX as u32, heartbeat: 0 };
                put_connection_method(out, AMQPMethod::Tune(tune));
            }
        }
    }
}
