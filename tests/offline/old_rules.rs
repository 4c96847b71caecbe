//! A reload leaves nothing of the old rules behind, and holds nobody up.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;

use crate::support::amqp::{encode, message};
use crate::support::memory::MIB;
use crate::support::process::Keyway;
use crate::support::scripted::Scripted;
use crate::support::{PATIENCE, eventually};
use crate::{FAR, NEAR, rules_before};

/// A connection that has published once.
fn idle_http(keyway: &Keyway) -> TcpStream {
    let mut stream = TcpStream::connect(keyway.http).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let head = "POST /v1/publish/events/k HTTP/1.1\r\nHost: k\r\nAuthorization: Bearer f\r\nContent-Length: 0\r\n\r\n";
    stream.write_all(head.as_bytes()).unwrap();
    let mut status = [0; 12];
    stream.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
    stream
}

fn count_series(keyway: &Keyway, upstream: &str) -> usize {
    keyway.admin_get("/metrics").body.matches(&format!("upstream=\"{upstream}\"")).count()
}

fn declaring(rules: &str, queue: &str) -> String {
    format!("upstreams.scripted.declare.queues = [{queue}]\n{rules}")
}

#[test]
fn the_series_of_a_removed_upstream_end() {
    let broker = Scripted::start(131_072, |received| received.ack());
    let rules = rules_before(&broker, "");
    let keyway = Keyway::start(&rules);
    let mut client = keyway.client(FAR).confirming();
    client.publish_acked(message("events", "k", ""), 1);
    eventually("it has series", || count_series(&keyway, "scripted") > 10);

    assert_eq!(keyway.reload(&rules.replace("scripted", "renamed")).status, 200);
    client.publish_acked(message("events", "k", ""), 2);
    eventually("only the new name has series", || {
        count_series(&keyway, "scripted") == 0 && count_series(&keyway, "renamed") > 10
    });
}

#[test]
fn idle_clients_do_not_keep_the_series_of_a_removed_upstream() {
    let broker = Scripted::start(131_072, |received| received.ack());
    let rules = rules_before(&broker, "");
    let keyway = Keyway::start(&rules);
    let (mut amqp, _http) = (keyway.client(FAR).confirming(), idle_http(&keyway));
    amqp.publish_acked(message("events", "k", ""), 1);
    assert!(count_series(&keyway, "scripted") > 10);

    assert_eq!(keyway.reload(&rules.replace("scripted", "renamed")).status, 200);
    eventually("the series have ended", || count_series(&keyway, "scripted") == 0);
}

#[test]
fn idle_http_connections_do_not_keep_old_rules() {
    assert_keeps_no_old_rules("protocol=http", |keyway| [idle_http(keyway)]);
}

#[test]
fn nor_do_unfinished_requests() {
    let unfinished = |keyway: &Keyway, path: &str, start: &str| {
        let mut stream = TcpStream::connect(keyway.http).unwrap();
        let head =
            "HTTP/1.1\r\nHost: k\r\nAuthorization: Bearer f\r\nExpect: 100-continue\r\nContent-Length: 99";
        write!(stream, "POST {path} {head}\r\n\r\n{start}").unwrap();
        stream.read_exact(&mut [0; 12]).unwrap();
        stream
    };
    assert_keeps_no_old_rules("protocol=http", |keyway| {
        [("/v1/publish/events/k", ""), ("/v1/batch", ""), ("/v1/batch", "{}\n{")]
            .map(|(path, start)| unfinished(keyway, path, start))
    });
}

#[test]
fn nor_do_unfinished_amqp_messages() {
    let frames = encode(&message("events", "k", "body").frames(1, 131_072));
    assert_keeps_no_old_rules("protocol=amqp", |keyway| {
        let (mut client, before) = (keyway.client(FAR), keyway.metric("keyway_publishes_total", ""));
        client.write(&frames[..frames.len() - 2]);
        eventually("it is admitted", || keyway.metric("keyway_publishes_total", "") > before);
        [client]
    });
}

/// `connect` is called before each of many reloads, and its connections must last through them all.
fn assert_keeps_no_old_rules<T, const N: usize>(protocol: &str, connect: impl Fn(&Keyway) -> [T; N]) {
    const SIZE: usize = 2 * MIB;
    const RELOADS: usize = 30;
    let broker = Scripted::start(131_072, |received| received.ack());
    // Long arguments make rules that are large, and yet quick to load.
    let queue = |name| format!("{{ name = '{name}', arguments.ballast = '{}' }}", "x".repeat(SIZE / 4));
    let queues = ["a", "b", "c", "d"].map(queue).join(", ");
    let rules = format!(
        "upstreams.ballast = {{ urls = ['stdout:'], user = 'u', password = 'p', declare.queues = [{queues}] }}\n{}",
        rules_before(&broker, "publish_timeout = '600s'")
    );
    let keyway = Keyway::start(&rules);
    let leave_one_behind = |_| {
        let stream = connect(&keyway);
        assert_eq!(keyway.reload(&rules).status, 200);
        stream
    };
    let _first: Vec<_> = (0..3).map(leave_one_behind).collect();
    let baseline = keyway.resident_bytes();
    let _idle: Vec<_> = (0..RELOADS).map(leave_one_behind).collect();
    eventually("the old rules are freed", || keyway.resident_bytes() < baseline + RELOADS * SIZE / 3);
    assert_eq!(keyway.metric("keyway_connections", protocol), (N * (3 + RELOADS)) as u64);
}

#[test]
fn a_login_does_not_wait_for_a_reloads_declare() {
    let broker = Scripted::start(131_072, |received| received.ack());
    let rules = rules_before(&broker, "");
    let keyway = Keyway::start(&declaring(&rules, "{ name = 'old' }"));
    eventually("keyway is ready", || keyway.admin_get("/readyz").status == 200);
    let count_declares = || broker.connections("keyway declare").len();
    let before = count_declares();

    thread::scope(|scope| {
        let hold = broker.hold_declares();
        let reload = scope.spawn(|| keyway.reload(&declaring(&rules, "{ name = 'old' }, { name = 'new' }")));
        eventually("the reload declares", || count_declares() > before);
        keyway.client(NEAR).confirming().publish_acked(message("events", "k", ""), 1);
        assert_eq!(keyway.publish(FAR, "events/k", "").status, 200);
        assert!(!reload.is_finished());
        drop(hold);
        assert_eq!(reload.join().unwrap().status, 200);
    });
    // A login that waited would have been let go only by the declare's timeout.
    assert_eq!(keyway.metric("keyway_declare_errors_total", ""), 0);
}
