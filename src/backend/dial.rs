//! Opening a connection to an upstream, for a client, a link or a probe: on the first node that will have it.

mod handshake;
mod loopback;
mod nodes;

use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::connection::Tune;
use amq_protocol::types::{FieldTable, LongString};

use super::{Backends, ProbeSignal};
use crate::config::{Endpoint, Upstream};
use crate::net::Socket;
use crate::wire::handshake::{Login, Tuning, own_properties};
use crate::wire::method::{Close, Code};
use handshake::StepError;
use nodes::Nodes;

pub use handshake::{Greeted, LoggedIn};
pub use nodes::tcp_check;

/// A broker counts a closed connection for a moment longer. These are the waits for it to stop.
const WAITS_FOR_ROOM: [u64; 4] = [25, 100, 250, 500];

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    /// The login or its vhost is turned down, in the broker's own words.
    #[error("{0}")]
    Refused(Close),
    /// The handshake cannot be made for this client, whatever its password.
    #[error("{0}")]
    Unacceptable(Close),
    /// The login is good, but a limit on connections is reached.
    #[error("{0}")]
    Full(Close),
    #[error("{0}")]
    Unreachable(String),
}

pub struct Dial<'a> {
    nodes: Nodes<'a>,
    login: &'a Login,
    /// Whether the login is a remote client's, and its user is only for local ones.
    is_barred: bool,
    properties: FieldTable,
    probe_signal: Arc<ProbeSignal>,
    reports_trouble: bool,
    /// The refusal of a node that has all the connections that it takes.
    full: Option<Close>,
}

pub struct Opened {
    pub socket: Socket,
    pub endpoint: Endpoint,
    /// The broker's limits.
    pub offer: Tune,
    /// When the broker was sent the login that it accepted.
    pub logged_in: tokio::time::Instant,
    /// To be kept for as long as the socket.
    pub probe_signal: Arc<ProbeSignal>,
}

/// The first node that introduces itself.
pub async fn greet(upstream: &Upstream, backends: &Backends) -> Result<Greeted, DialError> {
    let mut nodes = Nodes::new(upstream, backends, false);
    nodes.greet_next().await.ok_or_else(|| nodes.failure())
}

impl<'a> Dial<'a> {
    /// `is_remote` says that the login is that of a client on another host.
    pub fn new(
        upstream: &'a Arc<Upstream>,
        backends: &'a Backends,
        login: &'a Login,
        properties: FieldTable,
        is_remote: bool,
    ) -> Self {
        let nodes = Nodes::new(upstream, backends, is_remote && upstream.loopback_users.is_none());
        let is_barred = is_remote && upstream.keeps_to_loopback(&login.user);
        Self {
            nodes,
            login,
            is_barred,
            properties,
            probe_signal: backends.probe_signals.of(upstream),
            reports_trouble: true,
            full: None,
        }
    }

    /// For the probe itself. Any other dial that reaches no node wakes the probe.
    pub(super) fn quietly(self) -> Self {
        Self { reports_trouble: false, ..self }
    }

    /// The client properties of a connection of keyway's own.
    pub fn properties_for(purpose: &str) -> FieldTable {
        let mut properties = own_properties();
        properties.insert("connection_name".into(), LongString::from(format!("keyway {purpose}")).into());
        properties
    }

    /// On the next node that accepts the login.
    pub async fn log_in(&mut self) -> Result<LoggedIn, DialError> {
        if self.is_barred {
            let text = format!("user '{}' can only connect from loopback", self.login.user);
            return Err(DialError::Refused(Close::new(Code::ACCESS_REFUSED, text)));
        }
        while let Some(node) = self.nodes.greet_next().await {
            if let Some(address) = node.address.filter(|_| self.nodes.must_look_remote) {
                loopback::check(address.ip(), &node.server_properties).map_err(DialError::Unacceptable)?;
            }
            match node.log_in(self.login, self.properties.clone()).await {
                Ok(node) => return Ok(node),
                Err(error) => self.pass_over(error)?,
            }
        }
        if let Some(close) = self.full.take() {
            return Err(DialError::Full(close));
        }
        if self.reports_trouble {
            self.probe_signal.report_trouble();
        }
        Err(self.nodes.failure())
    }

    /// Takes the limits that the broker offers.
    pub async fn open_in(self, vhost: &str, make_room: impl FnOnce() -> bool) -> Result<Opened, DialError> {
        self.open(None, |offer| Tuning::as_offered(offer, vhost), make_room).await
    }

    /// Starts with `node`, if [`Dial::log_in`] has given one.
    ///
    /// At a limit on connections, `make_room` closes those that keyway only keeps in reserve, and says whether
    /// there were any.
    pub async fn open(
        mut self,
        node: Option<LoggedIn>,
        choose: impl Fn(&Tune) -> Tuning,
        make_room: impl FnOnce() -> bool,
    ) -> Result<Opened, DialError> {
        let mut opened = self.open_on_any(node, &choose).await;
        if matches!(opened, Err(DialError::Full(_))) && make_room() {
            for millis in WAITS_FOR_ROOM {
                tokio::time::sleep(Duration::from_millis(millis)).await;
                self.nodes.start_over();
                opened = self.open_on_any(None, &choose).await;
                if !matches!(opened, Err(DialError::Full(_))) {
                    break;
                }
            }
        }
        opened
    }

    async fn open_on_any(
        &mut self,
        mut next: Option<LoggedIn>,
        choose: &impl Fn(&Tune) -> Tuning,
    ) -> Result<Opened, DialError> {
        loop {
            let node = if let Some(node) = next.take() { node } else { self.log_in().await? };
            let (endpoint, offer, logged_in) = (node.endpoint().clone(), node.offer.clone(), node.since);
            match node.open(&choose(&offer)).await {
                Ok(socket) => {
                    self.nodes.blame_those_passed_over();
                    return Ok(Opened {
                        socket,
                        endpoint,
                        offer,
                        logged_in,
                        probe_signal: self.probe_signal.clone(),
                    });
                }
                Err(error) => self.pass_over(error)?,
            }
        }
    }

    /// An error if no other node would do better.
    fn pass_over(&mut self, error: StepError) -> Result<(), DialError> {
        match error {
            StepError::Final(error) => return Err(error),
            StepError::NodeIsFull(close) => self.nodes.pass_over(&self.full.insert(close)),
            StepError::NodeFailed(cause) => self.nodes.pass_over(&cause),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Budget;
    use crate::metrics::Metrics;
    use crate::testing::compile;

    #[tokio::test]
    async fn the_users_that_an_upstream_keeps_to_loopback_are_refused_to_remote_clients() {
        let backends = Backends::new(Metrics::new(), Budget::new(1), Arc::new(crate::net::Tcp));
        for (list, barred) in [("", "guest"), (", loopback_users = ['ops']", "ops")] {
            let rules = compile(&format!("upstreams.a = {{ urls = ['stdout:']{list} }}\ntenants.'*' = {{}}"))
                .unwrap();
            let (_, upstream) = rules.upstreams().next().unwrap();
            for (user, is_remote) in
                ["guest", "ops"].into_iter().flat_map(|user| [(user, false), (user, true)])
            {
                let login = Login::new(user.as_bytes(), b"").unwrap();
                let dialed =
                    Dial::new(upstream, &backends, &login, FieldTable::default(), is_remote).log_in().await;
                assert_eq!(matches!(dialed, Err(DialError::Refused(_))), is_remote && user == barred);
            }
        }
    }
}
