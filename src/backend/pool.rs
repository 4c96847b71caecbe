//! Warm home connections, for clients that connect for every message.
//!
//! A connection comes here only after a clean close that left nothing on it. It goes only to a client
//! that would have opened exactly the same one.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use amq_protocol::protocol::connection::Tune;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::{LOGIN_LIFETIME, ProbeSignal};
use crate::config::{Endpoint, Upstream};
use crate::net::{Beat, Socket};
use crate::panics::restarting;
use crate::wire::frame::HEARTBEAT;
use crate::wire::handshake::{Login, Tuning};
use crate::wire::method::{Close, Code};

const SWEEP: Duration = Duration::from_millis(250);
/// How long a broker may go on counting a connection that is being closed.
const STILL_COUNTED: Duration = Duration::from_millis(500);

/// What a broker is told before it offers its limits.
#[derive(PartialEq)]
pub struct PoolKey {
    pub upstream: Arc<Upstream>,
    pub login: Login,
    /// Whether that is the login of a client on another host.
    pub is_remote: bool,
    /// Encoded, which takes a tenth of a table's memory.
    pub client_properties: Box<[u8]>,
}

/// How a home connection came to be.
pub struct HomeInfo {
    pub pool_key: PoolKey,
    pub tuning: Tuning,
    pub offer: Tune,
    pub endpoint: Endpoint,
    pub logged_in: Instant,
    pub probe_signal: Arc<ProbeSignal>,
}

pub struct Pool {
    /// The newest is last.
    parked: Mutex<Vec<(Box<HomeInfo>, Socket)>>,
    closing: TaskTracker,
    /// When a connection was last closed.
    retired: Mutex<Option<Instant>>,
}

impl Pool {
    pub fn start() -> Arc<Self> {
        let pool = Arc::new(Self {
            parked: Mutex::default(),
            closing: TaskTracker::new(),
            retired: Mutex::default(),
        });
        let weak = Arc::downgrade(&pool);
        tokio::spawn(restarting(move || Self::sweep(weak.clone())));
        pool
    }

    /// The broker's limits, if it has lately accepted this very login.
    pub fn offer(&self, pool_key: &PoolKey) -> Option<Tune> {
        let fits = |info: &&HomeInfo| info.is_fresh() && info.pool_key == *pool_key;
        self.parked.lock().iter().rev().map(|(info, _)| &**info).find(fits).map(|info| info.offer.clone())
    }

    pub fn take(&self, pool_key: &PoolKey, tuning: &Tuning) -> Option<(Box<HomeInfo>, Socket)> {
        let mut parked = self.parked.lock();
        loop {
            let fits =
                |info: &HomeInfo| info.is_fresh() && info.tuning == *tuning && info.pool_key == *pool_key;
            let index = parked.iter().rposition(|(info, _)| fits(info))?;
            let (info, mut socket) = parked.remove(index);
            if is_quiet(&mut socket) {
                return Some((info, socket));
            }
        }
    }

    /// A full pool gives up its oldest connection to that upstream.
    pub fn park(&self, info: Box<HomeInfo>, socket: Socket) {
        let mut parked = self.parked.lock();
        let upstream = info.pool_key.upstream.clone();
        parked.push((info, socket));
        let mut siblings =
            (0..parked.len()).filter(|&index| parked[index].0.pool_key.upstream.name == upstream.name);
        if let Some(oldest) = siblings.next().filter(|_| siblings.count() >= upstream.warm_connections) {
            self.retire(parked.remove(oldest).1);
        }
    }

    /// Closes the connections to an upstream. False if the broker can have counted none of the pool's.
    pub fn make_room(&self, upstream: &str) -> bool {
        let mut parked = self.parked.lock();
        let spare = parked.extract_if(.., |(info, _)| info.pool_key.upstream.name == upstream);
        spare.for_each(|(_, socket)| self.retire(socket));
        self.retired.lock().is_some_and(|retired| retired.elapsed() < STILL_COUNTED)
    }

    fn retire(&self, socket: Socket) {
        *self.retired.lock() = Some(Instant::now());
        self.closing.spawn(async { socket.close(&Close::new(Code::SUCCESS, "unused")).await });
    }

    async fn sweep(pool: Weak<Self>) {
        while let Some(pool) = pool.upgrade() {
            let now = Instant::now();
            let is_over = |(info, socket): &mut (Box<HomeInfo>, Socket)| {
                let is_lost = socket.tick(now) == Beat::Silent || !is_quiet(socket);
                if is_lost {
                    info.probe_signal.report_trouble();
                }
                is_lost || !info.is_fresh()
            };
            pool.parked.lock().extract_if(.., is_over).for_each(|(_, socket)| pool.retire(socket));
            drop(pool);
            tokio::time::sleep(SWEEP).await;
        }
    }

    pub async fn close(&self) {
        self.parked.lock().drain(..).for_each(|(_, socket)| self.retire(socket));
        self.closing.close();
        self.closing.wait().await;
    }
}

impl HomeInfo {
    fn is_fresh(&self) -> bool {
        self.logged_in.elapsed() < LOGIN_LIFETIME
    }
}

/// Exchanges heartbeats without waiting. False if the broker has sent anything else, or is gone.
fn is_quiet(socket: &mut Socket) -> bool {
    let cx = &mut Context::from_waker(Waker::noop());
    let is_open = !matches!(socket.poll_fill(cx), Poll::Ready(Err(_)))
        && !matches!(socket.poll_flush(cx), Poll::Ready(Err(_)));
    while socket.input.pending().starts_with(HEARTBEAT) {
        socket.input.consume(HEARTBEAT.len());
    }
    // A read can end inside a heartbeat.
    is_open && HEARTBEAT.starts_with(socket.input.pending())
}
