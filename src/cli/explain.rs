//! `keyway explain`.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;

use super::Error;
use crate::config::Sources;
use crate::policy::explain::Question;
use crate::policy::{Scratch, Snapshot};
use crate::review::{Rules, steps};

const MAX_LINE_BYTES: u64 = 1 << 20;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  keyway explain --config rules.toml --tenant acme events Orders/Acme/Paid -H format=pdf\n  keyway explain --config rules.toml --jsonl < questions.jsonl"
)]
pub struct Explain {
    /// The rules file
    #[arg(long, env = "KEYWAY_CONFIG", value_name = "FILE")]
    config: PathBuf,
    /// Who publishes. Not needed when the rules have one tenant
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// Read {"tenant"?, "exchange", "routing_key", "headers"?} lines, and write one JSON line for each
    #[arg(long, conflicts_with_all = ["exchange", "header"])]
    jsonl: bool,
    #[arg(required_unless_present = "jsonl")]
    exchange: Option<String>,
    #[arg(required_unless_present = "jsonl")]
    key: Option<String>,
    /// A message header. The value is JSON if it reads as JSON, and text otherwise
    #[arg(short = 'H', long, value_name = "NAME=VALUE", value_parser = parse_header)]
    header: Vec<(String, serde_json::Value)>,
}

fn parse_header(text: &str) -> Result<(String, serde_json::Value), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE")?;
    Ok((name.to_owned(), serde_json::from_str(value).unwrap_or_else(|_| value.into())))
}

impl Explain {
    pub fn execute(self) -> Result<ExitCode, Error> {
        let rules = Rules::load(&self.config, &mut Sources::new(true))?;
        let (Some(exchange), Some(routing_key)) = (self.exchange, self.key) else {
            return explain_lines(&rules.snapshot, self.tenant);
        };
        let question = Question {
            tenant: self.tenant,
            exchange,
            routing_key,
            headers: serde_json::from_value(self.header.into_iter().collect())?,
        };
        steps::of_publish(&rules, &question)?
            .iter()
            .try_for_each(|(step, what)| writeln!(io::stdout(), "{step:<10} {what}"))?;
        Ok(ExitCode::SUCCESS)
    }
}

/// A bad line gets an `error` line in its place, so that answers stay beside their questions.
fn explain_lines(snapshot: &Snapshot, tenant: Option<String>) -> Result<ExitCode, Error> {
    let mut input = BufReader::new(io::stdin());
    let mut out = BufWriter::new(io::stdout().lock());
    let mut scratch = Scratch::default();
    let mut line = Vec::new();
    let mut code = ExitCode::SUCCESS;
    for number in 1.. {
        // A caller may write one line and wait, so the answer must not stay in the buffer.
        if !input.buffer().contains(&b'\n') {
            out.flush()?;
        }
        line.clear();
        match input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64 {
            0 => break,
            MAX_LINE_BYTES => return Err(format!("line {number} is longer than 1 MiB").into()),
            _ => {}
        }
        let Some(text) = crate::wire::json::line_content(&line) else { continue };
        let explained =
            serde_json::from_slice(text).map_err(|error| error.to_string()).and_then(|question: Question| {
                snapshot.explain(
                    &Question { tenant: question.tenant.or_else(|| tenant.clone()), ..question },
                    &mut scratch,
                )
            });
        match explained {
            Ok(explanation) => serde_json::to_writer(&mut out, &explanation).map_err(io::Error::from)?,
            Err(error) => {
                eprintln!("error: input line {number}: {error}");
                write!(out, "{}", serde_json::json!({ "error": error }))?;
                code = ExitCode::FAILURE;
            }
        }
        writeln!(out)?;
    }
    Ok(code)
}
