//! The command line, with a file for each command.

mod run;

use std::process::ExitCode;

use clap::Parser;

type Error = Box<dyn std::error::Error>;

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Serve AMQP, HTTP and the admin endpoints
    Run(run::Run),
}

pub fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(command) => command.execute(),
    };
    result.unwrap_or_else(|error| {
        error.to_string().lines().for_each(|line| eprintln!("error: {line}"));
        ExitCode::FAILURE
    })
}
