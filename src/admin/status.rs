//! The JSON under `/v1/`.

use std::time::SystemTime;

use serde::Serialize;
use serde_json::{Value, json};

use super::Query;
use crate::metrics::Delivered;
use crate::metrics::Protocol;
use crate::metrics::report::Miss;
use crate::policy::Scratch;
use crate::policy::explain::Question;
use crate::state::AppState;

/// `None` for an unknown path. The error says what is wrong with the query.
pub fn answer(app: &AppState, path: &str, query: &Query) -> Option<Result<Value, String>> {
    let (metrics, rules) = (&app.metrics, app.snapshot());
    Some(match path.strip_prefix("/v1/")? {
        "status" => Ok(status(app)),
        "shapes" => page(metrics.top_shapes(), query),
        "unroutable" => page(metrics.missed_shapes(Miss::Unroutable), query),
        "refused" => page(metrics.missed_shapes(Miss::Refused), query),
        "reported" => page(metrics.missed_shapes(Miss::Reported), query),
        "unknown-prefixes" => {
            page(metrics.unknown_prefixes(|tenant, exchange| rules.known_prefixes(tenant, exchange)), query)
        }
        "high-cardinality" => page(
            metrics
                .positions
                .list()
                .into_iter()
                .map(|[exchange, after]| json!({"exchange": exchange, "after": after})),
            query,
        ),
        "bindings" => rule_uses(app, false, query),
        "renames" => rule_uses(app, true, query),
        "explain" => question(query)
            .and_then(|question| rules.explain(&question, &mut Scratch::default()))
            .map(|it| json!(it)),
        _ => return None,
    })
}

fn page(rows: impl IntoIterator<Item = impl Serialize>, query: &Query) -> Result<Value, String> {
    let number = |name, default| {
        query
            .get(name)
            .map_or(Ok(default), |text| text.parse())
            .map_err(|_| format!("`{name}` is a whole number"))
    };
    let rows = rows.into_iter().skip(number("offset", 0)?).take(number("limit", 10_000)?);
    Ok(rows.map(|row| json!(row)).collect())
}

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

fn status(app: &AppState) -> Value {
    let (rules, health) = (app.snapshot(), &app.metrics.health);
    let upstreams = rules.upstreams().map(|(_, upstream)| {
        let probe = app.probes.health(&upstream.name);
        let metrics = health.upstream(&upstream.name);
        json!({
            "name": upstream.name,
            "endpoints": upstream.endpoints.iter().map(ToString::to_string).collect::<Vec<_>>(),
            "up": probe.is_ok(),
            "error": probe.err(),
            "blocked": metrics.blocked.get() > 0,
            "delivered": metrics.deliveries.total(&[Delivered::Confirmed, Delivered::Sent]),
            "failed": metrics.deliveries.total(&[Delivered::Nacked, Delivered::Failed, Delivered::Dropped]),
        })
    });
    let (reload, totals) = (health.last_reload(), app.metrics.totals());
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "ready": app.readiness().is_ok(),
        "connections": health.connections(Protocol::Amqp).get() + health.connections(Protocol::Http).get(),
        "rules": {"hash": format!("{:08x}", rules.facts.hash), "bindings": rules.facts.bindings},
        "reload": {"time": timestamp(reload.time), "error": reload.error},
        "upstreams": upstreams.collect::<Vec<_>>(),
        "totals": totals,
        "history": *app.metrics.history(),
    })
}

/// The least recently used first, since those are the ones that could be removed.
fn rule_uses(app: &AppState, renames: bool, query: &Query) -> Result<Value, String> {
    let (rules, figures) = app.metrics.usage.report();
    let mut rows: Vec<_> = rules.iter().zip(figures).filter(|(rule, _)| rule.is_rename == renames).collect();
    rows.sort_by_key(|(_, figures)| (figures.last_used, figures.hits));
    let rows = rows.into_iter().map(|(rule, figures)| {
        let (tenant, last_used) = (rule.tenant.as_deref(), figures.last_used.map(timestamp));
        json!({"tenant": tenant, "exchange": &*rule.exchange, "rule": rule.text, "hits": figures.hits, "last_used": last_used})
    });
    page(rows, query)
}

fn question(query: &Query) -> Result<Question, String> {
    let given = |name: &str| query.get(name).filter(|text| !text.is_empty());
    let headers = given("headers").map(|text| serde_json::from_str(text)).transpose();
    Ok(Question {
        tenant: given("tenant").cloned(),
        exchange: given("exchange").cloned().unwrap_or_default(),
        routing_key: given("key").cloned().unwrap_or_default(),
        headers: headers.map_err(|error| format!("`headers` is not a JSON object: {error}"))?,
    })
}
