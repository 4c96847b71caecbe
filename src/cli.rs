//! The command line, with a file for each command.

mod admin;
mod check;
mod explain;
mod import;
mod run;
mod suggest;
mod tap;

use std::io;
use std::process::ExitCode;

use clap::Parser;

type Error = Box<dyn std::error::Error>;

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Serve AMQP, HTTP and the admin endpoints
    Run(run::Run),
    /// Check a rules file
    Check(check::Check),
    /// Show what the rules do with a publish, without sending it
    Explain(explain::Explain),
    /// Write rules for the exchanges of a RabbitMQ definitions export
    Import(import::Import),
    /// Watch a running keyway's decisions
    Tap(tap::Tap),
    /// Print rules that would admit the traffic a running keyway has seen
    Suggest(suggest::Suggest),
}

pub fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(command) => command.execute(),
        Command::Explain(command) => command.execute(),
        Command::Import(command) => command.execute(),
        Command::Check(command) => command.execute(),
        Command::Tap(command) => command.execute(),
        Command::Suggest(command) => command.execute(),
    };
    result.unwrap_or_else(|error| {
        // A reader such as `head` has had enough.
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        error.to_string().lines().for_each(|line| eprintln!("error: {line}"));
        ExitCode::FAILURE
    })
}
