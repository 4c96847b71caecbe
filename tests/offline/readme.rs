//! The README's demo, run as it is written.

use std::process::Command;

use crate::DEMO;
use crate::support::process::Keyway;

#[test]
fn the_demo_prints_what_the_readme_shows() {
    let keyway = Keyway::start(DEMO);
    let readme = include_str!("../../README.md");
    let session = readme.split("```console\n").nth(1).unwrap().split("```").next().unwrap();
    let steps: Vec<_> = session.split("$ ").skip(1).map(|step| step.split_once('\n').unwrap()).collect();
    assert_eq!(steps.len(), 4);
    for (line, expected) in steps {
        let line = line
            .replace("localhost:8673", &keyway.http.to_string())
            .replace("localhost:9673", &keyway.admin.to_string());
        let output = Command::new("sh").args(["-c", &line]).env("no_proxy", "*").output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap().trim(), expected.trim(), "{line}");
    }
    let [printed] = &keyway.printed()[..] else { panic!("not one delivery") };
    assert_eq!(
        [&printed["exchange"], &printed["routing_key"], &printed["payload"]],
        ["orders", "orders.acme.paid", "hello"]
    );
}
