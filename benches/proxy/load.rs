//! A publisher that keeps a window of unconfirmed messages full.

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use amq_protocol::protocol::connection::{AMQPMethod, Open, TuneOk};
use keyway::wire::frame::{self, Kind};
use keyway::wire::handshake::{self, Login};
use keyway::wire::method::{self, Address, Close, Code, Confirm, Method, MethodId, Publish};

use crate::amqp::{FRAME_MAX, Peer, put_connection_method};
use crate::{Case, workload};

pub struct Publisher(Peer);

impl Publisher {
    pub fn connect(address: SocketAddr) -> Self {
        let mut publisher = Self(Peer::new(TcpStream::connect(address).unwrap()));
        publisher.0.stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        let start_ok = Login::new(b"acme", b"secret").unwrap().start_ok(handshake::own_properties());
        publisher.call(|out| out.extend_from_slice(frame::PROTOCOL_HEADER));
        publisher.call(|out| put_connection_method(out, AMQPMethod::StartOk(start_ok)));
        publisher.call(|out| {
            let tune = TuneOk { channel_max: 63, frame_max: FRAME_MAX as u32, heartbeat: 0 };
            put_connection_method(out, AMQPMethod::TuneOk(tune));
            put_connection_method(out, AMQPMethod::Open(Open { virtual_host: "/".into() }));
        });
        publisher.call(|out| method::put(out, 1, MethodId::CHANNEL_OPEN, &[0]));
        publisher.call(|out| method::put(out, 1, MethodId::CONFIRM_SELECT, &[0]));
        publisher
    }

    fn call(&mut self, request: impl FnOnce(&mut Vec<u8>)) {
        request(&mut self.0.output);
        self.0.flush();
        let mut is_answered = false;
        while !is_answered {
            assert!(self.0.read(|frame, _| is_answered |= frame.kind == Kind::Method), "the proxy hung up");
        }
    }

    /// Gives the number of messages that were acked.
    pub fn run(&mut self, case: &Case) -> u64 {
        let (mut content, mut keys) = (Vec::new(), case.keys.source());
        frame::put_content(
            &mut content,
            1,
            &workload::header(case.body_bytes),
            &vec![b'x'; case.body_bytes],
            FRAME_MAX,
        );
        let (mut sent, mut acked) = (0, 0);
        // Every tag through `in_order` is acked, and so are the `early` ones beyond it.
        let (mut in_order, mut early) = (0, BTreeSet::new());
        while acked < case.messages {
            let window_end = case.messages.min(acked + case.in_flight);
            while sent < window_end {
                for _ in 0..case.batch.min(window_end - sent) {
                    Publish::put(
                        &mut self.0.output,
                        1,
                        Address { exchange: b"events", key: keys.key(sent) },
                        false,
                    );
                    self.0.output.extend_from_slice(&content);
                    sent += 1;
                }
                self.0.flush();
            }
            let is_open = self.0.read(|frame, _| {
                let method = Method::parse(frame.payload()).unwrap();
                assert_eq!(method.id, MethodId::ACK, "{}", String::from_utf8_lossy(method.arguments));
                let confirm = Confirm::parse(method).unwrap();
                if confirm.multiple {
                    acked += confirm.tag - in_order;
                    acked -= early.extract_if(..=confirm.tag, |_| true).count() as u64;
                    in_order = confirm.tag;
                } else {
                    assert!(confirm.tag > in_order && early.insert(confirm.tag), "a tag was acked twice");
                    acked += 1;
                }
                while early.remove(&(in_order + 1)) {
                    in_order += 1;
                }
            });
            assert!(is_open, "the proxy hung up");
        }
        acked
    }

    pub fn close(mut self) {
        self.call(|out| Close::new(Code::SUCCESS, "done").put(out, 0));
    }
}
