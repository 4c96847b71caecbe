//! The real binary, on free ports.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::amqp::{Amqp, Options};
use super::{PATIENCE, eventually};

pub struct Keyway {
    child: Child,
    folder: TempDir,
    agent: ureq::Agent,
    pub amqp: SocketAddr,
    pub http: SocketAddr,
    pub admin: SocketAddr,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub content_type: String,
    pub body: String,
}

impl Reply {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// The status and the problem's `code`, such as `403 forbidden`.
    pub fn problem(&self) -> String {
        format!("{} {}", self.status, self.json()["code"].as_str().unwrap_or_default())
    }
}

pub fn basic(login: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(login))
}

pub fn enforced(rules: &str) -> String {
    rules.replace("mode = \"report\"", "mode = \"enforce\"")
}

pub fn command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_keyway"));
    // A developer's own token would win over those of the tests' rules.
    command.env_remove("KEYWAY_ADMIN_TOKEN");
    command
}

/// Runs a command that ends by itself, with `file` standing for FILE. Gives its success, stdout and stderr.
pub fn run(arguments: &str, file: &str, stdin: &str) -> (bool, String, String) {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("FILE"), file).unwrap();
    fs::write(folder.path().join("stdin"), stdin).unwrap();
    let stdin = File::open(folder.path().join("stdin")).unwrap();
    let output = command().args(arguments.split(' ')).current_dir(&folder).stdin(stdin).output().unwrap();
    (
        output.status.success(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

/// The answers of `keyway explain --jsonl`.
#[track_caller]
pub fn explain(rules: &str, questions: &[Value]) -> Vec<Value> {
    let lines: String = questions.iter().map(|question| format!("{question}\n")).collect();
    let (success, stdout, stderr) = run("explain --config FILE --jsonl", rules, &lines);
    assert!(success, "{stderr}\n{rules}");
    json_lines(&stdout)
}

impl Keyway {
    pub fn start(rules: &str) -> Self {
        Self::start_with_files(&[("rules.toml", rules)])
    }

    pub fn start_with_files(files: &[(&str, &str)]) -> Self {
        Self::spawn(files, &["--config", "rules.toml", either_runtime()])
    }

    pub fn on_one_thread(rules: &str) -> Self {
        Self::spawn(&[("rules.toml", rules)], &["--config", "rules.toml", "--threads=1"])
    }

    pub fn observing(url: &str) -> Self {
        Self::spawn(&[], &["--upstream", url, either_runtime()])
    }

    fn spawn(files: &[(&str, &str)], arguments: &[&str]) -> Self {
        Self::spawn_with(files, arguments, &[])
    }

    pub fn spawn_with(files: &[(&str, &str)], arguments: &[&str], variables: &[(&str, &str)]) -> Self {
        let folder = TempDir::new().unwrap();
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
        let child = command()
            .args(["run", "--amqp=127.0.0.1:0", "--http=127.0.0.1:0", "--admin=127.0.0.1:0"])
            .arg("--log-format=json")
            .env("KEYWAY_LOG_LEVEL", "debug")
            .args(arguments)
            .envs(variables.iter().copied())
            .current_dir(&folder)
            .stdout(File::create(folder.path().join("stdout")).unwrap())
            .stderr(File::create(folder.path().join("stderr")).unwrap())
            .spawn()
            .unwrap();
        let agent = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .timeout_global(Some(PATIENCE));
        let unknown = SocketAddr::from(([127, 0, 0, 1], 0));
        let mut keyway =
            Self { child, folder, agent: agent.build().into(), amqp: unknown, http: unknown, admin: unknown };
        eventually("keyway listens", || {
            assert_eq!(keyway.child.try_wait().unwrap(), None, "keyway did not start");
            let lines = json_lines(&keyway.logs());
            let Some(line) = lines.iter().find(|line| line["message"] == "listening") else { return false };
            [keyway.amqp, keyway.http, keyway.admin] =
                ["amqp", "http", "admin"].map(|name| line[name].as_str().unwrap().parse().unwrap());
            true
        });
        keyway
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn logs(&self) -> String {
        fs::read_to_string(self.path("stderr")).unwrap()
    }

    /// What the `stdout:` upstream has printed.
    pub fn printed(&self) -> Vec<Value> {
        json_lines(&fs::read_to_string(self.path("stdout")).unwrap())
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn resident_bytes(&self) -> usize {
        self.status_bytes("VmRSS:")
    }

    pub fn peak_resident_bytes(&self) -> usize {
        self.status_bytes("VmHWM:")
    }

    /// The part of resident memory that is the program's code and its libraries.
    pub fn code_bytes(&self) -> usize {
        self.status_bytes("RssFile:")
    }

    fn status_bytes(&self, field: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let kib = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB")).unwrap();
        kib.trim().parse::<usize>().unwrap() << 10
    }

    #[track_caller]
    pub fn assert_grown_less(&self, baseline: usize, mebibytes: usize) {
        let growth = self.resident_bytes().saturating_sub(baseline);
        assert!(growth < mebibytes << 20, "resident memory has grown by {growth} bytes");
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually("keyway exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    /// Replaces the file in one step, as a deployment would.
    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path("next"), text).unwrap();
        fs::rename(self.path("next"), self.path(name)).unwrap();
    }

    /// For rules whose admin token is `admin`.
    pub fn reload(&self, rules: &str) -> Reply {
        self.write("rules.toml", rules);
        self.post(self.admin, "/-/reload", &[("authorization", "Bearer admin")], b"")
    }

    /// A client with channel 1 open.
    pub fn client(&self, login: &str) -> Amqp {
        Amqp::open(self.amqp, login)
    }

    /// The same, with heartbeats every so many seconds.
    pub fn beating_client(&self, login: &str, heartbeat: u16) -> Amqp {
        Amqp::connect(self.amqp, login, Options { heartbeat, ..Options::default() }).unwrap().with_channel(1)
    }

    /// With the admin token `admin`.
    pub fn admin_get(&self, path: &str) -> Reply {
        reply(
            self.agent
                .get(format!("http://{}{path}", self.admin))
                .header("authorization", "Bearer admin")
                .call(),
        )
    }

    /// What `keyway suggest` prints, once `keyway check` has passed it.
    pub fn suggestion(&self) -> String {
        let (success, rules, stderr) = run(&format!("suggest --admin {} --token admin", self.admin), "", "");
        assert!(success && stderr.is_empty(), "{stderr}");
        let (success, _, stderr) = run("check --config FILE", &rules, "");
        assert!(success, "{stderr}\n{rules}");
        rules
    }

    pub fn get(&self, address: SocketAddr, path: &str) -> Reply {
        reply(self.agent.get(format!("http://{address}{path}")).call())
    }

    pub fn post(&self, address: SocketAddr, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
        let request = self.agent.post(format!("http://{address}{path}"));
        let reply = reply(
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value)).send(body),
        );
        if address == self.http {
            super::openapi::check(path, reply.status, &reply.content_type, &reply.body);
        }
        reply
    }

    /// `login` is `user:password`, and `target` is `exchange/key`.
    pub fn publish_with(&self, login: &str, target: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
        let basic = basic(login);
        let headers = [headers, &[("authorization", &basic)]].concat();
        self.post(self.http, &format!("/v1/publish/{target}"), &headers, body)
    }

    pub fn publish(&self, login: &str, target: &str, body: &str) -> Reply {
        self.publish_with(login, target, &[], body.as_bytes())
    }

    /// The whole body is sent before any result is read.
    pub fn batch(&self, login: &str, lines: &str) -> Vec<Value> {
        json_lines(
            &self.post(self.http, "/v1/batch", &[("authorization", &basic(login))], lines.as_bytes()).body,
        )
    }

    /// The sum of the series that have all these labels. Write them as `a=x,b=y`.
    pub fn metric(&self, name: &str, labels: &str) -> u64 {
        let wanted = labels.split(',').filter_map(|pair| pair.split_once('='));
        let wanted: Vec<_> = wanted.map(|(name, value)| format!("{name}=\"{value}\"")).collect();
        (self.admin_get("/metrics").body.lines())
            .filter(|line| {
                line.split(['{', ' ']).next() == Some(name) && wanted.iter().all(|pair| line.contains(pair))
            })
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
            .sum()
    }
}

impl Drop for Keyway {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
        let logs = self.logs();
        if std::thread::panicking() {
            logs.lines().rev().take(20).for_each(|line| eprintln!("{line}"));
        } else {
            assert!(!logs.contains("panicked"), "{logs}");
        }
    }
}

/// One thread has a runtime of another kind, so tests take turns with the two.
fn either_runtime() -> &'static str {
    static STARTED: AtomicUsize = AtomicUsize::new(0);
    ["--threads=1", "--threads=2"][STARTED.fetch_add(1, SeqCst) % 2]
}

fn reply(result: Result<ureq::http::Response<ureq::Body>, ureq::Error>) -> Reply {
    let mut response = result.unwrap();
    let content_type =
        response.headers().get("content-type").map_or("", |value| value.to_str().unwrap()).to_owned();
    let body = response.body_mut().with_config().limit(1 << 30).read_to_string().unwrap();
    Reply { status: response.status().as_u16(), content_type, body }
}

/// The last line may still be being written.
fn json_lines(text: &str) -> Vec<Value> {
    let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole.map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"))).collect()
}
