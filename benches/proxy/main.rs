//! keyway's CPU time for each message, beside HAProxy's blind copy. `docs/performance.md` has the method.
//!
//! `cargo bench --bench proxy` runs every case, and `cargo bench --bench proxy -- WORD` those with that word.

mod amqp;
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
    messages: 5_000_000,
    body_bytes: 256,
    keys: Keys::Recurring(1000),
    in_flight: 1000,
    batch: 1000,
    upstream: "home",
};

const CASES: [Case; 5] = [
    USUAL,
    Case { name: "256 B, batched, no key repeated", messages: 3_000_000, keys: Keys::Unique, ..USUAL },
    Case { name: "256 B, one write for each message", messages: 300_000, batch: 1, ..USUAL },
    Case { name: "16 KiB", messages: 150_000, body_bytes: 16 << 10, in_flight: 100, ..USUAL },
    Case { name: "256 B, over a link to a second upstream", messages: 2_000_000, upstream: "far", ..USUAL },
];

fn main() {
    let word = std::env::args().skip(1).find(|argument| !argument.starts_with("--")).unwrap_or_default();
    process::leave_the_proxies_a_core();
    let sink = Sink::start();
    println!("| Case | HAProxy, ns | keyway, ns | Ratio |\n|---|--:|--:|--:|");
    for case in CASES.iter().filter(|case| case.name.contains(&word)) {
        let proxies =
            [Proxy::haproxy(sink.address), Proxy::keyway(&workload::rules(sink.address, case.upstream))];
        // The two take turns, so that a slow spell of the machine hits both. The first round warms up.
        let rounds: Vec<_> =
            (0..=ROUNDS).map(|_| proxies.each_ref().map(|proxy| measure(case, proxy, &sink))).collect();
        let [peer, ours] = [0, 1].map(|proxy| median(rounds[1..].iter().map(|round| round[proxy])));
        println!("| {} | {peer:.0} | {ours:.0} | {:.2} |", case.name, ours / peer);
    }
}

/// The proxy's CPU time for each message, in nanoseconds.
fn measure(case: &Case, proxy: &Proxy, sink: &Sink) -> f64 {
    let mut publisher = load::Publisher::connect(proxy.address);
    let (received, cpu) = (sink.received.load(SeqCst), proxy.cpu_nanos());
    let acked = publisher.run(case);
    let cpu = proxy.cpu_nanos() - cpu;
    assert_eq!(
        (acked, sink.received.load(SeqCst) - received),
        (case.messages, case.messages),
        "acked and received"
    );
    publisher.close();
    cpu as f64 / case.messages as f64
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
