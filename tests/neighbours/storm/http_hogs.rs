//! Bad neighbours that speak HTTP.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::LazyLock;
use std::time::Duration;

use serde_json::json;

use super::Storm;
use super::rules::{BULK, HOARDER, ODD};
use super::socket::Socket;
use crate::support::PATIENCE;
use crate::support::memory::MIB;
use crate::support::process::basic;

// HTTP/2's frame types and flags.
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Gives a connection whose window has room for all that a hog sends.
fn open_http2(storm: &Storm) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect(storm.keyway.http)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(&[b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &frame(SETTINGS, 0, 0, &[])[..]].concat())?;
    let mut head = [0; 9];
    while head[3] != WINDOW_UPDATE {
        stream.read_exact(&mut head)?;
        stream.read_exact(&mut vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize])?;
    }
    stream.write_all(&frame(SETTINGS, ACK, 0, &[]))?;
    Ok(stream)
}

/// 256 batches of bad lines, whose results are fifty times as long. It never opens its window for them.
pub fn unread_results(storm: &Storm, _: usize) -> io::Result<()> {
    let authorization = basic(HOARDER);
    let fields = [
        (":method", "POST"),
        (":scheme", "http"),
        (":authority", "keyway"),
        (":path", "/v1/batch"),
        ("authorization", &authorization),
    ];
    let literal = |(name, value): (&str, &str)| {
        [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
    };
    let (head, lines) = (fields.map(literal).concat(), b"x\n".repeat(2048));
    let mut socket = Socket::new(storm, open_http2(storm).expect("keyway speaks HTTP/2"));
    for stream in (1..).step_by(2).take(256) {
        socket.send(&frame(HEADERS, END_HEADERS, stream, &head))?;
        socket.send(&frame(DATA, END_STREAM, stream, &lines))?;
    }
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
