//! The Dockerfile and the Kubernetes, Compose and systemd files agree with their rules and with each other.
//! Run these with `scripts/test`.

mod compose;
mod kubernetes;
#[path = "../support/memory.rs"]
pub mod memory;
mod sidecar_memory;
mod systemd;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

const DOCKERFILE: &str = include_str!("../../Dockerfile");

/// A program that one of the `scripts/install-*` has put into `.tools`.
fn tool(path: &str) -> Command {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(".tools").join(path);
    assert!(path.exists(), "this needs {}; run scripts/test", path.display());
    Command::new(path)
}

#[track_caller]
fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let stdout = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{command:?}: {stdout}{}", String::from_utf8_lossy(&output.stderr));
    stdout
}

/// The documents of a YAML file.
fn yaml(path: impl AsRef<Path>) -> Vec<Value> {
    let convert =
        "import json, sys, yaml; json.dump(list(yaml.safe_load_all(open(sys.argv[1]))), sys.stdout)";
    serde_json::from_str(&stdout_of(tool("validators/bin/python").args(["-c", convert]).arg(path.as_ref())))
        .unwrap()
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

#[track_caller]
fn items(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// The rules file that the image reads when it is given no arguments.
fn rules_of_the_image() -> String {
    let command = DOCKERFILE.lines().find_map(|line| line.strip_prefix("CMD ")).unwrap();
    let [run, flag, path]: [String; 3] = serde_json::from_str(command).unwrap();
    assert_eq!([run, flag], ["run", "--config"]);
    path
}

/// What keyway finds where it is deployed: these files under a root of their own, and these variables only.
struct Host {
    root: TempDir,
    variables: Vec<(String, String)>,
}

impl Host {
    fn new() -> Self {
        Self { root: TempDir::new().unwrap(), variables: Vec::new() }
    }

    fn path(&self, absolute: &str) -> String {
        format!("{}{absolute}", self.root.path().display())
    }

    fn write(&self, absolute: &str, text: &str) {
        let path = self.path(absolute);
        fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        fs::write(path, text.replace("${file:/", &format!("${{file:{}", self.path("/")))).unwrap();
    }

    fn check(&self, rules: &str) -> Command {
        let mut check = Command::new(env!("CARGO_BIN_EXE_keyway"));
        check.args(["check", "--strict", "--config", &self.path(rules)]);
        check.env_clear().envs(self.variables.clone());
        check
    }

    #[track_caller]
    fn assert_loads(&self, rules: &str) {
        assert!(stdout_of(&mut self.check(rules)).contains(": ok"));
    }
}

/// How long keyway may take to stop.
fn longest_drain(rules: &str) -> Duration {
    let rules: Value = toml::from_str(rules).unwrap();
    let limit = |name| humantime::parse_duration(text(&rules["limits"][name])).unwrap();
    limit("drain_delay") + limit("drain_timeout")
}

#[test]
fn the_image_is_built_with_the_oldest_rust_that_the_crate_claims() {
    assert!(DOCKERFILE.contains(concat!("/rust:", env!("CARGO_PKG_RUST_VERSION"), "-")));
}
