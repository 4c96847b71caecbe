//! A channel's consumers by serial and by tag. No step takes longer for there being many.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::key::REPLY_QUEUE;

#[derive(Default)]
pub struct Table {
    by_serial: BTreeMap<u64, Consumer>,
    /// Each with whether it is cancelled. A client can use a tag again before the broker has ended its last consumer.
    by_tag: BTreeSet<(Arc<[u8]>, bool, u64)>,
    counts: Counts,
}

pub struct Consumer {
    /// Empty until the broker has chosen one.
    pub tag: Arc<[u8]>,
    pub queue: Box<[u8]>,
    pub is_no_ack: bool,
    pub is_revoked: bool,
    pub state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Active,
    /// keyway has yet to send its cancel.
    Unwanted,
    /// `is_awaited` says whether the client gets the `cancel-ok`.
    Cancelled {
        is_awaited: bool,
    },
}

/// All but `bytes` count only those that take from a queue.
#[derive(Default, Clone, Copy)]
pub struct Counts {
    pub on_queues: usize,
    pub active: usize,
    pub no_ack: usize,
    pub revoked: usize,
    pub revoked_no_ack: usize,
    pub bytes: usize,
}

impl Consumer {
    /// Later publishes may need a direct reply-to consumer, and it takes nothing from a queue.
    pub fn takes_from_queue(&self) -> bool {
        *self.queue != *REPLY_QUEUE
    }

    fn key(&self, serial: u64) -> (Arc<[u8]>, bool, u64) {
        (self.tag.clone(), matches!(self.state, State::Cancelled { .. }), serial)
    }
}

impl Counts {
    fn add(&mut self, consumer: &Consumer, sign: isize) {
        let add = |count: &mut usize, holds: bool| {
            *count = count.wrapping_add_signed(sign * isize::from(holds && consumer.takes_from_queue()));
        };
        add(&mut self.on_queues, true);
        add(&mut self.active, consumer.state == State::Active);
        add(&mut self.no_ack, consumer.is_no_ack);
        add(&mut self.revoked, consumer.is_revoked);
        add(&mut self.revoked_no_ack, consumer.is_revoked && consumer.is_no_ack);
        // The nodes of a tree are about half full.
        let bytes = 5 * size_of::<Consumer>() + consumer.tag.len() + consumer.queue.len();
        self.bytes = self.bytes.wrapping_add_signed(sign * bytes as isize);
    }
}

impl Table {
    pub fn len(&self) -> usize {
        self.by_serial.len()
    }

    #[inline]
    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &Consumer)> {
        self.by_serial.iter().map(|(serial, consumer)| (*serial, consumer))
    }

    /// Oldest first. An empty tag names no consumer: it would stand for those that are still waiting for theirs.
    pub fn with_tag(&self, tag: &[u8], is_cancelled: bool) -> impl Iterator<Item = (u64, &Consumer)> {
        let keys = self.by_tag.range((tag.into(), is_cancelled, 0)..=(tag.into(), is_cancelled, u64::MAX));
        keys.take_while(|key| !key.0.is_empty()).map(|key| (key.2, &self.by_serial[&key.2]))
    }

    pub fn insert(&mut self, serial: u64, consumer: Consumer) -> &Consumer {
        self.counts.add(&consumer, 1);
        self.by_tag.insert(consumer.key(serial));
        self.by_serial.entry(serial).or_insert(consumer)
    }

    pub fn remove(&mut self, serial: u64) -> Option<Consumer> {
        let consumer = self.by_serial.remove(&serial)?;
        self.counts.add(&consumer, -1);
        self.by_tag.remove(&consumer.key(serial));
        Some(consumer)
    }

    pub fn update(&mut self, serial: u64, change: impl FnOnce(&mut Consumer)) -> Option<&Consumer> {
        let mut consumer = self.remove(serial)?;
        change(&mut consumer);
        Some(self.insert(serial, consumer))
    }
}
