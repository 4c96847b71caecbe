//! The tenant that behaves. Each of its clients publishes small messages, one at a time.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use super::Storm;
use super::rules::BYSTANDER;
use crate::support::amqp::{Amqp, Options, message};
use crate::support::broker::LOGIN;

const STEADILY: Duration = Duration::from_millis(20);
const NOW_AND_THEN: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Record {
    /// How long each confirmed publish took.
    pub milliseconds: Vec<f64>,
    pub failures: Vec<String>,
    confirmed: Vec<String>,
}

/// Publishes a message with this body, and waits for the answer.
type Publish<'a> = Box<dyn FnMut(&str) -> Result<(), String> + Send + 'a>;

pub fn run(storm: &Storm) -> Vec<(&'static str, Record)> {
    let (keyway, broker) = (storm.keyway, storm.stage.healthy.broker);
    let ways = [
        ("AMQP", STEADILY, on_one_connection(keyway.amqp, BYSTANDER)),
        ("HTTP", STEADILY, over_http(storm)),
        ("Direct AMQP", STEADILY, on_one_connection(broker.0, LOGIN)),
        ("Login and publish", NOW_AND_THEN, on_new_connections(keyway.amqp, BYSTANDER)),
        ("Direct login and publish", NOW_AND_THEN, on_new_connections(broker.0, LOGIN)),
    ];
    let mut records = thread::scope(|scope| {
        ways.map(|(way, pause, publish)| scope.spawn(move || (way, repeat(storm, way, pause, publish))))
            .map(|thread| thread.join().unwrap())
    });

    let mut direct = broker.direct();
    let count = direct.counts("calm").0;
    direct.consume("calm").unwrap();
    let arrived: HashSet<_> = (0..count).map(|_| direct.delivery().text().to_owned()).collect();
    direct.close();
    for (_, Record { confirmed, failures, .. }) in &mut records {
        let missing = confirmed.iter().filter(|body| !arrived.contains(*body));
        failures.extend(missing.map(|body| format!("{body} was confirmed, and is not in the queue")));
    }
    records.into()
}

fn repeat(storm: &Storm, way: &str, pause: Duration, mut publish: Publish) -> Record {
    let (mut record, first) = (Record::default(), Instant::now());
    for number in (0..).take_while(|_| storm.sleep(pause)) {
        let (body, start) = (format!("{way} {number}"), Instant::now());
        match publish(&body) {
            Ok(()) => {
                record.milliseconds.push(start.elapsed().as_secs_f64() * 1e3);
                record.confirmed.push(body);
            }
            Err(cause) => record.failures.push(format!("after {:.1?}: {cause}", start - first)),
        }
    }
    record
}

fn over_http<'a>(storm: &'a Storm) -> Publish<'a> {
    Box::new(|body| {
        // Transient, as over AMQP, so that the disk has no part in the time.
        let transient = [("amqp-delivery-mode", "1")];
        let reply = storm.keyway.publish_with(BYSTANDER, "calm/Key", &transient, body.as_bytes());
        if reply.status == 200 { Ok(()) } else { Err(reply.body) }
    })
}

/// It connects again only after a failure.
fn on_one_connection(address: SocketAddr, login: &'static str) -> Publish<'static> {
    let mut kept = Some((Amqp::open(address, login).confirming(), 1));
    Box::new(move |body| {
        let (mut client, tag) = kept.take().map_or_else(|| log_in(address, login).map(|new| (new, 1)), Ok)?;
        publish(&mut client, body, tag)?;
        kept = Some((client, tag + 1));
        Ok(())
    })
}

fn on_new_connections(address: SocketAddr, login: &'static str) -> Publish<'static> {
    Box::new(move |body| {
        let mut client = log_in(address, login)?;
        publish(&mut client, body, 1)?;
        client.close();
        Ok(())
    })
}

fn log_in(address: SocketAddr, login: &str) -> Result<Amqp, String> {
    Ok(Amqp::connect(address, login, Options::default())?.with_channel(1).confirming())
}

/// A mandatory message whose key is rewritten needs memory, since keyway keeps the original for a return.
fn publish(client: &mut Amqp, body: &str, tag: u64) -> Result<(), String> {
    client.publish([message("calm", "Key", body).mandatory()]);
    let confirms = client.confirms(tag..=tag);
    let is_clean = confirms.acked() == [tag] && confirms.returns.is_empty() && confirms.blocks.is_empty();
    if is_clean { Ok(()) } else { Err(format!("{confirms:?}")) }
}
