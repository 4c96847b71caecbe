//! `keyway probe`.

use std::process::ExitCode;
use std::time::Duration;

use clap::Args;

use super::Error;
use super::admin::Listener;

#[derive(Args)]
#[command(after_help = "Examples:\n  keyway probe\n  keyway probe --ready --admin 127.0.0.1:9673")]
pub struct ProbeCommand {
    #[command(flatten)]
    listener: Listener,
    /// Also fail while a tenant's home broker is down or a shutdown has begun
    #[arg(long)]
    ready: bool,
    /// Fail after this long without an answer
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

impl ProbeCommand {
    pub fn execute(self) -> Result<ExitCode, Error> {
        let path = if self.ready { "/readyz" } else { "/healthz" };
        let answer = std::io::read_to_string(self.listener.get(path, &[], None, Some(self.timeout))?)?;
        super::print(answer.as_bytes())
    }
}
