//! The two real brokers that `scripts/test` starts. Tests share them, so each uses names of its own.

use std::net::SocketAddr;

use serde_json::json;

use super::amqp::Amqp;

pub const LOGIN: &str = "keyway:broker-password";

#[derive(Clone, Copy)]
pub struct Broker(pub SocketAddr);

pub fn brokers() -> [Broker; 2] {
    let addresses = std::env::var("KEYWAY_TEST_BROKERS").expect("these tests need brokers; run scripts/test");
    let brokers: Vec<_> = addresses.split(' ').map(|address| Broker(address.parse().unwrap())).collect();
    [brokers[0], brokers[1]]
}

pub fn url(address: SocketAddr) -> String {
    format!("amqp://{LOGIN}@{address}/%2F")
}

/// The start of a rules file, with upstreams `a` and `b` and the admin token `admin`.
pub fn upstreams(a: SocketAddr, b: SocketAddr) -> String {
    format!(
        "listen.admin_token = 'admin'\nupstreams.a.urls = ['{}']\nupstreams.b.urls = ['{}']\n",
        url(a),
        url(b)
    )
}

impl Broker {
    /// A client that does not go through keyway.
    pub fn direct(self) -> Amqp {
        Amqp::open(self.0, LOGIN)
    }

    /// Makes a topic exchange and a queue, both called `name`, and binds them.
    pub fn with_queue(self, name: &str, pattern: &str) -> Amqp {
        let mut direct = self.direct();
        direct.declare_exchange(name, "topic", json!({})).unwrap();
        direct.declare_queue(name, json!({})).unwrap();
        direct.bind(name, name, pattern).unwrap();
        direct
    }
}
