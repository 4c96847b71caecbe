//! Rules that are imported from a broker's own export allow what that broker does.

use amq_protocol::protocol::AMQPClass;
use amq_protocol::protocol::basic::AMQPMethod;
use serde_json::json;

use crate::support::amqp::{Amqp, Event, Message, Options, message};
use crate::support::broker::LOGIN;
use crate::support::node::Node;
use crate::support::process::{Keyway, run};

/// `unlisted` is made after the export, and stands for those whom OAuth or LDAP knows.
const USERS: [(&str, &str); 5] = [
    ("wide", ".*"),
    ("topical", ".*"),
    ("narrow", "^events$"),
    ("direct", r"^amq\.default$"),
    ("unlisted", r"^amq\.default$"),
];

fn is_acked(client: Amqp, message: Message) -> bool {
    let mut client = client.confirming();
    client.publish([message]);
    matches!(client.event(), Event::Method(AMQPClass::Basic(AMQPMethod::Ack(_))))
}

#[test]
fn every_user_can_publish_what_the_broker_allowed_and_other_vhosts_lose_nothing() {
    let node = Node::start("", "");
    let mut direct = node.broker.with_queue("events", "#");
    let add_user = |(name, write): &(&str, &str)| {
        node.ctl(&format!("add_user {name} password"));
        node.ctl(&format!("set_permissions {name} .* {write} .*"));
    };
    USERS[..4].iter().for_each(add_user);
    node.ctl(r"set_topic_permissions topical events ^{username}\. .*");
    let export = node.ctl("export_definitions -");
    add_user(&USERS[4]);
    let (success, rules, warnings) =
        run(&format!("import FILE --local --upstream amqp://{}/%2F", node.broker.0), &export, "");
    assert!(success, "{warnings}");
    let keyway = Keyway::start(&rules);

    let allowed = message("events", "topical.a", "");
    let publishes = [
        allowed.clone(),
        message("events", "other.a", ""),
        allowed.clone().with_headers(json!({"BCC": ["other.a"]})),
        message("amq.fanout", "", ""),
        message("amq.rabbitmq.log", "info", ""),
    ];
    for (user, _) in USERS {
        for publish in &publishes {
            let [theirs, ours] = [node.broker.0, keyway.amqp].map(|address| {
                let is_acked = is_acked(Amqp::open(address, &format!("{user}:password")), publish.clone());
                (is_acked, direct.drain("events").len())
            });
            assert_eq!(ours, theirs, "{user}: {publish:?}");
        }
    }

    let mut consumer = keyway.client("topical:password");
    consumer.declare_queue("events", json!({})).unwrap();
    consumer.bind("events", "events", "#").unwrap();
    consumer.consume("events").unwrap();
    assert!(is_acked(keyway.client("wide:password"), allowed));
    assert_eq!(consumer.delivery().exchange, "", "keyway routed it");

    node.ctl("set_permissions --vhost shop narrow .* .* .*");
    let in_shop = |login| Amqp::connect(keyway.amqp, login, Options { vhost: "shop", ..Options::default() });
    assert!(in_shop(LOGIN).is_err_and(|refusal| refusal.starts_with("530")));
    let mut client = in_shop("narrow:password").unwrap().with_channel(1).confirming();
    client.declare_queue("mine", json!({})).unwrap();
    client.bind("mine", "amq.topic", "#").unwrap();
    client.publish_acked(message("amq.topic", "a.b", "kept"), 1);
    assert_eq!(client.drain_bodies("mine"), ["kept"]);
}
