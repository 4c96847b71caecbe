//! One thread's access to the counters: finding the series for a decision, and adding to them.

use arc_swap::Cache;
use smallvec::SmallVec;

use super::family::{Shard, Slot, View};
use super::labels::Labels;
use super::positions::{self, FoldedView};
use super::specs::Counter;
use super::{MetricHandle, Metrics, MissCause, Protocol, UnroutableAt};
use crate::key::{self, shape};
use crate::policy::{Caller, Decision, Note, Prefix};

/// Who published where: the labels that every count of a publish has.
#[derive(Debug, Clone, Copy)]
pub struct Publisher<'a> {
    pub caller: &'a Caller,
    pub exchange: &'a [u8],
    pub protocol: Protocol,
}

/// The series that a decision is counted in. They stay valid while [`Recorder::epoch`] is unchanged.
#[derive(Debug, Default)]
pub struct Series {
    pub handle: MetricHandle,
    shape: Slot,
    /// Whether a label was folded into `__other__`.
    is_folded: bool,
    others: SmallVec<[(When, Counter, Slot); 4]>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum When {
    Arrived,
    Missed,
}

pub struct Recorder {
    /// By [`Counter`].
    views: [View; Counter::COUNT],
    folded_positions: FoldedView,
    epoch: u64,
    takes_samples: bool,
    last: LastOrigin,
    shape: Vec<u8>,
    /// A snapshot's generation, and this thread's counts for its rules.
    rule_uses: (u64, Option<Shard>),
}

/// The last publish's tenant and exchange, cached because the next nearly always has the same.
#[derive(Default)]
struct LastOrigin {
    /// The caller's id, and the protocol.
    caller: Option<(u64, Protocol)>,
    exchange: Vec<u8>,
    /// The tenant and the exchange.
    labels: Labels,
    publishes: Option<Slot>,
    /// The `__other__` series for this origin's shapes.
    other_shapes: Option<Slot>,
}

impl Recorder {
    /// Each thread that counts publishes makes one, and keeps it.
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            views: metrics.families.each_ref().map(View::new),
            folded_positions: Cache::new(metrics.positions.folded.clone()),
            epoch: 0,
            takes_samples: false,
            last: LastOrigin::default(),
            shape: Vec::new(),
            rule_uses: (0, None),
        }
    }

    pub fn begin_batch(&mut self, metrics: &Metrics) {
        if std::mem::replace(&mut self.epoch, metrics.signals.epoch()) != self.epoch {
            self.last.caller = None;
        }
        self.takes_samples = metrics.signals.wants_samples();
    }

    /// Changes when every [`Series`] must be resolved again: a slot may be out of date, or distinct keys are
    /// counted anew.
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// A series that was folded into `__other__` is resolved again now and then. That samples its labels, so that
    /// frequent ones get a series of their own.
    #[inline]
    pub fn wants_resolving(&self, series: &Series) -> bool {
        self.takes_samples && series.is_folded
    }

    #[inline(never)]
    pub fn resolve(
        &mut self,
        metrics: &Metrics,
        origin: Publisher<'_>,
        decision: &Decision,
        series: &mut Series,
    ) {
        let Self { views, last, shape, .. } = self;
        if last.caller != Some((origin.caller.id, origin.protocol)) || *last.exchange != *origin.exchange {
            last.change_to(origin);
        }
        shape.clear();
        shape::put_shape(&decision.key, &decision.ids, shape);
        let folded_positions = self.folded_positions.load();
        if !folded_positions.is_empty() {
            positions::apply(folded_positions, last.labels.value(1), shape);
        }
        let mut is_folded = false;
        let mut slot = |counter: Counter, labels: &Labels, overflow: &mut Option<Slot>| {
            let (slot, is_exact) = views[counter as usize].slot(labels, overflow);
            is_folded |= !is_exact;
            (slot, is_exact)
        };
        let publishes = last.publishes.unwrap_or_else(|| {
            let protocol = origin.protocol.name().as_bytes();
            let (slot, is_exact) =
                last.labels.with(&[protocol], |labels| slot(Counter::Publishes, labels, &mut None));
            last.publishes = is_exact.then_some(slot);
            slot
        });
        metrics.distinct.add(publishes, &decision.key);
        let of_shape = |labels: &Labels| slot(Counter::Shapes, labels, &mut last.other_shapes).0;
        series.shape = match decision.is_printable {
            true => last.labels.with_printable(shape, of_shape),
            false => last.labels.with(&[shape], of_shape),
        };
        let is_unlisted = decision.prefix == Prefix::Unlisted;
        let unlisted_prefix = is_unlisted.then(|| metrics.routed.id(origin.exchange, key::first_word(shape)));
        series.handle = MetricHandle { publishes, unlisted_prefix };
        series.others.clear();
        other_counters(decision, shape, |when, counter, rest| {
            // Rates divide these counters by the publishes, so both must fold the tenant and exchange alike.
            let is_own = last.publishes.is_some() || matches!(counter, Counter::UnknownPrefixes);
            let origin = if is_own { &mut last.labels } else { &mut metrics.origin_of(series.handle) };
            let slot = origin.with(rest, |labels| slot(counter, labels, &mut None).0);
            series.others.push((when, counter, slot));
        });
        series.is_folded = is_folded;
        if self.takes_samples && series.is_folded {
            self.takes_samples = metrics.signals.wants_samples();
        }
    }

    #[inline]
    pub fn count_publish(&mut self, series: &Series) {
        self.views[Counter::Publishes as usize].shard.add(series.handle.publishes.index());
        self.views[Counter::Shapes as usize].shard.add(series.shape.index());
        self.count_others(series, When::Arrived);
    }

    /// For a publish that the decision refuses, or routes nowhere.
    pub fn count_miss(&mut self, series: &Series) {
        self.count_others(series, When::Missed);
    }

    #[inline]
    fn count_others(&mut self, series: &Series, now: When) {
        for &(_, counter, slot) in series.others.iter().filter(|other| other.0 == now) {
            self.views[counter as usize].shard.add(slot.index());
        }
    }

    #[inline]
    pub fn count_rule_uses(&mut self, metrics: &Metrics, generation: u64, rules: &[u32]) {
        if generation > self.rule_uses.0 {
            self.rule_uses = (generation, metrics.usage.new_shard(generation));
        }
        if let (known, Some(shard)) = &mut self.rule_uses
            && *known == generation
        {
            rules.iter().for_each(|&rule| shard.add(rule as usize));
        }
    }
}

impl LastOrigin {
    fn change_to(&mut self, Publisher { caller, exchange, protocol }: Publisher<'_>) {
        (self.caller, self.publishes, self.other_shapes) = (Some((caller.id, protocol)), None, None);
        exchange[..exchange.len().min(crate::wire::MAX_SHORT_STRING)].clone_into(&mut self.exchange);
        self.labels.set(&[caller.name.as_bytes(), exchange]);
    }
}

/// Calls `add` for each counter besides publishes and shapes, with the labels that follow the tenant and the exchange.
#[inline]
fn other_counters(decision: &Decision, shape: &[u8], mut add: impl FnMut(When, Counter, &[&[u8]])) {
    let mut on_arrival = |counter, rest: &[&[u8]]| add(When::Arrived, counter, rest);
    if decision.prefix == Prefix::Unknown {
        on_arrival(Counter::UnknownPrefixes, &[key::first_word(shape)]);
    }
    for note in &decision.notes {
        match note {
            Note::Renamed(rule) => on_arrival(Counter::Renamed, &[rule.as_bytes()]),
            // It is one miss, however many rules report it.
            Note::Reported(refusal)
                if decision.refusal.is_none() && decision.reported().next() == Some(refusal) =>
            {
                MissCause::Reported(refusal.reason()).counters(shape, &mut on_arrival)
            }
            Note::Reported(refusal) => {
                on_arrival(Counter::Refused, &[refusal.reason().name().as_bytes(), b"report"])
            }
            Note::Alternate => {
                MissCause::Unroutable(UnroutableAt::Alternate).counters(shape, &mut on_arrival)
            }
            Note::Copies(_) => {}
        }
    }
    if decision.deliveries.is_empty() {
        let refused = decision.refusal.as_ref().map(|refusal| MissCause::Refused(refusal.reason()));
        let cause = refused.unwrap_or(MissCause::Unroutable(UnroutableAt::Rules));
        cause.counters(shape, |counter, rest| add(When::Missed, counter, rest));
    }
}
