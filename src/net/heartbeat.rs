//! One side's heartbeats. Traffic only sets flags, so the data path never reads a clock.

use std::time::Duration;

use tokio::time::Instant;

/// RabbitMQ gives a peer that takes no bytes half as long.
const STALL_LIMIT: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq, Eq)]
pub enum Beat {
    Nothing,
    Send,
    /// The peer has said nothing for too many intervals.
    Silent,
    /// The peer has taken none of the bytes that wait for it for a minute.
    Stalled,
}

/// Who is at the other end. The number is how many intervals it may be silent for.
#[derive(Debug, Clone, Copy)]
pub enum Peer {
    Broker = 2,
    /// RabbitMQ drops a client after two to three, so none that it would keep is dropped here.
    Client = 3,
}

/// What happened on a socket since the last tick.
#[derive(Debug, Clone, Copy, Default)]
pub struct Activity {
    pub heard: bool,
    pub wrote: bool,
    pub has_backlog: bool,
}

#[derive(Debug)]
pub struct Heartbeat {
    interval: Option<Duration>,
    peer: Peer,
    heard: Instant,
    wrote: Instant,
    drained: Instant,
}

impl Heartbeat {
    /// Zero seconds turn heartbeats off.
    pub fn new(seconds: u16, peer: Peer, now: Instant) -> Self {
        let interval = (seconds > 0).then(|| Duration::from_secs(seconds.into()));
        Self { interval, peer, heard: now, wrote: now, drained: now }
    }

    pub fn stop(&mut self) {
        self.interval = None;
    }

    /// How often [`Heartbeat::tick`] must be called, at least.
    pub fn period(&self) -> Duration {
        self.interval.map_or(STALL_LIMIT, |interval| interval.min(STALL_LIMIT)) / 4
    }

    pub fn tick(&mut self, now: Instant, activity: Activity) -> Beat {
        if activity.heard {
            self.heard = now;
        }
        if activity.wrote {
            self.wrote = now;
        }
        if activity.wrote || !activity.has_backlog {
            self.drained = now;
        }
        match self.interval {
            Some(interval) if now - self.heard > self.peer as u32 * interval => Beat::Silent,
            _ if now - self.drained > STALL_LIMIT => Beat::Stalled,
            // A write is seen up to a period late, so this keeps the gaps under three quarters of the interval.
            Some(interval) if !activity.has_backlog && now - self.wrote >= interval / 4 => Beat::Send,
            _ => Beat::Nothing,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broker_may_be_silent_for_two_intervals_and_a_client_for_three() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        for (peer, last_allowed) in [(Peer::Broker, 9), (Peer::Client, 13)] {
            let (mut heartbeat, idle) = (Heartbeat::new(4, peer, start), Activity::default());
            assert_eq!(heartbeat.tick(at(1), Activity { heard: true, wrote: true, ..idle }), Beat::Nothing);
            assert_eq!(heartbeat.tick(at(last_allowed), idle), Beat::Send);
            assert_eq!(heartbeat.tick(at(last_allowed + 1), idle), Beat::Silent);
        }
    }

    #[test]
    fn without_heartbeats_only_a_stalled_reader_is_noticed() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let (mut heartbeat, idle) = (Heartbeat::new(0, Peer::Client, start), Activity::default());
        assert_eq!(heartbeat.tick(at(1000), idle), Beat::Nothing);
        assert_eq!(heartbeat.tick(at(1061), Activity { has_backlog: true, ..idle }), Beat::Stalled);
    }
}
