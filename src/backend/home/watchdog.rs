//! Ending the consumers of a client that is gone, or has lost a grant, when a cancel does not do it.
//!
//! A blocked broker delivers but reads nothing, so only cutting the home connection ends its consumers.
//! That loses the publishes which it has not read, and so is done only when waiting would do harm.

use std::time::Duration;

use tokio::time::Instant;

use super::channel::HomeChannel;

/// How long a withdrawn right, or a dead client's consumers, may take to end in good order.
pub const GRACE: Duration = Duration::from_millis(400);
/// How long a broker that is not blocked may answer nothing.
const STALL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Watchdog {
    gone: Option<Gone>,
    /// After a reload: when the broker last went unread. What it sent before a cancel may come that much later.
    reviewed: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Gone {
    how: Departure,
    since: Instant,
    /// When the broker last sent more than a heartbeat.
    progress: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Departure {
    Died,
    /// It was keyway that closed it, so only the loss of a delivery is worth the loss of its publishes.
    Drained,
}

/// The milder one comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remedy {
    /// A revoked consumer cannot be cancelled, because its channel is in the middle of a message.
    CloseConnection,
    /// Reset the home connection, because the client is gone.
    CutOverDeath,
    /// The same, because a consumer has lost its grant.
    CutOverGrant,
}

impl Watchdog {
    pub fn note_client_gone(&mut self, now: Instant, how: Departure) {
        self.gone.get_or_insert(Gone { how, since: now, progress: now });
    }

    pub fn is_client_gone(&self) -> bool {
        self.gone.is_some()
    }

    #[inline]
    pub fn note_broker_progress(&mut self, now: Instant) {
        if let Some(gone) = &mut self.gone {
            gone.progress = now;
        }
    }

    pub fn note_reload(&mut self, now: Instant) {
        self.reviewed = Some(now);
    }

    pub fn note_unread_broker(&mut self, now: Instant) {
        self.reviewed = self.reviewed.map(|_| now);
    }

    #[inline]
    pub fn is_needed<'a>(&mut self, mut channels: impl Iterator<Item = &'a HomeChannel> + Clone) -> bool {
        self.reviewed.take_if(|_| channels.clone().all(|channel| channel.consumers.revoked().is_none()));
        self.reviewed.is_some() || (self.gone.is_some() && channels.any(|it| it.consumers.holds_messages()))
    }

    /// Whether the client has been dead for so long that its transactions must not keep deliveries back any more.
    pub fn is_long_dead(&self, now: Instant) -> bool {
        self.gone.is_some_and(|gone| gone.how == Departure::Died && now - gone.since >= GRACE)
    }

    pub fn check(&self, channel: &mut HomeChannel, is_blocked: bool, now: Instant) -> Option<Remedy> {
        let has_lost_delivery = channel.consumers.take_no_ack_delivery();
        if let Some(Gone { how, since, progress }) = self.gone.filter(|_| channel.consumers.holds_messages())
        {
            let is_stuck = how == Departure::Died && (is_blocked || now - progress >= STALL);
            if now - since >= GRACE && (has_lost_delivery || is_stuck) {
                return Some(Remedy::CutOverDeath);
            }
        }
        // Deliveries that need an ack are kept from the client, and go back when the channel closes.
        let (since, is_no_ack) = channel.consumers.revoked()?;
        let (is_withheld, is_late) = (channel.withholds_cancel(), now - since >= GRACE);
        let is_caught_up = self.reviewed.is_some_and(|unread| now - unread >= GRACE);
        let is_unstoppable = is_blocked || (has_lost_delivery && is_caught_up && !is_withheld);
        if is_no_ack && is_unstoppable && is_late {
            return Some(Remedy::CutOverGrant);
        }
        (is_withheld && (is_no_ack || is_late)).then_some(Remedy::CloseConnection)
    }
}
