//! keyway's CPU time for each message, beside HAProxy's blind copy. `docs/performance.md` has the method.
//!
//! `cargo bench --bench proxy` runs every case, and `cargo bench --bench proxy -- WORD` those with that word.

mod amqp;
mod http;
mod load;
mod process;
mod sink;
mod workload;

use std::sync::atomic::Ordering::SeqCst;

use process::Proxy;
use sink::Sink;
use workload::Keys;

const ROUNDS: usize = 7;

pub struct Case {
    name: &'static str,
    messages: u64,
    body_bytes: usize,
    keys: Keys,
    in_flight: u64,
    /// How many messages one write may hold.
    batch: u64,
    /// Where the bindings lead: `home`, or `far` for a link.
    upstream: &'static str,
}

const USUAL: Case = Case {
    name: "256 B, batched, 1,000 recurring keys",
    messages: 3_000_000,
    body_bytes: 256,
    keys: Keys::Recurring(1000),
    in_flight: 1000,
    batch: 1000,
    upstream: "home",
};

const CASES: [Case; 5] = [
    USUAL,
    Case { name: "256 B, batched, no key repeated", messages: 1_500_000, keys: Keys::Unique, ..USUAL },
    Case { name: "256 B, one write for each message", messages: 100_000, batch: 1, ..USUAL },
    Case { name: "16 KiB", messages: 75_000, body_bytes: 16 << 10, in_flight: 100, ..USUAL },
    Case { name: "256 B, over a link to a second upstream", messages: 1_000_000, upstream: "far", ..USUAL },
];

/// The name, the number of messages, and how many a request holds.
const HTTP_CASES: [(&str, u64, u64); 2] =
    [("HTTP, one message a request", 64_000, 1), ("HTTP, batches of 100", 512_000, 100)];

fn main() {
    let word = std::env::args().skip(1).find(|argument| !argument.starts_with("--")).unwrap_or_default();
    process::leave_the_proxies_a_core();
    let sink = Sink::start();
    println!("| Case | Peer | Peer, ns | keyway, ns | Ratio |\n|---|---|--:|--:|--:|");
    for case in CASES.iter().filter(|case| case.name.contains(&word)) {
        let (peer, keyway) =
            (Proxy::haproxy(sink.address), Proxy::keyway(&workload::rules(sink.address, case.upstream)));
        let measure = |proxy: &Proxy| {
            let mut publisher = load::Publisher::connect(proxy.amqp);
            let nanos = measure(proxy, case.messages, Some(&sink), || publisher.run(case));
            publisher.close();
            nanos
        };
        compare(case.name, "HAProxy", || [measure(&peer), measure(&keyway)]);
    }
    for (name, messages, batch) in HTTP_CASES.into_iter().filter(|case| case.0.contains(&word)) {
        let (peer, keyway) = (Proxy::nginx(), Proxy::keyway(&workload::rules(sink.address, "home")));
        let measure = |proxy: &Proxy, messages, batch, sink| {
            measure(proxy, messages, sink, || http::run(proxy.http, messages, batch))
        };
        compare(name, "nginx", || {
            [measure(&peer, HTTP_CASES[0].1, 1, None), measure(&keyway, messages, batch, Some(&sink))]
        });
    }
}

/// The two take turns, so that a slow spell of the machine hits both. The first round warms up.
fn compare(name: &str, peer_name: &str, round: impl Fn() -> [f64; 2]) {
    let rounds: Vec<_> = (0..=ROUNDS).map(|_| round()).collect();
    let [peer, ours] = [0, 1].map(|side| median(rounds[1..].iter().map(|round| round[side])));
    println!("| {name} | {peer_name} | {peer:.0} | {ours:.0} | {:.2} |", ours / peer);
}

/// The proxy's CPU time for each message, in nanoseconds. `send` gives the number that succeeded.
fn measure(proxy: &Proxy, messages: u64, sink: Option<&Sink>, send: impl FnOnce() -> u64) -> f64 {
    let received = || sink.map(|sink| sink.received.load(SeqCst));
    let (before, cpu) = (received(), proxy.cpu_nanos());
    assert_eq!(send(), messages, "acked");
    let cpu = proxy.cpu_nanos() - cpu;
    assert_eq!(received(), before.map(|before| before + messages), "received");
    cpu as f64 / messages as f64
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
