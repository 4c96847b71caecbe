//! Brokers' URLs as people write them.

use crate::support::process::run;

fn rules_with(url: &str) -> String {
    format!("upstreams.a.urls = [{url:?}]\ntenants.t.unrestricted = true")
}

#[test]
fn several_hosts_in_one_url_are_refused_wherever_a_url_is_read() {
    for url in [
        "amqp://one,two",
        "amqp://one;two/shop",
        "amqp://one|two",
        "amqp://one\ntwo",
        "amqp://one,two:5672/%2F",
        "amqp://[::1]:5672,[::2]:5672",
        "amqp://app:hunter2@one:5672,two:5672/shop",
        "amqp://app:hunter2@one:5672,app:hunter2@two:5672/",
        "amqp://app:hunter2@one;app:hunter2@two",
        "amqp://one:5672,app:hunter2@two",
        "amqp://one.example,app:hunter2@two.example",
        "amqp://one:5672//;amqp://two:5672//",
        "amqp://one/%2F,amqp://two/%2F",
        "amqp://one/shop,\tAMQPS://two/shop",
        "amqp://one/shop\namqp://two/shop",
        "amqp://app:hunter2@one/shop,app:hunter2@two/shop",
        "amqp://one/shop,two/shop",
        "amqp://one:5672/shop,two:5672",
        "amqp://10.0.0.1/shop,10.0.0.2",
        "amqp://one/%2F,two",
        "amqp://one/,two",
        "amqp://one?heartbeat=5,amqp://two?heartbeat=5",
        "stdout:,amqp://two",
    ] {
        for (success, stdout, stderr) in [
            run("check --config FILE", &rules_with(url), ""),
            run(&format!("import FILE --upstream {url}"), r#"{"exchanges": []}"#, ""),
        ] {
            assert!(!success && stderr.contains("one URL for each in `urls`"), "{url}: {stderr}");
            assert!(!(stdout + &stderr).contains("hunter2"), "{url}: {stderr}");
        }
    }
    // The address is in use, so that keyway ends without dialing even if it takes the URL.
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    let url = format!("amqp://{address}/%2F,amqp://{address}/%2F");
    let stderr = run(&format!("run --amqp {address} --upstream {url}"), "", "").2;
    assert!(stderr.contains("--upstream: this URL names several hosts"), "{stderr}");
}

#[test]
fn a_separator_that_cannot_be_part_of_a_list_is_kept() {
    for url in [
        "amqp://app:a,b;c@one",
        "amqp://app:a,b:c@one",
        "amqp://app:1234,5@one",
        "amqp://app:p@ss,word@one",
        "amqp://app:two words@one",
        "amqp://CN=app,O=shop:pw@one",
        "amqp://app:a,amqp:b@one",
        "amqp://one/sales,eu",
        "amqp://one/sales;eu.west",
        "amqp://one/my shop/eu",
        "amqp://one/%2F%2Ctwo:5672",
        "amqp://app:pw%40one%2Capp:pw@two",
        " amqp://one ",
    ] {
        let (success, _, stderr) = run("check --config FILE --strict", &rules_with(url), "");
        assert!(success, "{url}: {stderr}");
    }
}

#[test]
fn a_url_in_a_names_place_does_not_show_its_password() {
    let rules = "upstreams.a.urls = ['stdout:']\ntenants.acme.home = 'amqp://u:hunter2@h'";
    let (success, _, stderr) = crate::support::process::run("check --config FILE", rules, "");
    assert!(!success && stderr.contains("no upstream named") && !stderr.contains("hunter2"), "{stderr}");
}
