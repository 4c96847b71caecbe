use std::time::{Duration, Instant};

use crate::support::amqp::{Amqp, Basic, Class, Connection, Event, Options, basic, connection, message};
use crate::support::process::Keyway;
use crate::{ACME, DEMO};

fn limited(rate: &str) -> String {
    DEMO.replace("publish = ", &format!("rate = {rate}\npublish = "))
}

#[test]
fn over_its_rate_a_tenants_reading_slows_and_nothing_is_lost() {
    let keyway = Keyway::start(&limited("{ per_second = 200, burst = 20 }"));
    let (mut clients, start) = ([(); 2].map(|()| keyway.client(ACME).confirming()), Instant::now());
    clients.iter_mut().for_each(|client| client.publish(vec![message("events", "orders.acme", ""); 110]));
    assert_eq!(clients.map(|mut client| client.confirms(1..=110).acked().len()), [110, 110]);
    assert!(start.elapsed() >= Duration::from_millis(990), "both connections draw on one bucket");
}

#[test]
fn over_http_it_is_told_to_retry_and_a_reload_does_not_refill_its_bucket() {
    let rules = limited("{ per_second = 1, burst = 30 }");
    let (keyway, start) = (Keyway::start(&rules), Instant::now());
    let accepted = |count| {
        (0..count).filter(|_| keyway.publish(ACME, "events/orders.acme", "").status == 200).count() as u64
    };
    let mut total = accepted(40);
    assert_eq!(keyway.reload(&rules).status, 200);
    total += accepted(40);
    assert!((30..=31 + start.elapsed().as_secs()).contains(&total));
    assert_eq!(keyway.metric("keyway_refused_total", "reason=rate_limited"), 80 - total);
}

#[test]
fn failed_logins_are_slowed_and_the_real_tenant_still_gets_in() {
    let (keyway, start) = (Keyway::start(DEMO), Instant::now());
    for _ in 0..3 {
        assert!(Amqp::connect(keyway.amqp, "acme:guess", Options::default()).is_err());
        assert_eq!(keyway.publish("acme:guess", "events/orders.acme", "").status, 401);
    }
    assert!(start.elapsed() >= Duration::from_millis(700));
    assert_eq!(
        (keyway.client(ACME).close(), keyway.publish(ACME, "events/orders.acme", "").status),
        (vec![], 200)
    );
}

#[test]
fn update_secret_is_checked_by_keyway_for_a_tenant_that_has_one() {
    let keyway = Keyway::start(DEMO);
    let mut client = keyway.client(ACME);
    let mut update = |secret: &str| {
        let update = connection::UpdateSecret { new_secret: secret.into(), reason: "rotation".into() };
        client.send(0, Class::Connection(Connection::UpdateSecret(update)));
        client.event()
    };
    assert!(matches!(update("demo"), Event::Method(Class::Connection(Connection::UpdateSecretOk(_)))));
    assert!(matches!(update("guess"), Event::ConnectionClosed(reason) if reason.starts_with("530")));
}

#[test]
fn a_consumer_cannot_hide_from_a_reload_behind_another_ones_tag() {
    let rules = |queues: &str| DEMO.replace("publish = ", &format!("queues = [{queues}]\npublish = "));
    let keyway = Keyway::start(&rules("'a', 'b'"));
    let mut client = keyway.client(ACME);
    client.send(
        1,
        Class::Basic(Basic::Consume(basic::Consume {
            queue: "a".into(),
            nowait: true,
            ..Default::default()
        })),
    );
    let Ok(Class::Basic(Basic::ConsumeOk(ok))) = client.consume("b") else { panic!("no consumer") };
    client
        .call(Class::Basic(Basic::Cancel(basic::Cancel { consumer_tag: ok.consumer_tag, nowait: false })))
        .unwrap();
    assert_eq!(keyway.reload(&rules("'b'")).status, 200);
    assert!(client.refusal().contains("may not use queue 'a'"));
}
