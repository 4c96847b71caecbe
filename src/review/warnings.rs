//! What is legal in a rules file, but probably wrong.

mod routing;
mod spelling;
mod tenants;

use super::Rules;
use crate::config::Problems;
use crate::config::schema::{Exchange, Text};

/// Each search has a bound. Where one is hit, nothing is said, so a warning is never a guess.
pub fn warnings(rules: &Rules) -> Problems {
    let mut warnings = Problems::default();
    spelling::check(rules, &mut warnings);
    routing::check(rules, &mut warnings);
    tenants::check(rules, &mut warnings);
    warnings
}

/// Every `[exchanges]` section, shared or a tenant's own.
fn sections(rules: &Rules) -> impl Iterator<Item = (&Text, &Exchange)> {
    let rules = &rules.config.rules;
    rules.exchanges.iter().chain(rules.tenants.values().flat_map(|tenant| &tenant.exchanges))
}
