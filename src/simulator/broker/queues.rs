//! A broker's exchanges, bindings and queues. They outlive its connections and the restart of a node.

use std::collections::{BTreeMap, VecDeque};

use crate::simulator::codec::{Header, Message};
use crate::simulator::rules::Tenant;

pub struct Stored {
    /// Its place in the queue, to which it goes back.
    serial: u64,
    pub message: Message,
    pub is_redelivered: bool,
}

#[derive(Default)]
pub struct Queue {
    pub ready: VecDeque<Stored>,
    /// As with a length limit of zero and `reject-publish`.
    pub is_full: bool,
    /// The connection, for an exclusive queue.
    pub owner: Option<usize>,
    pub consumers: u32,
}

#[derive(PartialEq)]
pub enum Filter {
    Topic(String),
    Header(String, String),
}

#[derive(Default)]
pub struct Queues {
    /// For each exchange, its bindings to queues.
    pub exchanges: BTreeMap<String, Vec<(Filter, String)>>,
    pub queues: BTreeMap<String, Queue>,
    last_serial: u64,
}

pub struct Routed {
    pub is_routed: bool,
    pub is_rejected: bool,
}

impl Queues {
    /// What the rules and the scenarios count on. A key is routed by its words `kept`, `old` and `full`.
    pub fn for_scenarios() -> Self {
        let mut all = Self::default();
        let names =
            ["store", "inbox", "private"].map(String::from).into_iter().chain(Tenant::ALL.map(Tenant::jobs));
        all.queues.extend(names.map(|name| (name, Queue::default())));
        all.queues.insert("full".into(), Queue { is_full: true, ..Queue::default() });
        for exchange in ["plain", "relayed", "private", "orders", "log", "mirror"] {
            // `log` takes less than the others, so that the copies of one publish can fare differently.
            let words = [("kept", "store"), ("full", "full"), ("old", "store")];
            let bindings = words.into_iter().take(if exchange == "log" { 2 } else { 3 });
            let bindings = bindings.map(|(word, queue)| (Filter::Topic(format!("#.{word}.#")), queue.into()));
            all.exchanges.insert(exchange.into(), bindings.collect());
        }
        all.exchanges.insert(
            "by-format".into(),
            vec![(Filter::Header("format".into(), "pdf".into()), "store".into())],
        );
        all
    }

    pub fn has_exchange(&self, name: &str) -> bool {
        name.is_empty() || self.exchanges.contains_key(name)
    }

    /// Routes by `published`, which still has its `BCC`, and queues `stored`.
    pub fn publish(&mut self, published: &Message, stored: &Message) -> Routed {
        let matches = |filter: &Filter| match filter {
            Filter::Topic(pattern) => {
                let pattern: Vec<_> = pattern.split('.').collect();
                published.keys().any(|key| fits(&pattern, &Vec::from_iter(key.split('.'))))
            }
            Filter::Header(name, value) => {
                matches!(stored.header(name), Some(Header::Text(it)) if it == value)
            }
        };
        let mut names: Vec<String> = match self.exchanges.get(&published.exchange) {
            Some(bindings) => bindings.iter().filter(|it| matches(&it.0)).map(|it| it.1.clone()).collect(),
            None => published.keys().cloned().collect(),
        };
        names.retain(|name| self.queues.contains_key(name));
        names.sort();
        names.dedup();
        let rejections = names.iter().filter(|name| !self.push(name, stored.clone())).count();
        Routed { is_routed: !names.is_empty(), is_rejected: rejections > 0 }
    }

    /// False if the queue rejects it.
    pub fn push(&mut self, name: &str, message: Message) -> bool {
        self.last_serial += 1;
        let stored = Stored { serial: self.last_serial, message, is_redelivered: false };
        self.queues
            .get_mut(name)
            .filter(|queue| !queue.is_full)
            .map(|queue| queue.ready.push_back(stored))
            .is_some()
    }

    pub fn requeue(&mut self, name: &str, stored: Stored) {
        if let Some(queue) = self.queues.get_mut(name) {
            let place = queue.ready.partition_point(|other| other.serial < stored.serial);
            queue.ready.insert(place, Stored { is_redelivered: true, ..stored });
        }
    }

    pub fn new_name(&mut self) -> String {
        self.last_serial += 1;
        format!("amq.gen-{}", self.last_serial)
    }
}

fn fits(pattern: &[&str], key: &[&str]) -> bool {
    match pattern {
        [] => key.is_empty(),
        ["#", rest @ ..] => (0..=key.len()).any(|skipped| fits(rest, &key[skipped..])),
        [word, rest @ ..] => {
            key.first().is_some_and(|it| *word == "*" || word == it) && fits(rest, &key[1..])
        }
    }
}
