use rustix::process::Signal;

use crate::support::amqp::{Event, message};
use crate::support::eventually;
use crate::support::process::{Keyway, command};
use crate::support::scripted::{Scripted, State};
use crate::{ACME, DEMO, FAR, NEAR, rules_before};

fn routing(prefix: &str) -> String {
    DEMO.replace("payments.#", &format!("{prefix}.#"))
}

fn routes(keyway: &Keyway, prefix: &str) -> bool {
    keyway.publish(ACME, &format!("events/{prefix}.acme"), "").status == 200
}

#[test]
fn a_flag_that_overrides_an_address_of_the_rules_is_logged() {
    // The flags give each listener 127.0.0.1:0, so `http` agrees with its flag and `amqp` is the default.
    let addresses = "[listen]\nadmin = '127.0.0.1:9999'\nhttp = '127.0.0.1:0'";
    let logs = Keyway::start(&crate::DEMO.replace("[listen]", addresses)).logs();
    let lines: Vec<_> = logs.lines().filter(|line| line.contains("overrides")).collect();
    assert_eq!(lines.len(), 1, "{logs}");
    for part in ["--admin or KEYWAY_ADMIN", r#""ignored":"127.0.0.1:9999""#, r#""used":"127.0.0.1:0""#] {
        assert!(lines[0].contains(part), "{logs}");
    }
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

#[test]
fn an_unchanged_upstream_keeps_its_link_and_its_home_connections() {
    let broker = Scripted::start(131_072, |received| received.ack());
    let rules = rules_before(&broker, "");
    let keyway = Keyway::start(&rules);
    let mut clients = [NEAR, FAR].map(|login| keyway.client(login).confirming());
    for round in 1..=5 {
        clients.iter_mut().for_each(|client| client.publish_acked(message("events", "k", ""), round));
        assert_eq!(keyway.publish(NEAR, "events/k", "").status, 200);
        assert_eq!(keyway.reload(&format!("upstreams.new{round}.urls = ['stdout:']\n{rules}")).status, 200);
    }
    for name in ["keyway link", "keyway probe", "test"] {
        assert_eq!(broker.connections(name), [State::Open], "{name}");
    }
}

#[test]
fn a_changed_upstream_takes_over_at_once_but_nobody_overtakes_their_own_messages() {
    let [(old, at_old), (new, at_new)] = [(); 2].map(|()| Scripted::holding());
    let rules = [&old, &new].map(|broker| rules_before(broker, "publish_timeout = '60s'"));
    let keyway = Keyway::start(&rules[0]);
    let [mut near, mut far] = [NEAR, FAR].map(|login| keyway.client(login).confirming());
    [&mut near, &mut far]
        .into_iter()
        .for_each(|client| client.publish(vec![message("events", "k", "old"); 50]));
    std::thread::scope(|scope| {
        let caller = scope.spawn(|| keyway.publish(FAR, "events/k", "old").status);
        let pending = at_old.take(101);
        assert_eq!(keyway.reload(&rules[1]).status, 200);
        far.publish([message("events", "k", "waits")]);
        let mut other = keyway.client(FAR).confirming();
        other.publish([message("events", "k", "passes")]);
        let first = at_new.next();
        assert_eq!(first.message.text(), "passes");
        first.ack();
        assert_eq!(other.confirms(1..=1).acked(), [1]);
        pending.iter().for_each(|received| received.ack());
        let second = at_new.next();
        assert_eq!(second.message.text(), "waits");
        second.ack();
        assert_eq!(caller.join().unwrap(), 200);
    });
    assert_eq!([near.confirms(1..=50).acked().len(), far.confirms(1..=51).acked().len()], [50, 51]);
    assert!(matches!(near.event(), Event::ConnectionClosed(reason) if reason.contains("another home")));
    assert_eq!((far.close(), keyway.metric("keyway_resends_total", "")), (vec![], 0));
    eventually("the old home connection is closed", || old.connections("test") == [State::Closed]);
    eventually("the old link is closed", || old.links() == [State::Closed]);
}
