//! What is legal in a rules file, but probably wrong.

mod renames;
mod routing;
mod spelling;
mod tenants;
mod unused;

use super::Rules;
use crate::config::Problems;

/// Each search has a step limit. One that reaches it gives no warning, so a warning is never a guess.
pub fn warnings(rules: &Rules) -> Problems {
    let mut warnings = Problems::default();
    spelling::check(rules, &mut warnings);
    routing::check(rules, &mut warnings);
    renames::check(rules, &mut warnings);
    tenants::check(rules, &mut warnings);
    unused::check(rules, &mut warnings);
    warnings
}
