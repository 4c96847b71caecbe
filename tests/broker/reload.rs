use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use crate::support::amqp::{Event, message};
use crate::support::broker::{brokers, upstreams};
use crate::support::eventually;
use crate::support::process::Keyway;
use crate::{ACME, start};

/// Under these rules `Swap/Key` becomes `key`, and goes to the exchanges called `name`. A step taken
/// from the other version would refuse it, lose it, or send it on with the other key.
fn version(step: &str, key: &str, name: &str) -> String {
    let [a, b] = brokers();
    upstreams(a.0, b.0)
        + &format!(
            r#"
            tenants.acme = {{ secret = "s3", home = "a", publish = [{{ exchange = "events", keys = ["{key}"] }}] }}
            [exchanges.events]
            type = "topic"
            normalize = ["{step}"]
            bindings = [
              {{ key = "{key}", to = {{ exchange = "{name}" }} }},
              {{ key = "{key}", to = {{ upstream = "b", exchange = "{name}" }} }},
            ]"#
        )
}

#[test]
fn a_hundred_swaps_under_load_lose_nothing_and_mix_nothing() {
    const BATCH: u64 = 25;
    const MOST: u64 = 200_000;
    let versions = [("lowercase", "swap/key", "swap.one"), ("slashes-to-dots", "Swap.Key", "swap.two")];
    let mut queues = versions.map(|(_, _, name)| brokers().map(|broker| broker.with_queue(name, "#")));
    let rules = versions.map(|(step, key, name)| version(step, key, name));
    let keyway = Keyway::start(&rules[0]);
    let (is_done, over_amqp, over_http) = (AtomicBool::new(false), AtomicU64::new(0), AtomicU64::new(0));
    let goes_on =
        |count: &AtomicU64| Some(count.load(SeqCst)).filter(|sent| *sent < MOST && !is_done.load(SeqCst));

    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut client = keyway.client(ACME).confirming();
            while let Some(sent) = goes_on(&over_amqp) {
                let tags = sent + 1..=sent + BATCH;
                client.publish(
                    tags.clone().map(|n| message("events", "Swap/Key", format!("amqp {n}")).mandatory()),
                );
                let confirms = client.confirms(tags);
                assert_eq!(
                    (confirms.acked().len() as u64, confirms.returns, confirms.interruption),
                    (BATCH, vec![], None)
                );
                over_amqp.fetch_add(BATCH, SeqCst);
            }
            assert_eq!(client.close(), []);
        });
        scope.spawn(|| {
            while let Some(sent) = goes_on(&over_http) {
                assert_eq!(
                    keyway.publish(ACME, "events/Swap/Key", &format!("http {}", sent + 1)).status,
                    200
                );
                over_http.fetch_add(1, SeqCst);
            }
        });
        for swap in 1..=100 {
            let before = over_amqp.load(SeqCst);
            eventually("more is published", || over_amqp.load(SeqCst) > before);
            assert_eq!(keyway.reload(&rules[swap % 2]).status, 200);
        }
        is_done.store(true, SeqCst);
    });

    let mut arrived = Vec::new();
    for ((_, key, name), on_brokers) in versions.into_iter().zip(&mut queues) {
        let [on_a, on_b] = on_brokers.each_mut().map(|direct| {
            let messages = direct.drain(name);
            assert!(!messages.is_empty() && messages.iter().all(|message| message.key == key));
            let mut bodies: Vec<_> = messages.iter().map(|message| message.text().to_owned()).collect();
            bodies.sort();
            bodies
        });
        assert!(on_a == on_b, "the copies of a message went by different rules");
        arrived.extend(on_a);
    }
    let sent = [("amqp", over_amqp), ("http", over_http)];
    let sent: BTreeSet<_> = sent
        .iter()
        .flat_map(|(way, count)| (1..=count.load(SeqCst)).map(move |n| format!("{way} {n}")))
        .collect();
    assert_eq!(arrived.len(), sent.len());
    assert!(arrived.into_iter().collect::<BTreeSet<_>>() == sent);
    assert_eq!(keyway.metric("keyway_publishes_total", ""), sent.len() as u64);
}

#[test]
fn withdrawn_rights_end_at_once_and_other_clients_notice_nothing() {
    let [a, b] = brokers();
    let mut direct = a.with_queue("withdrawn", "#");
    let tenants = |acme: &str, zed: &str| {
        format!(
            r#"
            tenants.acme = {{ secret = "s3", home = "a", {acme} }}
            tenants.zed = {{ secret = "{zed}", home = "a", unrestricted = true }}
            tenants.calm = {{ secret = "c", home = "a", unrestricted = true }}"#
        )
    };
    let keyway = start(&tenants(r#"publish = [{ exchange = "withdrawn" }], queues = ["withdrawn"]"#, "old"));
    let [mut publisher, mut consumer, mut zed, mut calm] =
        [ACME, ACME, "zed:old", "calm:c"].map(|login| keyway.client(login).confirming());
    consumer.consume("withdrawn").unwrap();
    publisher.publish([message("withdrawn", "hot", "before")]);
    assert_eq!((publisher.confirms(1..=1).acked(), consumer.delivery().text()), (vec![1], "before"));

    assert_eq!(keyway.reload(&(upstreams(a.0, b.0) + &tenants("publish = []", "new"))).status, 200);
    publisher.publish([message("withdrawn", "hot", "after")]);
    assert!(publisher.refusal().starts_with("403"));
    assert!(consumer.refusal().contains("may not use queue 'withdrawn'"));
    assert!(matches!(zed.event(), Event::ConnectionClosed(reason) if reason.starts_with("403")));
    calm.publish([message("withdrawn", "hot", "calm")]);
    assert_eq!(calm.confirms(1..=1).acked(), [1]);
    assert_eq!(direct.drain_bodies("withdrawn"), ["calm"]);
}
