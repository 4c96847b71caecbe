//! Connections leave nothing behind, however they end.

use std::net::TcpStream;
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;

use crate::support::amqp::{Amqp, encode, message};
use crate::support::broker::brokers;
use crate::support::process::Keyway;
use crate::support::{eventually, soak_factor};
use crate::{ACME, start};

/// Goes as far as `step`, and resets the connection there. Past the last step, it closes cleanly.
fn visit(keyway: &Keyway, step: u8) {
    let mut client = match step {
        0 | 1 => Amqp::over(TcpStream::connect(keyway.amqp).unwrap()),
        _ => keyway.client(ACME),
    };
    let frames = encode(&message("events", "k", "x".repeat(20_000)).frames(1, 4096));
    match step {
        0 | 2 => {}
        1 => client.write(b"AMQP\0\0\x09\x01"),
        3 => client.write(&frames[..frames.len() / 2]),
        4 => client.write(&frames),
        5 => {
            client.write(&frames);
            client.send_close();
        }
        _ => {
            client.write(&frames);
            return assert_eq!(client.close(), []);
        }
    }
    set_socket_linger(&client.stream, Some(Duration::ZERO)).unwrap();
}

#[test]
fn descriptors_buffers_and_memory_return_to_their_baseline() {
    let _queues = brokers().map(|broker| broker.with_queue("leaks", "nothing"));
    let keyway = start(
        r##"tenants.acme = { secret = "s3", home = "a", unrestricted = true }
        [exchanges.events]
        type = "topic"
        bindings = [
          { key = "#", to = { exchange = "leaks" } },
          { key = "#", to = { upstream = "b", exchange = "leaks" } },
        ]"##,
    );
    let mut random = fastrand::Rng::with_seed(1);
    let mut memory_after = |visits| {
        (0..visits).for_each(|_| visit(&keyway, random.u8(..18)));
        eventually("all have gone", || keyway.metric("keyway_connections", "") == 0);
        eventually("nothing is buffered", || keyway.metric("keyway_buffered_bytes", "") == 0);
        keyway.metric("process_resident_memory_bytes", "")
    };
    let (memory, descriptors) = (memory_after(200), keyway.metric("process_open_fds", ""));
    let memory_at_end = memory_after(1000 * soak_factor());
    // Warm connections may be open for some seconds more.
    eventually("the descriptors are closed", || keyway.metric("process_open_fds", "") <= descriptors);
    println!(
        "{memory} bytes resident at the start and {memory_at_end} at the end; {descriptors} descriptors"
    );
    assert!(memory_at_end < memory + (12 << 20));
}
