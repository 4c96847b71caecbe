//! Keeping the served rules equal to the file. Reading, compiling and freeing all happen off the data path.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::Signal;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use crate::admin::ReloadRequest;
use crate::config::{Config, Diagnostics, Sources};
use crate::panics;
use crate::policy::Snapshot;
use crate::state::AppState;

const POLL: Duration = Duration::from_secs(1);

pub struct RulesFile {
    path: PathBuf,
    /// The files as they were at the last try, good or bad.
    tried: Sources,
    /// The files as they were at the last poll.
    seen: Sources,
}

impl RulesFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, tried: Sources::default(), seen: Sources::default() }
    }

    pub fn load(&mut self) -> Result<Snapshot, Diagnostics> {
        self.tried = Sources::default();
        let loaded = Config::load(&self.path, &mut self.tried).and_then(|config| {
            let snapshot = Snapshot::compile(&config)?;
            snapshot.run_tests(&config).map(|()| snapshot)
        });
        give_memory_back();
        loaded
    }

    /// Only after two equal reads, so that a file is not taken while it is being written.
    fn has_changed(&mut self) -> bool {
        let before = std::mem::replace(&mut self.seen, self.tried.reread());
        self.seen != self.tried && self.seen == before
    }
}

/// Parsing takes many times the memory of the compiled rules, and the allocator would keep it.
fn give_memory_back() {
    mimalloc::collect(true);
}

struct Reloader {
    file: RulesFile,
    app: Arc<AppState>,
    /// Old snapshots, kept until no connection uses them, so that they are never freed on the data path.
    retired: Vec<Arc<Snapshot>>,
}

pub async fn keep_current(
    file: RulesFile,
    app: Arc<AppState>,
    mut requests: mpsc::Receiver<ReloadRequest>,
    mut hangups: Signal,
) {
    let mut reloader = Reloader { file, app, retired: Vec::new() };
    loop {
        let (is_forced, request) = tokio::select! {
            Some(request) = requests.recv() => (true, Some(request)),
            _ = hangups.recv() => (true, None),
            () = tokio::time::sleep(POLL) => (false, None),
        };
        let step = spawn_blocking(move || {
            if let Some((result, request)) = reloader.step(is_forced).zip(request) {
                let _caller_may_have_gone = request.send(result);
            }
            reloader
        });
        // The step fails only when the runtime shuts down.
        let Ok(back) = step.await else { return };
        reloader = back;
    }
}

impl Reloader {
    /// `None` if there was no reason to reload.
    fn step(&mut self, is_forced: bool) -> Option<Result<(), String>> {
        let step = || {
            if self.retired.extract_if(.., |snapshot| Arc::strong_count(snapshot) == 1).count() > 0 {
                give_memory_back();
            }
            (is_forced || self.file.has_changed()).then(|| self.reload())
        };
        let result =
            panics::survive(step).unwrap_or_else(|| Some(Err("keyway met a bug of its own".into())))?;
        Some(result.inspect_err(|cause| {
            tracing::error!(cause, "reload failed; the old rules stand");
            self.app.metrics.health.note_reload(Some(cause.clone()));
        }))
    }

    fn reload(&mut self) -> Result<(), String> {
        let snapshot = self.file.load().map_err(|error| error.to_string())?;
        let addresses = |rules: &Snapshot| [rules.listen.amqp, rules.listen.http, rules.listen.admin];
        if addresses(&snapshot) != addresses(&self.app.rules()) {
            tracing::warn!("the addresses under [listen] take effect at the next start");
        }
        let prepared = tokio::runtime::Handle::current().block_on(self.app.prepare(&snapshot));
        self.retired.push(self.app.swap(snapshot, prepared));
        tracing::info!("rules reloaded");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metrics::Metrics;
    use crate::testing::{compile, panicking_once_at};

    #[test]
    fn a_panic_is_a_failed_reload_and_the_next_one_works() {
        let rules = "upstreams.dry.urls = ['stdout:']\ntenants.acme.unrestricted = true\n";
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("{rules}listen.amqp = '127.0.0.1:1'")).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let _entered = runtime.enter();
        let app = AppState::start(compile(rules).unwrap(), Metrics::new(), Arc::new(crate::net::Tcp));
        let file = RulesFile::new(file.path().into());
        let mut reloader = Reloader { file, app: app.clone(), retired: Vec::new() };
        let _logging = panicking_once_at("take effect at the next start");
        assert_eq!(reloader.step(true), Some(Err("keyway met a bug of its own".into())));
        assert!(app.metrics.health.last_reload().error.is_some());
        assert_eq!(reloader.step(true), Some(Ok(())));
    }
}
