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
    let keyway = &start(RULES);
    let cases: [(_, &[_], _); 8] = [
        ("http.mixed/good", &[], "200 "),
        ("http.mixed/bad", &[], "422 unroutable"),
        ("http.mixed/bad", &[("amqp-headers", r#"{"BCC": ["good"]}"#)], "200 "),
        ("http.mixed/bad", &[("amqp-headers", r#"{"BCC": ["worse"]}"#)], "422 unroutable"),
        ("http.absent/good", &[], "404 no_exchange"),
        ("http.internal/good", &[], "403 forbidden"),
        ("http.mixed/good", &[("amqp-expiration", "soon")], "400 bad_message"),
        ("http.mixed/good", &[("amqp-user-id", "root")], "400 bad_message"),
    ];
    std::thread::scope(|scope| {
        for (target, headers, expected) in cases.repeat(4) {
            scope.spawn(move || {
                (0..20).for_each(|_| {
                    assert_eq!(keyway.publish_with(ACME, target, headers, b"same").problem(), expected)
                });
            });
        }
    });
    assert_eq!(direct.drain("http.mixed").len(), 2 * 4 * 20);
}

#[test]
fn a_login_without_a_secret_is_never_lent_keyways_own() {
    let [a, _] = brokers();
    let mut direct = a.with_queue("http.logins", "#");
    let keyway = Keyway::observing(&url(a.0));
    assert_eq!(keyway.publish("zoe:zoe-password", "http.logins/k", "zoe").status, 200);
    assert_eq!(keyway.publish("zoe:wrong", "http.logins/k", "").problem(), "401 unauthorized");
    assert_eq!(keyway.publish("reader:reader-password", "http.logins/k", "").problem(), "403 forbidden");
    assert_eq!(keyway.publish("zoe:zoe-password", "http.logins/k?vhost=shop", "").problem(), "403 forbidden");
    assert_eq!(direct.drain_bodies("http.logins"), ["zoe"]);
    assert_eq!(keyway.metric("keyway_publishes_total", "tenant=zoe"), 1);
}
