//! What a channel, or all of a connection's, counts against the limits.

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Load {
    /// Unsettled publishes that settle without more input, and without a fence that is not due yet.
    pub backlog: usize,
    /// Those that settle without more input once a fence is sent.
    pub settling: usize,
    /// Bytes that are freed as publishes settle.
    pub ledgers: usize,
    /// Bytes that only the client can free.
    pub state: usize,
    /// Bytes of unfinished messages.
    pub buffered: usize,
}

impl Load {
    /// For a sum that had `old` as a part.
    #[inline]
    pub fn replace(&mut self, old: Self, new: Self) {
        self.backlog = self.backlog + new.backlog - old.backlog;
        self.settling = self.settling + new.settling - old.settling;
        self.ledgers = self.ledgers + new.ledgers - old.ledgers;
        self.state = self.state + new.state - old.state;
        self.buffered = self.buffered + new.buffered - old.buffered;
    }
}
