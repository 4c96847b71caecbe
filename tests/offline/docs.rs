//! The terminal sessions in the README and the docs, run as they are written.

use std::process::Command;

use crate::DEMO;
use crate::support::process::Keyway;

/// Runs each `$` line against the demo rules, and gives how many there were.
fn run_sessions(page: &str, keyway: &Keyway) -> usize {
    let sessions = page.split("```console\n").skip(1).map(|block| block.split("```").next().unwrap());
    let steps =
        sessions.flat_map(|session| session.split("$ ").skip(1)).map(|step| step.split_once('\n').unwrap());
    let run = |(line, expected): &(&str, &str)| {
        let line = line
            .replace("localhost:8673", &keyway.http.to_string())
            .replace("localhost:9673", &keyway.admin.to_string());
        let output = Command::new("sh").args(["-c", &line]).env("no_proxy", "*").output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap().trim(), expected.trim(), "{line}");
    };
    steps.inspect(run).count()
}

#[test]
fn the_demo_prints_what_the_readme_shows() {
    let keyway = Keyway::start(DEMO);
    assert_eq!(run_sessions(include_str!("../../README.md"), &keyway), 4);
    let [printed] = &keyway.printed()[..] else { panic!("not one delivery") };
    assert_eq!(
        [&printed["exchange"], &printed["routing_key"], &printed["payload"]],
        ["orders", "orders.acme.paid", "hello"]
    );
}

#[test]
fn the_http_examples_work() {
    let keyway = Keyway::start(DEMO);
    assert_eq!(run_sessions(include_str!("../../docs/http.md"), &keyway), 4);
    assert_eq!(keyway.printed().len(), 4);
}
