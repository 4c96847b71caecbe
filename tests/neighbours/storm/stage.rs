//! The brokers: one that is healthy, one that is blocked, one that is down, and a mirror.

use std::fs;
use std::net::SocketAddr;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::amqp::{Amqp, Options};
use crate::support::broker::brokers;
use crate::support::node::{Node, free_address};
use crate::support::tunnel::Tunnel;
use crate::support::{allow_many_files, eventually};

/// Each has a link of its own, since each has a login of its own.
pub const GUESTS: usize = 1000;
pub const GUEST_PASSWORD: &str = "guest-password";

pub struct Stage {
    pub healthy: Node,
    pub blocked: Node,
    pub down: SocketAddr,
    pub mirror: Tunnel,
}

impl Stage {
    pub fn start() -> Self {
        allow_many_files();
        let [healthy, blocked] = Node::several();
        blocked.broker.with_queue("stuck", "#");
        blocked.set_alarm(true);

        add_guests(&healthy);
        let mut direct = healthy.broker.with_queue("calm", "#");
        direct.declare_queue("sink", json!({"x-max-length": 10})).unwrap();
        direct.declare_queue("stream", json!({"x-queue-type": "stream"})).unwrap();
        Self { healthy, blocked, down: free_address(), mirror: Tunnel::to(brokers()[0].0) }
    }
}

fn add_guests(node: &Node) {
    let for_each =
        |item: fn(String) -> Value| (0..GUESTS).map(|n| item(format!("guest{n}"))).collect::<Value>();
    let definitions = json!({
        "users": for_each(|name| json!({"name": name, "password": GUEST_PASSWORD, "tags": []})),
        "permissions":
            for_each(|name| json!({"user": name, "vhost": "/", "configure": "", "write": ".*", "read": ""})),
    });
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("guests.json");
    fs::write(&file, definitions.to_string()).unwrap();
    node.ctl(&format!("import_definitions {}", file.display()));
    // The import goes on after the command has ended.
    let last = format!("guest{}:{GUEST_PASSWORD}", GUESTS - 1);
    eventually("the last guest can log in", || {
        Amqp::connect(node.broker.0, &last, Options::default()).is_ok()
    });
}
