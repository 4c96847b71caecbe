//! keyway has links for at most 1,024 of the logins that clients bring.

use crate::support::allow_many_files;
use crate::support::amqp::message;
use crate::support::eventually;
use crate::support::process::Keyway;
use crate::support::scripted::{Scripted, State};

const MOST_LINKS: usize = 1024;

#[test]
fn idle_logins_do_not_keep_a_new_one_from_a_link() {
    allow_many_files();
    let broker = Scripted::start(131_072, |received| received.ack());
    let keyway = Keyway::start(&format!(
        r#"upstreams.scripted.urls = ["amqp://{}/%2F"]
        tenants."*".unrestricted = true
        upstreams.home.urls = ["amqp://{0}/%2F"]
        tenants."*".home = "home"
        exchanges.far = {{ type = "fanout", bindings = [{{ to = {{ upstream = "scripted", queue = "q" }} }}] }}"#,
        broker.address
    ));
    let with_link = |login: &str| {
        let mut client = keyway.client(login).confirming();
        client.publish_acked(message("far", "k", ""), 1);
        client
    };
    let mut idle: Vec<_> = (0..MOST_LINKS).map(|n| with_link(&format!("service:token{n}"))).collect();
    assert_eq!(broker.links().len(), MOST_LINKS);

    with_link("late:amqp");
    assert_eq!(keyway.publish("late:http", "far/k", "").status, 200);
    eventually("the limit holds", || {
        broker.links().iter().filter(|state| **state == State::Open).count() <= MOST_LINKS
    });
    // One that has lost its link gets another.
    idle[0].publish_acked(message("far", "k", ""), 2);
}
