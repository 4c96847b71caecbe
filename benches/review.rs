//! How long `keyway check` and `keyway diff` take on large rules, from start to exit.

use std::process::{Command, Stdio};
use std::time::Instant;

use tempfile::TempDir;

/// Wildcard bindings in four forms, to twenty exchanges, behind a restricted tenant and a contract.
fn rules(bindings: usize, key_of: impl Fn(usize, String) -> String) -> String {
    let binding = |n: usize| {
        let (domain, entity, action) =
            (format!("d{}", n % 20), format!("e{}", n / 200), format!("a{}", n / 20 % 10));
        let key = match n / 7 % 4 {
            0 => format!("{domain}.*.{entity}.{action}.*"),
            1 => format!("{domain}.*.{entity}.{action}.#"),
            2 => format!("{domain}.#.{entity}.{action}.*"),
            _ => format!("{domain}.acme.{entity}.#.{action}.#"),
        };
        format!("{{ key = '{}', to = {{ exchange = '{domain}' }} }},\n", key_of(n, key))
    };
    format!(
        "upstreams.a.urls = ['stdout:']\ntenants.acme.publish = [{{ exchange = 'events', keys = ['*.acme.#'] }}]\n\
         [exchanges.events]\ntype = 'topic'\nnormalize = ['lowercase']\ncontract.max_words = 8\nbindings = [\n{}]",
        (0..bindings).map(binding).collect::<String>()
    )
}

fn main() {
    let folder = TempDir::new().unwrap();
    println!("| Bindings | `check`, s | `diff`, 1% changed, s | `diff`, all changed, s |\n|--:|--:|--:|--:|");
    for bindings in [10_000, 100_000] {
        for (name, every) in [("old", usize::MAX), ("some", 100), ("all", 1)] {
            let text = rules(bindings, |n, key| if n % every == every - 1 { key + ".v2" } else { key });
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let seconds = |arguments: &str, exit_code| {
            let (start, mut command) = (Instant::now(), Command::new(env!("CARGO_BIN_EXE_keyway")));
            let status = command
                .args(arguments.split(' '))
                .current_dir(&folder)
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .status();
            assert_eq!(status.unwrap().code(), Some(exit_code), "{arguments}");
            start.elapsed().as_secs_f64()
        };
        println!(
            "| {bindings} | {:.2} | {:.2} | {:.2} |",
            seconds("check --config old", 0),
            seconds("diff old some", 1),
            seconds("diff old all", 1)
        );
    }
}
