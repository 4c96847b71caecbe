//! Runs a client program with what `scripts/install-clients` installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::NamedTempFile;

use crate::support::eventually;

pub struct Program(Command);

/// Killed when dropped. If the test is failing, its output is shown.
pub struct Running {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

fn installed(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(".tools/clients").join(path)
}

impl Program {
    fn new(interpreter: &str, folder: &str) -> Self {
        let mut command = Command::new(installed(interpreter));
        command.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/clients").join(folder));
        // Celery lets these override its settings, and they could name somebody's real broker.
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"CELERY_"))
        {
            command.env_remove(name);
        }
        Self(command)
    }

    pub fn python() -> Self {
        Self::new("python/bin/python", "python").args(["-B"])
    }

    pub fn node() -> Self {
        Self::new("node/node", "node").env("NODE_PATH", installed("node/node_modules"))
    }

    pub fn php() -> Self {
        let libraries = format!("include_path=\"{}\"", installed("php/usr/share/php").display());
        let program = Self::new("php/php", "php").env("AUTOLOAD", installed("php/autoload.php"));
        program.args(["-d", &libraries, "-d", "display_errors=stderr"])
    }

    pub fn args<'a>(mut self, arguments: impl IntoIterator<Item = &'a str>) -> Self {
        self.0.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn start(mut self) -> Running {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        self.0.stdin(Stdio::null()).stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        let child = self.0.spawn().unwrap_or_else(|error| {
            panic!("cannot start {:?}: {error}; run scripts/install-clients", self.0.get_program())
        });
        Running { child, stdout, stderr }
    }

    /// Runs it to its end, and gives the JSON that it printed.
    #[track_caller]
    pub fn report(self) -> Value {
        let mut running = self.start();
        running.expect_success();
        serde_json::from_slice(&fs::read(&running.stdout).unwrap()).expect("the client prints JSON")
    }
}

impl Running {
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) {
        eventually(&format!("the client logs '{text}'"), || {
            assert_eq!(self.child.try_wait().unwrap(), None, "the client ended");
            self.log().contains(text)
        });
    }

    #[track_caller]
    pub fn expect_success(&mut self) {
        eventually("the client ends", || self.child.try_wait().unwrap().is_some());
        let status = self.child.wait().unwrap();
        assert!(status.success(), "the client failed with {status}");
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
        if std::thread::panicking() {
            eprintln!("{}{}", String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()), self.log());
        }
    }
}
