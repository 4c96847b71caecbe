//! The steps of a drain, in their order.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::support::amqp::{Event, message};
use crate::support::process::{Keyway, basic};
use crate::support::scripted::{Scripted, State};
use crate::support::{PROMPTLY, eventually};
use crate::{ACME, DEMO, FAR, NEAR, rules_before};

fn terminate(keyway: &Keyway) {
    eventually("keyway is ready", || keyway.admin_get("/readyz").status == 200);
    keyway.signal(Signal::TERM);
    eventually("keyway is unready", || keyway.admin_get("/readyz").status == 503);
}

#[test]
fn a_drain_turns_unready_serves_through_the_delay_settles_confirms_and_closes_upstreams_last() {
    let (broker, held) = Scripted::holding();
    let mut keyway = Keyway::start(&rules_before(&broker, "drain_delay = '3s', publish_timeout = '60s'"));
    let mut waiting = [NEAR, FAR].map(|login| keyway.client(login).confirming());
    waiting.iter_mut().for_each(|client| client.publish(vec![message("events", "k", ""); 250]));
    let (pending, start) = (held.take(500), Instant::now());
    terminate(&keyway);

    let goodbye = Event::ConnectionClosed("320 CONNECTION_FORCED - keyway is shutting down".into());
    assert_eq!(keyway.publish(FAR, "dry/k", "").status, 200);
    let (mut application, mut tag) = (keyway.client(FAR).confirming(), 0);
    eventually("the application is closed", || {
        // Longer than keyway needs to see a gap.
        std::thread::sleep(Duration::from_millis(100));
        tag += 1;
        application.publish([message("dry", "k", "")]);
        let confirms = application.confirms(tag..=tag);
        assert!(
            confirms.acked() == [tag] || confirms.interruption.as_ref() == Some(&goodbye),
            "{confirms:?}"
        );
        confirms.interruption.is_some()
    });
    assert!(start.elapsed() >= Duration::from_secs(3));
    assert_eq!(keyway.printed().len() as u64, tag, "the HTTP publish, and each one that was acked");
    drop(application);

    eventually("no new client is taken", || TcpStream::connect(keyway.amqp).is_err());
    assert_eq!([broker.links(), broker.connections("test")], [[State::Open]; 2]);
    pending.iter().for_each(|received| received.ack());
    for mut client in waiting {
        assert_eq!((client.confirms(1..=250).acked().len(), client.event()), (250, goodbye.clone()));
    }
    assert!(keyway.wait().success());
    assert_eq!([broker.links(), broker.connections("test")], [[State::Closed]; 2]);
    assert!(!keyway.logs().contains("drain_timeout has passed"));
}

#[test]
fn a_second_sigterm_ends_the_delay_or_the_wait_and_confirms_nothing() {
    for delay in ["1h", "0s"] {
        let (broker, held) = Scripted::holding();
        let limits = format!("drain_delay = '{delay}', drain_timeout = '1h', publish_timeout = '1h'");
        let mut keyway = Keyway::start(&rules_before(&broker, &limits));
        let mut client = keyway.client(FAR).confirming();
        client.publish([message("events", "k", "")]);
        held.next();
        terminate(&keyway);
        keyway.signal(Signal::TERM);
        assert!(keyway.wait().success() && keyway.logs().contains("stopping at once"));
        assert_eq!(client.event(), Event::EndOfStream);
    }
}

#[test]
fn peers_that_have_gone_quiet_do_not_hold_a_shutdown_up_and_a_batch_is_told_why_it_ends() {
    let mut keyway = Keyway::start(&format!("limits.drain_timeout = '1h'\n{DEMO}"));
    let request = |path: &str, rest: &str| {
        let mut stream = TcpStream::connect(keyway.http).unwrap();
        stream.set_read_timeout(Some(PROMPTLY)).unwrap();
        write!(stream, "POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: {}\r\n{rest}", basic(ACME))
            .unwrap();
        stream
    };
    let line = "{\"exchange\": \"events\", \"routing_key\": \"orders.acme\", \"payload\": \"\"}\n";
    let callers = [
        request("/v1/publish/events/orders.acme", "Content-Length: 9\r\n\r\nhalf"),
        request("/v1/batch", "Transfer-Encoding: chunked\r\n\r\n"),
        request("/v1/batch", &format!("Transfer-Encoding: chunked\r\n\r\n{:x}\r\n{line}\r\n", line.len())),
    ];
    let _silent = TcpStream::connect(keyway.amqp).unwrap();
    eventually("the line is delivered", || keyway.printed().len() == 1);
    terminate(&keyway);
    for caller in callers {
        let mut lines = BufReader::new(caller).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.contains("503") && line.contains("keyway is shutting down")));
    }
    assert!(keyway.wait().success());
}
