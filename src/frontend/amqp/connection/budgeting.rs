//! What a connection does about the budget, apart from its buffers: charging what its client has set up, and not waiting
//! for room that only its own later frames can make.

use crate::backend::{Claim, Permit};
use crate::frontend::amqp::channels::Channels;
use crate::frontend::amqp::context::Context;
use crate::pipeline::Room;
use crate::wire::method::{Close, Code};

/// Enough for a dozen channels with their consumers.
const ALLOWANCE: usize = 16 << 10;

/// For channels, consumers, server-named queues and open transactions.
#[derive(Default)]
pub struct StateCharge(Option<Permit>);

impl StateCharge {
    /// An error if they have grown past the tenant's share. Waiting would not make room for them.
    #[inline]
    pub fn update(&mut self, channels: &Channels, context: &Context) -> Result<(), Close> {
        let bytes = (channels.load().state + context.home.generated_queues.held()).saturating_sub(ALLOWANCE);
        if bytes == self.0.as_ref().map_or(0, Permit::bytes) { Ok(()) } else { self.resize(bytes, context) }
    }

    #[cold]
    fn resize(&mut self, bytes: usize, context: &Context) -> Result<(), Close> {
        let permit = self
            .0
            .get_or_insert_with(|| Permit::new(context.principal.state_share(&context.app.budget).clone()));
        let fits = bytes < permit.bytes() || permit.try_grow(bytes - permit.bytes(), Claim::Optional);
        permit.resize(bytes);
        let text =
            "this tenant's channels, consumers and transactions exceed its share of max_buffered_bytes";
        if fits { Ok(()) } else { Err(Close::new(Code::RESOURCE_ERROR, text)) }
    }
}

/// For a frame on `channel` that has found no room for so many bytes. True if it is to be offered again at once.
pub fn escalate(bytes: usize, channel: u16, channels: &Channels, context: &mut Context) -> bool {
    let (others, all) = channels.held_for_input(channel);
    let (timeout, retry) = (context.limits().publish_timeout, &mut context.retry);
    retry.urgency.room = match retry.urgency.room {
        _ if others == 0 => return false,
        Room::Wait | Room::Move(_) => Room::Overdraw,
        _ if all + bytes > context.app.budget.overdraft_limit() => Room::Refuse,
        _ if context.now - *retry.overdrawn_since.get_or_insert(context.now) >= timeout => Room::Refuse,
        _ => return false,
    };
    true
}
