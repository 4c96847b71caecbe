//! `keyway diff`.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;

use super::Error;
use super::report::{self, Severity};
use crate::config::Sources;
use crate::policy::explain::Explanation;
use crate::review::Rules;
use crate::review::diff::{Change, Kind, diff};
use crate::review::fields::{FieldChange, changed_fields};

/// The exit status for an error: neither "the same" nor "different", as with diff(1).
const EXIT_ERROR: u8 = 2;
const MOST_SHOWN_OF_A_KIND: usize = 50;

#[derive(Args)]
#[command(after_help = "Exits with 0 for no change, 1 for changes, and 2 when it cannot say.\n\n\
    Example:\n  keyway diff <(git show main:rules.toml) rules.toml")]
pub struct Diff {
    old: PathBuf,
    new: PathBuf,
    /// Write a list of {"tenant", "exchange", "routing_key", "old", "new"}, and the changed fields to stderr
    #[arg(long)]
    json: bool,
}

impl Diff {
    pub fn execute(self) -> Result<ExitCode, Error> {
        let load = |path, other| Rules::load(path, &mut Sources::compared_with(other));
        let (old, new) = match [load(&self.old, &self.new), load(&self.new, &self.old)] {
            [Ok(old), Ok(new)] => (old, new),
            loaded => {
                for errors in loaded.iter().filter_map(|rules| rules.as_ref().err()) {
                    report::print(Severity::Error, errors);
                }
                return Ok(EXIT_ERROR.into());
            }
        };
        let found = diff(&old, &new);
        let (rewritten, fields): (Vec<_>, Vec<_>) =
            changed_fields(&old, &new).into_iter().partition(|field| field.is_rewrite);
        let has_changes = !(found.changes.is_empty() && fields.is_empty());
        let mut out = BufWriter::new(io::stdout().lock());
        if self.json {
            writeln!(out, "{}", serde_json::to_string(&found.changes)?)?;
            // Changed fields go to stderr, because each entry of the JSON list must be a publish.
            list_fields(&fields, &mut io::stderr())?;
        } else if has_changes {
            list_fields(&fields, &mut out)?;
            found
                .changes
                .chunk_by(|a, b| a.kind == b.kind)
                .try_for_each(|group| describe(group, &mut out))?;
        } else if found.not_compared.is_empty() {
            writeln!(out, "no change")?;
        } else {
            writeln!(out, "nothing differs in what could be compared")?;
        }
        out.flush()?;
        for field in rewritten {
            report::say(Severity::Note, &format!("{} is rewritten to the same effect", field.name));
        }
        for what in &found.not_compared {
            report::say(Severity::Warning, &format!("not compared: {what}"));
        }
        Ok(match (has_changes, found.not_compared.is_empty()) {
            (true, _) => ExitCode::FAILURE,
            (false, true) => ExitCode::SUCCESS,
            (false, false) => EXIT_ERROR.into(),
        })
    }
}

fn list_fields(fields: &[FieldChange], out: &mut impl Write) -> io::Result<()> {
    if !fields.is_empty() {
        writeln!(out, "Changed fields")?;
    }
    for field in fields {
        writeln!(out, "  {}", field.name)?;
        field.details.iter().try_for_each(|detail| writeln!(out, "    {detail}"))?;
    }
    Ok(())
}

fn describe(group: &[Change], out: &mut impl Write) -> io::Result<()> {
    let heading = match group[0].kind {
        Kind::NewlyUnroutable => "Newly unroutable",
        Kind::NewlyRefused => "Newly refused",
        Kind::NewlyAllowed => "Newly allowed",
        Kind::Rerouted => "Rerouted",
    };
    let fate = |side: &Explanation| match (&side.reason, &side.deliveries[..]) {
        (Some(reason), _) => format!("refused: {reason}"),
        (None, []) => "unroutable".into(),
        (None, deliveries) => deliveries.iter().map(ToString::to_string).collect::<Vec<_>>().join("; "),
    };
    writeln!(out, "{heading}")?;
    for Change { tenant, exchange, routing_key, old, new, .. } in group.iter().take(MOST_SHOWN_OF_A_KIND) {
        writeln!(
            out,
            "  {routing_key:?} to exchange {exchange:?}, as tenant {tenant:?}\n    was {}\n    now {}",
            fate(old),
            fate(new)
        )?;
    }
    group
        .len()
        .checked_sub(MOST_SHOWN_OF_A_KIND + 1)
        .map_or(Ok(()), |more| writeln!(out, "  and {} more; --json has them all", more + 1))
}
