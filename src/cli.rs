//! The command line, with a file for each command.

mod admin;
mod check;
mod diff;
mod explain;
mod import;
mod probe;
mod report;
mod run;
mod suggest;
mod tap;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

type Error = Box<dyn std::error::Error>;

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Serve AMQP, HTTP and the admin endpoints
    Run(run::Run),
    /// Find the errors and likely mistakes in a rules file, and run its tests
    Check(check::Check),
    /// Show what the rules do with a publish, without sending it
    Explain(explain::Explain),
    /// Show what changes in meaning between two rules files
    Diff(diff::Diff),
    /// Write rules for the exchanges of a RabbitMQ definitions export
    Import(import::Import),
    /// Watch a running keyway's decisions
    Tap(tap::Tap),
    /// Print rules that would admit the traffic a running keyway has seen
    Suggest(suggest::Suggest),
    /// Exit with 0 if a running keyway is healthy, as a container's health check
    Probe(probe::ProbeCommand),
    /// Print the JSON Schema of the rules file, for editors
    Schema,
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
}

fn print(output: &[u8]) -> Result<ExitCode, Error> {
    io::Write::write_all(&mut io::stdout(), output)?;
    Ok(ExitCode::SUCCESS)
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(command) => command.execute(),
        Command::Explain(command) => command.execute(),
        Command::Import(command) => command.execute(),
        Command::Check(command) => command.execute(),
        Command::Diff(command) => command.execute(),
        Command::Schema => print(
            format!("{:#}\n", schemars::schema_for!(crate::config::schema::Rules).as_value()).as_bytes(),
        ),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "keyway", &mut script);
            print(&script)
        }
        Command::Tap(command) => command.execute(),
        Command::Suggest(command) => command.execute(),
        Command::Probe(command) => command.execute(),
    };
    result.unwrap_or_else(|error| {
        // A reader such as `head` has closed the pipe, which is no error.
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        report::fail(&error);
        ExitCode::FAILURE
    })
}
