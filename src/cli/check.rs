//! `keyway check`.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;

use super::Error;
use crate::app::RulesFile;

#[derive(Args)]
pub struct Check {
    /// The rules file
    #[arg(long, env = "KEYWAY_CONFIG", value_name = "FILE")]
    config: PathBuf,
}

impl Check {
    pub fn execute(self) -> Result<ExitCode, Error> {
        RulesFile::new(self.config.clone()).load()?;
        println!("{}: ok", self.config.display());
        Ok(ExitCode::SUCCESS)
    }
}
