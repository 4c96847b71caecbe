//! Numbered messages to both brokers, while connections are cut and stalled and the rules are reloaded.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{scope, sleep};
use std::time::Duration;

use serde_json::json;

use crate::ACME;
use crate::support::amqp::{Amqp, Channel, Class, Event, Options, channel, confirm, message};
use crate::support::broker::{brokers, upstreams};
use crate::support::process::Keyway;
use crate::support::tunnel::{Tunnel, Weather};
use crate::support::{eventually, soak_factor};

const WINDOW: u64 = 50;
const PACE: Duration = Duration::from_millis(20);

/// `None` if keyway closed the connection first.
fn connect(keyway: &Keyway) -> Option<Amqp> {
    let mut client = Amqp::connect(keyway.amqp, ACME, Options::default()).ok()?;
    for method in [
        Class::Channel(Channel::Open(channel::Open {})),
        Class::Confirm(confirm::AMQPMethod::Select(confirm::Select { nowait: false })),
    ] {
        client.send(1, method);
        if !matches!(client.event(), Event::Method(_)) {
            return None;
        }
    }
    Some(client)
}

/// Gives the bodies that were acked. Each is the name of a stream that has an order, and a number in it.
fn publish_over_amqp(keyway: &Keyway, is_over: &AtomicBool) -> Vec<String> {
    let mut acked = Vec::new();
    for connection in (0..).take_while(|_| !is_over.load(SeqCst)) {
        sleep(PACE);
        let Some(mut client) = connect(keyway) else { continue };
        let body = |tag| format!("amqp{connection} {tag}");
        for window in (0..).take_while(|_| !is_over.load(SeqCst)) {
            let tags = window * WINDOW + 1..=(window + 1) * WINDOW;
            client.publish(tags.clone().map(|tag| message("events", "k", body(tag))));
            let confirms = client.confirms(tags);
            acked.extend(confirms.acked().into_iter().map(body));
            match confirms.interruption {
                None => sleep(PACE),
                Some(Event::ConnectionClosed(reason)) if reason.starts_with("320") => break,
                Some(other) => panic!("unexpected {other:?}"),
            }
        }
    }
    acked
}

fn publish_over_http(keyway: &Keyway, is_over: &AtomicBool) -> Vec<String> {
    let mut acked = Vec::new();
    for batch in (0..).take_while(|_| !is_over.load(SeqCst)) {
        let bodies: Vec<_> = (0..WINDOW).map(|line| format!("http {}", batch * WINDOW + line)).collect();
        let line = |body| format!("{}\n", json!({"exchange": "events", "routing_key": "k", "payload": body}));
        let results = keyway.batch(ACME, &bodies.iter().map(line).collect::<String>());
        assert_eq!(results.len(), bodies.len(), "{results:?}");
        acked.extend(
            bodies.into_iter().zip(results).filter(|pair| pair.1["status"] == 200).map(|pair| pair.0),
        );
        sleep(PACE);
    }
    acked
}

#[test]
fn every_acked_message_is_in_both_queues_in_order() {
    let queues = brokers().map(|broker| broker.with_queue("chaos", "#"));
    let tunnels = brokers().map(|broker| Tunnel::to(broker.0));
    let rules = |version: u64| {
        upstreams(tunnels[0].address, tunnels[1].address)
            + &format!(
                r#"tenants.acme = {{ secret = "s3", home = "a", unrestricted = true }}
                [exchanges.events]
                type = "topic"
                bindings = [
                  {{ key = "k", to = {{ exchange = "chaos" }} }},
                  {{ key = "k", to = {{ upstream = "b", exchange = "chaos" }} }},
                  {{ key = "v{version}", to = {{ exchange = "chaos" }} }},
                ]"#
            )
    };
    let (keyway, is_over) = (Keyway::start(&rules(0)), AtomicBool::new(false));
    let acked = scope(|scope| {
        let publishers = [publish_over_amqp, publish_over_http].map(|publish| {
            let (keyway, is_over) = (&keyway, &is_over);
            scope.spawn(move || publish(keyway, is_over))
        });
        let (mut random, mut reloads) = (fastrand::Rng::with_seed(1), Vec::new());
        for version in 1..=12 * soak_factor() {
            sleep(Duration::from_millis(random.u64(100..400)));
            let tunnel = &tunnels[random.usize(..2)];
            // A stall before a cut leaves messages in flight for it.
            tunnel.set([Weather::Mute, Weather::Frozen][random.usize(..2)]);
            sleep(Duration::from_millis(60));
            if random.u8(..4) > 0 {
                tunnel.set(Weather::Down);
            }
            reloads.push(keyway.reload(&rules(version)).status);
            tunnel.set(Weather::Clear);
        }
        is_over.store(true, SeqCst);
        assert!(reloads.iter().all(|status| *status == 200));
        publishers.map(|publisher| publisher.join().unwrap())
    });
    eventually("nothing is buffered", || keyway.metric("keyway_buffered_bytes", "") == 0);
    assert!(acked.iter().all(|bodies| !bodies.is_empty()));

    for (upstream, mut direct) in ["a", "b"].into_iter().zip(queues) {
        let (arrived, mut seen) = (direct.drain_bodies("chaos"), HashSet::new());
        let mut firsts: Vec<(&str, u64)> = (arrived.iter().filter(|body| seen.insert(*body)))
            .map(|body| body.split_once(' ').map(|(stream, n)| (stream, n.parse().unwrap())).unwrap())
            .collect();
        assert_eq!(acked.iter().flatten().find(|body| !seen.contains(body)), None, "lost on {upstream}");
        firsts.sort_by_key(|first| first.0);
        assert_eq!(firsts.windows(2).find(|pair| pair[0] > pair[1]), None, "out of order on {upstream}");
        let duplicates = (arrived.len() - seen.len()) as u64;
        let resends = keyway.metric("keyway_resends_total", &format!("upstream={upstream}"));
        let [amqp, http] = acked.each_ref().map(Vec::len);
        println!("{upstream}: {amqp} acks and {http} 200s; {duplicates} duplicates from {resends} resends");
        assert!(duplicates <= resends);
    }
}
