//! Rules, in report mode, that would admit the traffic seen so far and little else.

mod patterns;
mod write;

use std::collections::{BTreeMap, BTreeSet};

use crate::key;
use crate::metrics::OTHER;
use crate::metrics::needs::Need;
use crate::metrics::report::{Miss, ShapeCount};
use crate::state::AppState;
use patterns::{pattern_of, pattern_of_binding};

/// Patterns by exchange.
type KeyGrants = BTreeMap<String, BTreeSet<String>>;

#[derive(Default)]
struct Tenant {
    publish: KeyGrants,
    subscribe: KeyGrants,
    queues: BTreeSet<String>,
    declare: BTreeSet<String>,
    replies: bool,
}

#[derive(Default)]
struct Suggestion {
    tenants: BTreeMap<String, Tenant>,
    /// The types that exchanges were declared with.
    types: BTreeMap<String, String>,
    contracts: KeyGrants,
    /// Lines for the comment at the top.
    remarks: BTreeSet<String>,
}

pub fn rules(app: &AppState) -> String {
    let metrics = &app.metrics;
    let mut suggestion = Suggestion::default();
    let mut missed = BTreeMap::<_, u64>::new();
    // A publish that was only reported was still delivered, so the suggested rules must grant it.
    for row in [Miss::Unroutable, Miss::Refused].into_iter().flat_map(|miss| metrics.missed_shapes(miss)) {
        if row.shape == OTHER {
            suggestion.remarks.insert(
                "Incomplete: too many shapes were unroutable to tell them all from the routed ones.".into(),
            );
        }
        *missed.entry((row.tenant, row.exchange, row.shape)).or_default() += row.count;
    }
    for ShapeCount { tenant, exchange, shape, count } in metrics.top_shapes() {
        if [&tenant, &exchange, &shape].iter().any(|label| *label == OTHER) {
            suggestion
                .remarks
                .insert(format!("Incomplete: {tenant:?} sent {exchange:?} more shapes than keyway keeps."));
        } else if missed
            .get(&(tenant.clone(), exchange.clone(), shape.clone()))
            .is_some_and(|missed| *missed >= count)
        {
            suggestion.remarks.insert(format!(
                "Left out, as it was always unroutable or refused: {shape:?} from {tenant:?} to {exchange:?}."
            ));
        } else {
            suggestion.add(tenant, Need::Publish { exchange, key: Some(shape) });
        }
    }
    let (needs, has_overflowed) = metrics.needs.list();
    suggestion.remarks.extend(
        has_overflowed
            .then(|| "Incomplete: there were more declares, binds and CC keys than keyway keeps.".into()),
    );
    needs.into_iter().for_each(|(tenant, need)| suggestion.add(tenant, need));
    suggestion.write(&app.snapshot())
}

impl Suggestion {
    fn add(&mut self, tenant: String, need: Need) {
        let tenant = self.tenants.entry(tenant).or_default();
        match need {
            Need::Publish { exchange, key: Some(key) }
                if exchange.is_empty() && key::is_reply_address(key.as_bytes()) =>
            {
                tenant.replies = true
            }
            Need::Publish { exchange, key } => {
                let pattern = key.as_deref().map(pattern_of);
                if let Some(pattern) = &pattern {
                    self.contracts.entry(exchange.clone()).or_default().insert(pattern.clone());
                }
                tenant.publish.entry(exchange).or_default().insert(pattern.unwrap_or_else(|| "#".into()));
            }
            Need::Subscribe { exchange, key } => {
                _ = tenant.subscribe.entry(exchange).or_default().insert(pattern_of_binding(&key))
            }
            Need::Queue(name) => _ = tenant.queues.insert(pattern_of(&name)),
            // A grant with no keys is enough to ask whether the exchange exists.
            Need::Exchange { name, kind: None } => _ = tenant.subscribe.entry(name).or_default(),
            Need::Exchange { name, kind: Some(kind) } => {
                tenant.declare.insert(pattern_of(&name));
                self.types.insert(name, kind);
            }
        }
    }
}
