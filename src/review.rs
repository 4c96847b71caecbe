//! What rules mean over all keys: warnings, differences, and the steps of one publish.
//!
//! The pattern algebra only picks the keys that are worth trying. What becomes of each is always the
//! snapshot's own decision.

pub mod diff;
pub mod fields;
mod scope;
pub mod steps;
#[cfg(test)]
mod tests;
pub mod warnings;

use std::path::Path;

use crate::config::{Config, Diagnostics, Sources};
use crate::policy::Snapshot;

/// A rules file, as written and as compiled.
pub struct Rules {
    pub config: Config,
    pub snapshot: Snapshot,
}

impl Rules {
    pub fn load(path: &Path, sources: &mut Sources) -> Result<Self, Diagnostics> {
        Self::compile(Config::load(path, sources)?)
    }

    pub fn compile(config: Config) -> Result<Self, Diagnostics> {
        Ok(Self { snapshot: Snapshot::compile(&config)?, config })
    }
}
