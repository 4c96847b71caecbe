//! All the sockets of a run, and the brokers' addresses.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use fastrand::Rng;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::clock::{self, Millis, NEVER};
use super::history::{DialFailure, FailedDial};
use super::rules::NODES;
use super::socket::{self, Path, Socket, Stream};
use crate::net;

/// A connection that keyway has made, and its broker has yet to take.
pub struct Dialed {
    /// An index into [`NODES`].
    pub node: usize,
    pub socket: Socket,
}

pub struct Network {
    /// Notified whenever keyway uses a socket.
    pub activity: Arc<Notify>,
    state: Mutex<State>,
}

struct State {
    random: Rng,
    /// Each connection to a broker takes one of these.
    paths: Vec<Path>,
    sockets: Vec<Socket>,
    dialed: Vec<Dialed>,
    dials: usize,
    failed_dials: Vec<FailedDial>,
    down_until: [Millis; NODES.len()],
}

impl Network {
    pub fn new(paths: Vec<Path>, seed: u64) -> Arc<Self> {
        let (random, sockets, dialed) = (Rng::with_seed(seed), Vec::new(), Vec::new());
        let state =
            State { random, paths, sockets, dialed, dials: 0, failed_dials: Vec::new(), down_until: [0; _] };
        Arc::new(Self { activity: Arc::default(), state: Mutex::new(state) })
    }

    pub fn pair(&self, name: String, path: Path) -> (Socket, Stream) {
        let mut state = self.state.lock();
        let (socket, stream) = socket::pair(name, path, state.random.u64(..), self.activity.clone());
        state.sockets.push(socket.clone());
        (socket, stream)
    }

    pub fn take_dialed(&self) -> Vec<Dialed> {
        std::mem::take(&mut self.state.lock().dialed)
    }

    pub fn take_failed_dials(&self) -> Vec<FailedDial> {
        std::mem::take(&mut self.state.lock().failed_dials)
    }

    pub fn refuse_connections(&self, node: usize, until: Millis) {
        self.state.lock().down_until[node] = until;
    }

    /// Lets arrive what is due. Gives whether anything did, and when to call again.
    pub fn advance(&self, now: Millis) -> (bool, Millis) {
        let (mut has_arrived, mut next) = (false, NEVER);
        self.state.lock().sockets.retain(|socket| {
            let Some(advanced) = socket.advance(now) else { return false };
            (has_arrived, next) = (has_arrived | advanced.0, next.min(advanced.1));
            true
        });
        (has_arrived, next)
    }

    /// keyway's process ends, so whatever its tasks still do reaches nobody.
    pub fn exit(&self, now: Millis) {
        let mut state = self.state.lock();
        state.down_until = [NEVER; _];
        state.sockets.iter().for_each(|socket| socket.close_keyways_end(now));
    }
}

impl net::Network for Network {
    fn resolve<'a>(&'a self, host: &'a str, port: u16) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>> {
        let node = NODES.iter().position(|node| node.host == host).expect("the rules name only these hosts");
        Box::pin(async move { Ok(vec![([192, 0, 2, node as u8], port).into()]) })
    }

    fn connect(&self, address: SocketAddr, _: Option<IpAddr>) -> BoxFuture<'_, io::Result<net::Stream>> {
        Box::pin(async move {
            let IpAddr::V4(address) = address.ip() else { unreachable!("no name resolves to it") };
            let node = usize::from(address.octets()[3]);
            let (number, path) = {
                let state = &mut *self.state.lock();
                let at = clock::now();
                if at < state.down_until[node] {
                    let mut nodes = NODES.iter().zip(state.down_until);
                    if nodes.all(|(other, until)| other.broker != NODES[node].broker || at < until) {
                        state.failed_dials.push(FailedDial {
                            at,
                            failed_at: at,
                            broker: NODES[node].broker,
                            cause: DialFailure::NodeIsDown(node),
                        });
                    }
                    return Err(io::ErrorKind::ConnectionRefused.into());
                }
                state.dials += 1;
                (state.dials - 1, state.paths[state.random.usize(..state.paths.len())])
            };
            let (socket, stream) = self.pair(format!("{}#{number}", NODES[node].host), path);
            self.state.lock().dialed.push(Dialed { node, socket });
            self.activity.notify_one();
            Ok(Box::new(stream) as net::Stream)
        })
    }
}
