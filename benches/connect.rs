//! A client that connects for every message: straight to a real broker, and through keyway.
//!
//! Run it as `scripts/with-brokers cargo bench --bench connect`.

#[path = "../tests/support/mod.rs"]
pub mod support;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use support::amqp::{Amqp, Channel, Class, Options, channel, message};
use support::broker::LOGIN;
use support::pki::Authority;
use support::process::Keyway;

const ROUNDS: usize = 5;
const CYCLES: usize = 400;

fn main() {
    let authority = Authority::named("bench");
    let (node, secure, _files) = authority.start_broker();
    let mut queue = node.broker.with_queue("bench", "#");
    let pair = authority.issue();
    println!("| Connect, publish, close | Direct, µs | keyway, µs | Times the rate |\n|---|--:|--:|--:|");
    for (name, address, tls) in [
        ("Plain", node.broker.0, None),
        ("Broker behind TLS", secure, Some(Arc::new(authority.client_config()))),
    ] {
        let upstream = match tls {
            None => format!("{{ urls = ['amqp://{address}'] }}"),
            Some(_) => format!(
                "{{ urls = ['amqps://localhost:{}'], tls = {{ ca = 'ca', cert = 'cert', key = 'key' }} }}",
                address.port()
            ),
        };
        let rules = format!("upstreams.a = {upstream}\ntenants.'*'.unrestricted = true");
        let keyway = Keyway::start_with_files(&[
            ("rules.toml", &rules),
            ("ca", &authority.pem()),
            ("cert", &pair.cert),
            ("key", &pair.key),
        ]);
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            for (times, (address, tls)) in times.iter_mut().zip([(address, tls.clone()), (keyway.amqp, None)])
            {
                times.push(micros_per_cycle(address, &Options { tls, ..Options::default() }));
                assert_eq!(queue.drain("bench").len(), CYCLES);
            }
        }
        let [direct, ours] =
            times.map(|mut times| *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1);
        println!("| {name} | {direct:.0} | {ours:.0} | {:.1} |", direct / ours);
    }
}

/// As php-amqplib does it: the channel is closed before the connection.
fn micros_per_cycle(address: SocketAddr, options: &Options) -> f64 {
    let start = Instant::now();
    for _ in 0..CYCLES {
        let mut client = Amqp::connect(address, LOGIN, options.clone()).unwrap().with_channel(1);
        client.publish([message("bench", "k", "x".repeat(256))]);
        client
            .call(Class::Channel(Channel::Close(channel::Close { reply_code: 200, ..Default::default() })))
            .unwrap();
        client.close();
    }
    start.elapsed().as_secs_f64() * 1e6 / CYCLES as f64
}
