//! What goes wrong in a handshake is put down to the one whose fault it is.

use std::time::{Duration, Instant};

use crate::support::amqp::{AT_LOGIN, Amqp, Options, message};
use crate::support::broker::brokers;
use crate::support::node::Node;
use crate::support::process::Keyway;
use crate::support::tunnel::{Tunnel, Weather};
use crate::support::{PROMPTLY, eventually, repeating, within};

const ZOE: &str = "zoe:zoe-password";

fn before(first: std::net::SocketAddr, spare: &Tunnel) -> Keyway {
    Keyway::start(&format!(
        "upstreams.a = {{ urls = ['amqp://{first}', 'amqp://{}'], warm_connections = 0 }}\ntenants.'*'.unrestricted = true",
        spare.address
    ))
}

#[test]
fn an_outage_is_told_at_the_open_and_shows_in_readiness_behind_a_balancer_that_still_accepts() {
    let balancer = Tunnel::to(brokers()[0].0);
    let keyways = ["", "zoe:zoe-password@"]
        .map(|login| Keyway::observing(&format!("amqp://{login}{}", balancer.address)));
    for keyway in &keyways {
        let readiness = || keyway.get(keyway.admin, "/readyz").status;
        eventually("keyway is ready", || readiness() == 200);
        let wrong = Amqp::connect(keyway.amqp, "zoe:wrong", Options::default()).err().unwrap();
        assert!(wrong.starts_with("403") && wrong.ends_with(AT_LOGIN), "{wrong}");
        balancer.set(Weather::Closed);
        let reason = Amqp::connect(keyway.amqp, ZOE, Options::default()).err().unwrap();
        assert!(reason.starts_with("320") && !reason.ends_with(AT_LOGIN), "{reason}");
        within(PROMPTLY, "keyway is unready", || readiness() == 503);
        balancer.set(Weather::Clear);
        eventually("keyway is ready again", || readiness() == 200);
    }
}

#[test]
fn with_no_login_the_probe_seldom_dials_and_never_while_a_client_is_connected() {
    let [idle, used] = [(); 2].map(|()| Tunnel::to(brokers()[0].0));
    let keyways = [&idle, &used].map(|tunnel| Keyway::observing(&format!("amqp://{}", tunnel.address)));
    let _client = keyways[1].client(ZOE);
    eventually("the probe has greeted", || idle.dials() > 0);
    std::thread::sleep(Duration::from_secs(9));
    assert!(idle.dials() <= 2 && used.dials() == 2, "{} and {} dials", idle.dials(), used.dials());
    idle.set(Weather::Down);
    eventually("the idle one notices an outage", || {
        keyways[0].get(keyways[0].admin, "/readyz").status == 503
    });
}

#[test]
fn a_clients_own_mistake_is_named_and_moves_nobody_else() {
    let spare = Tunnel::to(brokers()[0].0);
    let keyway = before(brokers()[0].0, &spare);
    let small = Options { frame_max: 4096, ..Options::default() };
    match Amqp::connect(keyway.amqp, ZOE, small.clone()) {
        Ok(_) => assert!(Amqp::connect(brokers()[0].0, ZOE, small).is_ok()),
        Err(reason) => assert!(reason.starts_with("530") && reason.contains("frame_max"), "{reason}"),
    }
    let long = format!("zoe:{}", "x".repeat(9000));
    let reason = Amqp::connect(keyway.amqp, &long, Options::default()).err().unwrap();
    assert!(reason.starts_with("403") && reason.contains("initial_frame_max"), "{reason}");
    assert_eq!(keyway.publish(&long, "amq.direct/k", "").status, 401);
    keyway.client(ZOE).close();
    assert_eq!(spare.dials(), 0);
}

#[test]
fn at_a_limit_on_connections_keyway_gives_up_its_spare_ones_or_takes_the_next_node() {
    let node = Node::start("heartbeat = 0", "");
    let mut direct = node.broker.with_queue("own", "#");
    let keyway = Keyway::observing(&format!("amqp://{}", node.broker.0));
    node.ctl(r#"set_user_limits zoe {"max-connections":1}"#);
    let named = |name| Amqp::connect(keyway.amqp, ZOE, Options { name, ..Options::default() });

    let first = named("first").unwrap();
    assert_eq!(first.offered_heartbeat, 0);
    assert!(named("second").err().unwrap().contains("user connection limit"));
    assert_eq!(keyway.publish(ZOE, "own/k", "").problem(), "503 unavailable");
    first.close();
    named("after a warm connection").unwrap().close();

    // This spans the check of the link's login, for which there is no room either.
    let (start, mut sent) = (Instant::now(), 0);
    eventually("the link is made", || keyway.publish(ZOE, "own/k", "").status == 200);
    while start.elapsed() < Duration::from_secs(13) {
        assert_eq!(keyway.publish(ZOE, "own/k", "").status, 200);
        sent += 1;
        std::thread::sleep(Duration::from_millis(50));
    }
    assert_eq!(direct.purge("own"), sent + 1);
    assert!(!keyway.logs().contains("link lost"));
    drop(named("after an idle link").unwrap());

    let spare = Tunnel::to(brokers()[0].0);
    let keyway = before(node.broker.0, &spare);
    node.ctl("clear_user_limits zoe all");
    node.ctl("eval application:set_env(rabbit,connection_max,1).");
    keyway.client(ZOE).confirming().publish_acked(message("amq.direct", "k", ""), 1);
    assert_eq!(spare.logins(), 1);
}

#[test]
fn a_login_that_cannot_be_checked_again_stops_working_in_time() {
    let balancer = Tunnel::to(brokers()[0].0);
    let keyway = Keyway::observing(&format!("amqp://{}", balancer.address));
    let status = || keyway.publish(ZOE, "amq.direct/k?mandatory=false", "").status;
    assert_eq!(status(), 200);
    balancer.set(Weather::Closed);
    let deadline = Instant::now() + Duration::from_secs(10);
    while Instant::now() < deadline {
        status();
        std::thread::sleep(Duration::from_millis(200));
    }
    assert_eq!(status(), 503);
    balancer.set(Weather::Clear);
    eventually("it works again", || status() == 200);
    assert!(!keyway.logs().contains("link lost"));
}

#[test]
fn a_permission_that_the_broker_has_withdrawn_is_not_lent_to_new_callers_by_a_busy_link() {
    let node = Node::start("", "");
    node.broker.with_queue("own", "#");
    node.ctl("set_topic_permissions zoe own ^allowed$ .*");
    let keyway = Keyway::start(&format!(
        r#"upstreams.a.urls = ["amqp://{}"]
        tenants."*".unrestricted = true
        exchanges.copied.type = "fanout"
        exchanges.copied.bindings = [{{ to = {{ exchange = "own" }} }}, {{ to = {{ exchange = "own", key = "denied" }}, optional = true }}]"#,
        node.broker.0
    ));
    // The refusal of an optional copy costs the required one nothing.
    assert!((0..30).all(|_| keyway.publish(ZOE, "copied/allowed", "").status == 200));

    let status = || keyway.publish(ZOE, "own/allowed", "").status;
    repeating(
        || _ = status(),
        || {
            node.ctl("set_permissions zoe ^$ ^$ ^$");
            within(Duration::from_secs(10) + PROMPTLY, "it is refused", || status() == 403);
        },
    );
}
