//! Whether each upstream answers, and what it says about itself.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::connection::Tune;
use amq_protocol::types::FieldTable;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::dial::{self, Dial, DialError, Greeted};
use super::{Backends, ProbeSignal};
use crate::config::Upstream;
use crate::net::{Beat, Socket, every};
use crate::panics::restarting;
use crate::wire::handshake::{Login, Tuning};
use crate::wire::method::{Close, Code};

const RETRY: Duration = Duration::from_secs(1);
/// With no login and no client's connection to go by, keyway opens a silent one this often. The broker
/// counts each as churn, so it is seldom.
const SILENT_PERIOD: Duration = Duration::from_secs(11);
/// Less than the time that RabbitMQ allows for a TLS handshake.
const SILENT_HOLD: Duration = Duration::from_secs(4);
/// A silent connection does not show a broker that hangs, so after so many it is made to speak.
const SILENT_PER_GREETING: usize = 5;

/// How many different causes are logged for one outage.
const MOST_CAUSES: usize = 16;

pub struct Probes {
    backends: Arc<Backends>,
    running: Mutex<HashMap<String, Running>>,
}

struct Running {
    probe: Arc<Probe>,
    _task: AbortOnDropHandle<()>,
}

struct Probe {
    upstream: Arc<Upstream>,
    backends: Arc<Backends>,
    probe_signal: Arc<ProbeSignal>,
    status: Mutex<Status>,
}

#[derive(Clone, Default)]
struct Status {
    /// `None` until the first try has ended.
    health: Option<Result<(), String>>,
    /// Since it was last up. Behind a TCP proxy, two causes can take turns every second.
    logged_causes: Vec<String>,
    server_properties: Option<FieldTable>,
}

impl Probes {
    pub fn new(backends: Arc<Backends>) -> Self {
        Self { backends, running: Mutex::default() }
    }

    /// Probes exactly these. An unchanged upstream keeps its probe, and a changed one its last status.
    pub fn watch<'a>(&self, upstreams: impl Iterator<Item = &'a Arc<Upstream>>) {
        let mut running = self.running.lock();
        let mut old = std::mem::take(&mut *running);
        for upstream in upstreams {
            let entry = match old.remove(&upstream.name) {
                Some(entry) if entry.probe.upstream == *upstream => entry,
                changed => {
                    let status = Mutex::new(
                        changed.map(|entry| entry.probe.status.lock().clone()).unwrap_or_default(),
                    );
                    let (backends, probe_signal) =
                        (self.backends.clone(), self.backends.probe_signals.of(upstream));
                    let probe =
                        Arc::new(Probe { upstream: upstream.clone(), backends, probe_signal, status });
                    Running { _task: AbortOnDropHandle::new(tokio::spawn(probe.clone().run())), probe }
                }
            };
            running.insert(upstream.name.clone(), entry);
        }
        old.keys().for_each(|name| self.backends.metrics.health.set_upstream_up(name, None));
    }

    fn status<T>(&self, name: &str, read: impl FnOnce(&Status) -> Option<T>) -> Option<T> {
        self.running.lock().get(name).and_then(|entry| read(&entry.probe.status.lock()))
    }

    /// The error says why the upstream is down.
    pub fn health(&self, name: &str) -> Result<(), String> {
        self.status(name, |status| status.health.clone()).unwrap_or_else(|| Err("not reached yet".into()))
    }

    pub fn is_known_down(&self, upstream: &Upstream) -> bool {
        let is_down = |probe: &Probe| {
            *probe.upstream == *upstream && matches!(probe.status.lock().health, Some(Err(_)))
        };
        self.running.lock().get(&upstream.name).is_some_and(|entry| is_down(&entry.probe))
    }

    pub fn server_properties(&self, name: &str) -> Option<FieldTable> {
        self.status(name, |status| status.server_properties.clone())
    }
}

impl Probe {
    async fn run(self: Arc<Self>) {
        let observe_all = || async {
            loop {
                let (observed, ()) = tokio::join!(self.observe(), tokio::time::sleep(RETRY));
                if let Err(error) = observed {
                    self.report(Err(error.to_string()));
                }
            }
        };
        restarting(observe_all).await;
    }

    /// Ends when it is time to look again. Only a failed dial means that the whole upstream is down.
    async fn observe(&self) -> Result<(), DialError> {
        match &self.upstream.login {
            Some(login) => self.observe_logged_in(login).await,
            None => self.observe_from_outside().await,
        }
    }

    async fn connect(&self, login: &Login) -> Result<Socket, DialError> {
        let mut dial = Dial::new(&self.upstream, &self.backends, login, Dial::properties_for("probe"), false)
            .for_probe();
        let node = dial.log_in().await?;
        self.status.lock().server_properties = Some(node.server_properties().clone());
        let make_room = || self.backends.pool.make_room(&self.upstream.name);
        let choose = |offer: &Tune| Tuning::as_offered(offer, &self.upstream.vhost);
        Ok(dial.open(Some(node), &self.upstream.vhost, choose, make_room).await?.socket)
    }

    async fn observe_logged_in(&self, login: &Login) -> Result<(), DialError> {
        let socket = self.connect(login).await?;
        let declare_and_recheck = async {
            self.backends.topologies.ensure(&self.upstream.name).await;
            self.report(Ok(()));
            loop {
                self.probe_signal.trouble().await;
                self.recheck(login).await;
            }
        };
        tokio::select! { biased; () = stay_connected(socket) => {}, never = declare_and_recheck => never }
        self.backends.topologies.invalidate(&self.upstream.name);
        Ok(())
    }

    /// A balancer can turn new connections away while the probe's own lives on. Ends when it takes them again.
    async fn recheck(&self, login: &Login) {
        loop {
            let health = match self.connect(login).await {
                Ok(socket) => {
                    socket.close(&Close::new(Code::SUCCESS, "checked")).await;
                    Ok(())
                }
                Err(DialError::Unreachable(cause)) => Err(cause),
                // The broker answers, and those who have a login or a connection are served.
                Err(_) => Ok(()),
            };
            self.report(health.clone());
            tokio::time::sleep(RETRY).await;
            if health.is_ok() {
                return;
            }
        }
    }

    async fn observe_from_outside(&self) -> Result<(), DialError> {
        let Greeted { address, server_properties, .. } = dial::greet(&self.upstream, &self.backends).await?;
        self.status.lock().server_properties = Some(server_properties);
        self.report(Ok(()));
        let watch = async {
            let mut left = SILENT_PER_GREETING;
            while left > 0 {
                tokio::time::sleep(SILENT_PERIOD - SILENT_HOLD).await;
                if let Some(address) = address.filter(|_| !self.probe_signal.has_connections()) {
                    left = if dial::tcp_check(&*self.backends.network, address, SILENT_HOLD).await {
                        left - 1
                    } else {
                        return;
                    };
                }
            }
            tokio::time::sleep(SILENT_PERIOD).await;
        };
        tokio::select! { biased; () = watch => {}, () = self.probe_signal.trouble() => {} }
        Ok(())
    }

    fn report(&self, health: Result<(), String>) {
        let upstream = &self.upstream.name;
        self.backends.metrics.health.set_upstream_up(upstream, Some(health.is_ok()));
        let mut status = self.status.lock();
        let before = status.health.replace(health.clone());
        let is_new = |cause: &String| {
            status.logged_causes.len() < MOST_CAUSES && !status.logged_causes.contains(cause)
        };
        if health.as_ref().map_or_else(is_new, |()| before != Some(Ok(()))) {
            match health {
                Ok(()) => {
                    status.logged_causes.clear();
                    tracing::info!(upstream, "upstream is up");
                }
                Err(cause) => {
                    tracing::warn!(upstream, cause, "upstream is down");
                    status.logged_causes.push(cause);
                }
            }
        }
    }
}

async fn stay_connected(mut socket: Socket) {
    let mut ticks = every(socket.tick_period());
    loop {
        tokio::select! { biased;
            _ = ticks.tick() => if socket.tick(Instant::now()) == Beat::Silent { return },
            received = socket.receive() => if received.is_err() { break },
        }
    }
    Close::put_ok(socket.output.tail(), 0);
    socket.flush_and_close().await;
}
