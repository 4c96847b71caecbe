//! The queries of `dashboards/keyway.json`, with the variables filled in as Grafana does it.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::ACME;
use crate::prometheus::Prometheus;
use crate::support::amqp::message;
use crate::support::broker::{brokers, upstreams};
use crate::support::process::Keyway;
use crate::support::{PATIENCE, eventually};

const ALL: &str = ".*";
/// An exchange whose name is a broken regex, ends a quoted string, and is markup.
const ODD: &str = r#"<b>mon("\d+.*"#;

const SPARE_EXCHANGES: usize = 400;

const RULES: &str = r#"
upstreams.b.declare.exchanges = [{ name = "amq.reserved", type = "topic" }]
tenants.acme = { secret = "s3", home = "a", publish = [{ exchange = '#', except = ['#.secret'] }] }
exchanges.lost = { type = "fanout", bindings = [{ to = { upstream = "b", queue = "monitoring" } }] }
exchanges.caught = { type = "topic", alternate = "lost" }
exchanges.'<b>mon("\d+.*' = { type = "topic" }
exchanges.'back`tick' = { type = "topic" }
[exchanges.events]
type = "topic"
rename = [{ from = "order.*", to = "orders.{1}" }]
bindings = [
  { key = "orders.#", to = { exchange = "monitoring" } },
  { key = "payments.#", to = { upstream = "b", exchange = "monitoring" } },
]"#;

fn dashboard() -> Value {
    serde_json::from_str(include_str!("../../dashboards/keyway.json")).unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The panels that are not rows. A collapsed row holds its own.
fn panels(parent: &Value) -> Vec<Value> {
    let own = |panel: &Value| if panel["type"] == "row" { panels(panel) } else { vec![panel.clone()] };
    list(&parent["panels"]).iter().flat_map(own).collect()
}

/// Grafana's `regex` format.
fn escape(value: &str) -> String {
    value
        .chars()
        .flat_map(|c| r"\^$*+?.()|[]{}/".contains(c).then_some('\\').into_iter().chain([c]))
        .collect()
}

fn fill(query: &Value, tenant: &str, exchange: &str) -> String {
    let variables = [
        ("$__rate_interval_ms", "60000"),
        ("$__rate_interval", "1m"),
        ("$__range_s", "3600"),
        ("$__range", "3600s"),
        ("${tenant:regex}", tenant),
        ("${exchange:regex}", exchange),
    ];
    variables.iter().fold(text(query).to_owned(), |query, (name, value)| query.replace(name, value))
}

#[test]
fn clients_text_reaches_queries_only_escaped_and_markup_never() {
    let panels = panels(&dashboard());
    assert!(!panels.is_empty());
    for panel in panels {
        let title = text(&panel["title"]);
        for field in ["title", "description"] {
            assert!(
                !text(&panel[field]).is_empty() && !text(&panel[field]).contains('$'),
                "{title}: {field}"
            );
        }
        assert!(panel["type"] != "text" && !panel.to_string().contains(r#""links""#), "{title}");
        assert!(panel["fieldConfig"]["defaults"]["unit"].is_string(), "{title}");
        assert!(!list(&panel["targets"]).is_empty(), "{title}");
        for target in list(&panel["targets"]) {
            // Only a raw string takes the format's backslashes as they are.
            let query = fill(&target["expr"], "\0", "\0").replace("=~`\0`", "");
            assert!(!query.contains(['$', '\0']), "{title}: {query}");
        }
    }
}

/// Each happens once, so its series appears at 1 and never grows.
fn single_events(keyway: &Keyway) {
    let mut client = keyway.client(ACME).confirming();
    let targets = [(ODD, "once"), ("back`tick", "k"), ("caught", "k"), ("events", "ordres.paid")];
    client.publish(targets.map(|(exchange, key)| message(exchange, key, "")));
    assert_eq!(client.confirms(1..=4).acked().len(), 4);
    assert_eq!(keyway.publish(ACME, "events/orders.secret", "").problem(), "403 forbidden");
    assert_eq!(keyway.publish(ACME, "events/order.paid", "").status, 200);
}

/// To both brokers, with a return, with ids, and with more prefixes and exchanges than there are series.
fn mixed_traffic(keyway: &Keyway, random: &mut fastrand::Rng) {
    let mut word = || (0..8).map(|_| random.char('g'..='z')).collect::<String>();
    let mut messages = vec![message("events", "payments.4711.paid", ""), message("events", "orders", "")];
    for n in 0..SPARE_EXCHANGES {
        messages.push(message("events", &format!("orders.{}", word()), ""));
        messages.push(message(&format!("spare{n}"), &word(), ""));
    }
    let (mut client, count) = (keyway.client(ACME).confirming(), messages.len());
    client.publish(messages);
    assert_eq!(client.confirms(1..=count as u64).acked().len(), count);
    assert_eq!(keyway.publish(ACME, "events/orders.paid", "").status, 200);
    let last = format!("spare{}/k.secret", SPARE_EXCHANGES - 1);
    assert_eq!(keyway.publish(ACME, &last, "").problem(), "403 forbidden");
}

#[test]
fn every_query_returns_data() {
    let [a, b] = brokers();
    let _queues = [a, b].map(|broker| broker.with_queue("monitoring", "*.*.#"));
    let spares: String = (0..SPARE_EXCHANGES)
        .map(|n| {
            format!("\n[exchanges.spare{n}]\ntype = 'topic'\nbindings = [{{ key = 'a', to.queue = 'a' }}]")
        })
        .collect();
    let keyway = Keyway::start(&(upstreams(a.0, b.0) + RULES + &spares));
    let prometheus = Prometheus::scraping(keyway.admin);
    let dashboard = dashboard();
    let panels = panels(&dashboard);
    let panel = |title: &str, tenant: &str, exchange: &str| {
        let panel = panels.iter().find(|panel| panel["title"] == title).unwrap();
        prometheus.query(&fill(&panel["targets"][0]["expr"], tenant, exchange))
    };

    single_events(&keyway);
    // One scrape may have seen only some of them.
    let since = prometheus.query("timestamp(up)")[0].1;
    eventually("a later scrape has ended", || prometheus.query("timestamp(up)")[0].1 > since + 2.5);
    for title in ["Unknown prefixes", "Who was refused", "Who still sends an old key"] {
        let counts: Vec<_> = panel(title, "acme", "events").iter().map(|row| row.1).collect();
        assert_eq!(counts, [1.0], "{title}");
    }
    let odd = panel("Unroutable publishes", "acme", &escape(ODD));
    assert_eq!(odd, [(json!({"exchange": ODD, "stage": "rules"}), 1.0 / 60.0)]);
    for alert in ["KeywayNewUnknownPrefix", "KeywayAlternateInUse", "KeywayRefusals"] {
        let firing = format!("ALERTS{{alertname='{alert}', alertstate='firing'}}");
        eventually(&firing, || !prometheus.query(&firing).is_empty());
    }

    let offered: Vec<_> = (list(&dashboard["templating"]["list"]).iter())
        .filter(|variable| variable["type"] != "datasource")
        .map(|variable| {
            assert_eq!(variable["allValue"], ALL);
            let query = fill(&variable["query"], "acme", ALL);
            let arguments = query.strip_prefix("label_values(").unwrap().strip_suffix(')').unwrap();
            let (selector, label) = arguments.rsplit_once(", ").unwrap();
            prometheus.label_values(selector, label)
        })
        .collect();
    assert_eq!(offered, [&["acme"][..], &[ODD, "caught", "events"]]);

    let mut empty: Vec<_> = (panels.iter().flat_map(|panel| list(&panel["targets"])))
        .flat_map(|target| [ALL, "acme"].map(|tenant| fill(&target["expr"], tenant, ALL)))
        .collect();
    let (deadline, mut random) = (Instant::now() + PATIENCE, fastrand::Rng::with_seed(1));
    while !empty.is_empty() {
        assert!(Instant::now() < deadline, "no data for:\n{}", empty.join("\n"));
        mixed_traffic(&keyway, &mut random);
        std::thread::sleep(Duration::from_millis(500));
        empty.retain(|query| prometheus.query(query).is_empty());
    }
}
