//! A Celery worker and a caller, with Celery's default queues and exchanges.

use serde_json::json;

use crate::Program;
use crate::support::broker::{brokers, url};
use crate::support::process::Keyway;

/// Celery's names are fixed, so each test needs a broker to itself.
#[track_caller]
fn check_celery(keyway: &Keyway, url: &str) {
    let python = || Program::python().env("BROKER_URL", url);
    // The solo pool has no child processes, which would outlive a killed worker.
    let worker = python().args(["-m", "celery", "--app=celery_app", "worker", "--pool=solo"]);
    let mut worker =
        worker.args(["--hostname=celery@worker-1.example.test", "--task-events", "--loglevel=info"]).start();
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
    for exchange in ["celery.pidbox", "reply.celery.pidbox", "celeryev"] {
        assert!(keyway.metric("keyway_publishes_total", &format!("exchange={exchange}")) > 0, "{exchange}");
    }
}

#[test]
fn tasks_results_and_pings_pass_an_observer() {
    let keyway = Keyway::observing(&url(brokers()[0].0));
    check_celery(&keyway, &url(keyway.amqp));
}
