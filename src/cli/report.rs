//! Errors and warnings on stderr, in colour only on a terminal.

use clap::builder::styling::{AnsiColor, Style};

use crate::config::Diagnostics;

#[derive(Clone, Copy)]
pub enum Severity {
    Error,
    Warning,
    Note,
}

pub fn say(severity: Severity, message: &str) {
    let (word, colour) = match severity {
        Severity::Error => ("error", AnsiColor::Red),
        Severity::Warning => ("warning", AnsiColor::Yellow),
        Severity::Note => ("note", AnsiColor::Cyan),
    };
    let style: Style = colour.on_default().bold();
    anstream::eprintln!("{style}{word}{style:#}: {}", message.replace(char::is_control, "\u{FFFD}"));
}

pub fn print(severity: Severity, diagnostics: &Diagnostics) {
    for diagnostic in &diagnostics.0 {
        say(severity, &diagnostic.headline);
        anstream::eprint!("{}", diagnostic.snippet);
    }
}

pub fn fail(error: &super::Error) {
    match error.downcast_ref() {
        Some(diagnostics) => print(Severity::Error, diagnostics),
        None => error.to_string().lines().for_each(|line| say(Severity::Error, line)),
    }
}
