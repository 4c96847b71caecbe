//! Charging a connection's buffers to its tenant, and doing with small ones when that has no room.
//!
//! A connection that is short of memory is *frugal*: it reads a little at a time, only when what it read before has gone
//! out, and cuts large body frames into pieces. So it never waits for memory that other connections hold.

use std::sync::Arc;

use crate::backend::{Claim, Permit, Share};
use crate::net::{FRUGAL_BYTES, Socket};

/// What a connection may hold uncharged. A frugal one stays about within it.
const ALLOWANCE: usize = 32 << 10;
/// Deliveries stop well below this, so a client that publishes before it reads them is still read.
/// Only one that causes answers and never reads gets here.
const MAX_CLIENT_BACKLOG: usize = 2 << 20;

pub struct Memory {
    pub permit: Permit,
    /// Past so much output for the client, it is not read.
    pub client_backlog_limit: usize,
    /// Whether anything has been read since the last [`Memory::trim_if_quiet`].
    pub is_busy: bool,
}

impl Memory {
    pub fn new(share: Arc<Share>) -> Self {
        Self { permit: Permit::new(share), client_backlog_limit: MAX_CLIENT_BACKLOG, is_busy: false }
    }

    /// Before the sockets are read. True if the connection must be frugal.
    #[inline]
    pub fn begin_turn(&mut self, client: &mut Socket, broker: &mut Socket) -> bool {
        let is_frugal = !self.permit.share().fits(0);
        (client.is_frugal, broker.is_frugal) = (is_frugal, is_frugal);
        self.client_backlog_limit = match is_frugal {
            true => self.client_backlog_limit.min(client.backlog() + 4 * FRUGAL_BYTES),
            false => MAX_CLIENT_BACKLOG,
        };
        is_frugal
    }

    /// A large header or method must be held whole, so one frugal connection of a tenant at a time reads such a frame.
    /// One whose end has arrived need not wait behind those whose end may never come.
    #[inline]
    pub fn may_read(&mut self, socket: &Socket) -> bool {
        let size = socket.is_frugal.then(|| socket.large_unfinished_frame()).flatten();
        size.is_none_or(|size| {
            let has_arrived = || socket.input.len() + socket.unread_bytes() >= size;
            self.permit.has_turn()
                || self.permit.try_grow(size, if has_arrived() { Claim::Overdraft } else { Claim::Usual })
        })
    }

    /// Before the task sleeps. `ledgers` is what the connection holds for its unsettled publishes.
    #[inline]
    pub fn end_turn(&mut self, client: &mut Socket, broker: &mut Socket, ledgers: usize) {
        if client.is_frugal {
            client.trim();
            broker.trim();
        }
        self.permit.resize((client.held() + broker.held() + ledgers).saturating_sub(ALLOWANCE));
        if self.permit.has_turn() {
            let is_small = self.permit.bytes() <= ALLOWANCE
                && client.large_unfinished_frame().or(broker.large_unfinished_frame()).is_none();
            if is_small || self.permit.share().fits(0) {
                self.permit.end_turns();
            }
        }
    }

    /// A buffer with a few bytes in it is as large as a full one.
    pub fn trim_if_quiet(&mut self, client: &mut Socket, broker: &mut Socket) {
        if !std::mem::take(&mut self.is_busy) {
            client.trim();
            broker.trim();
        }
    }
}
