//! Opening a connection to an upstream, for a client, a link or a probe: on the first node that will have it.

mod handshake;
mod loopback;
mod nodes;

use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::connection::Tune;
use amq_protocol::types::LongString;

use super::gate::Pass;
use super::{Backends, ProbeSignal};
use crate::config::{Endpoint, Upstream};
use crate::net::Socket;
use crate::wire::handshake::{Login, Tuning, encoded, own_properties};
use crate::wire::method::{Close, Code};
use handshake::StepError;
use nodes::Nodes;

pub use super::gate::DialError;
pub use handshake::{Greeted, LoggedIn};
pub use nodes::tcp_check;

/// A broker counts a closed connection for a moment longer. These are the waits for it to stop.
const WAITS_FOR_ROOM: [u64; 4] = [25, 100, 250, 500];

pub struct Dial<'a> {
    nodes: Nodes<'a>,
    login: &'a Login,
    /// Whether the login is a remote client's, and its user is only for local ones.
    is_barred: bool,
    /// Encoded, since a table takes many times the memory and a client chooses its size.
    properties: Box<[u8]>,
    probe_signal: Arc<ProbeSignal>,
    is_probe: bool,
    /// The limits of the last node that accepted the login.
    offer: Option<Tune>,
    /// The refusal of a node that has all the connections that it takes.
    full: Option<Close>,
}

/// The parts of a dial that back off by themselves.
#[derive(Clone, Copy, PartialEq, Hash)]
enum Step<'a> {
    Greet,
    LogIn,
    /// In this vhost.
    Open(&'a str),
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
        properties: Box<[u8]>,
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
            is_probe: false,
            offer: None,
            full: None,
        }
    }

    /// The probe keeps its own pace. Any other dial that reaches no node wakes it.
    pub(super) fn for_probe(self) -> Self {
        Self { is_probe: true, ..self }
    }

    /// The client properties of a connection of keyway's own.
    pub fn properties_for(purpose: &str) -> Box<[u8]> {
        let mut properties = own_properties();
        properties.insert("connection_name".into(), LongString::from(format!("keyway {purpose}")).into());
        encoded(&properties).expect("keyway's own names hold no NUL")
    }

    fn gate<'s>(&'s self, step: Step<'s>) -> impl Hash + 's {
        let login = Some(self.login).filter(|_| step != Step::Greet);
        (self.nodes.upstream, self.nodes.must_look_remote, login, step)
    }

    async fn enter(&self, step: Step<'_>) -> Result<Option<Pass>, DialError> {
        if self.is_probe {
            Ok(None)
        } else {
            self.nodes.backends.gates.enter(self.gate(step)).await.map(Some)
        }
    }

    fn leave(&self, pass: Option<Pass>, error: Option<&DialError>) {
        pass.into_iter().for_each(|pass| self.nodes.backends.gates.leave(pass, error, self.offer.as_ref()));
    }

    /// The broker's limits, if it has lately accepted this login and then refused it the vhost or another connection.
    pub fn offer_before_refusal(&self, vhost: &str) -> Option<Tune> {
        self.nodes.backends.gates.offer_before_failure(self.gate(Step::Open(vhost)))
    }

    /// On the first node that accepts the login.
    pub async fn log_in(&mut self) -> Result<LoggedIn, DialError> {
        if self.is_barred {
            let text = format!("user '{}' can only connect from loopback", self.login.user);
            return Err(DialError::Refused(Close::new(Code::ACCESS_REFUSED, text)));
        }
        let (login, greeting) = (self.enter(Step::LogIn).await?, self.enter(Step::Greet).await?);
        let first = self.nodes.greet_next().await;
        // What fails after a greeting may be this client's doing, so the others do not share it.
        self.leave(greeting, first.is_none().then(|| self.nodes.failure()).as_ref());
        let logged_in = self.log_in_from(first).await;
        self.leave(login, logged_in.as_ref().err().filter(|error| matches!(error, DialError::Refused(_))));
        logged_in
    }

    async fn log_in_from(&mut self, mut next: Option<Greeted>) -> Result<LoggedIn, DialError> {
        while let Some(node) = next {
            if let Some(address) = node.address.filter(|_| self.nodes.must_look_remote) {
                loopback::check(address.ip(), &node.server_properties).map_err(DialError::Unacceptable)?;
            }
            match node.log_in(self.login, &self.properties).await {
                Ok(node) => return Ok(node),
                Err(error) => self.pass_over(error)?,
            }
            next = self.nodes.greet_next().await;
        }
        if let Some(close) = self.full.take() {
            return Err(DialError::Full(close));
        }
        if !self.is_probe {
            self.probe_signal.report_trouble();
        }
        Err(self.nodes.failure())
    }

    /// Takes the limits that the broker offers.
    pub async fn open_in(self, vhost: &str, make_room: impl FnOnce() -> bool) -> Result<Opened, DialError> {
        self.open(None, vhost, |offer| Tuning::as_offered(offer, vhost), make_room).await
    }

    /// Starts with `node`, if [`Dial::log_in`] has given one.
    ///
    /// At a limit on connections, `make_room` closes those that keyway only keeps in reserve, and says whether
    /// there were any.
    pub async fn open(
        mut self,
        node: Option<LoggedIn>,
        vhost: &str,
        choose: impl Fn(&Tune) -> Tuning,
        make_room: impl FnOnce() -> bool,
    ) -> Result<Opened, DialError> {
        let mut pass = self.enter(Step::Open(vhost)).await?;
        let mut opened = self.open_on_any(node, &choose).await;
        if matches!(opened, Err(DialError::Full(_))) && make_room() {
            for millis in WAITS_FOR_ROOM {
                // Through the gate, so that of many who wait for room only one tries at a time.
                self.leave(pass.take(), opened.as_ref().err());
                tokio::time::sleep(Duration::from_millis(millis)).await;
                let Ok(next) = self.enter(Step::Open(vhost)).await else { continue };
                pass = next;
                self.nodes.start_over();
                opened = self.open_on_any(None, &choose).await;
                if !matches!(opened, Err(DialError::Full(_))) {
                    break;
                }
            }
        }
        let is_shared = |error: &&DialError| {
            matches!(error, DialError::Full(_))
                || (matches!(error, DialError::Refused(_)) && self.offer.is_some())
        };
        self.leave(pass, opened.as_ref().err().filter(is_shared));
        opened
    }

    async fn open_on_any(
        &mut self,
        first: Option<LoggedIn>,
        choose: &impl Fn(&Tune) -> Tuning,
    ) -> Result<Opened, DialError> {
        let mut node = if let Some(node) = first { node } else { self.log_in().await? };
        loop {
            let (endpoint, offer, logged_in) = (node.endpoint().clone(), node.offer.clone(), node.since);
            self.offer = Some(offer.clone());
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
            let next = self.nodes.greet_next().await;
            node = self.log_in_from(next).await?;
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
                let dialed = Dial::new(upstream, &backends, &login, Dial::properties_for("test"), is_remote)
                    .log_in()
                    .await;
                assert_eq!(matches!(dialed, Err(DialError::Refused(_))), is_remote && user == barred);
            }
        }
    }
}
