//! A model of a RabbitMQ cluster. It writes down all that it hears, and objects to what breaks the protocol.

mod channel;
#[cfg(all(test, feature = "broker-tests"))]
mod conformance;
mod connection;
mod consuming;
mod context;
mod publishing;
mod queues;

use fastrand::Rng;

use super::clock::{Millis, NEVER};
use super::codec::Message;
use super::history::{self, History};
use super::network::{Dialed, Network};
use super::pipe::End;
use super::rules::{NODES, Tenant};
use super::scenario::{Fault, Habits};
use connection::{Connection, State};
use context::{Cluster, Context};
use queues::Queues;

pub use publishing::INTERCEPTED;

pub struct Broker {
    index: usize,
    cluster: Cluster,
    accepted: Vec<Accepted>,
    stalled_until: Millis,
    last_job: usize,
}

struct Accepted {
    connection: Connection,
    /// Its place in the history.
    record: usize,
    node: usize,
    name: String,
}

impl Accepted {
    fn with<T>(
        &mut self,
        cluster: &mut Cluster,
        history: &mut History,
        now: Millis,
        work: impl FnOnce(&mut Connection, &mut Context<'_>) -> T,
    ) -> T {
        let out = &mut Vec::new();
        let cx = &mut Context { cluster, history, now, connection: self.record, name: &self.name, out };
        let result = work(&mut self.connection, cx);
        if !out.is_empty() {
            self.connection.socket.write(out, now);
        }
        result
    }
}

impl Broker {
    pub fn new(index: usize, habits: Habits, seed: u64) -> Self {
        let cluster = Cluster {
            queues: Queues::for_scenarios(),
            habits,
            random: Rng::with_seed(seed),
            alarm_until: 0,
            connection_limit: (0, 0),
            open_connections: 0,
        };
        Self { index, cluster, accepted: Vec::new(), stalled_until: 0, last_job: 0 }
    }

    pub fn accept(&mut self, Dialed { node, socket }: Dialed, history: &mut History, now: Millis) {
        socket.silence(self.stalled_until);
        let record = history.connections.len();
        history.connections.push(history::Connection {
            broker: self.index,
            socket: socket.clone(),
            user: String::new(),
            password: String::new(),
            clients: Vec::new(),
            used_at: vec![now],
            is_lost: false,
            opened_at: NEVER,
            broken_by: None,
            ended_at: NEVER,
        });
        let name = format!("{}#{record}", NODES[node].host);
        let connection = Connection::new(socket);
        self.accepted.push(Accepted { connection, record, node, name });
    }

    /// Gives the time at which it has something to do by itself.
    pub fn poll(&mut self, history: &mut History, now: Millis) -> Millis {
        let mut next = NEVER;
        self.accepted.retain_mut(|accepted| {
            if accepted.connection.state != State::Ended {
                next = next.min(accepted.with(&mut self.cluster, history, now, Connection::poll));
            }
            accepted.connection.state != State::Ended
        });
        next
    }

    /// Noise can be the start of a long frame, of which keyway then takes every answer for a part.
    pub fn end_noisy_connections(&mut self, history: &mut History, now: Millis) {
        for accepted in self.accepted.iter_mut().filter(|it| it.connection.has_made_noise) {
            accepted.with(&mut self.cluster, history, now, |it, cx| it.end(End::Reset, true, cx));
        }
    }

    /// As a publisher that does not go through keyway. With `only_consumed`, other queues get none.
    pub fn add_jobs(&mut self, count: usize, size: usize, only_consumed: bool) {
        for key in Tenant::ALL.map(Tenant::jobs) {
            let is_wanted = !only_consumed || self.cluster.queues.queues[&key].consumers > 0;
            for _ in 0..if is_wanted { count } else { 0 } {
                self.last_job += 1;
                let mut body = format!("job {}", self.last_job).into_bytes();
                body.extend_from_slice(&vec![b'.'; size]);
                self.cluster.queues.push(&key, Message { key: key.clone(), body, ..Message::default() });
            }
        }
    }

    /// Gives the time at which the fault is over.
    pub fn suffer(&mut self, fault: &Fault, network: &Network, history: &mut History, now: Millis) -> Millis {
        let Self { cluster, accepted, .. } = self;
        let mut open: Vec<_> = accepted.iter_mut().filter(|it| it.connection.state == State::Open).collect();
        // From the newest, since the oldest is usually the probe's.
        let mut on_one = |pick: usize, work: &dyn Fn(&mut Connection, &mut Context<'_>)| {
            if let Some(index) = pick.checked_rem(open.len()).map(|back| open.len() - 1 - back) {
                open[index].with(cluster, history, now, work);
            }
        };
        match *fault {
            Fault::Reset(pick) => on_one(pick, &|connection, cx| connection.end(End::Reset, true, cx)),
            Fault::CloseConnection(pick) => on_one(pick, &|connection, cx| {
                connection.close(320, "CONNECTION_FORCED - Closed via management plugin", (0, 0), cx);
            }),
            Fault::CloseChannel(pick) => on_one(pick, &|connection, cx| {
                if let Some(channel) = connection.channels.values_mut().find(|channel| !channel.is_closing) {
                    channel.close(
                        406,
                        "PRECONDITION_FAILED - delivery acknowledgement timed out",
                        (0, 0),
                        cx,
                    );
                }
            }),
            Fault::Noise(pick, ref bytes) => on_one(pick, &|connection, cx| {
                (cx.history.has_noise, connection.has_made_noise) = (true, true);
                cx.out.extend_from_slice(bytes);
            }),
            Fault::Stall(Some(pick), time) => {
                on_one(pick, &|connection, _| connection.socket.silence(now + time));
                return now + time;
            }
            Fault::Stall(None, time) => {
                self.stalled_until = now + time;
                accepted.iter().for_each(|it| it.connection.socket.silence(now + time));
                return now + time;
            }
            Fault::Alarm(time) => {
                cluster.alarm_until = now + time;
                return now + time;
            }
            Fault::ConnectionLimit(time) => {
                cluster.connection_limit = (cluster.open_connections, now + time);
                return now + time;
            }
            Fault::RestartNode(pick, time) => {
                let nodes: Vec<_> =
                    (0..NODES.len()).filter(|&node| NODES[node].broker == self.index).collect();
                let node = nodes[pick % nodes.len()];
                network.refuse_connections(node, now + time);
                for accepted in accepted.iter_mut().filter(|it| it.node == node) {
                    accepted.with(cluster, history, now, |connection, cx| {
                        if connection.state == State::Open {
                            let text =
                                "CONNECTION_FORCED - broker forced connection closure with reason 'shutdown'";
                            connection.close(320, text, (0, 0), cx);
                        }
                        connection.end(End::Close, true, cx);
                    });
                }
                return now + time;
            }
        }
        now
    }
}
