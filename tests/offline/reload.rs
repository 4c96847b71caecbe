use rustix::process::Signal;

use crate::support::eventually;
use crate::support::process::{Keyway, command};
use crate::{ACME, DEMO};

fn routing(prefix: &str) -> String {
    DEMO.replace("payments.#", &format!("{prefix}.#"))
}

fn routes(keyway: &Keyway, prefix: &str) -> bool {
    keyway.publish(ACME, &format!("events/{prefix}.acme"), "").status == 200
}

#[test]
fn rules_reload_on_request_on_sighup_and_when_the_file_changes() {
    let keyway = Keyway::start(&routing("first"));
    assert_eq!(keyway.reload(&routing("second")).status, 200);
    assert!(routes(&keyway, "second") && !routes(&keyway, "first"));

    // The file is unchanged, so only the signal can cause this one.
    let reloads = || keyway.logs().matches("rules reloaded").count();
    eventually("the first reload is logged", || reloads() == 1);
    keyway.signal(Signal::HUP);
    eventually("SIGHUP reloads", || reloads() == 2);

    keyway.write("rules.toml", &routing("third"));
    eventually("the change is seen", || routes(&keyway, "third"));
}

#[test]
fn a_swapped_link_to_a_named_file_counts_as_a_change() {
    let rules = DEMO.replacen("\"demo\"", "\"${file:secret}\"", 1);
    let keyway = Keyway::start_with_files(&[
        ("rules.toml", &rules),
        ("secret", "demo\n"),
        ("other", "\u{FEFF}new\r\n"),
    ]);
    assert!(routes(&keyway, "orders"));
    std::os::unix::fs::symlink("other", keyway.path("link")).unwrap();
    std::fs::rename(keyway.path("link"), keyway.path("secret")).unwrap();
    eventually("the new secret works", || keyway.publish("acme:new", "events/orders.acme", "").status == 200);
    assert!(!routes(&keyway, "orders"));
}

#[test]
fn a_bad_file_names_its_line_and_changes_nothing() {
    let keyway = Keyway::start(&routing("first"));
    let reply = keyway.reload(&routing("second").replace("normalize", "normalise"));
    assert_eq!(reply.status, 422);
    assert!(reply.body.starts_with("rules.toml:14:1: unknown field `normalise`"), "{reply:?}");
    assert!(routes(&keyway, "first") && !routes(&keyway, "second"));
    assert_eq!(keyway.metric("keyway_config_last_reload_successful", ""), 0);

    let output = command().args(["run", "--config"]).arg(keyway.path("rules.toml")).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8(output.stderr).unwrap().contains("rules.toml:14:1: unknown field `normalise`"));

    let as_windows_saves_it = format!("\u{FEFF}\r\n{}", routing("second").replace('\n', "\r\n"));
    assert_eq!(keyway.reload(&as_windows_saves_it).status, 200);
    assert!(routes(&keyway, "second"));
    assert_eq!(keyway.metric("keyway_config_last_reload_successful", ""), 1);
}

#[test]
fn reloading_needs_the_token_unless_nobody_is_restricted() {
    let reload = |rules: &str, authorization| {
        let keyway = Keyway::start(rules);
        assert_eq!(keyway.get(keyway.admin, "/metrics").status, 200);
        keyway.post(keyway.admin, "/-/reload", &[("authorization", authorization)], b"").status
    };
    assert_eq!(reload(DEMO, "Bearer demo"), 401);
    assert_eq!(reload(&DEMO.replace("admin_token", "#"), "Bearer demo"), 403);
    assert_eq!(reload("upstreams.a.urls = ['stdout:']\ntenants.'*'.unrestricted = true", "none"), 200);
}
