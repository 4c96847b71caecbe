//! The recipe of docs/migrating-keys.md, step by step while messages flow.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;
use serde_json::json;

use crate::support::amqp::{Amqp, Class, message, queue};
use crate::support::broker::{brokers, upstreams};
use crate::support::process::Keyway;
use crate::support::{eventually, repeating};
use crate::{ACME, numbers, start};

const OLD: &str = "order.eu.new";
const NEW: &str = "orders.eu.created";
const BATCH: u64 = 10;

const TENANT: &str = "tenants.acme = { secret = 's3', home = 'a', unrestricted = true }";
const DELIVER_OLD: &str = r#"{ from = "order.*.new", to = "orders.{1}.created", deliver = "old" }"#;
const KEEP_OLD: &str = r#"{ from = "order.*.new", to = "orders.{1}.created", keep_old = true }"#;
const REVERSE: &str = r#"{ from = "orders.*.created", to = "order.{1}.new", keep_old = true }"#;

/// It picks a handler by the routing key, and drops a message that it has none for.
struct Consumer {
    client: Amqp,
    queue: String,
    handlers: Vec<&'static str>,
    handled: Vec<String>,
    last_read: u64,
}

impl Consumer {
    fn start(exchange: &str, number: usize) -> Self {
        let (mut client, queue) = (brokers()[0].direct(), format!("{exchange}.{number}"));
        client.declare_exchange(exchange, "topic", json!({})).unwrap();
        client.declare_queue(&queue, json!({})).unwrap();
        client.bind(&queue, exchange, OLD).unwrap();
        client.consume(&queue).unwrap();
        Self { client, queue, handlers: vec![OLD], handled: Vec::new(), last_read: 0 }
    }

    fn read_up_to(&mut self, number: u64) {
        while self.last_read < number {
            let message = self.client.delivery();
            self.last_read = message.text().parse().unwrap();
            if self.handlers.contains(&message.key.as_str()) {
                self.handled.push(message.text().into());
            }
        }
    }
}

/// Two producers and two consumers. Each change returns once messages have flowed under it.
struct Migration<'a> {
    exchange: &'a str,
    keyway: &'a Keyway,
    sent: &'a AtomicU64,
    producer_keys: &'a Mutex<[&'static str; 2]>,
    consumers: &'a mut [Consumer; 2],
}

impl Migration<'_> {
    fn flow(&mut self) {
        let goal = self.sent.load(SeqCst) + 2 * BATCH;
        eventually("more is published", || self.sent.load(SeqCst) >= goal);
        self.consumers.iter_mut().for_each(|consumer| consumer.read_up_to(goal));
    }

    fn rename(&mut self, rules: &[&str]) {
        let page = include_str!("../../docs/migrating-keys.md");
        assert!(rules.iter().all(|rule| page.contains(rule)), "the recipe lacks one of {rules:?}");
        let ([a, b], exchange, rules) = (brokers(), self.exchange, rules.join(", "));
        let file = format!("{}{TENANT}\nexchanges.{exchange}.rename = [{rules}]", upstreams(a.0, b.0));
        assert_eq!(self.keyway.reload(&file).status, 200);
        self.flow();
    }

    fn teach_new_key(&mut self, consumer: usize) {
        let consumer = &mut self.consumers[consumer];
        consumer.handlers.push(NEW);
        brokers()[0].direct().bind(&consumer.queue, self.exchange, NEW).unwrap();
        self.flow();
    }

    fn move_producer(&mut self, producer: usize) {
        self.producer_keys.lock()[producer] = NEW;
        self.flow();
    }

    fn unbind_old_key(&mut self, consumer: usize) {
        let unbind = queue::Unbind {
            queue: self.consumers[consumer].queue.as_str().into(),
            exchange: self.exchange.into(),
            routing_key: OLD.into(),
            ..Default::default()
        };
        brokers()[0].direct().call(Class::Queue(queue::AMQPMethod::Unbind(unbind))).unwrap();
        self.flow();
    }

    fn drop_old_handler(&mut self, consumer: usize) {
        self.consumers[consumer].handlers.retain(|key| *key != OLD);
        self.flow();
    }

    fn old_keys_sent(&self) -> u64 {
        self.keyway.metric("keyway_renamed_total", "tenant=acme,rule=order.*.new")
    }
}

/// Whether each consumer handled every message, once and in order.
fn migrate(exchange: &str, steps: impl FnOnce(&mut Migration<'_>)) -> [bool; 2] {
    let mut consumers = [0, 1].map(|number| Consumer::start(exchange, number));
    let (keyway, sent, producer_keys) = (&start(TENANT), &AtomicU64::new(0), &Mutex::new([OLD; 2]));
    let mut client = keyway.client(ACME).confirming();
    let publish = || {
        let (keys, first) = (*producer_keys.lock(), sent.load(SeqCst) + 1);
        let batch = first..=first + BATCH - 1;
        client.publish(batch.clone().map(|number| message(exchange, keys[number as usize % 2], number)));
        assert_eq!(client.confirms(batch).acked().len() as u64, BATCH);
        sent.fetch_add(BATCH, SeqCst);
    };
    repeating(publish, || {
        let mut migration = Migration { exchange, keyway, sent, producer_keys, consumers: &mut consumers };
        migration.flow();
        steps(&mut migration);
    });
    let sent = sent.load(SeqCst);
    consumers.map(|mut consumer| {
        consumer.read_up_to(sent);
        consumer.handled == numbers(1..=sent)
    })
}

#[test]
fn the_recipe_loses_and_duplicates_nothing() {
    let handled_all = migrate("migration-recipe", |migration| {
        migration.rename(&[DELIVER_OLD]);
        (0..2).for_each(|consumer| migration.teach_new_key(consumer));
        migration.rename(&[KEEP_OLD]);
        (0..2).for_each(|producer| migration.move_producer(producer));
        let quiet = migration.old_keys_sent();
        migration.flow();
        assert!(quiet > 0 && migration.old_keys_sent() == quiet);
        for consumer in 0..2 {
            migration.unbind_old_key(consumer);
            migration.drop_old_handler(consumer);
        }
        migration.rename(&[]);
    });
    assert_eq!(handled_all, [true; 2]);
}

#[test]
fn a_queue_can_do_without_the_old_binding_before_its_consumer_sees_the_new_key() {
    let handled_all = migrate("migration-rebound", |migration| {
        migration.rename(&[DELIVER_OLD]);
        migration.teach_new_key(0);
        migration.unbind_old_key(0);
    });
    assert_eq!(handled_all, [true; 2]);
}

#[test]
fn with_the_reverse_rule_producers_can_move_first() {
    let handled_all = migrate("migration-early", |migration| {
        migration.rename(&[DELIVER_OLD, REVERSE]);
        migration.move_producer(0);
        (0..2).for_each(|consumer| migration.teach_new_key(consumer));
        migration.rename(&[KEEP_OLD]);
        migration.move_producer(1);
    });
    assert_eq!(handled_all, [true; 2]);
}

#[test]
fn a_consumer_that_sees_the_new_key_before_it_knows_it_drops_messages() {
    let handled_all = migrate("migration-hasty", |migration| {
        migration.teach_new_key(0);
        migration.rename(&[KEEP_OLD]);
    });
    assert_eq!(handled_all, [true, false]);
}

#[test]
fn a_return_is_not_taken_for_a_twin_that_its_new_key_routed() {
    let _admin = brokers()[0].with_queue("migration-twins", NEW);
    let keyway = start(&format!(
        "{TENANT}
        [exchanges.migration-front]
        type = 'fanout'
        rename = [{DELIVER_OLD}]
        bindings = [{{ to.exchange = 'migration-twins' }}]"
    ));
    // On the broker the two differ only in `BCC`, which a return lacks.
    let twins = ["migration-front", "migration-twins"].map(|exchange| message(exchange, OLD, "").mandatory());
    let mut client = keyway.client(ACME).confirming();
    client.publish(twins.clone());
    let returned = client.confirms(1..=2).returns;
    assert_eq!(Vec::from_iter(returned.iter().map(|message| &message.exchange)), ["migration-twins"]);

    let lines =
        twins.map(|it| json!({"exchange": it.exchange, "routing_key": OLD, "payload": ""}).to_string());
    let results = keyway.batch(ACME, &lines.join("\n"));
    assert_eq!([&results[0]["status"], &results[1]["status"]], [200, 422]);
}
