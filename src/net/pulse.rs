//! One side's heartbeats. Traffic only sets flags, so the data path never reads a clock.

use std::time::{Duration, Instant};

/// RabbitMQ gives a peer that takes no bytes half as long.
const STALL_LIMIT: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq, Eq)]
pub enum Beat {
    Nothing,
    Send,
    /// The peer has said nothing for two intervals.
    Silent,
    /// The peer has taken none of the bytes that wait for it for a minute.
    Stalled,
}

/// What happened on a socket since the last tick.
#[derive(Debug, Clone, Copy, Default)]
pub struct Activity {
    pub heard: bool,
    pub wrote: bool,
    pub has_backlog: bool,
}

#[derive(Debug)]
pub struct Pulse {
    interval: Option<Duration>,
    heard: Instant,
    wrote: Instant,
    drained: Instant,
}

impl Pulse {
    /// Zero seconds turn heartbeats off.
    pub fn new(seconds: u16, now: Instant) -> Self {
        let interval = (seconds > 0).then(|| Duration::from_secs(seconds.into()));
        Self { interval, heard: now, wrote: now, drained: now }
    }

    /// How often [`Pulse::tick`] must be called, at least.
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
            Some(interval) if now - self.heard > 2 * interval => Beat::Silent,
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
    fn only_silence_for_two_intervals_is_fatal() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let (mut pulse, idle) = (Pulse::new(4, start), Activity::default());
        assert_eq!(pulse.tick(at(1), Activity { heard: true, wrote: true, ..idle }), Beat::Nothing);
        assert_eq!(pulse.tick(at(9), idle), Beat::Send);
        assert_eq!(pulse.tick(at(10), idle), Beat::Silent);
    }

    #[test]
    fn without_heartbeats_only_a_stalled_reader_is_noticed() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let (mut pulse, idle) = (Pulse::new(0, start), Activity::default());
        assert_eq!(pulse.tick(at(1000), idle), Beat::Nothing);
        assert_eq!(pulse.tick(at(1061), Activity { has_backlog: true, ..idle }), Beat::Stalled);
    }
}
