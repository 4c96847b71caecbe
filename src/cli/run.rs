//! `keyway run`.

use std::io::IsTerminal;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{ArgGroup, Args, ValueEnum};
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::Error;
use crate::app::{self, RulesFile, Settings};
use crate::config::Config;
use crate::config::schema::{Listen, ListenAddress, Secret};
use crate::policy::Snapshot;

/// Past so many unwritten lines, new ones are dropped: a stuck log reader must not stop the messages.
const LOG_BACKLOG: usize = 4096;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  keyway run --config rules.toml\n  keyway run --upstream amqp://rabbit:5672/%2F"
)]
#[command(group(ArgGroup::new("rules").required(true)))]
pub struct Run {
    /// The rules file. It is reloaded when it changes
    #[arg(long, env = "KEYWAY_CONFIG", value_name = "FILE", group = "rules")]
    config: Option<PathBuf>,
    /// Only observe: relay every login to this broker, and change or refuse nothing
    #[arg(long, env = "KEYWAY_UPSTREAM", value_name = "URL", group = "rules", hide_env_values = true)]
    upstream: Option<String>,
    /// Where to listen for AMQP [default: from the rules, or 127.0.0.1:5673]
    #[arg(long, env = "KEYWAY_AMQP", value_name = "ADDR")]
    amqp: Option<ListenAddress>,
    /// Where to listen for HTTP publishes [default: from the rules, or 127.0.0.1:8673]
    #[arg(long, env = "KEYWAY_HTTP", value_name = "ADDR")]
    http: Option<ListenAddress>,
    /// Where to serve metrics, probes and reloads [default: from the rules, or 127.0.0.1:9673]
    #[arg(long, env = "KEYWAY_ADMIN", value_name = "ADDR")]
    admin: Option<ListenAddress>,
    /// Guards the status page, tap, suggest and reloads [default: `admin_token` from the rules]
    #[arg(long, env = "KEYWAY_ADMIN_TOKEN", value_name = "TOKEN", hide_env_values = true)]
    #[arg(value_parser = |text: &str| Secret::try_from(text.to_owned()))]
    admin_token: Option<Secret>,
    /// Threads that carry messages [default: the CPUs that this process may use]
    #[arg(long, env = "KEYWAY_THREADS", value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// off, error, warn, info, debug or trace
    #[arg(long, env = "KEYWAY_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
    /// How logs look. They go to stderr
    #[arg(long, env = "KEYWAY_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl Run {
    pub fn execute(self) -> Result<ExitCode, Error> {
        let mut file = self.config.clone().map(RulesFile::new);
        let snapshot = match &mut file {
            Some(file) => file.load()?,
            None => Snapshot::compile(&Config::observing(self.upstream.as_deref().unwrap_or_default())?)?,
        };
        let settings = Settings {
            amqp: self.amqp.unwrap_or(snapshot.listen.amqp).0,
            http: self.http.unwrap_or(snapshot.listen.http).0,
            admin: self.admin.unwrap_or(snapshot.listen.admin).0,
            admin_token: self.admin_token,
            threads: self.threads.map_or_else(std::thread::available_parallelism, Ok)?,
        };
        let _flushed_on_drop = self.start_logs();
        warn_of_overrides(&snapshot, &settings);
        app::run(snapshot, file, &settings)?;
        Ok(ExitCode::SUCCESS)
    }

    fn start_logs(&self) -> WorkerGuard {
        let (writer, guard) =
            NonBlockingBuilder::default().buffered_lines_limit(LOG_BACKLOG).finish(std::io::stderr());
        let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
        let lines = match self.log_format {
            LogFormat::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
        };
        // Only keyway's own events: a library's could hold credentials.
        tracing_subscriber::registry()
            .with(lines)
            .with(Targets::new().with_target("keyway", self.log_level))
            .init();
        guard
    }
}

/// The container image sets all three address variables, so they can override the rules without the user knowing.
fn warn_of_overrides(rules: &Snapshot, settings: &Settings) {
    let default = Listen::default();
    for (name, ListenAddress(ignored), ListenAddress(default), used) in [
        ("amqp", rules.listen.amqp, default.amqp, settings.amqp),
        ("http", rules.listen.http, default.http, settings.http),
        ("admin", rules.listen.admin, default.admin, settings.admin),
    ] {
        if ignored != default && ignored != used {
            let variable = name.to_uppercase();
            tracing::warn!(%ignored, %used, "--{name} or KEYWAY_{variable} overrides `{name}` under [listen]");
        }
    }
}
