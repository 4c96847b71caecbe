//! The metrics, the dashboard and the alerts, judged by a real Prometheus. Run these with `scripts/test`.

mod alerts;
mod dashboard;
mod flood;
mod prometheus;
mod status_page;
#[path = "../support/mod.rs"]
pub mod support;

use std::path::Path;
use std::process::Command;

const ACME: &str = "acme:s3";

/// One of the programs that `scripts/install-monitoring` provides.
fn tool(name: &str) -> Command {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(".tools/monitoring/bin").join(name);
    assert!(path.exists(), "this needs {name}; run scripts/test or scripts/install-monitoring");
    Command::new(path)
}
