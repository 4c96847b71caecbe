//! A hog's end of a connection. It writes for as long as keyway lets it, and stops when the run is over.

use std::io::{self, ErrorKind, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::net::{RecvFlags, recv};

use super::Storm;

const TICK: Duration = Duration::from_millis(500);
/// Small, so that hundreds of stalled hogs do not use up the kernel's memory for sockets.
const SEND_BUFFER: usize = 128 << 10;

pub struct Socket<'a> {
    storm: &'a Storm<'a>,
    stream: TcpStream,
    is_deaf: bool,
}

impl<'a> Socket<'a> {
    /// It throws away what keyway sends.
    pub fn new(storm: &'a Storm, stream: TcpStream) -> Self {
        stream.set_write_timeout(Some(TICK)).unwrap();
        set_socket_send_buffer_size(&stream, SEND_BUFFER).unwrap();
        Self { storm, stream, is_deaf: false }
    }

    /// It reads nothing.
    pub fn deaf(self) -> Self {
        Self { is_deaf: true, ..self }
    }

    pub fn send(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.stream.write(bytes) {
                Ok(count) => bytes = &bytes[count..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
            self.check()?;
        }
        Ok(())
    }

    pub fn pause(&mut self, time: Duration) -> io::Result<()> {
        let end = Instant::now() + time;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.storm.sleep(left.min(TICK));
            self.check()?;
        }
        Ok(())
    }

    /// Sends `bytes` again and again, with a pause after each time.
    pub fn repeat(&mut self, bytes: &[u8], pause: Duration) -> io::Result<()> {
        loop {
            self.send(bytes)?;
            self.pause(pause)?;
        }
    }

    pub fn stay(&mut self) -> io::Result<()> {
        self.repeat(&[], TICK)
    }

    /// An error once the connection or the run has ended.
    fn check(&mut self) -> io::Result<()> {
        if self.storm.is_over() {
            return Err(ErrorKind::TimedOut.into());
        }
        if self.is_deaf {
            return Ok(());
        }
        loop {
            match recv(&self.stream, &mut [0; 16 << 10], RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(_) => {}
                Err(Errno::AGAIN) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    }
}
