//! A message that makes the broker close a shared link fails alone.

use std::sync::{Arc, Mutex};

use crate::FAR;
use crate::rules_before;
use crate::support::amqp::message;
use crate::support::process::Keyway;
use crate::support::scripted::{Received, Scripted};

const ODD: &str = "odd:o";

fn start(broker: &Scripted) -> Keyway {
    let odd = "\n[tenants.odd]\nsecret = 'o'\nhome = 'dry'\nunrestricted = true";
    Keyway::start(&(rules_before(broker, "") + odd))
}

fn bodies(all: &[Received]) -> Vec<&str> {
    all.iter().map(|received| received.message.text()).collect()
}

#[test]
fn another_tenants_messages_are_sent_again_in_order_and_a_second_culprit_touches_nobody() {
    let (broker, held) = Scripted::holding();
    let keyway = start(&broker);
    let [mut good, mut odd] = [FAR, ODD].map(|login| keyway.client(login).confirming());
    good.publish((1..=3).map(|n| message("events", "k", n)));
    let first = held.take(3);
    odd.publish([message("events", "k", "poison")]);
    let poison = held.next();
    assert!(poison.shares_connection_with(&first[0]));
    poison.close_connection();

    let (poison, again): (Vec<_>, _) =
        held.take(4).into_iter().partition(|one| one.message.text() == "poison");
    assert_eq!(bodies(&again), ["1", "2", "3"]);
    assert!(!poison[0].shares_connection_with(&again[0]));
    poison[0].close_connection();
    assert_eq!(odd.confirms(1..=1).answers, [(1, false)].into());
    again.iter().for_each(Received::ack);
    assert_eq!(good.confirms(1..=3).acked(), [1, 2, 3]);

    // This tenant had nothing in flight, so it is still on the shared link.
    std::thread::scope(|scope| {
        let reply = scope.spawn(|| keyway.publish(crate::NEAR, "events/k", "shared"));
        let shared = held.next();
        odd.publish([message("events", "k", "poison")]);
        let second = held.next();
        assert!(!second.shares_connection_with(&shared));
        second.close_connection();
        assert_eq!(odd.confirms(2..=2).answers, [(2, false)].into());
        shared.ack();
        assert_eq!(reply.join().unwrap().status, 200);
    });
    assert_eq!(keyway.metric("keyway_resends_total", "upstream=scripted"), 4);
}

#[test]
fn of_one_tenants_messages_only_the_culprit_fails() {
    let (taken, closed) = (Arc::new(Mutex::new(Vec::new())), Mutex::new(Vec::<Received>::new()));
    let log = taken.clone();
    let broker = Scripted::start(131_072, move |received| {
        let mut closed = closed.lock().unwrap();
        if closed.iter().any(|culprit| culprit.shares_connection_with(&received)) {
            // A broker ignores what follows its close.
        } else if received.message.text() == "poison" {
            received.close_connection();
            closed.push(received);
        } else {
            log.lock().unwrap().push(received.message.text().to_owned());
            received.ack();
        }
    });
    let keyway = start(&broker);
    let mut odd = keyway.client(ODD).confirming();
    odd.publish(["1", "poison", "3", "4"].map(|body| message("events", "k", body)));
    assert_eq!(odd.confirms(1..=4).answers, [(1, true), (2, false), (3, true), (4, true)].into());
    let mut taken = taken.lock().unwrap().clone();
    taken.dedup();
    assert_eq!(taken, ["1", "3", "4"]);
    assert_eq!(keyway.publish(ODD, "events/k", "poison").problem(), "504 unknown");
}

#[test]
fn a_tenant_is_still_served_after_closing_its_own_link_again_and_again() {
    let (broker, held) = Scripted::holding();
    let keyway = start(&broker);
    let mut odd = keyway.client(ODD).confirming();
    for tag in 1..=3 {
        odd.publish([message("events", "k", "poison")]);
        held.next().close_connection();
        assert_eq!(odd.confirms(tag..=tag).answers, [(tag, false)].into());
    }
    odd.publish([message("events", "k", "harmless")]);
    held.next().ack();
    assert_eq!(odd.confirms(4..=4).acked(), [4]);
}
