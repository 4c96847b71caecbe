use serde_json::json;

use crate::support::amqp::{BasicProperties, Class, exchange, table};
use crate::support::broker::{brokers, url};
use crate::support::process::Keyway;
use crate::{ACME, start};

const RULES: &str = r#"tenants.acme = { secret = "s3", home = "a", unrestricted = true }"#;

#[test]
fn headers_become_properties() {
    let mut direct = brokers()[0].with_queue("http.properties", "#");
    let headers = [
        ("content-type", "application/json"),
        ("traceparent", "00-ab-cd-01"),
        ("amqp-message-id", "m1"),
        ("amqp-priority", "4"),
        ("amqp-timestamp", "1798876800"),
        ("amqp-headers", r#"{"attempt": 2, "tags": ["a"]}"#),
    ];
    assert_eq!(
        start(RULES).publish_with(ACME, "amq.default/http.properties", &headers, b"\xFF{}").status,
        200
    );
    let expected = BasicProperties::default()
        .with_content_type("application/json".into())
        .with_headers(table(json!({"attempt": 2, "tags": ["a"], "traceparent": "00-ab-cd-01"})))
        .with_delivery_mode(2)
        .with_message_id("m1".into())
        .with_priority(4)
        .with_timestamp(1_798_876_800);
    let [arrived] = &direct.drain("http.properties")[..] else { panic!("not one message") };
    assert_eq!((&arrived.properties, &arrived.body[..]), (&expected, &b"\xFF{}"[..]));
}

#[test]
fn concurrent_callers_each_get_their_own_outcome() {
    let mut direct = brokers()[0].with_queue("http.mixed", "good");
    let internal = exchange::Declare {
        exchange: "http.internal".into(),
        kind: "fanout".into(),
        internal: true,
        ..Default::default()
    };
    direct.call(Class::Exchange(exchange::AMQPMethod::Declare(internal))).unwrap();
    let keyway = &start(
        r#"tenants.acme = { secret = "s3", home = "a", publish = [{ exchange = "http.*", except = ["theirs"] }] }"#,
    );
    let cases: [(_, &[_], _); 9] = [
        ("http.mixed/good", &[], "200 "),
        ("http.mixed/bad", &[], "422 unroutable"),
        ("http.mixed/bad", &[("amqp-headers", r#"{"BCC": ["good"]}"#)], "200 "),
        ("http.mixed/bad", &[("amqp-headers", r#"{"BCC": ["worse"]}"#)], "422 unroutable"),
        ("http.mixed/theirs", &[], "403 forbidden"),
        ("http.absent/good", &[], "404 no_exchange"),
        ("http.internal/good", &[], "403 forbidden"),
        ("http.mixed/good", &[("amqp-expiration", "soon")], "400 bad_message"),
        ("http.mixed/good", &[("amqp-user-id", "root")], "400 bad_message"),
    ];
    // Every caller sends the same body in a round, so that only the key and the headers tell the messages apart.
    let call = |caller: usize| {
        let succeeds = |round: &usize| {
            let (target, headers, expected) = cases[(caller + round) % cases.len()];
            assert_eq!(
                keyway.publish_with(ACME, target, headers, round.to_string().as_bytes()).problem(),
                expected
            );
            expected == "200 "
        };
        (0..18).filter(succeeds).map(|round| round.to_string()).collect::<Vec<_>>()
    };
    let mut confirmed: Vec<_> = std::thread::scope(|scope| {
        let callers: Vec<_> = (0..64).map(|caller| scope.spawn(move || call(caller))).collect();
        callers.into_iter().flat_map(|caller| caller.join().unwrap()).collect()
    });
    let mut queued = direct.drain_bodies("http.mixed");
    [&mut confirmed, &mut queued].into_iter().for_each(|bodies| bodies.sort());
    assert_eq!((confirmed.len(), confirmed), (256, queued));
}

#[test]
fn a_batch_arrives_in_order_and_each_mistake_stays_with_its_line() {
    let mut direct = brokers()[0].with_queue("http.batch", "good");
    let cases = [
        ("http.batch", "bad", json!({}), 422),
        ("http.gone", "good", json!({}), 404),
        ("http.batch", "good", json!({"headers": {"pad": "x".repeat(140_000)}}), 413),
        ("http.batch", "good", json!({"headers": {"x-stream-filter-value": 1}}), 400),
    ];
    let good = ("http.batch", "good", json!({}), 200);
    let case = |number: usize| cases.get(number % 100).unwrap_or(&good);
    let line = |number: usize| {
        let (exchange, key, properties, _) = case(number);
        format!(
            "{}\n",
            json!({"exchange": exchange, "routing_key": key, "payload": number.to_string(), "properties": properties})
        )
    };
    let results = start(RULES).batch(ACME, &(0..3000).map(line).collect::<String>());
    assert!(
        results
            .iter()
            .map(|result| result["status"].as_i64().unwrap())
            .eq((0..3000).map(|number| case(number).3))
    );
    assert!(
        direct.drain_bodies("http.batch") == crate::numbers((0..3000).filter(|number| number % 100 >= 4))
    );
}

#[test]
fn a_login_without_a_secret_is_never_lent_keyways_own() {
    let [a, _] = brokers();
    let mut direct = a.with_queue("http.logins", "#");
    let keyway = Keyway::observing(&url(a.0));
    assert_eq!(keyway.publish("zoe:zoe-password", "http.logins/k", "zoe").status, 200);
    assert_eq!(keyway.publish("zoe:wrong", "http.logins/k", "").problem(), "401 unauthorized");
    assert_eq!(keyway.publish("reader:reader-password", "http.logins/k", "").problem(), "403 forbidden");
    assert_eq!(keyway.publish("zoe:zoe-password", "http.logins/k?vhost=shop", "").problem(), "403 no_vhost");
    assert_eq!(direct.drain_bodies("http.logins"), ["zoe"]);
    assert_eq!(keyway.metric("keyway_publishes_total", "tenant=zoe"), 1);
}
