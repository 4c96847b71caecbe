//! HTTP/2 frame by frame, for callers that no library would play.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};

use super::PATIENCE;
use super::process::basic;

// Frame types and flags.
pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const SETTINGS: u8 = 4;
pub const WINDOW_UPDATE: u8 = 8;
pub const END_STREAM: u8 = 1;
pub const ACK: u8 = 1;
pub const END_HEADERS: u8 = 4;

pub fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// The ids of a connection's first streams.
pub fn streams(count: usize) -> impl Iterator<Item = u32> {
    (1..).step_by(2).take(count)
}

/// Names and values must be shorter than 127 bytes.
pub fn field(name: &str, value: &str) -> Vec<u8> {
    [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
}

/// The payload of a HEADERS frame.
pub fn post(path: &str, login: Option<&str>) -> Vec<u8> {
    let fields = [(":method", "POST"), (":scheme", "http"), (":authority", "keyway"), (":path", path)];
    let login = login.map(|login| field("authorization", &basic(login)));
    [fields.map(|(name, value)| field(name, value)).concat(), login.unwrap_or_default()].concat()
}

/// Gives the type, the stream and the payload.
pub fn read_frame(stream: &mut TcpStream) -> io::Result<(u8, u32, Vec<u8>)> {
    let mut head = [0; 9];
    stream.read_exact(&mut head)?;
    let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
    stream.read_exact(&mut payload)?;
    Ok((head[3], u32::from_be_bytes([head[5], head[6], head[7], head[8]]), payload))
}

/// Ends once keyway has opened its window. `window` is how much of each reply keyway may send.
pub fn open(address: SocketAddr, window: u32) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let settings = frame(SETTINGS, 0, 0, &[&[0, 4][..], &window.to_be_bytes()].concat());
    stream.write_all(&[b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &settings[..]].concat())?;
    while read_frame(&mut stream)?.0 != WINDOW_UPDATE {}
    stream.write_all(&frame(SETTINGS, ACK, 0, &[]))?;
    Ok(stream)
}

/// The bodies of the next replies, each of which must come in one frame.
pub fn replies(stream: &mut TcpStream, count: usize) -> Vec<String> {
    let frames = std::iter::repeat_with(|| read_frame(stream).expect("a reply"));
    let bodies = frames.filter(|(kind, _, payload)| *kind == DATA && !payload.is_empty());
    bodies.take(count).map(|(.., payload)| String::from_utf8(payload).unwrap()).collect()
}
