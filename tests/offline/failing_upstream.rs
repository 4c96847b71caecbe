//! A broker that is down or refuses a login is tried a few times a second, however many clients ask.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use crate::support::amqp::{Amqp, Options, message};
use crate::support::eventually;
use crate::support::process::Keyway;
use crate::support::scripted::Scripted;
use crate::support::tunnel::{Tunnel, Weather};
use crate::{FAR, NEAR, rules_before};

const CLIENTS: usize = 40;
const OUTAGE: Duration = Duration::from_secs(3);

fn start() -> (Scripted, Tunnel, String) {
    let broker = Scripted::start(131_072, |received| received.ack());
    let tunnel = Tunnel::to(broker.address);
    let rules = rules_before(&broker, "").replace(&broker.address.to_string(), &tunnel.address.to_string());
    (broker, tunnel, rules)
}

/// Has every client `ask` again and again.
#[track_caller]
fn assert_few_tries(count_tries: impl Fn() -> usize, ask: impl Fn() + Sync) {
    let (start, before, asked) = (Instant::now(), count_tries(), AtomicUsize::new(0));
    thread::scope(|scope| {
        for _ in 0..CLIENTS {
            scope.spawn(|| {
                while start.elapsed() < OUTAGE {
                    ask();
                    asked.fetch_add(1, SeqCst);
                    thread::sleep(Duration::from_millis(20));
                }
            });
        }
    });
    // The first pauses are short, and the probe has tries of its own.
    let (tries, most) = (count_tries() - before, 10 + 5 * start.elapsed().as_secs() as usize);
    assert!((1..=most).contains(&tries), "{tries} tries for {asked:?} questions");
}

fn assert_turned_away(keyway: &Keyway) {
    assert!(Amqp::connect(keyway.amqp, NEAR, Options::default()).is_err());
}

fn assert_served_at_the_first_try(keyway: &Keyway) {
    keyway.client(NEAR).confirming().publish_acked(message("events", "k", ""), 1);
}

#[test]
fn a_home_that_is_down_is_dialed_seldom_and_serves_the_first_client_once_it_is_back() {
    let (_broker, tunnel, rules) = start();
    tunnel.set(Weather::Down);
    let keyway = Keyway::start(&rules);
    assert_turned_away(&keyway);
    assert_few_tries(|| tunnel.dials(), || assert_turned_away(&keyway));
    tunnel.set(Weather::Clear);
    assert_served_at_the_first_try(&keyway);
}

#[test]
fn a_refused_login_is_tried_seldom_and_serves_the_first_client_once_it_is_taken() {
    let (broker, tunnel, rules) = start();
    broker.refuse_logins(true);
    let keyway = Keyway::start(&rules);
    assert_turned_away(&keyway);
    assert_few_tries(|| tunnel.logins(), || assert_turned_away(&keyway));
    broker.refuse_logins(false);
    assert_served_at_the_first_try(&keyway);
}

#[test]
fn a_link_whose_login_is_refused_does_not_try_it_for_each_publish() {
    let (broker, tunnel, rules) = start();
    broker.refuse_logins(true);
    let keyway = Keyway::start(&rules);
    let publish = || keyway.publish(FAR, "events/k", "");
    assert_few_tries(|| tunnel.logins(), || assert_eq!(publish().problem(), "503 unavailable"));
    broker.refuse_logins(false);
    // Between its tries, such a link fails a delivery at once.
    eventually("the link has tried again", || publish().status == 200);
}
