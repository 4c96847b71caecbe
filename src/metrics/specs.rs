//! The counters whose labels a client can influence. Their capacities leave room for the rest within 2,000 series.

pub struct Spec {
    pub name: &'static str,
    pub help: &'static str,
    pub labels: &'static [&'static str],
    /// How many labels, from the first, a client can influence. The rest have few values.
    pub open_labels: usize,
    pub capacity: usize,
}

#[derive(Debug, Clone, Copy)]
pub enum Counter {
    Publishes,
    Shapes,
    UnknownPrefixes,
    Unroutable,
    Refused,
    Renamed,
    Misses,
}

impl Counter {
    pub const COUNT: usize = 7;
    pub const SPECS: [&Spec; Self::COUNT] =
        [&PUBLISHES, &SHAPES, &UNKNOWN_PREFIXES, &UNROUTABLE, &REFUSED, &RENAMED, &MISSES];
}

pub const PUBLISHES: Spec = Spec {
    name: "keyway_publishes_total",
    help: "Publishes received.",
    labels: &["tenant", "exchange", "protocol"],
    open_labels: 2,
    capacity: 300,
};
const SHAPES: Spec = Spec {
    name: "keyway_key_publishes_total",
    help: "Publishes by the shape of their routing key, which is the key with its ids folded.",
    labels: &["tenant", "exchange", "shape"],
    open_labels: 3,
    capacity: 750,
};
pub const UNKNOWN_PREFIXES: Spec = Spec {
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
    capacity: 100,
};
/// For the admin API only.
const MISSES: Spec = Spec {
    name: "misses",
    help: "Publishes that were unroutable, refused or reported, by shape.",
    labels: &["tenant", "exchange", "shape", "outcome"],
    open_labels: 3,
    // In report mode every shape may be counted as a miss, and the real misses still need room.
    capacity: SHAPES.capacity + 500,
};
