//! A restricted tenant tries each way round its grants. The other tenant's queue stays empty.

use serde_json::{Value, json};

use crate::support::amqp::{Amqp, Basic, Class, basic, encode, exchange, message, queue};
use crate::support::broker::brokers;
use crate::support::process::Keyway;
use crate::{ACME, start};

/// A topic exchange that `acme` and `globex` share, and `globex`'s queue on it, both named after the test.
struct Scene {
    keyway: Keyway,
    acme: Amqp,
    direct: Amqp,
    shared: String,
    victim: String,
}

fn scene(name: &str, extra: &str) -> Scene {
    let (shared, victim, mut direct) =
        (format!("doors.{name}"), format!("globex.{name}"), brokers()[0].direct());
    direct.declare_exchange(&shared, "topic", json!({})).unwrap();
    direct.declare_queue(&victim, json!({})).unwrap();
    direct.bind(&victim, &shared, "globex.#").unwrap();
    let keyway = start(&format!(
        r##"
        exchanges."{shared}" = {{ broker_type = "topic", normalize = ["lowercase"] }}
        exchanges."acme.typed".broker_type = "topic"
        [tenants."*"]
        secret = "s3"
        home = "a"
        publish = [
          {{ exchange = "{shared}", keys = ["{{tenant}}.#"] }},
          {{ exchange = "{{tenant}}.#" }},
          {{ exchange = "", keys = ["{{tenant}}.#", "inbox.{name}"] }},
        ]
        subscribe = [
          {{ exchange = "{shared}", keys = ["{{tenant}}.#", "public", "public.*.#"], except = ["*.secret"] }},
          {{ exchange = "{{tenant}}.#" }},
          {{ exchange = "amq.fanout", keys = ["{{tenant}}.#"] }},
        ]
        queues = ["{{tenant}}.#"]
        declare = ["{{tenant}}.#"]
        {extra}"##
    ));
    Scene { acme: keyway.client(ACME), keyway, direct, shared, victim }
}

impl Scene {
    fn bind_exchange(&mut self, destination: &str, source: &str, key: &str) -> Result<Class, String> {
        let bind = exchange::Bind {
            destination: destination.into(),
            source: source.into(),
            routing_key: key.into(),
            ..Default::default()
        };
        self.acme.call(Class::Exchange(exchange::AMQPMethod::Bind(bind)))
    }

    #[track_caller]
    fn finds_the_victim_untouched(mut self) {
        assert_eq!(self.acme.close(), []);
        // Dead letters take a moment.
        std::thread::sleep(std::time::Duration::from_millis(200));
        assert_eq!(self.direct.drain(&self.victim), []);
    }
}

#[track_caller]
fn assert_forbidden<T: std::fmt::Debug>(result: Result<T, String>, words: &str) {
    let refusal = result.unwrap_err();
    assert!(
        refusal.starts_with("403 ACCESS_REFUSED - tenant 'acme' may not") && refusal.contains(words),
        "{refusal}"
    );
}

#[test]
fn copies_and_the_default_exchange() {
    let mut scene = scene("copies", "");
    let (shared, victim) = (&*scene.shared, &*scene.victim);
    for attempt in [
        message(shared, "acme.x", "").with_headers(json!({"CC": ["GLOBEX.x"]})),
        message(shared, "acme.x", "").with_headers(json!({"BCC": ["globex.x"]})),
        message("", victim, ""),
        message("", "acme.x", "").with_headers(json!({"BCC": [victim]})),
        message("", "amq.gen-guess", ""),
    ] {
        scene.acme.publish([attempt]);
        assert_forbidden(Err::<(), _>(scene.acme.refusal()), "publish key");
    }
    scene.finds_the_victim_untouched();
}

#[test]
fn the_first_of_two_cc_headers_is_judged_as_the_broker_reads_it() {
    let mut scene = scene("twice", "");
    let twice = |first: &str, second: &str| {
        let headers = json!({"CC": [first], "CD": [second]});
        let mut bytes = encode(&message(&scene.shared, "acme.x", "").with_headers(headers).frames(1, 4096));
        let name = bytes.windows(3).position(|window| window == b"\x02CD").unwrap();
        bytes[name + 2] = b'C';
        bytes
    };
    scene.acme.write(&[twice("acme.y", "globex.y"), twice("globex.y", "acme.y")].concat());
    assert_forbidden(Err::<(), _>(scene.acme.refusal()), "key 'globex.y'");
    scene.finds_the_victim_untouched();
}

#[test]
fn dead_letters() {
    let mut scene = scene("dead", "");
    let (shared, victim) = (&*scene.shared, &*scene.victim);
    let mut declare = |exchange: &str, key: Value| {
        let mut arguments =
            json!({"x-message-ttl": 0, "x-dead-letter-exchange": exchange, "x-dead-letter-routing-key": key});
        arguments.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        scene.acme.declare_queue("acme.dead", arguments)
    };
    assert_forbidden(declare(shared, "Globex.x".into()), "dead-letter with key 'globex.x'");
    assert_forbidden(declare("", victim.into()), "dead-letter with key");
    assert_forbidden(declare(shared, Value::Null), "set x-dead-letter-routing-key");
    declare(shared, "acme.late".into()).unwrap();

    // On its own exchange it may use any key. None of them may follow the dead letter.
    scene.acme.declare_exchange("acme.dead", "fanout", json!({})).unwrap();
    scene.acme.bind("acme.dead", "acme.dead", "").unwrap();
    scene
        .acme
        .publish([message("acme.dead", "globex.x", "")
            .with_headers(json!({"CC": ["globex.y"], "BCC": ["globex.z"]}))]);
    scene.finds_the_victim_untouched();
}

#[test]
fn alternates_and_exchange_bindings() {
    let mut scene = scene("exchanges", "");
    let shared = scene.shared.clone();
    assert_forbidden(
        scene.acme.declare_exchange("acme.typed", "topic", json!({"alternate-exchange": shared})),
        "alternate exchange",
    );
    assert_forbidden(
        scene.acme.declare_exchange("acme.typed", "fanout", json!({})),
        "another type than topic",
    );
    scene.acme.declare_exchange("acme.typed", "topic", json!({"alternate-exchange": "acme.net"})).unwrap();
    assert_forbidden(scene.bind_exchange(&shared, "acme.typed", "#"), "could publish key");
    // This binding looks narrow, but a message would pass it by its CC key and take its own key along.
    assert_forbidden(scene.bind_exchange(&shared, "acme.typed", "acme.#"), "could publish key");
    assert_forbidden(scene.bind_exchange("acme.typed", &shared, "#"), "could receive key");
    scene.bind_exchange("acme.typed", &shared, "acme.orders.#").unwrap();
    scene.acme.publish([message("acme.typed", "globex.x", "").with_headers(json!({"CC": ["acme.x"]}))]);
    scene.finds_the_victim_untouched();
}

#[test]
fn a_binding_is_judged_by_every_key_that_it_could_match() {
    let mut scene = scene("bindings", "");
    let shared = scene.shared.clone();
    scene.acme.declare_queue("acme.bindings", json!({})).unwrap();
    for (pattern, witness) in
        [("#", "''"), ("*.orders", "'x.orders'"), ("Acme.*", "'acme.secret'"), ("#.acme.#", "'x.acme'")]
    {
        assert_forbidden(scene.acme.bind("acme.bindings", &shared, pattern), witness);
    }
    assert_forbidden(scene.acme.bind("acme.bindings", "amq.fanout", "acme.x"), "no broker_type");
    assert_forbidden(
        scene.acme.bind("acme.bindings", &shared, &format!("acme.x.#.a{}", ".*".repeat(40))),
        "too complex",
    );
    ["ACME.*.*.#", "public.*.*.#", "public"]
        .iter()
        .for_each(|pattern| _ = scene.acme.bind("acme.bindings", &shared, pattern).unwrap());

    scene.direct.publish(["acme.a.b", "acme.secret", "other.x"].map(|key| message(&shared, key, key)));
    scene.acme.consume("acme.bindings").unwrap();
    assert_eq!(scene.acme.delivery().text(), "acme.a.b");
    scene.finds_the_victim_untouched();
}

#[test]
fn names_are_judged_as_the_broker_will_read_them() {
    let mut scene = scene("names", "");
    let (shared, victim) = (scene.shared.clone(), scene.victim.clone());
    let get = |queue: &str| Class::Basic(Basic::Get(basic::Get { queue: queue.into(), no_ack: true }));
    let delete = |queue: &str| {
        Class::Queue(queue::AMQPMethod::Delete(queue::Delete { queue: queue.into(), ..Default::default() }))
    };
    assert_forbidden(scene.acme.call(get(&victim)), "use queue");
    assert_forbidden(
        scene.acme.call(delete(&victim.replace('.', ".\r\n"))),
        &format!("use queue '{victim}'"),
    );
    assert_forbidden(scene.acme.bind(&victim, &shared, "acme.x"), "use queue");

    // It may send to this queue, so its declare goes on as a passive one. That must not make the queue its own.
    assert!(scene.acme.declare_queue("inbox.names", json!({})).unwrap_err().starts_with("404"));
    scene.direct.declare_queue("inbox.names", json!({})).unwrap();
    scene.acme.declare_queue("inbox.names", json!({"x-max-length": 0})).unwrap();
    assert_forbidden(scene.acme.call(get("")), "use queue 'inbox.names'");

    // With no queue and no key, the broker binds with the last queue's name as the key.
    scene.acme.declare_queue("acme.secret", json!({})).unwrap();
    assert_forbidden(scene.acme.bind("", &shared, ""), "key 'acme.secret'");

    scene.acme.declare_exchange(&shared, "fanout", json!({"alternate-exchange": "acme.net"})).unwrap();
    assert_forbidden(scene.acme.declare_exchange("globex.own", "topic", json!({})), "declare exchange");
    scene.finds_the_victim_untouched();
}

#[test]
fn server_named_queues_belong_to_their_connection_and_replies_reach_them() {
    let mut scene = scene("replies", "replies = true");
    let mut other = scene.keyway.client("globex:s3");
    let theirs = other.declare_queue("", json!({})).unwrap();
    other.consume("").unwrap();
    assert_forbidden(scene.acme.consume(&theirs), "use queue");
    scene.acme.consume("amq.rabbitmq.reply-to").unwrap();
    scene
        .acme
        .publish([message("", &theirs, "ping").with(|p| p.with_reply_to("amq.rabbitmq.reply-to".into()))]);
    let address = other.delivery().properties.reply_to().clone().unwrap();
    other.publish([message("", address.as_str(), "pong")]);
    assert_eq!(scene.acme.delivery().text(), "pong");
    scene.finds_the_victim_untouched();
}

#[test]
fn report_mode_counts_and_refuses_nothing() {
    let mut scene = scene("report", "mode = 'report'");
    scene.acme.publish([message(&scene.shared, "globex.x", "let through")]);
    scene.acme.consume(&scene.victim).unwrap();
    assert_eq!(scene.acme.delivery().text(), "let through");
    assert_eq!(scene.keyway.metric("keyway_refused_total", "tenant=acme,reason=forbidden,mode=report"), 2);
    assert_eq!(scene.keyway.metric("keyway_refused_total", "mode=enforce"), 0);
}
