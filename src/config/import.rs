//! From a RabbitMQ definitions export to rules.

mod conditions;
mod definitions;
mod exchanges;
mod graph;
mod pattern;
mod permissions;
mod policies;
mod tenants;
mod vhost;

use super::emit;
use definitions::Definitions;
use graph::Graph;
use tenants::Tenants;
use vhost::ChosenVhost;

/// One for each thing that was not carried over as it is.
type Warnings = Vec<String>;

pub struct Options {
    pub vhost: Option<String>,
    pub upstream: Option<String>,
    pub local: bool,
    pub ignore_permissions: bool,
}

pub struct Imported {
    pub rules: String,
    pub warnings: Warnings,
}

pub fn import(text: &str, options: &Options) -> Result<Imported, String> {
    let mut definitions: Definitions = serde_json::from_str(text).map_err(|error| error.to_string())?;
    if definitions.exchanges.is_empty() && definitions.queues.is_empty() && !text.contains("\"exchanges\"") {
        return Err("this is not a RabbitMQ definitions export: it lists no exchanges".into());
    }
    let mut warnings = Warnings::new();
    let chosen = ChosenVhost::choose(&definitions.vhosts(), options, &mut warnings)?;
    definitions.narrow(&chosen.vhost);
    let graph = Graph::new(&definitions);
    let tenants = Tenants::plan(&definitions, &graph, &chosen.vhost, options, &mut warnings);
    let exchanges = exchanges::Writer {
        graph: &graph,
        local: &tenants.local,
        with_contracts: !options.local,
        warnings: &mut warnings,
    };
    let rules = format!(
        "[upstreams.main]\nurls = [{}]\n{}{}",
        emit::string(chosen.url.as_str()),
        tenants.sections(&graph, &chosen),
        exchanges.sections(&definitions),
    );
    Ok(Imported { rules, warnings })
}
