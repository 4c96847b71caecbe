//! `keyway import`.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;

use super::Error;
use super::report::{self, Severity};
use crate::config::Sources;
use crate::config::import::{self, Options};

#[derive(Args)]
#[command(
    after_help = "Examples:\n  keyway import definitions.json --vhost shop > rules.toml\n  keyway import definitions.json --local --upstream amqp://rabbit"
)]
pub struct Import {
    /// From `rabbitmqctl export_definitions` or the management API's /api/definitions
    #[arg(value_name = "DEFINITIONS.json")]
    definitions: PathBuf,
    /// Which vhost, if the export has several or does not name its own
    #[arg(long)]
    vhost: Option<String>,
    /// The broker's URL to write into the rules [default: amqp://localhost:5672 with the vhost]
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    /// Let keyway route the whole graph, down to the queues, for the users whose permissions allow it
    #[arg(long)]
    local: bool,
    /// With --local: route for every login, so that the broker no longer checks permissions on those exchanges
    #[arg(long, requires = "local")]
    ignore_permissions: bool,
}

impl Import {
    pub fn execute(self) -> Result<ExitCode, Error> {
        let in_file = |error: &dyn std::fmt::Display| format!("{}: {error}", self.definitions.display());
        let text = Sources::default().read(&self.definitions).map_err(|error| in_file(&error))?;
        let options = Options {
            vhost: self.vhost.clone(),
            upstream: self.upstream.clone(),
            local: self.local,
            ignore_permissions: self.ignore_permissions,
        };
        let imported = import::import(&text, &options).map_err(|error| in_file(&error))?;
        imported.warnings.iter().for_each(|warning| report::say(Severity::Warning, warning));
        super::print(imported.rules.as_bytes())
    }
}
