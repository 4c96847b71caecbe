//! Patterns that do not mean what they seem to.

use crate::config::Problems;
use crate::config::schema::{ExchangeKind, Text};
use crate::key::normalize::Normalizer;
use crate::key::text;
use crate::review::Rules;
use crate::review::scope::normalizer_of;

pub fn check(rules: &Rules, warnings: &mut Problems) {
    for (_, exchange) in rules.sections() {
        let normalizer = normalizer_of(Some(exchange));
        for key in exchange.bindings.iter().filter_map(|binding| binding.get_ref().key.as_ref()) {
            match exchange.kind {
                Some(ExchangeKind::Direct)
                    if key.as_str().split('.').any(|word| matches!(word, "*" | "#")) =>
                {
                    warnings.add(
                        key,
                        "a direct exchange has no wildcards; this matches only these very characters",
                    );
                }
                Some(ExchangeKind::Direct | ExchangeKind::Topic) if key.as_str().contains("{tenant}") => {
                    warnings.add(key, "`{tenant}` means nothing in a binding's key; write `*`, and let the grants tell tenants apart");
                }
                Some(ExchangeKind::Direct) if exchange.rename.is_empty() => {
                    check_normal(key, normalizer, warnings)
                }
                Some(ExchangeKind::Topic) if exchange.rename.is_empty() => {
                    check_pattern(key, normalizer, warnings)
                }
                // A rename can make any key.
                Some(ExchangeKind::Topic) => check_pattern(key, Normalizer::default(), warnings),
                _ => {}
            }
        }
        let patterns = exchange.contract.iter().flat_map(|contract| &contract.keys).flatten();
        for pattern in patterns.chain(exchange.rename.iter().map(|rename| &rename.from)) {
            if pattern.as_str().contains("{tenant}") {
                warnings.add(pattern, "`{tenant}` means nothing here; write `*`");
            } else {
                check_pattern(pattern, normalizer, warnings);
            }
        }
    }
    for (name, tenant) in &rules.config.rules.tenants {
        for grant in tenant.publish.iter().chain(&tenant.subscribe) {
            let normalizer = normalizer_of(
                rules.section(name.as_str(), grant.exchange.as_str()).map(|(_, section)| section),
            );
            for pattern in grant.keys.iter().flatten().chain(&grant.except) {
                check_pattern(pattern, normalizer, warnings);
            }
            check_pattern(&grant.exchange, Normalizer::default(), warnings);
            if grant.exchange.as_str() == "amq.default" {
                warnings.add(&grant.exchange, "this grants nothing; write `\"\"` for the default exchange");
            }
        }
        for pattern in tenant.queues.iter().chain(&tenant.declare) {
            check_pattern(pattern, Normalizer::default(), warnings);
        }
    }
}

fn check_pattern(pattern: &Text, normalizer: Normalizer, warnings: &mut Problems) {
    match pattern.as_str().split('.').find(|word| word.len() > 1 && word.contains(['*', '#'])) {
        Some(word) => warnings
            .add(pattern, format!("`{word}` is a plain word; only a whole word `*` or `#` is a wildcard")),
        None => check_normal(pattern, normalizer, warnings),
    }
}

fn check_normal(pattern: &Text, normalizer: Normalizer, warnings: &mut Problems) {
    let normal = text(&normalizer.apply(pattern.as_str().as_bytes()));
    if normal != pattern.as_str() {
        warnings.add(pattern, format!("no normalized key can match this; write `{normal}`"));
    }
}

/// Whether [`check`] warns of this key, or would if the exchange had no rename.
pub fn is_unmatchable(key: &Text, normalizer: Normalizer) -> bool {
    *normalizer.apply(key.as_str().as_bytes()) != *key.as_str().as_bytes()
        || key.as_str().contains("{tenant}")
}
