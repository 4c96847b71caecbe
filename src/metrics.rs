//! Counting publishes in fixed memory, and exporting the counts. Counters outlive a reload.
//!
//! Each thread counts through its own [`Recorder`], into a [`Family`] for each metric. [`upkeep`] does the rest.

mod deliveries;
mod distinct;
mod encode;
mod export;
mod family;
mod health;
mod labels;
pub mod needs;
mod positions;
mod recorder;
pub mod report;
mod rotation;
mod routed;
mod signals;
mod specs;
pub mod tap;
mod upkeep;
mod usage;

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::Registry;

use crate::key::{self, shape::shape};
use crate::panics;
use crate::policy::explain::Outcome;
use crate::policy::{Decision, Note, Reason, Snapshot};
use distinct::Distinct;
use family::{Family, Slot};
use labels::Labels;
use needs::Needs;
use positions::Positions;
use report::{Miss, Totals};
use routed::{PrefixId, RoutedPrefixes};
use signals::Signals;
use specs::Counter;
use tap::{Tap, TapEvent};
use usage::Usage;

pub use deliveries::Delivered;
pub use health::{Counted, Health, UpstreamMetrics};
pub use labels::OTHER;
pub use recorder::{Publisher, Recorder, Series};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Protocol {
    Amqp,
    Http,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        match self {
            Self::Amqp => "amqp",
            Self::Http => "http",
        }
    }
}

/// Where a publish turned out to be unroutable.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum UnroutableAt {
    Rules,
    Alternate,
    Broker,
}

impl UnroutableAt {
    fn name(self) -> &'static str {
        match self {
            Self::Rules => "rules",
            Self::Alternate => "alternate",
            Self::Broker => "broker",
        }
    }
}

/// How a publish came to reach no queue, or would have under `enforce`.
#[derive(Debug, Clone, Copy)]
enum MissCause {
    Unroutable(UnroutableAt),
    Refused(Reason),
    Reported(Reason),
}

impl MissCause {
    /// Calls `add` for each counter to increase, with the labels that follow the tenant and the exchange.
    fn counters(self, shape: &[u8], mut add: impl FnMut(Counter, &[&[u8]])) {
        let miss = match self {
            Self::Unroutable(stage) => {
                add(Counter::Unroutable, &[stage.name().as_bytes()]);
                Miss::Unroutable
            }
            Self::Refused(reason) => {
                add(Counter::Refused, &[reason.name().as_bytes(), b"enforce"]);
                Miss::Refused
            }
            Self::Reported(reason) => {
                add(Counter::Refused, &[reason.name().as_bytes(), b"report"]);
                Miss::Reported
            }
        };
        add(Counter::Misses, &[shape, miss.name().as_bytes()]);
    }
}

/// What is needed to count a publish's refusal or return later.
#[derive(Debug, Clone, Copy, Default)]
pub struct MetricHandle {
    publishes: Slot,
    /// Set if the exchange's rules list no prefixes. A prefix is then known once it has routed.
    unlisted_prefix: Option<PrefixId>,
}

pub struct Metrics {
    /// By [`Counter`].
    families: [Family; Counter::COUNT],
    routed: RoutedPrefixes,
    distinct: Distinct,
    pub positions: Positions,
    signals: Arc<Signals>,
    history: Mutex<VecDeque<Totals>>,
    pub usage: Usage,
    pub needs: Needs,
    pub tap: Tap,
    pub health: Health,
    registry: Registry,
}

impl Metrics {
    /// Starts no background thread. Everything is counted, but a frequent label never replaces a quiet one.
    pub fn new() -> Arc<Self> {
        let registry = Registry::new();
        let signals = Arc::<Signals>::default();
        let families = Counter::SPECS.map(|spec| Family::new(spec, signals.clone()));
        for family in &families[..Counter::Misses as usize] {
            registry.register(Box::new(family.clone())).expect("each family is registered once");
        }
        Arc::new(Self {
            families,
            distinct: Distinct::new(specs::PUBLISHES.capacity),
            health: Health::registered(&registry),
            routed: RoutedPrefixes::default(),
            positions: Positions::default(),
            signals,
            history: Mutex::default(),
            usage: Usage::default(),
            needs: Needs::default(),
            tap: Tap::default(),
            registry,
        })
    }

    /// Starts the background thread. It ends when the last handle is dropped.
    pub fn start() -> std::io::Result<Arc<Self>> {
        let metrics = Self::new();
        let weak = Arc::downgrade(&metrics);
        std::thread::Builder::new().name("metrics".into()).spawn(move || {
            while panics::survive(|| upkeep::run(&weak)).is_none() {
                std::thread::sleep(panics::RESTART_PAUSE);
            }
        })?;
        Ok(metrics)
    }

    /// Call before anything is decided with `snapshot`.
    pub fn adopt(&self, snapshot: &Snapshot) {
        self.usage.adopt(snapshot);
        self.health.describe(snapshot);
    }

    fn family(&self, counter: Counter) -> &Family {
        &self.families[counter as usize]
    }

    /// The publish's tenant and exchange.
    fn origin_of(&self, handle: MetricHandle) -> Labels {
        self.family(Counter::Publishes).labels_of(handle.publishes).first(2)
    }

    /// Counts a refused declare, bind or consume.
    pub fn count_refused_command(&self, tenant: &str, exchange: &[u8], reason: Reason, is_enforced: bool) {
        let mode: &[u8] = if is_enforced { b"enforce" } else { b"report" };
        let values = [tenant.as_bytes(), exchange, reason.name().as_bytes(), mode];
        Labels::default().with(&values, |labels| self.family(Counter::Refused).count(labels));
    }

    /// Records the decision's notes that a [`Series`] does not cover. Returns the handle for counting a later
    /// refusal or return.
    pub fn follow_notes(&self, mut handle: MetricHandle, decision: &Decision) -> MetricHandle {
        for note in &decision.notes {
            match note {
                Note::Renamed(_) | Note::Reported(_) => {}
                Note::Copies(copies) => {
                    let [tenant, exchange] = self.origin_of(handle).array();
                    copies.iter().for_each(|key| self.needs.note_copy(&tenant, exchange.as_bytes(), key));
                }
                Note::Alternate => {
                    self.note_unrouted(handle, &decision.key);
                    // A prefix does not become known by reaching an alternate exchange.
                    handle.unlisted_prefix = None;
                }
            }
        }
        handle
    }

    /// Counts a refusal or a return that came after the decision.
    fn count_miss(&self, handle: MetricHandle, cause: MissCause, key: &[u8]) {
        let mut origin = self.origin_of(handle);
        let shape = self.positions.apply(origin.value(1), shape(key));
        cause
            .counters(&shape, |counter, rest| origin.with(rest, |labels| self.family(counter).count(labels)));
    }

    pub fn count_refusal(&self, handle: MetricHandle, reason: Reason, key: &[u8]) {
        self.count_miss(handle, MissCause::Refused(reason), key);
    }

    pub fn count_reported(&self, handle: MetricHandle, reason: Reason, key: &[u8]) {
        self.count_miss(handle, MissCause::Reported(reason), key);
    }

    pub fn count_returned(&self, handle: MetricHandle, key: &[u8]) {
        self.count_miss(handle, MissCause::Unroutable(UnroutableAt::Broker), key);
        self.note_unrouted(handle, key);
        if self.tap.is_heard() {
            let [tenant, exchange] = self.origin_of(handle).array();
            let (exchange, outcome) = (exchange.as_bytes(), Outcome::Unroutable);
            let tap_event =
                TapEvent { tenant: &tenant, exchange, key, final_key: key, outcome, decision: None };
            self.tap.show(&tap_event, || (Some("the broker had no queue for it".into()), Vec::new()));
        }
    }

    /// If the rules list no prefixes, counts one that has never routed as unknown.
    #[inline]
    pub fn note_unrouted(&self, handle: MetricHandle, key: &[u8]) {
        if handle.unlisted_prefix.is_some_and(|prefix| !self.routed.contains(prefix)) {
            let count = |labels: &Labels| self.family(Counter::UnknownPrefixes).count(labels);
            self.origin_of(handle).with(&[key::first_word(&shape(key))], count);
        }
    }

    #[inline]
    pub fn note_routed(&self, handle: MetricHandle) {
        if let Some(prefix) = handle.unlisted_prefix {
            self.routed.insert(prefix);
        }
    }
}
