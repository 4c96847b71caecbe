//! Many requests on one HTTP/2 connection, and the memory that the HTTP library holds for them.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use crate::support::http2::{
    self, DATA, END_HEADERS, END_STREAM, HEADERS, WINDOW_UPDATE, frame, replies, streams,
};
use crate::support::memory::MIB;
use crate::support::process::Keyway;
use crate::support::scripted::Scripted;
use crate::support::{PATIENCE, eventually};
use crate::{FAR, NEAR, rules_before};

const PATH: &str = "/v1/publish/events/k";
const OPEN_WINDOW: u32 = 65_535;
const SMALL_BUDGET: &str = "max_buffered_bytes = 1048576, publish_timeout = '60s'";

fn heads(count: usize, login: Option<&str>, flags: u8) -> Vec<u8> {
    streams(count).flat_map(|id| frame(HEADERS, END_HEADERS | flags, id, &http2::post(PATH, login))).collect()
}

/// No body has a length, and each comes only after all the heads.
fn publishes(count: usize, login: &str) -> Vec<u8> {
    let bodies = streams(count).flat_map(|id| frame(DATA, END_STREAM, id, &[b'x'; 100]));
    heads(count, Some(login), 0).into_iter().chain(bodies).collect()
}

/// As much of `bytes` as keyway and the kernel take.
fn send(keyway: &Keyway, window: u32, bytes: &[u8]) -> TcpStream {
    let mut stream = http2::open(keyway.http, window).unwrap();
    stream.set_write_timeout(Some(Duration::from_millis(20))).unwrap();
    let _perhaps_stalled = stream.write(bytes);
    stream
}

/// With requests whose bodies never come.
fn take_most_room(keyway: &Keyway, login: &str) -> [TcpStream; 2] {
    let unfinished = [(); 2].map(|()| send(keyway, OPEN_WINDOW, &heads(200, Some(login), 0)));
    eventually("they are held", || keyway.metric("keyway_buffered_bytes", "") as usize > 5 * MIB / 2);
    unfinished
}

fn count_routed(replies: &[String]) -> usize {
    replies.iter().filter(|reply| reply.contains(r#""routed":true"#)).count()
}

#[test]
fn a_thousand_requests_at_once_are_all_published() {
    let (broker, held) = Scripted::holding();
    let keyway = Keyway::start(&rules_before(&broker, ""));
    let mut connections = [(); 5].map(|()| send(&keyway, OPEN_WINDOW, &publishes(200, FAR)));
    eventually("all are in", || keyway.metric("keyway_publishes_total", "") == 1000);
    (0..1000).for_each(|_| held.next().ack());
    for connection in &mut connections {
        assert_eq!(count_routed(&replies(connection, 200)), 200);
    }
    drop(connections);
    eventually("nothing is held", || keyway.metric("keyway_buffered_bytes", "") == 0);
}

#[test]
fn past_its_share_a_request_gets_503_and_those_before_it_still_get_their_bodies() {
    let broker = Scripted::start(131_072, |received| received.ack());
    let keyway = Keyway::start(&rules_before(&broker, SMALL_BUDGET));
    let _unfinished = take_most_room(&keyway, FAR);

    let replies = replies(&mut send(&keyway, OPEN_WINDOW, &publishes(200, FAR)), 200);
    let refused = replies.iter().filter(|reply| reply.contains("open requests exceed")).count();
    let routed = count_routed(&replies);
    assert!(refused > 0 && routed > 0 && refused + routed == 200, "{replies:?}");
}

#[test]
fn callers_with_no_login_take_little_memory_and_keep_nobody_out() {
    const CONNECTIONS: usize = 200;
    let fields = (0..1500).flat_map(|index| http2::field(&format!("x{index}"), "a"));
    let floods = [
        ("unread replies", heads(256, None, END_STREAM)),
        ("tiny frames", [heads(1, None, 0), frame(DATA, 0, 1, b"x").repeat(10_000)].concat()),
        (
            "half a head",
            frame(HEADERS, 0, 1, &Vec::from_iter(http2::post(PATH, None).into_iter().chain(fields))),
        ),
    ];
    let broker = Scripted::start(131_072, |received| received.ack());
    for (name, flood) in floods {
        let keyway = Keyway::on_one_thread(&rules_before(&broker, SMALL_BUDGET));
        let publish = || count_routed(&replies(&mut send(&keyway, OPEN_WINDOW, &publishes(50, NEAR)), 50));
        assert_eq!(publish(), 50);
        let baseline = keyway.peak_resident_bytes();
        let _hogs = Vec::from_iter((0..CONNECTIONS).map(|_| send(&keyway, 0, &flood)));
        assert_eq!(publish(), 50, "{name}");
        let grown = keyway.peak_resident_bytes() - baseline;
        assert!(grown < 6 * MIB + CONNECTIONS * (64 << 10), "{name}: {} MiB", grown / MIB);
    }
}

#[test]
fn a_request_that_waits_is_refused_when_its_small_frames_keep_too_many_buffers() {
    let broker = Scripted::start(131_072, |received| received.ack());
    let keyway = Keyway::on_one_thread(&rules_before(&broker, SMALL_BUDGET));
    let mut unfinished = TcpStream::connect(keyway.http).unwrap();
    let head = "HTTP/1.1\r\nHost: k\r\nAuthorization: Bearer f\r\nContent-Length: 1000000";
    write!(unfinished, "POST {PATH} {head}\r\n\r\n{}", "x".repeat(999_999)).unwrap();
    eventually("the share is full", || keyway.metric("keyway_buffered_bytes", "") >= 900_000);
    let baseline = keyway.peak_resident_bytes();

    // A frame of an unknown type fills the rest of each buffer.
    let trickle = [frame(DATA, 0, 1, b"x"), frame(99, 0, 0, &[0; 16_000])].concat().repeat(3000);
    let mut hog = send(
        &keyway,
        OPEN_WINDOW,
        &[heads(1, Some(FAR), 0), frame(DATA, 0, 1, &[b'x'; 16_000]).repeat(2)].concat(),
    );
    hog.set_write_timeout(Some(PATIENCE)).unwrap();
    hog.write_all(&trickle).unwrap();
    assert!(replies(&mut hog, 1)[0].contains("open requests exceed"));
    let grown = keyway.peak_resident_bytes() - baseline;
    assert!(grown < 10 * MIB, "{} MiB", grown / MIB);
}

/// Sends `count` bodies side by side in frames of `step` bytes, as fast as their windows allow, and gives the replies.
fn upload(keyway: &Keyway, count: usize, size: usize, step: usize) -> Vec<String> {
    let mut stream = send(keyway, OPEN_WINDOW, &heads(count, Some(FAR), 0));
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    let (mut bodies, mut replies) = (vec![(size, OPEN_WINDOW as usize); count], Vec::new());
    while replies.len() < count {
        let mut frames = Vec::new();
        for _ in 0..OPEN_WINDOW as usize / step {
            for (id, (left, window)) in
                streams(count).zip(&mut bodies).filter(|(_, it)| it.0.min(it.1) >= step)
            {
                (*left, *window) = (*left - step, *window - step);
                frames.extend(frame(DATA, if *left == 0 { END_STREAM } else { 0 }, id, &vec![b'x'; step]));
            }
        }
        stream.write_all(&frames).unwrap();
        match http2::read_frame(&mut stream).unwrap() {
            (WINDOW_UPDATE, id @ 1.., more) => {
                bodies[id as usize / 2].1 += u32::from_be_bytes(more.try_into().unwrap()) as usize
            }
            (DATA, _, reply) if !reply.is_empty() => replies.push(String::from_utf8(reply).unwrap()),
            _ => {}
        }
    }
    replies
}

#[test]
fn uploads_in_modest_frames_all_finish_although_most_must_wait() {
    let broker = Scripted::start(131_072, |received| received.ack());
    let keyway = Keyway::start(&rules_before(&broker, "max_buffered_bytes = 4194304"));
    assert_eq!(count_routed(&upload(&keyway, 30, 256 << 10, 2048)), 30);
}

#[test]
fn past_its_share_a_request_first_waits_for_others_to_end() {
    let broker = Scripted::start(131_072, |received| received.ack());
    let keyway = Keyway::start(&rules_before(&broker, SMALL_BUDGET));
    let unfinished = take_most_room(&keyway, NEAR);
    let head = |id| frame(HEADERS, END_HEADERS, id, &http2::post(PATH, Some(FAR)));
    let requests = streams(250).flat_map(|id| [head(id), frame(DATA, END_STREAM, id, b"x")].concat());
    let mut caller = send(&keyway, OPEN_WINDOW, &Vec::from_iter(requests));
    assert_eq!(count_routed(&replies(&mut caller, 250)), 250);
    drop(unfinished);
}
