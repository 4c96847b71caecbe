//! The command line, with a file for each command.

mod explain;
mod import;
mod run;

use std::io;
use std::process::ExitCode;

use clap::Parser;

type Error = Box<dyn std::error::Error>;

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Serve AMQP, HTTP and the admin endpoints
    Run(run::Run),
    /// Show what the rules do with a publish, without sending it
    Explain(explain::Explain),
    /// Write rules for the exchanges of a RabbitMQ definitions export
    Import(import::Import),
}

pub fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(command) => command.execute(),
        Command::Explain(command) => command.execute(),
        Command::Import(command) => command.execute(),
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
