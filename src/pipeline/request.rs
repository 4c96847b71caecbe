//! A publish as a listener hands it to the pipeline: all but its body.

use super::room::Room;
use crate::auth::Principal;
use crate::metrics::Protocol;
use crate::wire::address::{Address, WireAddress};

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub address: Address<'a>,
    /// `None` for an address that is too long for the wire.
    pub wire_address: Option<WireAddress<'a>>,
    /// The payload of the header frame.
    pub header: &'a [u8],
    pub via: Via<'a>,
    /// How many bytes of its body may be there already. They are charged at once.
    pub arrived: usize,
    pub urgency: Urgency,
}

#[derive(Clone, Copy)]
pub enum Via<'a> {
    Amqp {
        mandatory: bool,
        channel: ClientChannel,
        /// The client under newer rules, which are closing its connection. They must allow the publish too.
        successor: Option<&'a Principal>,
    },
    Http {
        mandatory: Option<bool>,
    },
}

/// An AMQP client's own channel on its home broker.
#[derive(Clone, Copy)]
pub struct ClientChannel {
    pub frame_max: usize,
    pub is_transactional: bool,
    pub in_flight: usize,
}

/// For a publish that waiting would do more harm than going on.
#[derive(Debug, Clone, Copy, Default)]
pub struct Urgency {
    pub room: Room,
    pub skips_rate: bool,
}

impl<'a> Via<'a> {
    #[inline(always)]
    pub fn successor(self) -> Option<&'a Principal> {
        if let Self::Amqp { successor, .. } = self { successor } else { None }
    }

    #[inline(always)]
    pub fn protocol(self) -> Protocol {
        match self {
            Self::Amqp { .. } => Protocol::Amqp,
            Self::Http { .. } => Protocol::Http,
        }
    }

    #[inline(always)]
    pub fn channel(self) -> Option<ClientChannel> {
        if let Self::Amqp { channel, .. } = self { Some(channel) } else { None }
    }

    #[inline(always)]
    pub fn is_transactional(self) -> bool {
        self.channel().is_some_and(|channel| channel.is_transactional)
    }

    /// Whether the publisher gets the message back if no queue takes it.
    #[inline(always)]
    pub fn wants_return(self) -> bool {
        matches!(self, Self::Amqp { mandatory: true, .. })
    }

    /// Whether the publisher is told if no queue takes it.
    #[inline(always)]
    pub fn asks_if_routed(self) -> bool {
        !matches!(self, Self::Amqp { mandatory: false, .. })
    }
}
