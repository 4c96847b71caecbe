//! Accepting connections, up to a limit.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_util::task::TaskTracker;

use crate::admin::Admin;
use crate::metrics::{Counted, Protocol};
use crate::net::{Stream, tls};
use crate::panics::restarting;
use crate::state::AppState;

const BACKLOG: u32 = 4096;
const MAX_ADMIN_CONNECTIONS: usize = 256;
/// After an error such as running out of file descriptors.
const PAUSE: Duration = Duration::from_millis(250);

pub struct Listener {
    name: &'static str,
    pub address: SocketAddr,
    socket: TcpListener,
}

impl Listener {
    pub fn bind(name: &'static str, address: SocketAddr) -> io::Result<Self> {
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            // Accepted sockets inherit both. Keepalive ends those of vanished peers that send no heartbeats.
            socket.set_nodelay(true)?;
            socket.set_keepalive(true)?;
            socket.bind(address)?;
            Ok(Self { name, address: socket.local_addr()?, socket: socket.listen(BACKLOG)? })
        };
        bind().map_err(|error: io::Error| {
            io::Error::other(format!("cannot listen for {name} on {address}: {error}"))
        })
    }

    async fn accept(&self) -> (TcpStream, SocketAddr) {
        loop {
            match self.socket.accept().await {
                Ok(accepted) => return accepted,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::warn!(listener = self.name, cause = error.to_string(), "cannot accept");
                    tokio::time::sleep(PAUSE).await;
                }
            }
        }
    }

    /// Ends when the app closes its connections.
    pub async fn serve_clients<F: Future<Output = ()> + Send + 'static>(
        self,
        app: Arc<AppState>,
        protocol: Protocol,
        clients: TaskTracker,
        serve: fn(Arc<AppState>, Stream, SocketAddr) -> F,
    ) {
        restarting(|| self.accept_clients(&app, protocol, &clients, serve)).await;
    }

    async fn accept_clients<F: Future<Output = ()> + Send + 'static>(
        &self,
        app: &Arc<AppState>,
        protocol: Protocol,
        clients: &TaskTracker,
        serve: fn(Arc<AppState>, Stream, SocketAddr) -> F,
    ) {
        let open = app.metrics.health.connections(protocol);
        let mut was_full = false;
        loop {
            let (stream, peer) = tokio::select! {
                accepted = self.accept() => accepted,
                () = app.closing() => return,
            };
            let is_full = open.get() as usize >= app.rules().limits.max_connections.get();
            if !is_full {
                let (counted, app) = (Counted::within(&open), app.clone());
                clients.spawn(async move {
                    let config = app.rules().tls.as_ref().map(|tls| match protocol {
                        Protocol::Amqp => tls.amqp.clone(),
                        Protocol::Http => tls.http.clone(),
                    });
                    match Box::pin(app.unless_closing(tls::accept(Box::new(stream), config))).await {
                        Some(Ok(stream)) => serve(app, stream, peer).await,
                        Some(Err(error)) => {
                            tracing::debug!(%peer, cause = error.to_string(), "TLS handshake failed")
                        }
                        None => {}
                    }
                    drop(counted);
                });
            } else if !was_full {
                tracing::warn!(listener = self.name, "max_connections is reached; closing new connections");
            }
            was_full = is_full;
        }
    }

    pub async fn serve_admin(self, admin: Arc<Admin>) {
        let open = TaskTracker::new();
        let accept_all = || async {
            loop {
                let (stream, peer) = self.accept().await;
                if open.len() < MAX_ADMIN_CONNECTIONS {
                    open.spawn(admin.clone().serve(Box::new(stream), peer.ip()));
                }
            }
        };
        restarting(accept_all).await;
    }
}
