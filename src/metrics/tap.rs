//! Live decisions, for whoever is listening. They never hold a body.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use arc_swap::ArcSwap;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::key::text;
use crate::matcher::{Scratch, Trie};
use crate::policy::explain::{Explained, Outcome};
use crate::policy::{Decision, Refusal};

const MOST_LISTENERS: usize = 16;
/// Past so many unread events, a listener loses the new ones.
const BACKLOG: usize = 1024;

/// A key that is refused as too long can be of any size, and matching takes memory for each word.
const LONGEST_MATCHED: usize = 4096;

#[derive(Default)]
pub struct Tap(ArcSwap<Vec<Arc<Listener>>>);

#[derive(Default)]
pub struct Filter {
    pub exchange: Option<String>,
    /// It may match the key as published or the final one.
    pub key: Option<Trie>,
    pub outcome: Option<Outcome>,
    /// Only what a rule in report mode would refuse.
    pub only_reported: bool,
}

struct Listener {
    filter: Filter,
    events: mpsc::Sender<Event>,
    lost: AtomicU64,
}

/// What a filter looks at. It costs nothing to make.
pub struct TapEvent<'a> {
    pub tenant: &'a str,
    pub exchange: &'a [u8],
    pub key: &'a [u8],
    pub final_key: &'a [u8],
    pub outcome: Outcome,
    /// `None` for a return, which comes after the decision is gone.
    pub decision: Option<&'a Decision>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Event {
    pub time: String,
    pub tenant: String,
    pub exchange: String,
    pub key: String,
    pub final_key: String,
    pub outcome: Outcome,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// What rules in report mode would have refused it for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reported: Vec<String>,
    pub deliveries: Vec<Explained>,
    /// How many events were dropped before this one, because the listener was too slow.
    pub lost: u64,
}

impl Tap {
    /// `None` when there are too many listeners.
    pub fn listen(&self, filter: Filter) -> Option<mpsc::Receiver<Event>> {
        self.forget_gone();
        let (events, receiver) = mpsc::channel(BACKLOG);
        let listener = Arc::new(Listener { filter, events, lost: AtomicU64::new(0) });
        let before = self.0.rcu(|listeners| {
            listeners.iter().chain([&listener]).take(MOST_LISTENERS).cloned().collect::<Vec<_>>()
        });
        (before.len() < MOST_LISTENERS).then_some(receiver)
    }

    pub(super) fn forget_gone(&self) {
        if self.0.load().iter().any(|listener| listener.events.is_closed()) {
            self.0.rcu(|listeners| {
                listeners.iter().filter(|listener| !listener.events.is_closed()).cloned().collect::<Vec<_>>()
            });
        }
    }

    pub fn is_heard(&self) -> bool {
        !self.0.load().is_empty()
    }

    /// `details` gives the reason and the deliveries. It is called only for a listener that has room.
    #[cold]
    pub fn show(&self, tap_event: &TapEvent<'_>, details: impl Fn() -> (Option<String>, Vec<Explained>)) {
        let &TapEvent { tenant, exchange, key, final_key, outcome, .. } = tap_event;
        for listener in self.0.load().iter().filter(|listener| listener.filter.admits(tap_event)) {
            let Ok(place) = listener.events.try_reserve() else {
                listener.lost.fetch_add(1, Relaxed);
                continue;
            };
            let ((reason, deliveries), lost) = (details(), listener.lost.swap(0, Relaxed));
            let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
            let [exchange, key, final_key] = [exchange, key, final_key].map(text);
            place.send(Event {
                time,
                tenant: tenant.into(),
                exchange,
                key,
                final_key,
                outcome,
                reason,
                reported: tap_event.reported().map(ToString::to_string).collect(),
                deliveries,
                lost,
            });
        }
    }
}

impl TapEvent<'_> {
    fn reported(&self) -> impl Iterator<Item = &Refusal> {
        self.decision.into_iter().flat_map(Decision::reported)
    }
}

impl Filter {
    fn admits(&self, tap_event: &TapEvent<'_>) -> bool {
        thread_local!(static SCRATCH: std::cell::RefCell<Scratch> = Default::default());
        let has_key = |pattern: &Trie| {
            SCRATCH.with_borrow_mut(|scratch| {
                [tap_event.key, tap_event.final_key]
                    .iter()
                    .any(|key| key.len() <= LONGEST_MATCHED && pattern.is_match(key, scratch))
            })
        };
        self.outcome.is_none_or(|outcome| outcome == tap_event.outcome)
            && (!self.only_reported || tap_event.reported().next().is_some())
            && self.exchange.as_ref().is_none_or(|exchange| exchange.as_bytes() == tap_event.exchange)
            && self.key.as_ref().is_none_or(has_key)
    }
}
