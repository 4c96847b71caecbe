//! A connection that takes no more of the client's frames: what it waits for before each side is closed.

use tokio::time::Instant;

use crate::frontend::amqp::channel::Channel;
use crate::frontend::amqp::channels::Channels;
use crate::frontend::amqp::close::ClientClose;
use crate::frontend::amqp::context::{Context, OutBuffers};
use crate::wire::method::{Close, Code};

pub struct Closing {
    pub client: ClientClose,
    /// Until when an error waits for the confirms before it.
    error_deadline: Option<Instant>,
    /// Whether each channel is being closed, so that the home connection can stay open for the next client.
    pub may_reuse_home: bool,
}

impl Closing {
    pub fn new(client: ClientClose) -> Self {
        Self { client, error_deadline: None, may_reuse_home: false }
    }

    pub fn set_error(&mut self, error: Close, deadline: Instant) {
        self.client.set_error(error);
        self.error_deadline = Some(self.error_deadline.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    /// Whether the home connection must stay open for now, although the client takes no more deliveries.
    pub fn is_waiting(&self, channels: &Channels, context: &Context) -> bool {
        let must_wait = |channel: &Channel| {
            channel.is_busy() || (self.client.has_error() && channel.home.awaits_confirms())
        };
        !self.client.is_told() && !context.home.has_ended() && channels.any(must_wait)
    }

    /// Call after the channels are flushed.
    pub fn advance(&mut self, channels: &Channels, context: &mut Context, out: &mut OutBuffers<'_>) {
        if self.error_deadline.is_some_and(|deadline| context.now >= deadline) {
            self.client.send_error(0, out.client);
        }
        if !self.is_waiting(channels, context) {
            // A channel's error can still come to light while the home connection closes.
            if let Some(error) = channels.iter().find_map(|channel| channel.close()?.unacknowledged_error()) {
                self.client.set_error(error.clone());
            }
            match self.may_reuse_home && context.home.is_reusable() && !self.client.has_error() {
                true => context.home.release(),
                false => context.home.close(out.broker),
            }
        } else if context.home.is_open() && channels.any(|channel| channel.home.withholds_cancel()) {
            let text = "a consumer's channel was left in the middle of a message";
            self.client.set_error(Close::new(Code::UNEXPECTED_FRAME, text));
            context.home.close(out.broker);
        }
        if context.home.has_ended() {
            self.client.finish(0, out.client);
        }
    }

    /// A client that has only shut its own side takes the end of the stream for a receipt, so that waits for links.
    pub fn is_over(&self, channels: &Channels, context: &Context) -> bool {
        self.client.is_told()
            && context.home.has_ended()
            && (self.client.has_error() || !channels.any(Channel::awaits_links))
    }
}
