//! The counts as tables, for the admin API.

use std::collections::{BTreeSet, VecDeque};

use parking_lot::MutexGuard;
use serde::Serialize;

use super::Metrics;
use super::family::Family;
use super::labels::OTHER;
use super::specs::Counter;
use crate::key;

#[derive(Debug, Serialize)]
pub struct ShapeCount {
    pub tenant: String,
    pub exchange: String,
    pub shape: String,
    pub count: u64,
}

#[derive(Debug, Serialize)]
pub struct UnknownPrefix {
    pub tenant: String,
    pub exchange: String,
    pub prefix: String,
    pub count: u64,
    /// The known prefix that it is probably a typo for.
    pub nearest: Option<String>,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Totals {
    pub publishes: u64,
    pub unroutable: u64,
    pub refused: u64,
}

/// Why a publish reached no queue, or would not have, as a label of `misses`.
#[derive(Debug, Clone, Copy)]
pub enum Miss {
    Unroutable,
    Refused,
    /// It would have been refused, but the rule is in report mode.
    Reported,
}

impl Miss {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Unroutable => "unroutable",
            Self::Refused => "refused",
            Self::Reported => "reported",
        }
    }
}

/// The busiest first. With `last`, only the series whose fourth label is that.
fn table(family: &Family, last: Option<&str>) -> Vec<ShapeCount> {
    let rows = family
        .series()
        .into_iter()
        .filter(|(labels, _, count)| *count > 0 && labels.values().nth(3).as_deref() == last);
    let mut rows: Vec<_> = rows
        .map(|(labels, _, count)| {
            let [tenant, exchange, shape] = labels.array();
            ShapeCount { tenant, exchange, shape, count }
        })
        .collect();
    rows.sort_by(|a, b| {
        (b.count, &a.tenant, &a.exchange, &a.shape).cmp(&(a.count, &b.tenant, &b.exchange, &b.shape))
    });
    rows
}

impl Metrics {
    pub fn top_shapes(&self) -> Vec<ShapeCount> {
        table(self.family(Counter::Shapes), None)
    }

    pub fn missed_shapes(&self, miss: Miss) -> Vec<ShapeCount> {
        table(self.family(Counter::Misses), Some(miss.name()))
    }

    /// `named` gives the prefixes that the rules list for a tenant and an exchange. Where they list none,
    /// those that were seen to route are used.
    pub fn unknown_prefixes(&self, named: impl Fn(&str, &str) -> Vec<String>) -> Vec<UnknownPrefix> {
        let shapes = self.top_shapes();
        let prefixes =
            shapes.iter().map(|row| (&row.exchange, key::text(key::first_word(row.shape.as_bytes()))));
        let has_routed = |(exchange, prefix): &(&String, String)| {
            self.routed.contains(self.routed.id(exchange.as_bytes(), prefix.as_bytes()))
        };
        let routed: BTreeSet<_> = prefixes.filter(has_routed).collect();
        let row = |ShapeCount { tenant, exchange, shape: prefix, count }| {
            let mut known = named(&tenant, &exchange);
            known.extend(routed.iter().filter(|(of, _)| **of == exchange).map(|(_, prefix)| prefix.clone()));
            let nearest = key::nearest(&prefix, known.iter().map(String::as_str))
                .filter(|_| prefix != OTHER)
                .map(String::from);
            (!known.contains(&prefix)).then_some(UnknownPrefix { tenant, exchange, prefix, count, nearest })
        };
        table(self.family(Counter::UnknownPrefixes), None).into_iter().filter_map(row).collect()
    }

    pub fn totals(&self) -> Totals {
        let total = |family: &Family| family.series().iter().map(|series| series.2).sum();
        Totals {
            publishes: total(self.family(Counter::Publishes)),
            unroutable: total(self.family(Counter::Unroutable)),
            refused: total(self.family(Counter::Refused)),
        }
    }

    /// The totals at each of the last seconds, oldest first.
    pub fn history(&self) -> MutexGuard<'_, VecDeque<Totals>> {
        self.history.lock()
    }
}
