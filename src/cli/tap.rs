//! `keyway tap`.

use std::io::{self, BufRead, BufReader, Write};
use std::process::ExitCode;

use clap::Args;

use super::Error;
use super::admin::Admin;
use crate::metrics::tap::Event;
use crate::policy::explain::Outcome;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  keyway tap --outcome unroutable\n  keyway tap --reported\n  keyway tap --exchange events --key 'orders.#' --json"
)]
pub struct Tap {
    #[command(flatten)]
    admin: Admin,
    /// Only publishes to this exchange
    #[arg(long)]
    exchange: Option<String>,
    /// Only keys that match this topic pattern, as published or in their final form
    #[arg(long, value_name = "PATTERN")]
    key: Option<String>,
    /// Only this outcome
    #[arg(long, value_parser = Outcome::NAMES)]
    outcome: Option<String>,
    /// Only what would be refused, were it not for report mode
    #[arg(long)]
    reported: bool,
    /// Write JSON Lines
    #[arg(long)]
    json: bool,
}

impl Tap {
    pub fn execute(self) -> Result<ExitCode, Error> {
        let reported = self.reported.then(|| "true".to_owned());
        let query = [
            ("exchange", &self.exchange),
            ("key", &self.key),
            ("outcome", &self.outcome),
            ("reported", &reported),
        ];
        let events =
            BufReader::new(self.admin.get("/v1/tap", &query.map(|(name, value)| (name, value.as_deref())))?);
        eprintln!("listening");
        for line in events.lines().map_while(Result::ok).filter(|line| !line.is_empty()) {
            if self.json {
                writeln!(io::stdout(), "{line}")?
            } else {
                describe(&serde_json::from_str(&line)?, &mut io::stdout())?
            }
        }
        Err("keyway closed the connection".into())
    }
}

/// Whatever a client chose is escaped, so that it cannot steer the terminal.
fn describe(event: &Event, out: &mut impl Write) -> io::Result<()> {
    let Event { time, tenant, exchange, key, final_key, outcome, reason, reported, deliveries, lost } = event;
    if *lost > 0 {
        writeln!(out, "({lost} lost: reading is too slow)")?;
    }
    let mut line = format!("{time} {:<10} {} {exchange:?} {key:?}", outcome.name(), tenant.escape_debug());
    line.extend((key != final_key).then(|| format!(" -> {final_key:?}")));
    line.extend(deliveries.iter().map(|delivery| format!(" | {delivery}")));
    let printable = |text: &str| text.replace(char::is_control, "\u{FFFD}");
    line.extend(reason.iter().map(|reason| format!(" | {}", printable(reason))));
    line.extend(reported.iter().map(|reason| format!(" | would be refused: {}", printable(reason))));
    writeln!(out, "{line}")
}
