//! A Celery worker and a caller, with Celery's default queues and exchanges.

use serde_json::json;

use crate::Program;
use crate::support::amqp::{Amqp, Basic, Class, Options, basic, message, queue};
use crate::support::broker::{LOGIN, brokers, url};
use crate::support::process::{Keyway, enforced};

/// Nothing listens to these here, so they are unroutable.
const TASK_EVENTS: &[&str] = &["--task-events"];

/// Whether a short run has a heartbeat is chance, and two runs must send the same keys.
const NO_TIMED_EVENTS: &[&str] = &["--without-heartbeat"];

/// Celery's names are fixed, so each test needs a broker to itself.
#[track_caller]
fn check_celery(keyway: &Keyway, url: &str, events: &[&str]) {
    let python = || Program::python().env("BROKER_URL", url);
    // The solo pool has no child processes, which would outlive a killed worker.
    let worker = python().args(["-m", "celery", "--app=celery_app", "worker", "--pool=solo"]);
    let mut worker = worker
        .args(["--hostname=celery@worker-1.example.test", "--loglevel=info"])
        .args(events.iter().copied())
        .start();
    worker.wait_for_log(" ready.");

    let expected = json!({
        "sum": 42,
        "failure": "ZeroDivisionError",
        "ping": [{"celery@worker-1.example.test": {"ok": "pong"}}],
    });
    assert_eq!(python().args(["celery_app.py"]).report(), expected);

    // The caller's last act is to tell the worker to stop.
    worker.expect_success();
    // Celery hides many errors by connecting again.
    let log = worker.log();
    assert!(log.matches("Connected to amqp").count() == 1 && !log.contains("ACCESS_REFUSED"), "{log}");
    assert_eq!(keyway.metric("keyway_refused_total", ""), 0);
    for exchange in ["celery.pidbox", "reply.celery.pidbox"]
        .into_iter()
        .chain((events == TASK_EVENTS).then_some("celeryev"))
    {
        assert!(keyway.metric("keyway_publishes_total", &format!("exchange={exchange}")) > 0, "{exchange}");
    }
}

#[test]
fn tasks_results_and_pings_pass_an_observer() {
    let keyway = Keyway::observing(&url(brokers()[0].0));
    check_celery(&keyway, &url(keyway.amqp), TASK_EVENTS);
}

#[test]
fn rules_suggested_from_one_run_admit_the_next_and_refuse_a_foreign_key() {
    let in_shop = |address| url(address).replace("%2F", "shop");
    let observer = Keyway::observing(&in_shop(brokers()[0].0));
    check_celery(&observer, &in_shop(observer.amqp), NO_TIMED_EVENTS);
    let rules = observer.suggestion();
    assert!(!rules.contains("broker-password"));

    let keyway = Keyway::start(&enforced(&rules));
    check_celery(&keyway, &in_shop(keyway.amqp), NO_TIMED_EVENTS);
    let mut client = Amqp::connect(keyway.amqp, LOGIN, Options { vhost: "shop", ..Options::default() })
        .unwrap()
        .with_channel(1);
    for (exchange, key) in [("", "billing.invoices"), ("celeryev", "billing.paid")] {
        client.publish([message(exchange, key, "")]);
        assert!(client.refusal().starts_with("403 "));
    }
}

const SHOP: &str = "shop:s3";

/// keyway with the example's rules, before the second broker.
fn with_example_rules() -> Keyway {
    let rules = include_str!("../../config/examples/celery.toml")
        .replace("rabbit:5672", &brokers()[1].0.to_string())
        .replace("${RABBIT_PASSWORD}", "${file:broker}")
        .replace("${SHOP_SECRET}", "${file:shop}");
    Keyway::start_with_files(&[("rules.toml", &rules), ("broker", "broker-password"), ("shop", "s3")])
}

#[test]
fn the_examples_grants_are_enough_for_tasks_results_and_pings() {
    let keyway = with_example_rules();
    check_celery(&keyway, &format!("amqp://{SHOP}@{}/%2F", keyway.amqp), TASK_EVENTS);
}

#[test]
fn the_examples_tenant_cannot_reach_a_foreign_queue() {
    const FOREIGN: &str = "billing.invoices";
    let mut owner = brokers()[1].with_queue(FOREIGN, "#").confirming();
    owner.publish([message("", FOREIGN, "private")]);
    assert_eq!(owner.confirms(1..=1).acked(), [1]);

    let keyway = with_example_rules();
    let mut shop = keyway.client(SHOP);
    shop.declare_queue("own", json!({})).unwrap();
    let get = basic::Get { queue: FOREIGN.into(), no_ack: true };
    let purge = queue::Purge { queue: FOREIGN.into(), nowait: false };
    let delete = queue::Delete { queue: FOREIGN.into(), ..Default::default() };
    let dead_letters = json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": FOREIGN});
    for (what, refusal) in [
        ("declare", shop.declare_queue(FOREIGN, json!({})).err()),
        ("consume", shop.consume(FOREIGN).err()),
        ("get", shop.call(Class::Basic(Basic::Get(get))).err()),
        ("purge", shop.call(Class::Queue(queue::AMQPMethod::Purge(purge))).err()),
        ("delete", shop.call(Class::Queue(queue::AMQPMethod::Delete(delete))).err()),
        ("bind it", shop.bind(FOREIGN, "celery", "celery").err()),
        ("bind to its exchange", shop.bind("own", FOREIGN, "#").err()),
        ("dead-letter", shop.declare_queue("leaky", dead_letters).err()),
    ] {
        assert!(refusal.as_ref().is_some_and(|text| text.starts_with("403 ")), "{what}: {refusal:?}");
    }
    for publish in [
        message("", FOREIGN, "direct"),
        message(FOREIGN, "any", "through its exchange"),
        message("", "own", "as a copy").with_headers(json!({"CC": [FOREIGN]})),
    ] {
        shop.publish([publish.clone()]);
        assert!(shop.refusal().starts_with("403 "), "{}", publish.text());
    }
    assert_eq!(owner.drain_bodies(FOREIGN), ["private"]);
}
