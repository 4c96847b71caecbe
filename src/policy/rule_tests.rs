//! The `[[tests]]` of a rules file.

use super::explain::{Explained, Explanation, Question, Target};
use super::{Scratch, Snapshot};
use crate::config::schema::{Expectation, ExpectedDelivery};
use crate::config::{Config, Diagnostics, Problems};

impl Snapshot {
    pub fn run_tests(&self, config: &Config) -> Result<(), Diagnostics> {
        let (mut problems, mut scratch) = (Problems::default(), Scratch::default());
        for test in &config.rules.tests {
            let (tenant, headers) = (test.tenant.clone(), test.headers.clone());
            let question = Question {
                tenant,
                exchange: test.exchange.clone(),
                routing_key: test.key.as_str().into(),
                headers,
            };
            let failures = self
                .explain(&question, &mut scratch)
                .map(|actual| mismatches(test.expect.get_ref(), &actual));
            let failures = failures.unwrap_or_else(|error| vec![error]);
            if !failures.is_empty() {
                problems
                    .add(&test.expect, format!("test of key `{}` failed: {}", test.key, failures.join("; ")));
            }
        }
        if problems.is_empty() { Ok(()) } else { Err(config.locate(problems)) }
    }
}

fn mismatches(expected: &Expectation, actual: &Explanation) -> Vec<String> {
    let (reason, mut found) = (actual.reason.as_deref().unwrap_or_default(), Vec::new());
    let why = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
    if let Some(outcome) = expected.outcome.filter(|outcome| *outcome != actual.outcome) {
        found.push(format!("expected outcome {}, found {}{why}", outcome.name(), actual.outcome.name()));
    }
    if let Some(key) = expected.key.as_ref().filter(|key| **key != actual.routing_key) {
        found.push(format!("expected key {key:?}, found {:?}", actual.routing_key));
    }
    if let Some(words) = expected
        .reason
        .as_ref()
        .filter(|words| !reason.contains(*words) && actual.code != Some(words.as_str()))
    {
        found.push(format!("expected reason {words:?}, found {}{why}", actual.code.unwrap_or("none")));
    }
    if let Some(deliveries) =
        expected.deliveries.as_ref().filter(|deliveries| !are_same(deliveries, &actual.deliveries))
    {
        let [wanted, made] = [
            deliveries.iter().map(describe).collect::<Vec<_>>(),
            actual.deliveries.iter().map(ToString::to_string).collect(),
        ];
        found.push(format!("expected deliveries [{}], found [{}]", wanted.join("; "), made.join("; ")));
    }
    found
}

/// In any order. What an expectation leaves out can be anything.
fn are_same(expected: &[ExpectedDelivery], actual: &[Explained]) -> bool {
    let fits = |wanted: &ExpectedDelivery, made: &Explained| {
        let (exchange, queue) = match &made.target {
            Target::Exchange(name) => (Some(name), None),
            Target::Queue(name) => (None, Some(name)),
        };
        let pairs = [
            (&wanted.upstream, Some(&made.upstream)),
            (&wanted.exchange, exchange),
            (&wanted.queue, queue),
            (&wanted.key, Some(&made.routing_key)),
        ];
        pairs.iter().all(|(wanted, made)| wanted.is_none() || wanted.as_ref() == *made)
    };
    let candidates: Vec<Vec<_>> = expected
        .iter()
        .map(|wanted| (0..actual.len()).filter(|&made| fits(wanted, &actual[made])).collect())
        .collect();
    let mut owners = vec![None; actual.len()];
    expected.len() == actual.len()
        && (0..expected.len())
            .all(|wanted| claim(wanted, &candidates, &mut owners, &mut vec![false; actual.len()]))
}

/// Bipartite matching: finds a delivery for the expectation `wanted`, moving an earlier one to another if need be.
fn claim(wanted: usize, candidates: &[Vec<usize>], owners: &mut [Option<usize>], tried: &mut [bool]) -> bool {
    let own = || candidates[wanted].iter().copied();
    let found = own().find(|&made| owners[made].is_none()).or_else(|| {
        own().find(|&made| {
            !std::mem::replace(&mut tried[made], true)
                && owners[made].is_some_and(|owner| claim(owner, candidates, owners, tried))
        })
    });
    found.inspect(|&made| owners[made] = Some(wanted)).is_some()
}

fn describe(delivery: &ExpectedDelivery) -> String {
    let parts = [
        ("on", &delivery.upstream),
        ("exchange", &delivery.exchange),
        ("queue", &delivery.queue),
        ("with key", &delivery.key),
    ];
    parts
        .iter()
        .filter_map(|(word, part)| Some(format!("{word} {:?}", part.as_ref()?)))
        .collect::<Vec<_>>()
        .join(" ")
}
