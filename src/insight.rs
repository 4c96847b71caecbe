//! Counting publishes in fixed memory, and exporting the counts. Counters outlive a reload.

mod family;
mod health;
mod labels;
mod rotation;
mod routed;

use std::sync::{Arc, Weak};
use std::time::Duration;

use prometheus::{Registry, TextEncoder};

use crate::key::{self, shape::shape};
use crate::policy::{Decision, Note, Prefix, Reason};
use family::{Family, Shard, Slot, Spec};
use labels::Labels;
use routed::{PrefixId, RoutedPrefixes};

pub use health::{Health, UpstreamMetrics};

const PUBLISHES: Spec = Spec {
    name: "keyway_publishes_total",
    help: "Publishes received.",
    labels: &["tenant", "exchange", "protocol"],
    open_labels: 2,
    capacity: 350,
};
const SHAPES: Spec = Spec {
    name: "keyway_key_publishes_total",
    help: "Publishes by the shape of their routing key, which is the key with its ids folded.",
    labels: &["tenant", "exchange", "shape"],
    open_labels: 3,
    capacity: 800,
};
const UNKNOWN_PREFIXES: Spec = Spec {
    name: "keyway_unknown_prefix_total",
    help: "Publishes whose routing key starts with a word that the exchange does not know.",
    labels: &["tenant", "exchange", "prefix"],
    open_labels: 3,
    capacity: 200,
};
const UNROUTABLE: Spec = Spec {
    name: "keyway_unroutable_total",
    help: "Publishes that matched no binding, by where that showed.",
    labels: &["tenant", "exchange", "stage"],
    open_labels: 2,
    capacity: 200,
};
const REFUSED: Spec = Spec {
    name: "keyway_refused_total",
    help: "Publishes, declares, binds and consumes that were refused, or would be in report mode.",
    labels: &["tenant", "exchange", "reason", "mode"],
    open_labels: 2,
    capacity: 200,
};

const RENAMED: Spec = Spec {
    name: "keyway_renamed_total",
    help: "Publishes that still had an old key, by the `from` of the rule that renamed it.",
    labels: &["tenant", "exchange", "rule"],
    open_labels: 3,
    capacity: 150,
};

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
pub enum Stage {
    Rules,
    Alternate,
    Broker,
}

/// Who published where: the labels that every count of a publish has.
#[derive(Debug, Clone, Copy)]
pub struct Origin<'a> {
    pub tenant: &'a str,
    pub exchange: &'a [u8],
    pub protocol: Protocol,
}

/// The counters that a publish moves on arrival. They stay right while [`Insight::epoch`] is unchanged.
#[derive(Debug, Clone, Copy, Default)]
pub struct Series {
    pub tally: Tally,
    shape: Slot,
    unknown_prefix: Option<Slot>,
    /// Whether a label was folded into `__other__`.
    folded: bool,
}

/// What it takes to count a publish's fate later on.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    publishes: Slot,
    /// Set when only the traffic can tell whether the prefix is known.
    unjudged: Option<PrefixId>,
}

/// One thread's share of the counters that every publish moves.
pub struct Recorder {
    publishes: Shard,
    shapes: Shard,
    unknown_prefixes: Shard,
}

impl Recorder {
    #[inline]
    pub fn count_publish(&mut self, series: &Series) {
        self.publishes.add(series.tally.publishes);
        self.shapes.add(series.shape);
        if let Some(slot) = series.unknown_prefix {
            self.unknown_prefixes.add(slot);
        }
    }
}

pub struct Insight {
    publishes: Family,
    shapes: Family,
    unknown_prefixes: Family,
    unroutable: Family,
    refused: Family,
    renamed: Family,
    routed: RoutedPrefixes,
    pub health: Health,
    registry: Registry,
}

impl Insight {
    /// Starts the thread that lets newly frequent labels in. It ends when the last handle is dropped.
    pub fn start() -> std::io::Result<Arc<Self>> {
        let registry = Registry::new();
        let family = |spec| Family::registered(spec, &registry);
        let insight = Arc::new(Self {
            publishes: family(&PUBLISHES),
            shapes: family(&SHAPES),
            unknown_prefixes: family(&UNKNOWN_PREFIXES),
            unroutable: family(&UNROUTABLE),
            refused: family(&REFUSED),
            renamed: family(&RENAMED),
            routed: RoutedPrefixes::default(),
            health: Health::registered(&registry),
            registry,
        });
        let weak = Arc::downgrade(&insight);
        std::thread::Builder::new().name("insight".into()).spawn(move || Self::rotate_series(&weak))?;
        Ok(insight)
    }

    fn families(&self) -> [&Family; 6] {
        [
            &self.publishes,
            &self.shapes,
            &self.unknown_prefixes,
            &self.unroutable,
            &self.refused,
            &self.renamed,
        ]
    }

    fn rotate_series(insight: &Weak<Self>) {
        let mut rotations = [(); 6].map(|()| rotation::Rotation::default());
        while let Some(insight) = insight.upgrade() {
            rotations.iter_mut().zip(insight.families()).for_each(|(rotation, family)| rotation.step(family));
            drop(insight);
            std::thread::sleep(Duration::from_secs(1));
        }
    }

    /// The Prometheus text format.
    pub fn render(&self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }

    /// Changes whenever a [`Series`] that was resolved earlier may have become wrong.
    pub fn epoch(&self) -> u64 {
        self.moved_on_arrival().into_iter().map(Family::epoch).sum()
    }

    pub fn resolve(&self, origin: Origin<'_>, decision: &Decision) -> Series {
        let mut labels = Labels::new(&[origin.tenant.as_bytes(), origin.exchange]);
        let shape = shape(&decision.key);
        let prefix = key::first_word(&shape);
        let mut folded = false;
        let mut slot = |family: &Family, last: &[u8]| {
            let (slot, exact) = labels.with(last, |labels| family.slot(labels));
            folded |= !exact;
            slot
        };
        let publishes = slot(&self.publishes, origin.protocol.name().as_bytes());
        let unjudged = (decision.prefix == Prefix::Unjudged).then(|| self.routed.id(origin.exchange, prefix));
        Series {
            tally: Tally { publishes, unjudged },
            shape: slot(&self.shapes, &shape),
            unknown_prefix: (decision.prefix == Prefix::Unknown)
                .then(|| slot(&self.unknown_prefixes, prefix)),
            folded,
        }
    }

    /// A folded label must be resolved again now and then, or it would never be seen to be frequent.
    #[inline]
    pub fn wants_resolving(&self, series: &Series) -> bool {
        series.folded && self.moved_on_arrival().into_iter().all(Family::takes_samples)
    }

    /// Each thread that counts publishes takes one, and keeps it.
    pub fn new_recorder(&self) -> Recorder {
        let [publishes, shapes, unknown_prefixes] = self.moved_on_arrival().map(Family::new_shard);
        Recorder { publishes, shapes, unknown_prefixes }
    }

    #[inline]
    fn moved_on_arrival(&self) -> [&Family; 3] {
        [&self.publishes, &self.shapes, &self.unknown_prefixes]
    }

    pub fn count_refusal(&self, tally: Tally, reason: Reason) {
        self.count(&self.refused, tally, &[reason.name().as_bytes(), b"enforce"]);
    }

    /// For a declare, bind or consume.
    pub fn count_refused_command(&self, tenant: &str, exchange: &[u8], reason: Reason, is_enforced: bool) {
        let mode: &[u8] = if is_enforced { b"enforce" } else { b"report" };
        self.refused.count(&Labels::new(&[tenant.as_bytes(), exchange, reason.name().as_bytes(), mode]));
    }

    fn count_report(&self, tally: Tally, reason: Reason) {
        self.count(&self.refused, tally, &[reason.name().as_bytes(), b"report"]);
    }

    /// Gives the tally to count the publish's fate with.
    pub fn count_notes(&self, mut tally: Tally, decision: &Decision) -> Tally {
        for note in &decision.notes {
            match note {
                Note::Renamed(rule) => self.count(&self.renamed, tally, &[rule.as_bytes()]),
                Note::Reported(refusal) => self.count_report(tally, refusal.reason()),
                Note::Alternate => {
                    self.count_unroutable(tally, Stage::Alternate, &decision.key);
                    // Reaching the safety net does not make a prefix known.
                    tally.unjudged = None;
                }
            }
        }
        tally
    }

    pub fn count_unroutable(&self, tally: Tally, stage: Stage, key: &[u8]) {
        let stage = match stage {
            Stage::Rules => "rules",
            Stage::Alternate => "alternate",
            Stage::Broker => "broker",
        };
        self.count(&self.unroutable, tally, &[stage.as_bytes()]);
        if tally.unjudged.is_some_and(|prefix| !self.routed.contains(prefix)) {
            self.count(&self.unknown_prefixes, tally, &[key::first_word(&shape(key))]);
        }
    }

    #[inline]
    pub fn note_routed(&self, tally: Tally) {
        if let Some(prefix) = tally.unjudged {
            self.routed.insert(prefix);
        }
    }

    /// Counts under the publish's tenant and exchange, followed by `rest`.
    fn count(&self, family: &Family, tally: Tally, rest: &[&[u8]]) {
        let mut labels = self.publishes.labels_of(tally.publishes).first(2);
        rest.iter().for_each(|value| labels.push(value));
        family.count(&labels);
    }
}
