//! Which hogs there are, and how many of each.

use std::io;
use std::thread;
use std::time::Duration;

use super::{LENGTH, SIZES, Storm, amqp_hogs as amqp, http_hogs as http, stage};

/// One connection, until it or the run ends. The number tells the clients of a kind apart.
type Visit = fn(&Storm, usize) -> io::Result<()>;

struct Kind {
    visit: Visit,
    /// At the usual size.
    clients: usize,
    /// The clients come one after another, over so long.
    arrival: Duration,
}

const fn kind(visit: Visit, clients: usize) -> Kind {
    Kind { visit, clients, arrival: Duration::from_secs(3) }
}

const KINDS: &[Kind] = &[
    kind(http::unread_results, 1),
    kind(http::unread_refusals, 4),
    kind(http::unfinished_line, 2),
    kind(http::bulk_batch, 1),
    // Each reload finds new ones, which have seen only the rules that it replaces.
    Kind { arrival: LENGTH, ..kind(http::idle, 20) },
    kind(amqp::unread_returns_from_the_rules, 4),
    kind(amqp::unread_returns_from_the_broker, 2),
    kind(amqp::unread_returns_on_seven_channels, 1),
    kind(amqp::announced_body, 4),
    kind(amqp::open_transaction, 1),
    kind(amqp::mandatory_to_a_blocked_broker, 12),
    kind(amqp::small_to_a_broker_that_is_down, 4),
    kind(amqp::large_to_a_broker_that_is_down, 2),
    kind(amqp::bulk_over_a_link, 1),
    kind(amqp::costly_binds, 1),
    kind(amqp::flood_of_cancels, 1),
    kind(amqp::closing_a_link, 1),
    kind(amqp::mirrored_with_a_stale_password, 1),
    Kind { arrival: Duration::from_secs(15), ..kind(amqp::idle_with_a_link, stage::GUESTS / SIZES[1]) },
];

/// A hog that keyway has closed comes back after so long.
const ABSENCE: Duration = Duration::from_secs(3);

pub fn run(storm: &Storm) {
    thread::scope(|scope| {
        for kind in KINDS {
            let clients = kind.clients * storm.size;
            for number in 0..clients {
                let mut wait = kind.arrival * number as u32 / clients as u32;
                scope.spawn(move || {
                    while storm.sleep(wait) {
                        let _ended_either_way = (kind.visit)(storm, number);
                        wait = ABSENCE;
                    }
                });
            }
        }
    });
}
