use futures_util::StreamExt;
use lapin::options::{BasicAckOptions, BasicPublishOptions};
use lapin::{Channel, Confirmation, Connection};
use serde_json::json;

use crate::support::amqp::value;
use crate::support::broker::brokers;
use crate::{ACME, start};

const RULES: &str = r##"
[tenants.acme]
secret = "s3"
home = "a"
publish = [{ exchange = "events", keys = ["*.{tenant}.#"] }]
queues = ["e2e.#"]

[exchanges.events]
type = "topic"
normalize = ["trim", "lowercase", "slashes-to-dots"]
bindings = [
  { key = "orders.#", to = { exchange = "e2e.orders" } },
  { key = "orders.#.created", to = { upstream = "b", exchange = "e2e.audit" } },
]
"##;

async fn publish(channel: &Channel, key: &str, body: &str) -> lapin::Result<Confirmation> {
    let options = BasicPublishOptions { mandatory: true, ..Default::default() };
    channel
        .basic_publish("events".into(), key.into(), options, body.as_bytes(), Default::default())
        .await?
        .await
}

#[tokio::test(flavor = "multi_thread")]
async fn publishes_are_normalized_refused_left_unroutable_and_fanned_out() {
    let [a, b] = brokers();
    let (mut home, mut other) = (a.with_queue("e2e.orders", "#.created"), b.with_queue("e2e.audit", "#"));
    home.bind("e2e.orders", "e2e.orders", "#.paid").unwrap();
    let keyway = start(RULES);

    let connection =
        Connection::connect(&format!("amqp://{ACME}@{}/%2F", keyway.amqp), Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.confirm_select(Default::default()).await.unwrap();
    for (key, body) in [(" Orders/Acme/Paid ", "amqp paid"), ("orders.acme.1234.created", "amqp created")] {
        assert!(matches!(publish(&channel, key, body).await, Ok(Confirmation::Ack(None))));
    }
    for key in ["Ordres/Acme/Paid", "Orders/Acme/Lost"] {
        let Ok(Confirmation::Ack(Some(returned))) = publish(&channel, key, "back").await else {
            panic!("no return")
        };
        let delivery = &returned.delivery;
        assert_eq!((delivery.exchange.as_str(), delivery.routing_key.as_str()), ("events", key));
        assert_eq!((&delivery.data[..], delivery.properties.headers()), (&b"back"[..], &None));
    }
    let refusal = publish(&channel, "orders.globex.paid", "never").await.unwrap_err().to_string();
    assert!(refusal.contains("ACCESS_REFUSED") && refusal.contains("orders.globex.paid"), "{refusal}");

    let reply = keyway.publish(ACME, "events/Orders/Acme/Paid", "http paid");
    assert_eq!(
        (reply.status, reply.json()),
        (200, json!({"routed": true, "routing_key": "orders.acme.paid"}))
    );
    assert_eq!(keyway.publish(ACME, "events/orders.acme.5678.created", "http created").status, 200);
    assert_eq!(keyway.publish(ACME, "events/ordres.acme.paid", "").problem(), "422 unroutable");
    assert_eq!(keyway.publish(ACME, "events/orders.acme.lost", "").problem(), "422 unroutable");
    assert_eq!(keyway.publish(ACME, "events/orders.globex.paid", "never").problem(), "403 forbidden");

    // The refusal cost one channel. The same connection goes on to consume.
    let channel = connection.create_channel().await.unwrap();
    let mut consumer = channel
        .basic_consume("e2e.orders".into(), "".into(), Default::default(), Default::default())
        .await
        .unwrap();
    for (key, body, original) in [
        ("orders.acme.paid", "amqp paid", Some(" Orders/Acme/Paid ")),
        ("orders.acme.1234.created", "amqp created", None),
        ("orders.acme.paid", "http paid", Some("Orders/Acme/Paid")),
        ("orders.acme.5678.created", "http created", None),
    ] {
        let delivery = consumer.next().await.unwrap().unwrap();
        assert_eq!((delivery.routing_key.as_str(), &delivery.data[..]), (key, body.as_bytes()));
        let headers = delivery.properties.headers().clone().unwrap_or_default();
        assert_eq!(
            headers.inner().get("x-original-routing-key"),
            original.map(|key| value(key.into())).as_ref()
        );
        delivery.ack(BasicAckOptions::default()).await.unwrap();
    }
    connection.close(200, "done".into()).await.unwrap();
    assert_eq!(home.drain("e2e.orders"), []);
    assert_eq!(other.drain_bodies("e2e.audit"), ["amqp created", "http created"]);

    for (name, labels, expected) in [
        ("keyway_publishes_total", "tenant=acme,exchange=events,protocol=amqp", 5),
        ("keyway_publishes_total", "tenant=acme,exchange=events,protocol=http", 5),
        ("keyway_refused_total", "tenant=acme,exchange=events,reason=forbidden,mode=enforce", 2),
        ("keyway_unroutable_total", "exchange=events,stage=rules", 2),
        ("keyway_unroutable_total", "exchange=events,stage=broker", 2),
        ("keyway_unknown_prefix_total", "prefix=ordres", 2),
        ("keyway_unknown_prefix_total", "", 2),
        ("keyway_key_publishes_total", "shape=orders.acme.{number}.created", 2),
        ("keyway_key_publishes_total", "", 10),
        ("keyway_deliveries_total", "upstream=a,result=confirmed", 6),
        ("keyway_deliveries_total", "upstream=b,result=confirmed", 2),
    ] {
        assert_eq!(keyway.metric(name, labels), expected, "{name} {labels}");
    }
    assert_eq!(keyway.admin_get("/readyz").status, 200);
    assert!(!keyway.logs().contains("broker-password"));
}
