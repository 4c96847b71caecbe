//! The proxies as processes: on one core, with everything else on another.

use std::fs;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command};
use std::sync::LazyLock;
use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tempfile::NamedTempFile;

/// The proxies' core, and the one for the load and the sink.
static CORES: LazyLock<[usize; 2]> = LazyLock::new(|| {
    let allowed = sched_getaffinity(None).unwrap();
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    assert!(cores.len() >= 2, "the benchmark needs two cores");
    [cores[0], cores[cores.len() - 1]]
});

/// Threads and processes that this thread starts from now on inherit the core.
fn move_to(core: usize) {
    let mut set = CpuSet::new();
    set.set(core);
    sched_setaffinity(None, &set).unwrap();
}

pub fn leave_the_proxies_a_core() {
    move_to(CORES[1]);
}

pub struct Proxy {
    pub amqp: SocketAddr,
    pub http: SocketAddr,
    child: Child,
    _config: NamedTempFile,
}

impl Proxy {
    /// TCP mode, one thread, default buffers.
    pub fn haproxy(sink: SocketAddr) -> Self {
        let address = free_address();
        let config = format!(
            "global\n nbthread 1\n maxconn 2000\n\
             listen amqp\n mode tcp\n timeout connect 5s\n timeout client 1m\n timeout server 1m\n \
             bind {address}\n server sink {sink}\n"
        );
        Self::start(Command::new("haproxy").args(["-db", "-f"]), &config, [address; 2])
    }

    /// One process that answers 204 to everything.
    pub fn nginx() -> Self {
        let (address, temporary) = (free_address(), std::env::temp_dir());
        let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {}/nginx-bench;", temporary.display()));
        let config = format!(
            "daemon off; master_process off; pid /dev/null; events {{}}\n\
             http {{ access_log off; keepalive_requests 1000000000; {} server {{ listen {address}; return 204; }} }}",
            paths.concat()
        );
        Self::start(Command::new("nginx").args(["-e", "stderr", "-c"]), &config, [address; 2])
    }

    pub fn keyway(rules: &str) -> Self {
        let (addresses @ [amqp, http], mut command) =
            ([(); 2].map(|()| free_address()), Command::new(env!("CARGO_BIN_EXE_keyway")));
        command.args(["run", "--log-level=error", "--admin=127.0.0.1:0"]);
        Self::start(
            command.args([format!("--amqp={amqp}"), format!("--http={http}")]).arg("--config"),
            rules,
            addresses,
        )
    }

    fn start(command: &mut Command, config: &str, [amqp, http]: [SocketAddr; 2]) -> Self {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, config).unwrap();
        move_to(CORES[0]);
        let child = command.arg(file.path()).spawn();
        leave_the_proxies_a_core();
        let child = child.unwrap_or_else(|error| {
            panic!("cannot run {:?}; is it installed? {error}", command.get_program())
        });
        let proxy = Self { amqp, http, child, _config: file };
        let is_up = (0..500).any(|_| {
            std::thread::sleep(Duration::from_millis(20));
            TcpStream::connect(http).is_ok()
        });
        assert!(is_up, "{:?} did not start", command.get_program());
        proxy
    }

    /// User and system time of all its threads.
    pub fn cpu_nanos(&self) -> u64 {
        let threads = fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap().flatten();
        let stats = threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
        stats.map(|stat| stat.split(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}
