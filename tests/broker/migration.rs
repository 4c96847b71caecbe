//! The recipe of docs/migrating-keys.md, under load.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use serde_json::json;

use crate::support::amqp::{Class, message, queue};
use crate::support::broker::{brokers, upstreams};
use crate::support::eventually;
use crate::{ACME, numbers, start};

const TENANT: &str =
    r#"tenants.acme = { secret = "s3", home = "a", publish = [{ exchange = "migration" }] }"#;
const RENAME: &str =
    r#"exchanges.migration.rename = [{ from = "order.*.new", to = "orders.{1}.created", keep_old = true }]"#;
const KEEP_BOTH: &str = r#"exchanges.migration.rename = [
  { from = "order.*.new", to = "orders.{1}.created", keep_old = true },
  { from = "orders.*.created", to = "order.{1}.new", keep_old = true },
]"#;

#[test]
fn a_live_migration_loses_and_duplicates_nothing() {
    const MOST: u64 = 50_000;
    let [a, b] = brokers();
    let mut admin = a.with_queue("migration", "order.*.new");
    let queues = ["migration", "migration.new", "migration.both", "migration.moving"];
    for (queue, keys) in queues[1..].iter().zip([
        &["orders.*.created"][..],
        &["order.*.new", "orders.*.created"],
        &["order.*.new"],
    ]) {
        admin.declare_queue(queue, json!({})).unwrap();
        keys.iter().for_each(|key| _ = admin.bind(queue, "migration", key).unwrap());
    }
    let keyway = start(TENANT);
    let (sent, uses_new_key, is_done) = (AtomicU64::new(0), AtomicBool::new(false), AtomicBool::new(false));
    // Gives a number that was published before this step, and waits for one that was surely published after it.
    let step = |change: &mut dyn FnMut()| {
        let before = sent.load(SeqCst);
        change();
        let after = sent.load(SeqCst) + 40;
        eventually("more is published", || sent.load(SeqCst) >= after);
        (before, after)
    };
    let reload = |rules: &str| {
        assert_eq!(keyway.reload(&format!("{}{TENANT}\n{rules}", upstreams(a.0, b.0))).status, 200)
    };

    let renamed_from = std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut client = keyway.client(ACME).confirming();
            while let Some(last) =
                Some(sent.load(SeqCst)).filter(|last| *last < MOST && !is_done.load(SeqCst))
            {
                let key = if uses_new_key.load(SeqCst) { "orders.eu.created" } else { "order.eu.new" };
                client.publish((last + 1..=last + 20).map(|number| message("migration", key, number)));
                assert_eq!(client.confirms(last + 1..=last + 20).acked().len(), 20);
                sent.fetch_add(20, SeqCst);
            }
        });
        step(&mut || {});
        let renamed_from = step(&mut || reload(RENAME));
        step(&mut || _ = admin.bind("migration.moving", "migration", "orders.*.created").unwrap());
        let (queue, exchange, routing_key) =
            ("migration.moving".into(), "migration".into(), "order.*.new".into());
        let unbind = Class::Queue(queue::AMQPMethod::Unbind(queue::Unbind {
            queue,
            exchange,
            routing_key,
            ..Default::default()
        }));
        step(&mut || reload(KEEP_BOTH));
        step(&mut || uses_new_key.store(true, SeqCst));
        let quiet = keyway.metric("keyway_renamed_total", "tenant=acme,exchange=migration,rule=order.*.new");
        step(&mut || _ = admin.call(unbind.clone()).unwrap());
        assert!(quiet > 0 && keyway.metric("keyway_renamed_total", "rule=order.*.new") == quiet);
        is_done.store(true, SeqCst);
        renamed_from
    });

    let all = numbers(1..=sent.load(SeqCst));
    let [old, new, both, moving] = queues.map(|queue| admin.drain_bodies(queue));
    assert!(old == all && both == all && moving == all);
    let missed = (all.len() - new.len()) as u64;
    assert!(all.ends_with(&new) && (renamed_from.0..=renamed_from.1).contains(&missed));
}
