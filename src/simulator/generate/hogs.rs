//! Neighbours that take all that they can. Each is a service of its own, and acts beside the scenario's other steps.

use crate::simulator::choices::Choices;
use crate::simulator::clock::Millis;
use crate::simulator::codec::{FRAME_MAX, Message};
use crate::simulator::rules::{FAR, Limits, MAIN, Tenant};
use crate::simulator::scenario::{Action, Fault, Manner, Mode, Request, Service, Setup, Step};
use crate::simulator::socket::Path;

/// How long a hog's fault or deafness lasts: longer than `publish_timeout`.
const SPELL: Millis = 3000;

const HOGS: [fn(&mut Hog<'_, '_>); 12] = [
    trickled_bodies,
    open_transactions,
    unfinished_requests,
    unread_returns,
    unread_results,
    bulk,
    bulk_for_a_sick_broker,
    bulk_for_a_sick_broker,
    many_channels,
    message_that_breaks_a_link,
    message_that_breaks_a_link,
    logins_to_a_failing_broker,
];

struct Hog<'a, 'b> {
    choices: &'a mut Choices<'b>,
    /// Its place among the services.
    index: usize,
    service: Service,
    /// Of its large messages.
    size: usize,
    /// Before its next step.
    wait: Millis,
    steps: Vec<(Millis, Step)>,
}

/// Adds up to three hogs to the setup, and gives the steps of each.
pub fn choose(setup: &mut Setup, choices: &mut Choices<'_>) -> Vec<Vec<(Millis, Step)>> {
    setup.rules.limits = Limits::Medium;
    let mut all = Vec::new();
    for _ in 0..choices.pick(&[1, 1, 2, 2, 3]) {
        let service = Service {
            tenant: choices.pick(&Tenant::ALL),
            path: Path { latency: choices.pick(&[0, 1]), window: 40 << 10, is_choppy: false },
            modes: [Mode::Confirm; _],
            heartbeat_seconds: 0,
            hears_blocked: false,
            keeps_old_password: true,
        };
        let size = choices.pick(&[30_000, 60_000, Limits::Medium.message_bytes()]);
        let (wait, act) = (choices.pick(&[1, 150, 300]), choices.pick(&HOGS));
        let mut hog = Hog { choices, index: setup.services.len(), service, size, wait, steps: Vec::new() };
        act(&mut hog);
        setup.services.push(hog.service);
        all.push(hog.steps);
    }
    all
}

impl Hog<'_, '_> {
    fn step(&mut self, step: Step) {
        self.steps.push((std::mem::take(&mut self.wait), step));
    }

    fn connect(&mut self) {
        self.step(Step::Connect { service: self.index });
    }

    fn act(&mut self, channel: usize, action: Action) {
        self.step(Step::Amqp { service: self.index, channel, action });
    }

    fn publish(&mut self, message: Message, mandatory: bool) {
        self.act(0, Action::Publish { message, mandatory, first_frames: None });
    }

    fn post(&mut self, messages: Vec<Message>, is_batch: bool, manner: Manner) {
        self.step(Step::Http { service: self.index, is_batch, mandatory: true, messages, manner });
    }

    fn message(&self, exchange: &str, words: &str, size: usize) -> Message {
        let key = format!("{}/{words}", self.service.tenant.name());
        Message { exchange: exchange.into(), key, body: vec![b'h'; size], ..Message::default() }
    }

    /// How many of its large messages are more than the budget.
    fn plenty(&self) -> usize {
        Limits::Medium.buffered_bytes() / self.size + 2
    }
}

/// On many connections, bodies stop short of their end, or are only announced. The last ones are kept alive.
fn trickled_bodies(hog: &mut Hog<'_, '_>) {
    let (words, channels) =
        (hog.choices.pick(&["far.kept", "home.kept", "home.far.kept"]), 1 + hog.choices.below(2));
    let first_frames = Some(hog.choices.pick(&[2, 1 + hog.size / FRAME_MAX, 1 + hog.size / FRAME_MAX]));
    for _ in 0..hog.plenty().min(6) {
        hog.connect();
        for channel in 0..channels {
            let message = hog.message("local", words, hog.size);
            hog.act(channel, Action::Publish { message, mandatory: true, first_frames });
        }
    }
    let drip = if hog.choices.percent(50) { Action::NextFrame } else { Action::EmptyFrame };
    for _ in 0..hog.choices.pick(&[1, 6]) {
        hog.wait = 900;
        hog.act(0, drip.clone());
    }
}

fn open_transactions(hog: &mut Hog<'_, '_>) {
    hog.service.modes = [Mode::Transaction; _];
    let (exchange, connections) =
        (hog.choices.pick(&["local", "local", "relayed"]), hog.choices.pick(&[1, 3]));
    for _ in 0..connections {
        hog.connect();
        for _ in 0..hog.plenty().div_ceil(connections) {
            hog.publish(hog.message(exchange, "lost", hog.size), true);
        }
    }
}

fn unfinished_requests(hog: &mut Hog<'_, '_>) {
    let is_batch = hog.choices.percent(40);
    for _ in 0..hog.plenty().min(5) {
        hog.post(vec![hog.message("relayed", "kept", hog.size)], is_batch, Manner::Unfinished);
    }
}

/// The rules return what has no binding in `local`, and a broker returns the rest.
fn unread_returns(hog: &mut Hog<'_, '_>) {
    let (exchange, words) = hog.choices.pick(&[("local", "lost"), ("local", "far"), ("relayed", "lost")]);
    hog.act(0, Action::Request(Request::Flow));
    hog.act(0, Action::StopReading(SPELL));
    for _ in 0..hog.plenty() + 2 {
        hog.publish(hog.message(exchange, words, hog.size), true);
    }
}

fn unread_results(hog: &mut Hog<'_, '_>) {
    hog.service.path = Path { latency: 0, window: 700, is_choppy: false };
    for _ in 0..hog.choices.pick(&[1, 3]) {
        hog.post(vec![hog.message("local", "lost", 4); 20], true, Manner::Deaf);
    }
}

fn bulk(hog: &mut Hog<'_, '_>) {
    let words = hog.choices.pick(&["far.kept", "far.kept", "home.kept", "home.far.kept", "home.mirror.kept"]);
    flood(hog, "local", words);
}

fn flood(hog: &mut Hog<'_, '_>, exchange: &str, words: &str) {
    let (is_http, connections) = (hog.choices.percent(30), hog.choices.pick(&[1, 3]));
    for index in 0..hog.plenty() + 3 {
        let message = hog.message(exchange, words, hog.size);
        if is_http {
            hog.post(vec![message], false, Manner::Prompt);
        } else {
            if index % (hog.plenty() / connections + 3) == 0 {
                hog.connect();
            }
            hog.publish(message, true);
        }
    }
}

fn bulk_for_a_sick_broker(hog: &mut Hog<'_, '_>) {
    let (broker, exchange, words) = hog.choices.pick(&[
        (FAR, "local", "far.kept"),
        (FAR, "local", "far.kept"),
        (FAR, "local", "home.mirror.kept"),
        (MAIN, "relayed", "kept"),
        (MAIN, "local", "home.far.kept"),
    ]);
    let fault = match hog.choices.below(if broker == FAR { 3 } else { 1 }) {
        0 => Fault::Alarm(SPELL),
        1 => Fault::Stall(None, SPELL),
        _ => Fault::RestartNode(0, SPELL),
    };
    hog.step(Step::Fault { broker, fault });
    flood(hog, exchange, words);
}

/// Beside transactions that fill the budget, so that its share for channels is small.
fn many_channels(hog: &mut Hog<'_, '_>) {
    open_transactions(hog);
    hog.wait = 100;
    hog.connect();
    hog.act(0, Action::OpenChannels(90));
}

fn message_that_breaks_a_link(hog: &mut Hog<'_, '_>) {
    let (is_http, word) = (hog.choices.percent(30), hog.choices.pick(&["crash", "sever"]));
    let place = hog.choices.pick(&["far", if is_http { "home" } else { "far" }]);
    let mut messages = vec![hog.message("local", &format!("{place}.kept"), 4); hog.choices.below(5)];
    let culprit = hog.message("local", &format!("{place}.kept.{word}"), 4);
    messages.insert(hog.choices.below(messages.len() + 1), culprit);
    match is_http {
        true => hog.post(messages, true, Manner::Prompt),
        false => messages.into_iter().for_each(|message| hog.publish(message, false)),
    }
}

fn logins_to_a_failing_broker(hog: &mut Hog<'_, '_>) {
    let on_main = |fault| Step::Fault { broker: MAIN, fault };
    match hog.choices.below(3) {
        0 => (0..2).for_each(|node| hog.step(on_main(Fault::RestartNode(node, SPELL)))),
        1 => hog.step(on_main(Fault::ConnectionLimit(SPELL))),
        _ => {
            hog.service.tenant = hog.choices.pick(&[Tenant::Zoe, Tenant::Bob]);
            hog.step(Step::RevokePassword);
        }
    }
    let is_http = hog.choices.percent(30);
    for _ in 0..16 {
        hog.wait = 70;
        match is_http {
            true => hog.post(vec![hog.message("relayed", "kept", 4)], false, Manner::Prompt),
            false => hog.connect(),
        }
    }
}
