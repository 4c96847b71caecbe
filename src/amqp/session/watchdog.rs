//! When a client that is gone, or has lost a grant, still consumes although the broker was told to stop.
//!
//! A blocked broker delivers but reads nothing, so only cutting the home connection ends its consumers.
//! That loses the publishes which it has not read, and so is done only when waiting would do harm.

use std::time::{Duration, Instant};

use super::channels::Channels;
use crate::amqp::dismissal::GRACE;

/// How long a broker that is not blocked may answer nothing.
const STALL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Watchdog {
    /// When the client stopped hearing, and when the broker last sent more than a heartbeat since.
    gone: Option<(Instant, Instant)>,
    /// After a reload: when the broker last went unread. What it sent before a cancel may come that much later.
    reviewed: Option<Instant>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Remedy {
    /// A revoked consumer cannot be cancelled, because its channel is in the middle of a message.
    CloseConnection,
    CutConnection,
}

impl Watchdog {
    pub fn note_client_gone(&mut self, now: Instant) {
        self.gone.get_or_insert((now, now));
    }

    pub fn is_client_gone(&self) -> bool {
        self.gone.is_some()
    }

    #[inline]
    pub fn note_broker_progress(&mut self, now: Instant) {
        if let Some((_, progress)) = &mut self.gone {
            *progress = now;
        }
    }

    pub fn note_reload(&mut self, now: Instant) {
        self.reviewed = Some(now);
    }

    pub fn note_unread_broker(&mut self, now: Instant) {
        self.reviewed = self.reviewed.map(|_| now);
    }

    #[inline]
    pub fn is_needed(&mut self, channels: &Channels) -> bool {
        self.reviewed.take_if(|_| channels.iter().all(|channel| channel.consumers.revoked().is_none()));
        self.reviewed.is_some()
            || (self.gone.is_some() && channels.iter().any(|it| it.consumers.holds_messages()))
    }

    pub fn look(&self, channels: &mut Channels, is_blocked: bool, now: Instant) -> Option<Remedy> {
        let (mut must_cut, mut must_close) = (false, false);
        let is_caught_up = self.reviewed.is_some_and(|unread| now - unread >= GRACE);
        channels.touch_all(|channel| {
            let is_harmed = channel.consumers.take_no_ack_delivery() || is_blocked;
            if let Some((since, progress)) = self.gone.filter(|_| channel.consumers.holds_messages()) {
                must_cut |= now - since >= GRACE && (is_harmed || now - progress >= STALL);
            }
            // Deliveries that need an ack are kept from the client, and go back when the channel closes.
            if let Some((_, is_no_ack)) =
                channel.consumers.revoked().filter(|(since, _)| now - *since >= GRACE)
            {
                let is_withheld = channel.withholds_cancel();
                must_close |= is_withheld;
                must_cut |= is_no_ack && (is_blocked || (is_harmed && is_caught_up && !is_withheld));
            }
        });
        (must_cut.then_some(Remedy::CutConnection)).or(must_close.then_some(Remedy::CloseConnection))
    }
}
