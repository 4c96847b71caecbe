//! `keyway check`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;

use super::Error;
use super::report::{self, Severity};
use crate::backend::{Place, find_missing};
use crate::config::{Problems, Sources};
use crate::review::{Rules, warnings};

#[derive(Args)]
#[command(
    after_help = "Examples:\n  keyway check --config rules.toml\n  keyway check --config rules.toml --strict --allow-missing-secrets"
)]
pub struct Check {
    /// The rules file
    #[arg(long, env = "KEYWAY_CONFIG", value_name = "FILE")]
    config: PathBuf,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    /// Accept variables and files that are not there, as in a pipeline
    #[arg(long, conflicts_with = "online")]
    allow_missing_secrets: bool,
    /// Log in to each upstream, and look for destinations that do not exist. Nothing is changed
    #[arg(long)]
    online: bool,
}

impl Check {
    pub fn execute(self) -> Result<ExitCode, Error> {
        let rules = Rules::load(&self.config, &mut Sources::new(self.allow_missing_secrets))?;
        let warnings = warnings::warnings(&rules);
        let warned = warnings.len();
        let failed_tests = rules.snapshot.run_tests(&rules.config).err();
        report::print(Severity::Warning, &rules.config.locate(warnings));
        let missing = if self.online { look_online(&rules)? } else { Problems::default() };
        let errors: Vec<_> = failed_tests
            .into_iter()
            .chain((!missing.is_empty()).then(|| rules.config.locate(missing)))
            .collect();
        errors.iter().for_each(|errors| report::print(Severity::Error, errors));

        let has_passed = errors.is_empty() && !(self.strict && warned > 0);
        let verdict = if has_passed { "ok" } else { "failed" };
        let tests = rules.config.rules.tests.len();
        anstream::println!("{}: {verdict} (tests: {tests}, warnings: {warned})", self.config.display());
        Ok(if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn look_online(Rules { config, snapshot }: &Rules) -> Result<Problems, Error> {
    let rules = &config.rules;
    let mut problems = Problems::default();
    let homes: Vec<_> = snapshot.homes().iter().map(|&home| snapshot.upstream(home).name.as_str()).collect();
    let own = rules.tenants.values().map(|tenant| {
        (&tenant.exchanges, tenant.home.as_ref().map_or(homes.clone(), |home| vec![home.as_str()]))
    });
    let mut wanted = BTreeMap::<&str, BTreeMap<Place<'_>, _>>::new();
    for (exchanges, homes) in own.chain([(&rules.exchanges, homes.clone())]) {
        for to in exchanges
            .values()
            .flat_map(|exchange| &exchange.bindings)
            .map(|binding| binding.get_ref().to.get_ref())
        {
            let exchange = to
                .exchange
                .as_ref()
                .filter(|name| !name.as_str().is_empty())
                .map(|name| (Place::Exchange(name.as_str()), name));
            let place = exchange.or(to.queue.as_ref().map(|name| (Place::Queue(name.as_str()), name)));
            for upstream in to.upstream.as_ref().map_or(homes.clone(), |name| vec![name.as_str()]) {
                wanted.entry(upstream).or_default().extend(place);
            }
        }
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    for ((name, section), upstream) in rules.upstreams.iter().zip(&config.upstreams) {
        let mut places = wanted.remove(name.as_str()).unwrap_or_default();
        for declared in &section.declare.exchanges {
            places.remove(&Place::Exchange(&declared.name.0));
        }
        for declared in &section.declare.queues {
            places.remove(&Place::Queue(&declared.name.0));
        }
        for (place, cause) in problems
            .check(name, runtime.block_on(find_missing(upstream, places.keys().copied())))
            .unwrap_or_default()
        {
            problems.add(places[&place], format!("on upstream `{name}`: {cause}"));
        }
    }
    Ok(problems)
}
