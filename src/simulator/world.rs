//! keyway with its clients and brokers around it. One task drives all the peers, and keyway's own tasks run beside it.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::task::JoinHandle;
use tokio_util::task::TaskTracker;

use super::broker::Broker;
use super::client::Client;
use super::clock::{self, Millis, NEVER};
use super::history::History;
use super::http::Caller;
use super::meter::Meter;
use super::network::Network;
use super::rules::{FAR, MAIN, NODES, PASSWORDS, Rules};
use super::scenario::{Action, Setup, Step};
use super::socket::Socket;
use super::trace::note;
use crate::frontend;
use crate::metrics::Metrics;
use crate::state::AppState;

/// One address for all, since keyway sorts failed logins by a random hash of it.
const PEER: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 40_000);
/// Each takes ten of a connection's channel numbers.
const MOST_CLIENTS: usize = 150;
const JOB_PERIOD: Millis = 300;
/// How often a condition is looked at while no socket is used.
const LONGEST_WAIT: Millis = 500;
const MOST_POLLS_AT_ONE_TIME: usize = 200_000;

pub struct World {
    pub history: History,
    /// Until it is dropped, to see its tasks end.
    pub app: Option<Arc<AppState>>,
    /// keyway's tasks for clients.
    pub served: TaskTracker,
    /// Each with its service.
    pub clients: Vec<(usize, Client)>,
    pub callers: Vec<Caller>,
    pub brokers: [Broker; 2],
    /// When all that the steps have begun is over.
    pub calm_at: Millis,
    pub next_job: Millis,
    pub drain: Option<JoinHandle<()>>,
    meter: Meter,
    setup: Setup,
    rules: Rules,
    network: Arc<Network>,
}

impl World {
    pub fn start(setup: Setup) -> Self {
        fastrand::seed(setup.seed);
        let network = Network::new(setup.broker_paths.clone(), setup.seed);
        let app = AppState::start(setup.rules.compile(), Metrics::new(), network.clone());
        if !setup.has_reserve() {
            app.budget.set_reserve(0);
        }
        Self {
            history: History {
                rules: vec![(0, setup.rules)],
                broker_paths: setup.broker_paths.clone(),
                habits: setup.habits,
                ..History::default()
            },
            meter: Meter::new(app.budget.clone(), setup.rules.limits, setup.has_reserve()),
            app: Some(app),
            served: TaskTracker::new(),
            clients: Vec::new(),
            callers: Vec::new(),
            calm_at: 0,
            next_job: if setup.has_steady_jobs { 0 } else { NEVER },
            drain: None,
            rules: setup.rules,
            network,
            brokers: [MAIN, FAR].map(|index| Broker::new(index, setup.habits, setup.seed + index as u64)),
            setup,
        }
    }

    pub fn app(&self) -> &Arc<AppState> {
        self.app.as_ref().expect("keyway is still there")
    }

    pub async fn take(&mut self, step: Step) {
        let now = clock::now();
        match step {
            Step::Amqp { service, channel, action } => {
                if let Action::StopReading(time) = action {
                    self.calm_at = self.calm_at.max(now + time);
                }
                if let Some(index) = self.client_for(service, &action, now) {
                    self.clients[index].1.act(channel, action, &mut self.history, now);
                }
            }
            Step::Http { service, is_batch, mandatory, messages, manner } => {
                if let Some((record, _)) = self.connect(service, true, now) {
                    self.callers.push(Caller::send(
                        record,
                        is_batch,
                        mandatory,
                        messages,
                        manner,
                        &mut self.history,
                        now,
                    ));
                }
            }
            Step::Connect { service } => drop(self.add_client(service, now)),
            Step::Jobs { count, size } => {
                self.brokers.iter_mut().for_each(|it| it.add_jobs(count, size, false))
            }
            Step::Reload(change) => {
                note!("RELOAD changes {change:?}");
                self.rules = self.rules.with(change);
                let snapshot = self.rules.compile();
                let prepared = self.app().prepare(&snapshot).await;
                self.app().swap(snapshot, prepared);
                self.history.rules.push((now, self.rules));
            }
            Step::Shutdown => self.shut_down(true),
            Step::RevokePassword => {
                note!("PASSWORD is revoked");
                self.history.password_revoked_at.get_or_insert(now);
            }
            Step::Fault { broker, fault } => {
                note!("FAULT on {}: {fault:?}", ["main", "far"][broker]);
                let end = self.brokers[broker].suffer(&fault, &self.network, &mut self.history, now);
                self.calm_at = self.calm_at.max(end);
                self.history.faults.push((now, broker, fault));
            }
        }
    }

    /// With `exits`, keyway's sockets close when its drain is over, as they would with its process.
    pub fn shut_down(&mut self, exits: bool) {
        if self.drain.is_none() {
            note!("SHUTDOWN");
            self.history.shutdown_at = Some(clock::now());
            let (app, served, network) = (self.app().clone(), self.served.clone(), self.network.clone());
            self.drain = Some(tokio::spawn(async move {
                app.drain(&served).await;
                note!("keyway has drained");
                if exits {
                    network.exit(clock::now());
                }
                network.activity.notify_one();
            }));
        }
    }

    /// A death can also strike a client that has sent its close. Anything else then takes a new connection.
    fn client_for(&mut self, service: usize, action: &Action, now: Millis) -> Option<usize> {
        let last = self.clients.iter().rposition(|client| client.0 == service);
        if matches!(action, Action::Die(_)) || last.is_some_and(|index| self.clients[index].1.is_usable()) {
            return last;
        }
        self.add_client(service, now)
    }

    fn add_client(&mut self, service: usize, now: Millis) -> Option<usize> {
        let (record, socket) = self.connect(service, false, now)?;
        self.clients.push((service, Client::connect(record, self.setup.services[service], socket, now)));
        Some(self.clients.len() - 1)
    }

    /// `None` once keyway has stopped listening.
    fn connect(&mut self, service: usize, is_http: bool, now: Millis) -> Option<(usize, Socket)> {
        if self.drain.is_some() || self.history.clients.len() >= MOST_CLIENTS {
            return None;
        }
        let service = self.setup.services[service];
        let password = match (service.tenant.has_secret(), service.keeps_old_password) {
            (true, true) => self.setup.rules.secret(service.tenant),
            (true, false) => self.rules.secret(service.tenant),
            (false, true) => PASSWORDS[0].into(),
            (false, false) => PASSWORDS[usize::from(self.history.password_revoked_at.is_some())].into(),
        };
        let name = format!("client {}", self.history.clients.len());
        note!("{name} connects as {} with '{password}', on {:?}", service.tenant.name(), service.path);
        let (socket, stream) = self.network.pair(name, service.path);
        match is_http {
            true => {
                drop(self.served.spawn(frontend::http::serve(self.app().clone(), Box::new(stream), PEER)))
            }
            false => {
                drop(self.served.spawn(frontend::amqp::serve(self.app().clone(), Box::new(stream), PEER)))
            }
        }
        Some((self.history.add_client(service.tenant, password, is_http, socket.clone(), now), socket))
    }

    pub async fn run_for(&mut self, time: Millis) {
        self.run_until(time, |_| false).await;
    }

    /// False if that takes longer than `limit`.
    pub async fn run_until(&mut self, limit: Millis, is_done: impl Fn(&Self) -> bool) -> bool {
        let (deadline, activity) = (clock::now() + limit, self.network.activity.clone());
        let (mut last, mut polls) = (NEVER, 0);
        loop {
            let now = clock::now();
            (last, polls) = (now, if now == last { polls + 1 } else { 0 });
            assert!(polls < MOST_POLLS_AT_ONE_TIME, "keyway keeps using its sockets while no time passes");
            let next = self.poll(now);
            if is_done(self) || now >= deadline {
                return is_done(self);
            }
            let wake_at = clock::instant(next.min(deadline).min(now + LONGEST_WAIT));
            let _either_way = tokio::time::timeout_at(wake_at, activity.notified()).await;
        }
    }

    /// Lets the peers do all that they can now. Gives the time at which there is more.
    fn poll(&mut self, now: Millis) -> Millis {
        let history = &mut self.history;
        for dialed in self.network.take_dialed() {
            self.brokers[NODES[dialed.node].broker].accept(dialed, history, now);
        }
        if now >= self.next_job {
            self.brokers.iter_mut().for_each(|broker| broker.add_jobs(1, 0, true));
            self.next_job = now + JOB_PERIOD;
        }
        if self.drain.as_ref().is_some_and(JoinHandle::is_finished) {
            history.exit_at.get_or_insert(now);
        }
        history.failed_dials.extend(self.network.take_failed_dials());
        self.meter.read(self.served.len(), history, now);
        self.network.advance(now);
        loop {
            let mut next = self.next_job;
            for broker in &mut self.brokers {
                next = next.min(broker.poll(history, now));
            }
            for (_, client) in self.clients.iter_mut().filter(|client| !client.1.is_over()) {
                next = next.min(client.poll(history, now));
            }
            self.callers.iter_mut().for_each(|caller| caller.poll(history, now));
            self.callers.retain(|caller| !caller.is_over);
            if let (false, next_arrival) = self.network.advance(now) {
                return next.min(next_arrival);
            }
        }
    }
}
