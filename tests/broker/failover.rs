//! An upstream with two URLs, the first of which stops answering without closing anything.

use serde_json::json;

use crate::ACME;
use crate::support::amqp::{Event, message};
use crate::support::broker::{brokers, url};
use crate::support::eventually;
use crate::support::process::Keyway;
use crate::support::tunnel::{Tunnel, Weather};

#[test]
fn traffic_moves_to_the_second_url_and_nothing_unconfirmed_is_a_success() {
    let [mut first, mut second] = brokers().map(|broker| broker.with_queue("failover", "#"));
    let tunnel = Tunnel::to(brokers()[0].0);
    let keyway = Keyway::start(&format!(
        r#"upstreams.a.urls = ["{}?heartbeat=1", "{}"]
        tenants.acme = {{ secret = "s3", unrestricted = true }}"#,
        url(tunnel.address),
        url(brokers()[1].0),
    ));
    let is_routed = |body| keyway.publish(ACME, "failover/k", body).json()["routed"] == json!(true);
    let mut client = keyway.client(ACME).confirming();
    assert!(is_routed("before"));
    assert_eq!(first.drain_bodies("failover"), ["before"]);

    tunnel.set(Weather::Frozen);
    client.publish([message("failover", "k", "unconfirmed")]);
    assert!(is_routed("sent again"));
    assert!(
        matches!(client.event(), Event::ConnectionClosed(reason) if reason.starts_with("320") && reason.contains("heartbeats"))
    );

    let mut client = keyway.client(ACME).confirming();
    client.publish([message("failover", "k", "after")]);
    assert_eq!(client.confirms(1..=1).acked(), [1]);
    assert_eq!(second.drain_bodies("failover"), ["sent again", "after"]);
    eventually("it is ready", || keyway.admin_get("/readyz").status == 200);
}
