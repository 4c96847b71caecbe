//! Which policy applies to an exchange or a queue, as far as an export tells.

use serde_json::Value;

use super::definitions::{Arguments, Definitions, Exchange, Policy, Queue};
use super::pattern::Pattern;

/// Highest priority first.
pub struct Policies<'a>(Vec<(Pattern, &'a Policy)>);

/// The definitions of which one applies. `None` stands for no policy.
pub struct Candidates<'a>(Vec<Option<&'a Arguments>>);

impl<'a> Policies<'a> {
    pub fn new(definitions: &'a Definitions) -> Self {
        let mut all = Vec::from_iter(definitions.policies.iter().map(|it| (Pattern::new(&it.pattern), it)));
        all.sort_by_key(|(_, policy)| std::cmp::Reverse(policy.priority));
        Self(all)
    }

    pub fn of_exchange(&self, exchange: &Exchange) -> Candidates<'a> {
        self.candidates(&exchange.name, |scope| Some(matches!(scope, "all" | "exchanges")))
    }

    pub fn of_queue(&self, queue: &Queue) -> Candidates<'a> {
        let kind = queue.arguments.get("x-queue-type").and_then(Value::as_str);
        self.candidates(&queue.name, |scope| match scope {
            "all" | "queues" => Some(true),
            "exchanges" => Some(false),
            // Such as `quorum_queues` or `streams`.
            scope => kind.map(|kind| scope.starts_with(kind)),
        })
    }

    /// Only the matching policy of the highest priority applies, whatever it holds. Among equals, it can be any.
    fn candidates(&self, name: &str, covers: impl Fn(&str) -> Option<bool>) -> Candidates<'a> {
        let (mut found, mut floor) = (Vec::new(), None);
        for (pattern, policy) in &self.0 {
            let covers = covers(policy.apply_to.as_deref().unwrap_or("all"));
            if Some(policy.priority) >= floor && covers != Some(false) && pattern.may_match(name) {
                found.push(Some(&policy.definition));
                if covers.is_some() && pattern.surely_matches(name) {
                    floor = Some(policy.priority);
                }
            }
        }
        found.extend(floor.is_none().then_some(None));
        Candidates(found)
    }
}

impl<'a> Candidates<'a> {
    /// What each of them sets it to.
    pub fn values(&self, setting: &str) -> impl Iterator<Item = Option<&'a Value>> {
        self.0.iter().map(move |definition| (*definition)?.get(setting))
    }
}
