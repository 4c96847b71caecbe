//! A Prometheus of one test's own, and `promtool`.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::Child;

use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::support::node::free_address;
use crate::support::{PATIENCE, eventually};
use crate::tool;

/// Runs in `dashboards/`, must succeed, and gives all that it printed.
#[track_caller]
pub fn promtool(arguments: &str, stdin: &str) -> String {
    let input = NamedTempFile::new().unwrap();
    fs::write(&input, stdin).unwrap();
    let output = tool("promtool")
        .args(arguments.split(' '))
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/dashboards"))
        .stdin(input.reopen().unwrap())
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "promtool {arguments}:\n{printed}");
    printed
}

pub struct Prometheus {
    child: Child,
    folder: TempDir,
    address: SocketAddr,
    agent: ureq::Agent,
}

impl Prometheus {
    /// Evaluates the alert rules too. Returns after the first scrape.
    pub fn scraping(target: SocketAddr) -> Self {
        let (folder, address) = (TempDir::new().unwrap(), free_address());
        let config = json!({
            "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
            "rule_files": [concat!(env!("CARGO_MANIFEST_DIR"), "/dashboards/alerts.yml")],
            "scrape_configs": [{ "job_name": "keyway", "static_configs": [{ "targets": [target] }] }],
        });
        fs::write(folder.path().join("prometheus.yml"), config.to_string()).unwrap();
        let child = tool("prometheus")
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"])
            .arg(format!("--web.listen-address={address}"))
            .current_dir(&folder)
            .stderr(File::create(folder.path().join("log")).unwrap())
            .spawn()
            .unwrap();
        let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = agent.timeout_global(Some(PATIENCE)).build().into();
        let mut prometheus = Self { child, folder, address, agent };
        eventually("Prometheus is ready", || {
            assert_eq!(prometheus.child.try_wait().unwrap(), None, "Prometheus did not start");
            let reply = prometheus.agent.get(format!("http://{address}/-/ready")).call();
            reply.is_ok_and(|reply| reply.status() == 200)
        });
        eventually("keyway is scraped", || !prometheus.query("up == 1").is_empty());
        prometheus
    }

    /// The `data` of a reply from the HTTP API.
    #[track_caller]
    fn get(&self, path: &str, name: &str, value: &str) -> Value {
        let request = self.agent.get(format!("http://{}/api/v1/{path}", self.address)).query(name, value);
        let body = request.call().unwrap().body_mut().read_to_string().unwrap();
        let mut reply: Value = serde_json::from_str(&body).unwrap();
        assert_eq!(reply["status"], "success", "{value}\n{body}");
        reply["data"].take()
    }

    /// The labels and the value of each series, now. A NaN is no data.
    #[track_caller]
    pub fn query(&self, query: &str) -> Vec<(Value, f64)> {
        let data = self.get("query", "query", query);
        let series = data["result"].as_array().unwrap().iter();
        series
            .map(|series| (series["metric"].clone(), series["value"][1].as_str().unwrap().parse().unwrap()))
            .filter(|series: &(_, f64)| series.1.is_finite())
            .collect()
    }

    #[track_caller]
    pub fn label_values(&self, selector: &str, label: &str) -> Vec<String> {
        serde_json::from_value(self.get(&format!("label/{label}/values"), "match[]", selector)).unwrap()
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
        if std::thread::panicking() {
            let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
            log.lines().rev().take(5).for_each(|line| eprintln!("{line}"));
        }
    }
}
