//! One publish, step by step, with the lines of the rules that decided it.

use std::ops::Range;

use super::Rules;
use super::scope::{Scope, grant_tries, keys_of, names_exchange, normalizer_of};
use crate::config::schema::{Exchange, ExchangeKind, Outcome};
use crate::key::{self, text};
use crate::matcher;
use crate::policy::explain::Question;
use crate::policy::{Decision, Note, Reason, Refusal, Scratch};

const NEAREST: usize = 3;

/// Each step's name and what happened in it. The error says what is wrong with the question.
pub fn of_publish(rules: &Rules, question: &Question) -> Result<Vec<(&'static str, String)>, String> {
    let (caller, decision) = rules.snapshot.answer(question, &mut Scratch::default())?;
    let scope = Scope::new(rules, &caller.name, &question.exchange);
    let mut steps = Steps { scope: &scope, decision: &decision, list: Vec::new() };
    steps.step(
        "publish",
        format!(
            "{:?} to exchange {:?}, as tenant {:?}",
            question.routing_key, question.exchange, caller.name
        ),
    );
    steps.add_key(question.routing_key.as_bytes());
    if steps.add_checks() {
        steps.add_routing();
    }
    let explanation = rules.snapshot.describe(&decision);
    explanation.deliveries.iter().for_each(|delivery| steps.step("deliver", delivery.to_string()));
    let reason = explanation.reason.map(|reason| format!(": {reason}")).unwrap_or_default();
    steps.step("outcome", format!("{}{reason}", explanation.outcome.name()));
    Ok(steps.list)
}

struct Steps<'a> {
    scope: &'a Scope<'a>,
    decision: &'a Decision,
    list: Vec<(&'static str, String)>,
}

impl Steps<'_> {
    fn step(&mut self, name: &'static str, what: String) {
        self.list.push((name, what));
    }

    fn line(&self, span: Range<usize>) -> String {
        format!("(line {})", self.scope.rules.config.line_of(span.start))
    }

    fn add_key(&mut self, published: &[u8]) {
        if self.scope.entry.is_some_and(|entry| !entry.normalize.is_empty()) {
            let normal = normalizer_of(self.scope.entry).apply(published);
            self.step(
                "normalize",
                if *normal == *published { "no change".into() } else { format!("{:?}", text(&normal)) },
            );
        }
        for (rule, span) in self.used_rules(true) {
            self.step("rename", format!("{:?}, by {rule} {}", text(&self.decision.key), self.line(span)));
        }
    }

    fn used_rules(&self, renames: bool) -> Vec<(String, Range<usize>)> {
        let snapshot = &self.scope.rules.snapshot;
        let used = self
            .decision
            .used
            .iter()
            .map(|&rule| (&snapshot.rule_names[rule as usize], &snapshot.rule_spans[rule as usize]));
        let describe = |rule: &crate::policy::RuleName| {
            if renames { rule.text.to_string() } else { format!("{}: {}", rule.exchange, rule.text) }
        };
        used.filter(|(rule, _)| rule.is_rename == renames)
            .map(|(rule, span)| (describe(rule), span.clone()))
            .collect()
    }

    /// False if a check refuses the publish.
    fn add_checks(&mut self) -> bool {
        let decision = self.decision;
        let verdict = |reason: Reason| {
            let reported = decision.notes.iter().find_map(|note| match note {
                Note::Reported(refusal) if refusal.reason() == reason => {
                    Some(format!("only reported: {refusal}"))
                }
                _ => None,
            });
            let is_this_step =
                |refusal: &&Refusal| refusal.reason() == reason && !matches!(refusal, Refusal::Internal(_));
            reported.or(decision.refusal.as_deref().filter(is_this_step).map(|_| "refused".to_owned()))
        };
        self.step("grant", verdict(Reason::Forbidden).unwrap_or_else(|| self.grant()));
        let reached_contract =
            decision.refusal.as_ref().is_none_or(|refusal| refusal.reason() == Reason::Contract);
        if reached_contract && self.scope.entry.is_some_and(|entry| entry.contract.is_some()) {
            self.step("contract", verdict(Reason::Contract).unwrap_or_else(|| "kept".into()));
        }
        decision.refusal.is_none()
    }

    fn grant(&self) -> String {
        let Scope { login, exchange, .. } = self.scope;
        let scratch = &mut matcher::Scratch::default();
        let mut grants = self
            .scope
            .tenant
            .iter()
            .flat_map(|tenant| &tenant.publish)
            .filter(|grant| names_exchange(grant, login, exchange));
        match grants.find(|grant| {
            grant_tries(grant, login).map(|trie| trie.is_match(&self.decision.key, scratch)) == [true, false]
        }) {
            Some(grant) => format!(
                "allowed by the grant for {:?} {}",
                grant.exchange.as_str(),
                self.line(grant.exchange.span())
            ),
            None if self.scope.tenant.is_some_and(|tenant| tenant.unrestricted) => {
                "the tenant is unrestricted".into()
            }
            None if self.is_granted_reply() => "allowed as a reply".into(),
            None => "not reached".into(),
        }
    }

    fn is_granted_reply(&self) -> bool {
        self.scope.tenant.is_some_and(|tenant| tenant.replies)
            && self.scope.exchange.is_empty()
            && key::is_reply_address(&self.decision.key)
    }

    fn add_routing(&mut self) {
        if self.scope.entry.is_none_or(|entry| entry.kind.is_none()) {
            return self.step("route", "relayed: the home broker routes it".into());
        }
        let matched = self.used_rules(false);
        for (rule, span) in &matched {
            self.step("match", format!("{rule} {}", self.line(span.clone())));
        }
        if self.decision.outcome() == Outcome::Routed && !self.decision.notes.contains(&Note::Alternate) {
            return;
        }
        // The exchanges that it entered: by the publish, by a binding that matched, or as the alternate of one that missed.
        let mut entered = vec![self.scope.exchange.as_str()];
        for index in 0.. {
            let Some(&name) = entered.get(index) else { break };
            let Some((_, exchange)) =
                self.scope.rules.section(&self.scope.login, name).filter(|(_, it)| it.kind.is_some())
            else {
                continue;
            };
            let taken: Vec<_> = exchange
                .bindings
                .iter()
                .filter(|binding| matched.iter().any(|(_, span)| *span == binding.span()))
                .collect();
            let onward = taken.iter().filter_map(|binding| binding.get_ref().to.get_ref().local.as_ref());
            for next in onward.chain(exchange.alternate.iter().filter(|_| taken.is_empty())) {
                entered.extend((!entered.contains(&next.as_str())).then_some(next.as_str()));
            }
            if taken.is_empty() {
                self.tell_miss(name, exchange);
            }
        }
    }

    fn tell_miss(&mut self, name: &str, exchange: &Exchange) {
        let alternate = exchange
            .alternate
            .as_ref()
            .map(|it| format!(", so it goes to the alternate {:?} {}", it.as_str(), self.line(it.span())));
        self.step("miss", format!("{name}: no binding matches{}", alternate.unwrap_or_default()));
        let key = text(&self.decision.key);
        let keyed =
            exchange.bindings.iter().filter(|_| exchange.kind.is_some_and(ExchangeKind::routes_by_key));
        let mut ranked: Vec<_> = keyed
            .filter_map(|binding| {
                let pattern = binding.get_ref().key.as_ref()?.as_str();
                let followed = keys_of(exchange.kind, binding.get_ref()).words_followed(key.as_bytes());
                let distance_to_key = |word: &str| {
                    key.split('.').map(|other| strsim::osa_distance(word, other)).min().unwrap_or(0)
                };
                let distance: usize =
                    pattern.split('.').filter(|word| !matches!(*word, "*" | "#")).map(distance_to_key).sum();
                Some((distance, std::cmp::Reverse(followed), binding.span().start, pattern))
            })
            .collect();
        ranked.sort_unstable();
        for (_, std::cmp::Reverse(followed), start, pattern) in ranked.into_iter().take(NEAREST) {
            let failure = match key::words(key.as_bytes()).nth(followed) {
                Some(word) => format!("fails at word {}, {:?}", followed + 1, text(word)),
                None => "needs another ending".into(),
            };
            self.step("nearest", format!("{pattern} {} {failure}", self.line(start..start)));
        }
    }
}
