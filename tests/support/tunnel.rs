//! A TCP relay in front of a broker, to make the network fail on demand.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Weather {
    #[default]
    Clear,
    /// The broker's bytes are held back.
    Mute,
    /// The bytes for the broker are held back.
    Deaf,
    /// Nothing passes in either direction.
    Frozen,
    /// Connections are cut, and new ones too.
    Down,
    /// New connections are cut, and open ones go on.
    Closed,
}

#[derive(Default)]
struct Shared {
    state: Mutex<(Weather, Vec<TcpStream>)>,
    changed: Condvar,
    dials: AtomicUsize,
    logins: AtomicUsize,
    holding: AtomicUsize,
}

pub struct Tunnel {
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

impl Tunnel {
    pub fn to(broker: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let tunnel = Self { address: listener.local_addr().unwrap(), shared: Arc::default() };
        let shared = tunnel.shared.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let mut state = shared.state.lock().unwrap();
                shared.dials.fetch_add(1, SeqCst);
                if matches!(state.0, Weather::Down | Weather::Closed) {
                    continue;
                }
                let Ok(far) = TcpStream::connect(broker) else { continue };
                for (from, to, is_brokers) in [(&near, &far, false), (&far, &near, true)] {
                    let (from, to, shared) =
                        (from.try_clone().unwrap(), to.try_clone().unwrap(), shared.clone());
                    thread::spawn(move || pump(from, to, is_brokers, &shared));
                }
                state.1.extend([near, far]);
            }
        });
        tunnel
    }

    pub fn dials(&self) -> usize {
        self.shared.dials.load(SeqCst)
    }

    /// How many times a client has sent its password.
    pub fn logins(&self) -> usize {
        self.shared.logins.load(SeqCst)
    }

    /// Whether bytes have come that the weather holds back.
    pub fn is_holding(&self) -> bool {
        // Bytes that pass are counted only while they have the lock.
        let _state = self.shared.state.lock().unwrap();
        self.shared.holding.load(SeqCst) > 0
    }

    pub fn set(&self, weather: Weather) {
        let mut state = self.shared.state.lock().unwrap();
        state.0 = weather;
        if weather == Weather::Down {
            state.1.drain(..).for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
        }
        self.shared.changed.notify_all();
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.set(Weather::Down);
    }
}

fn is_start_ok(frame: &[u8]) -> bool {
    matches!(frame, [1, 0, 0, _, _, _, _, 0, 10, 0, 11])
}

fn pump(mut from: TcpStream, mut to: TcpStream, is_brokers: bool, shared: &Shared) {
    let mut chunk = vec![0; 64 << 10];
    to.set_nodelay(true).unwrap();
    while let Ok(count @ 1..) = from.read(&mut chunk) {
        let one_way = if is_brokers { Weather::Mute } else { Weather::Deaf };
        let state = shared.state.lock().unwrap();
        shared.holding.fetch_add(1, SeqCst);
        let state = shared.changed.wait_while(state, |state| [Weather::Frozen, one_way].contains(&state.0));
        shared.holding.fetch_sub(1, SeqCst);
        drop(state);
        shared
            .logins
            .fetch_add((!is_brokers && chunk[..count].get(..11).is_some_and(is_start_ok)).into(), SeqCst);
        if to.write_all(&chunk[..count]).is_err() {
            break;
        }
    }
    drop(to.shutdown(Shutdown::Write));
}
