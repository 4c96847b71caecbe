//! One direction of a TCP connection.

use std::collections::VecDeque;

use super::clock::{Millis, NEVER};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum End {
    /// It waits behind the data.
    Close,
    /// It drops the data that has found no room. What has arrived can still be read, as on Linux.
    Reset,
}

/// When a stream of bytes got how far.
#[derive(Default)]
pub struct Progress(Vec<(usize, Millis)>);

impl Progress {
    pub fn total(&self) -> usize {
        self.0.last().map_or(0, |last| last.0)
    }

    /// When the first `count` bytes were through, or [`NEVER`].
    pub fn time_of(&self, count: usize) -> Millis {
        self.0.get(self.0.partition_point(|step| step.0 < count)).map_or(NEVER, |step| step.1)
    }

    /// How many bytes were through at the end of that millisecond.
    pub fn total_at(&self, time: Millis) -> usize {
        self.0[..self.0.partition_point(|step| step.1 <= time)].last().map_or(0, |step| step.0)
    }

    fn add(&mut self, count: usize, now: Millis) {
        if count > 0 {
            self.0.push((self.total() + count, now));
        }
    }
}

#[derive(Default)]
pub struct Pipe {
    latency: Millis,
    /// How much the reader's side holds unread.
    pub window: usize,
    /// With the time at which each can arrive.
    segments: VecDeque<(Millis, Vec<u8>)>,
    ending: Option<(Millis, End)>,
    unread: Vec<u8>,
    /// Once it has arrived.
    pub end: Option<(Millis, End)>,
    pub written: Progress,
    pub arrived: Progress,
    pub read: Progress,
}

impl Pipe {
    pub fn new(latency: Millis, window: usize) -> Self {
        Self { latency, window, ..Self::default() }
    }

    /// `delay` comes on top of the latency.
    pub fn write(&mut self, bytes: &[u8], delay: Millis, now: Millis) {
        if self.is_writable() && !bytes.is_empty() {
            self.segments.push_back((now + self.latency + delay, bytes.into()));
            self.written.add(bytes.len(), now);
        }
    }

    pub fn is_writable(&self) -> bool {
        self.ending.is_none() && self.end.is_none()
    }

    /// How many bytes are written and have not arrived.
    pub fn under_way(&self) -> usize {
        self.written.total() - self.arrived.total()
    }

    pub fn unread(&self) -> usize {
        self.unread.len()
    }

    pub fn is_reset(&self) -> bool {
        matches!(self.end, Some((_, End::Reset)))
    }

    /// A reset can follow a close.
    pub fn finish(&mut self, end: End, now: Millis) {
        let is_resetting = self.is_reset() || matches!(self.ending, Some((_, End::Reset)));
        if self.is_writable() || (end == End::Reset && !is_resetting) {
            self.ending = Some((now + self.latency, end));
        }
    }

    pub fn read(&mut self, most: usize, now: Millis) -> Vec<u8> {
        let rest = self.unread.split_off(most.min(self.unread.len()));
        self.read.add(self.unread.len(), now);
        std::mem::replace(&mut self.unread, rest)
    }

    /// Lets arrive what is due and has room. Whether anything did.
    pub fn advance(&mut self, now: Millis) -> bool {
        let before = self.unread.len();
        while self.unread.len() < self.window
            && let Some((_, bytes)) = self.segments.front_mut().filter(|segment| segment.0 <= now)
        {
            let rest = bytes.split_off(bytes.len().min(self.window - self.unread.len()));
            self.unread.extend_from_slice(bytes);
            *bytes = rest;
            self.segments.pop_front_if(|segment| segment.1.is_empty());
        }
        self.arrived.add(self.unread.len() - before, now);
        let can_end = |end: End| end == End::Reset || self.segments.is_empty();
        let Some((_, end)) = self.ending.take_if(|(due, end)| *due <= now && can_end(*end)) else {
            return self.unread.len() > before;
        };
        self.segments.clear();
        self.end = Some((self.end.map_or(now, |first| first.0), end));
        true
    }

    /// When [`Pipe::advance`] has something to do, unless the reader makes room sooner.
    pub fn next_arrival(&self) -> Millis {
        let data = match self.segments.front() {
            Some(segment) if self.unread.len() < self.window => segment.0,
            _ => NEVER,
        };
        match self.ending {
            Some((due, end)) if end == End::Reset || self.segments.is_empty() => due.min(data),
            _ => data,
        }
    }
}
