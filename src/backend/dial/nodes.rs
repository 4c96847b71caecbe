//! The nodes of an upstream, one after another: each URL in turn, at each address of its name.

use std::fmt::Display;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;
use std::vec;

use tokio::io::AsyncReadExt;
use tokio::time::Instant;

use super::handshake::{Greeted, within};
use super::{DialError, loopback};
use crate::backend::{Backends, stdout};
use crate::config::{Endpoint, Upstream};
use crate::net::{HandshakeError, Network, Socket, tls};

/// For each address, until the broker's first words.
const GREETING_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Nodes<'a> {
    pub upstream: &'a Upstream,
    pub backends: &'a Backends,
    pub must_look_remote: bool,
    endpoints: vec::IntoIter<&'a Endpoint>,
    /// The endpoint that is being tried, and its addresses that are left.
    addresses: Option<(&'a Endpoint, vec::IntoIter<SocketAddr>)>,
    last_greeted: Option<(&'a Endpoint, Option<SocketAddr>)>,
    /// Those that greeted, and then failed.
    passed_over: Vec<(&'a Endpoint, Option<SocketAddr>)>,
    failures: Vec<String>,
}

impl<'a> Nodes<'a> {
    pub fn new(upstream: &'a Upstream, backends: &'a Backends, must_look_remote: bool) -> Self {
        Self {
            upstream,
            backends,
            must_look_remote,
            endpoints: backends.endpoint_health.put_last(&upstream.endpoints, Instant::now()).into_iter(),
            addresses: None,
            last_greeted: None,
            passed_over: Vec::new(),
            failures: Vec::new(),
        }
    }

    pub fn start_over(&mut self) {
        *self = Self::new(self.upstream, self.backends, self.must_look_remote);
    }

    /// `None` when no node is left.
    pub async fn greet_next(&mut self) -> Option<Greeted> {
        loop {
            let (endpoint, address) = self.next_place().await?;
            let greeted = within(GREETING_TIMEOUT, self.greet(endpoint, address)).await;
            address.into_iter().for_each(|address| self.note_greeting(address, &greeted));
            self.note_greeting(endpoint, &greeted);
            match greeted {
                Ok(node) => {
                    self.last_greeted = Some((endpoint, address));
                    return Some(node);
                }
                Err(error) => self.note_failure(endpoint, &error),
            }
        }
    }

    /// The dry run has no address.
    async fn next_place(&mut self) -> Option<(&'a Endpoint, Option<SocketAddr>)> {
        loop {
            if let Some((endpoint, addresses)) = &mut self.addresses
                && let Some(address) = addresses.next()
            {
                return Some((endpoint, Some(address)));
            }
            let endpoint = self.endpoints.next()?;
            let Endpoint::Tcp { host, port, .. } = endpoint else { return Some((endpoint, None)) };
            match within(GREETING_TIMEOUT, async { Ok(self.backends.network.resolve(host, *port).await?) })
                .await
            {
                Ok(found) => {
                    self.addresses = Some((
                        endpoint,
                        self.backends.endpoint_health.put_last(found, Instant::now()).into_iter(),
                    ));
                }
                Err(error) => {
                    self.backends.endpoint_health.add(endpoint, Instant::now());
                    self.note_failure(endpoint, &error);
                }
            }
        }
    }

    async fn greet(
        &self,
        endpoint: &Endpoint,
        address: Option<SocketAddr>,
    ) -> Result<Greeted, HandshakeError> {
        let stream = match (endpoint, address) {
            (Endpoint::Tcp { host, .. }, Some(address)) => {
                let source =
                    self.must_look_remote.then(|| loopback::source(address.ip(), loopback::own_addresses));
                let stream = self.backends.network.connect(address, source.transpose()?.flatten()).await?;
                tls::connect(stream, host, self.upstream.tls_for(endpoint)).await?
            }
            _ => Box::new(stdout::connect(&self.upstream.name)),
        };
        Greeted::over(Socket::new(stream), endpoint.clone(), address).await
    }

    /// One that fails at once costs no time, and so keeps its place in the order.
    fn note_greeting<T>(&self, place: impl Display, greeting: &Result<T, HandshakeError>) {
        match greeting {
            Err(HandshakeError::Io(error))
                if !matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::AddrNotAvailable) =>
            {
                self.backends.endpoint_health.add(place, Instant::now());
            }
            _ => self.backends.endpoint_health.clear(place),
        }
    }

    /// The node that greeted last did not finish the handshake.
    pub fn pass_over(&mut self, cause: &dyn Display) {
        if let Some((endpoint, address)) = self.last_greeted.take() {
            self.passed_over.push((endpoint, address));
            self.note_failure(endpoint, cause);
        }
    }

    /// Only another node's success with the same handshake shows that the fault was not the client's.
    pub fn blame_those_passed_over(&mut self) {
        for (endpoint, address) in self.passed_over.drain(..) {
            address
                .into_iter()
                .for_each(|address| self.backends.endpoint_health.add(address, Instant::now()));
            if self.last_greeted.is_none_or(|(serving, _)| serving != endpoint) {
                self.backends.endpoint_health.add(endpoint, Instant::now());
            }
        }
    }

    fn note_failure(&mut self, endpoint: &Endpoint, cause: &dyn Display) {
        let failure = format!("{endpoint}: {cause}");
        if !self.failures.contains(&failure) {
            self.failures.push(failure);
        }
    }

    pub fn failure(&self) -> DialError {
        DialError::Unreachable(self.failures.join("; "))
    }
}

/// Whether a connection that says nothing lasts for `period`. A balancer with no backend hangs up sooner.
/// Unlike a handshake that is broken off, this leaves no warning in the broker's log.
pub async fn tcp_check(network: &dyn Network, address: SocketAddr, period: Duration) -> bool {
    match within(GREETING_TIMEOUT, async { Ok(network.connect(address, None).await?) }).await {
        Ok(mut stream) => tokio::time::timeout(period, stream.read(&mut [0])).await.is_err(),
        Err(_) => false,
    }
}
