//! The whole relay between real sockets, on a thread whose allocations are counted.

use std::net::TcpListener;
use std::sync::Arc;
use std::thread;

use tokio::runtime::Builder;
use tokio::sync::oneshot;

use crate::metrics::Metrics;
use crate::state::AppState;
use crate::testing::compile;
use crate::testing::rig::client::{Client, Dial, Pace};
use crate::testing::rig::sink::Sink;
use crate::testing::rig::workload::{self, Keys, Messages};

const COUNT: u64 = 20_000;

/// Of the data thread during the second run of `work`. The first makes the series and fills the buffers.
fn allocations(mut work: impl FnMut(&mut Client) + Send + 'static) -> u64 {
    let [control, data] = [(); 2].map(|()| Builder::new_current_thread().enable_all().build().unwrap());
    let (sink, listener) = (Sink::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let rules = compile(&workload::rules(sink.address, "home")).unwrap();
    let app = control.block_on(async { AppState::start(rules, Metrics::new(), Arc::new(crate::net::Tcp)) });
    let ((warm, is_warm), (done, is_done)) = (oneshot::channel(), oneshot::channel());
    let address = listener.local_addr().unwrap();
    let client = thread::spawn(move || {
        let mut client = Client::connect(address, &Dial::default());
        for signal in [warm, done] {
            sink.expect(COUNT, || work(&mut client));
            signal.send(()).unwrap();
        }
        client
    });
    data.block_on(async {
        let (stream, peer) = listener.accept().unwrap();
        stream.set_nonblocking(true).and_then(|()| stream.set_nodelay(true)).unwrap();
        tokio::spawn(super::serve(app, Box::new(tokio::net::TcpStream::from_std(stream).unwrap()), peer));
        is_warm.await.unwrap();
    });
    let counted = allocation_counter::measure(|| data.block_on(is_done).unwrap());
    client.join().unwrap();
    counted.count_total
}

/// A buffer may still grow to a peak that the first run did not reach, and a consumer takes a few to start and to end.
#[track_caller]
fn assert_none_for_each_message(allocations: u64) {
    assert!(allocations <= 16, "{allocations} allocations for {COUNT} messages");
}

fn publishing(keys: Keys) -> u64 {
    let mut messages = Messages::new(keys.source(), 256);
    allocations(move |client| client.publish(&mut messages, Pace::batched(COUNT)))
}

#[test]
fn relaying_a_publish_allocates_nothing() {
    assert_none_for_each_message(publishing(Keys::Recurring(200)));
}

#[test]
fn nor_does_deciding_on_a_key_that_never_came_before() {
    assert_none_for_each_message(publishing(Keys::Unique(200)));
}

#[test]
fn nor_does_a_delivery_and_its_ack() {
    assert_none_for_each_message(allocations(|client| client.consume(COUNT)));
}
