//! A RabbitMQ node of one test's own, for what would disturb the shared ones.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;

use super::broker::Broker;

pub struct Node {
    pub broker: Broker,
    name: String,
    folder: TempDir,
    child: Child,
}

/// Below the range that outgoing connections use, so it stays free until it is bound.
pub fn free_address() -> SocketAddr {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let next = || {
        SocketAddr::from((
            [127, 0, 0, 1],
            10_000 + (std::process::id() % 9000) as u16 + TAKEN.fetch_add(1, SeqCst),
        ))
    };
    std::iter::repeat_with(next).find(|address| TcpListener::bind(address).is_ok()).unwrap()
}

fn program(name: &str) -> PathBuf {
    let server = std::env::var("RABBITMQ_SERVER")
        .expect("this needs RabbitMQ; run it with scripts/test or scripts/with-brokers");
    Path::new(&server).with_file_name(name)
}

impl Node {
    /// `settings` are lines of rabbitmq.conf, and `plugins` is a list with commas.
    pub fn start(settings: &str, plugins: &str) -> Self {
        let (folder, address) = (TempDir::new().unwrap(), free_address());
        let definitions = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/broker-definitions.json");
        let config = format!(
            "listeners.tcp.1 = {address}\ndistribution.listener.interface = 127.0.0.1\nload_definitions = {definitions}\n{settings}\n"
        );
        let path = |name| folder.path().join(name);
        fs::write(path("rabbitmq.conf"), config).unwrap();
        fs::write(path("plugins"), format!("[{plugins}].")).unwrap();
        let name = format!("own{}@localhost", address.port());
        let child = Command::new(program("rabbitmq-server"))
            .envs([
                ("HOME", path("")),
                ("RABBITMQ_LOG_BASE", path("")),
                ("RABBITMQ_MNESIA_BASE", path("data")),
            ])
            .envs([("RABBITMQ_CONFIG_FILE", path("rabbitmq.conf")), ("RABBITMQ_CONF_ENV_FILE", path("none"))])
            .envs([("RABBITMQ_ENABLED_PLUGINS_FILE", path("plugins")), ("RABBITMQ_PID_FILE", path("pid"))])
            .envs([("RABBITMQ_NODENAME", &name), ("RABBITMQ_DIST_PORT", &free_address().port().to_string())])
            .env(
                "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS",
                "-start_epmd false +sbwt none +sbwtdcpu none +sbwtdio none",
            )
            .stdin(Stdio::null())
            .stdout(File::create(path("output")).unwrap())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .unwrap();
        let node = Self { broker: Broker(address), name, folder, child };
        node.await_listener(address);
        node
    }

    pub fn await_listener(&self, address: SocketAddr) {
        let deadline = Instant::now() + Duration::from_secs(120);
        while TcpStream::connect(address).is_err() {
            assert!(Instant::now() < deadline, "{:?}", fs::read_to_string(self.folder.path().join("output")));
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// Runs `rabbitmqctl`, and gives its output.
    #[track_caller]
    pub fn ctl(&self, arguments: &str) -> String {
        let output = Command::new(program("rabbitmqctl"))
            .args(["--node", &self.name, "--silent"])
            .args(arguments.split(' '))
            .envs([("HOME", self.folder.path()), ("RABBITMQ_CONF_ENV_FILE", Path::new("/dev/null"))])
            .env("RABBITMQ_CTL_ERL_ARGS", "-start_epmd false")
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // The start script may have put the server in a process group of its own.
        let server = fs::read_to_string(self.folder.path().join("pid"))
            .ok()
            .and_then(|pid| Pid::from_raw(pid.trim().parse().ok()?));
        let _gone_already = server.map(|pid| kill_process(pid, Signal::KILL));
        let _gone_already = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        self.child.wait().unwrap();
    }
}
