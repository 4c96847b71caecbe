//! Bad neighbours that speak HTTP.

use std::io;
use std::net::TcpStream;
use std::sync::LazyLock;
use std::time::Duration;

use serde_json::json;

use super::Storm;
use super::rules::{BULK, HOARDER, ODD};
use super::socket::Socket;
use crate::support::http2::{self, DATA, END_HEADERS, END_STREAM, HEADERS, frame};
use crate::support::memory::MIB;
use crate::support::process::basic;

/// 256 batches of bad lines, whose results are fifty times as long. It never opens its window for them.
pub fn unread_results(storm: &Storm, _: usize) -> io::Result<()> {
    let (head, lines) = (http2::post("/v1/batch", Some(HOARDER)), b"x\n".repeat(2048));
    let mut socket =
        Socket::new(storm, http2::open(storm.keyway.http, 65_535).expect("keyway speaks HTTP/2"));
    for stream in http2::streams(256) {
        socket.send(&frame(HEADERS, END_HEADERS, stream, &head))?;
        socket.send(&frame(DATA, END_STREAM, stream, &lines))?;
    }
    socket.stay()
}

/// With no login: 256 requests whose replies it has no window for.
pub fn unread_refusals(storm: &Storm, _: usize) -> io::Result<()> {
    let head = http2::post("/v1/batch", None);
    let mut socket = Socket::new(storm, http2::open(storm.keyway.http, 0).expect("keyway speaks HTTP/2"));
    http2::streams(256)
        .try_for_each(|stream| socket.send(&frame(HEADERS, END_HEADERS | END_STREAM, stream, &head)))?;
    socket.stay()
}

fn post<'a>(storm: &'a Storm, login: &str, path: &str, framing: &str) -> io::Result<Socket<'a>> {
    let mut socket = Socket::new(storm, TcpStream::connect(storm.keyway.http).unwrap());
    let authorization = basic(login);
    let head = format!(
        "POST {path} HTTP/1.1\r\nHost: keyway\r\nAuthorization: {authorization}\r\n{framing}\r\n\r\n"
    );
    socket.send(head.as_bytes())?;
    Ok(socket)
}

fn open_batch<'a>(storm: &'a Storm, login: &str) -> io::Result<Socket<'a>> {
    post(storm, login, "/v1/batch", "Transfer-Encoding: chunked")
}

fn chunk(text: &str) -> Vec<u8> {
    format!("{:x}\r\n{text}\r\n", text.len()).into()
}

/// A line of nearly the greatest length, which then grows by a byte a second.
pub fn unfinished_line(storm: &Storm, _: usize) -> io::Result<()> {
    static START: LazyLock<Vec<u8>> =
        LazyLock::new(|| chunk(&format!(r#"{{"payload":"{}"#, "x".repeat(32 * MIB))));
    let mut socket = open_batch(storm, HOARDER)?;
    socket.send(&START)?;
    socket.repeat(&chunk("x"), Duration::from_secs(1))
}

/// A burst of all these clients is more than their share. The pauses leave the broker some CPU.
pub fn bulk_batch(storm: &Storm, _: usize) -> io::Result<()> {
    let line = json!({"exchange": "to-sink", "routing_key": "k", "payload": "x".repeat(100 << 10)});
    let burst = chunk(&format!("{line}\n")).repeat(300 / storm.size);
    open_batch(storm, BULK)?.repeat(&burst, Duration::from_secs(5))
}

pub fn idle(storm: &Storm, _: usize) -> io::Result<()> {
    post(storm, ODD, "/v1/publish/mirrored/k", "Content-Length: 0")?.stay()
}
