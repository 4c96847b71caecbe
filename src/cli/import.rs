//! `keyway import`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;

use super::Error;
use crate::config::Sources;
use crate::config::import::{self, Options};

#[derive(Args)]
pub struct Import {
    /// From `rabbitmqctl export_definitions` or the management API's /api/definitions
    #[arg(value_name = "DEFINITIONS.json")]
    definitions: PathBuf,
    /// Which vhost, if the export has several
    #[arg(long)]
    vhost: Option<String>,
    /// The broker's URL to write into the rules [default: amqp://localhost:5672 with the vhost]
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    /// Let keyway route the whole graph, down to the queues
    #[arg(long)]
    local: bool,
}

impl Import {
    pub fn execute(self) -> Result<ExitCode, Error> {
        let in_file = |error: &dyn std::fmt::Display| format!("{}: {error}", self.definitions.display());
        let text = Sources::default().read(&self.definitions).map_err(|error| in_file(&error))?;
        let options =
            Options { vhost: self.vhost.clone(), upstream: self.upstream.clone(), local: self.local };
        let imported = import::import(&text, &options).map_err(|error| in_file(&error))?;
        imported.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        std::io::stdout().write_all(imported.rules.as_bytes())?;
        Ok(ExitCode::SUCCESS)
    }
}
