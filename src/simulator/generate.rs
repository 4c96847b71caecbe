//! Makes a scenario from choices. Each has only some kinds of step, so that many are calm enough for the strict checks.

mod bystander;
mod collisions;
mod hogs;
mod messages;
mod noise;

use super::choices::Choices;
use super::clock::Millis;
use super::rules::{Change, FAR, Limits, MAIN, Rules, Tenant};
use super::scenario::{
    Action, CHANNELS, Death, Fault, Habits, Manner, Mode, Request, Scenario, Service, Setup, Step,
};
use super::socket::Path;
use collisions::COLLISIONS;
use messages::Messages;
use noise::noise;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Publish,
    Burst,
    Withhold,
    Http,
    Consume,
    Request,
    UpdateSecret,
    Close,
    Death,
    StopReading,
    Reload,
    Shutdown,
    RevokePassword,
    Cut,
    Stall,
    Alarm,
    ConnectionLimit,
    Noise,
}

/// Each with the share of the scenarios that have it, in percent, and its weight in those.
const KINDS: [(Kind, usize, usize); 18] = [
    (Kind::Publish, 100, 8),
    (Kind::Burst, 60, 4),
    (Kind::Withhold, 40, 5),
    (Kind::Http, 35, 5),
    (Kind::Consume, 50, 5),
    (Kind::Request, 40, 4),
    (Kind::UpdateSecret, 25, 2),
    (Kind::Close, 40, 3),
    (Kind::Death, 35, 2),
    (Kind::StopReading, 10, 1),
    (Kind::Reload, 45, 3),
    (Kind::Shutdown, 15, 1),
    (Kind::RevokePassword, 5, 3),
    (Kind::Cut, 20, 3),
    (Kind::Stall, 10, 1),
    (Kind::Alarm, 15, 2),
    (Kind::ConnectionLimit, 6, 2),
    (Kind::Noise, 7, 2),
];

const CHANGES: [Change; 9] = [
    Change::PublishGrant,
    Change::PublishGrant,
    Change::QueueGrant,
    Change::QueueGrant,
    Change::Secret,
    Change::Home,
    Change::UpstreamPassword,
    Change::UpstreamUser,
    Change::Nothing,
];

struct Generator<'a> {
    choices: Choices<'a>,
    services: Vec<Service>,
    messages: Messages,
    mandatory_percent: usize,
    job_size: usize,
    steps: Vec<(Millis, Step)>,
}

pub fn scenario(mut choices: Choices<'_>) -> Scenario {
    let chosen = KINDS.into_iter().filter(|kind| choices.percent(kind.1));
    let kinds: Vec<_> = chosen.flat_map(|(kind, _, weight)| vec![kind; weight]).collect();
    let has_tiny_windows = choices.percent(12);
    let mut setup = setup(has_tiny_windows, &mut choices);
    let collision = choices.percent(35).then(|| choices.pick(&COLLISIONS)(&mut setup, &mut choices));
    let waits: &[Millis] = match choices.below(10) {
        // A password outlives its revocation by ten seconds.
        _ if kinds.contains(&Kind::RevokePassword) => &[0, 5, 900, 2500, 4000],
        0 => &[0, 5, 30, 300, 1200],
        1..5 => &[0, 0, 1, 2, 5, 15],
        _ => &[0, 1, 5, 15, 30, 100],
    };
    let mut generator = Generator {
        services: setup.services.clone(),
        messages: Messages::choose(setup.services.len(), !has_tiny_windows, &mut choices),
        mandatory_percent: choices.pick(&[0, 50, 100]),
        job_size: if !has_tiny_windows && choices.percent(8) { 100_000 } else { 0 },
        steps: Vec::new(),
        choices,
    };
    // So that most steps find a client connected, and many find it consuming.
    generator.add(Kind::Publish);
    for service in 0..generator.services.len() {
        if kinds.contains(&Kind::Consume) && generator.choices.percent(60) {
            let (queue, no_ack) = (generator.services[service].tenant.jobs(), generator.choices.percent(30));
            let action = Action::Request(Request::Consume { queue, no_ack });
            generator.steps.push((0, Step::Amqp { service, channel: 0, action }));
        }
    }
    let mut extra_wait = generator.choices.pick(&[0, 200, 200]);
    for _ in 0..4 + generator.choices.below(18) {
        let (first, kind) = (generator.steps.len(), generator.choices.pick(&kinds));
        generator.add(kind);
        generator.steps[first].0 = generator.choices.pick(waits) + std::mem::take(&mut extra_wait);
    }
    let Generator { mut steps, mut choices, .. } = generator;
    let place = choices.below(steps.len().min(255) + 1);
    steps.splice(place..place, collision.into_iter().flatten());
    if !has_tiny_windows && choices.percent(28) {
        for hog in hogs::choose(&mut setup, &mut choices) {
            steps = merge(steps, hog);
        }
    }
    let bystanders = bystander::steps(&steps, !has_tiny_windows, &mut setup, &mut choices);
    Scenario { setup, steps: merge(steps, bystanders) }
}

/// Plays both from the same start. Of steps at the same time, those of `first` come first.
fn merge(first: Vec<(Millis, Step)>, second: Vec<(Millis, Step)>) -> Vec<(Millis, Step)> {
    let mut all = Vec::new();
    for steps in [first, second] {
        let mut time = 0;
        for (wait, step) in steps {
            time += wait;
            all.push((time, step));
        }
    }
    all.sort_by_key(|step| step.0);
    let mut last = 0;
    all.into_iter().map(|(time, step)| (time - std::mem::replace(&mut last, time), step)).collect()
}

fn setup(has_tiny_windows: bool, choices: &mut Choices<'_>) -> Setup {
    let path = |choices: &mut Choices<'_>| match has_tiny_windows && choices.percent(50) {
        // With latency too, a handshake would take seconds.
        true => Path { latency: 0, window: choices.pick(&[100, 700]), is_choppy: false },
        false => Path {
            latency: choices.pick(&[0, 1, 3, 15]),
            window: choices.pick(&[40 << 10, 256 << 10]),
            is_choppy: choices.percent(20),
        },
    };
    let service = |choices: &mut Choices<'_>| Service {
        tenant: choices.pick(&[&Tenant::ALL[..], &[Tenant::Acme, Tenant::Acme, Tenant::Zoe]].concat()),
        path: path(choices),
        modes: [(); CHANNELS].map(|()| {
            choices.pick(&[Mode::Confirm, Mode::Plain, Mode::Confirm, Mode::Plain, Mode::Transaction])
        }),
        heartbeat_seconds: choices.pick(&[0, 0, 2]),
        hears_blocked: choices.percent(50),
        keeps_old_password: choices.percent(50),
    };
    let mut rules = Rules::default();
    rules.limits = if choices.percent(20) { Limits::Small } else { Limits::Ample };
    rules.has_rates = choices.percent(25);
    Setup {
        seed: choices.seed(),
        rules,
        services: (0..choices.pick(&[1, 1, 2, 3])).map(|_| service(choices)).collect(),
        broker_paths: (0..=choices.below(3)).map(|_| path(choices)).collect(),
        habits: Habits { has_interceptors: choices.percent(50), slowest_confirm: choices.pick(&[0, 3, 60]) },
        has_steady_jobs: choices.percent(50),
        ends_idle: choices.percent(2),
    }
}

impl Generator<'_> {
    /// Adds at least one step.
    fn add(&mut self, kind: Kind) {
        let (service, channel) = (self.choices.below(self.services.len()), self.choices.pick(&[0, 0, 1]));
        let Service { tenant, modes, heartbeat_seconds, .. } = self.services[service];
        let choices = &mut self.choices;
        let action = match kind {
            Kind::Publish if modes[channel] == Mode::Transaction && choices.percent(40) => {
                Action::Request(if choices.percent(75) { Request::Commit } else { Request::Rollback })
            }
            Kind::Publish => self.publish(service, channel, None),
            Kind::Burst => {
                for _ in 0..=self.choices.below(7) {
                    let action = self.publish(service, channel, None);
                    self.steps.push((0, Step::Amqp { service, channel, action }));
                }
                self.publish(service, channel, None)
            }
            Kind::Withhold if choices.percent(25) => Action::NextFrame,
            Kind::Withhold => {
                let first_frames = choices.pick(&[1, 2, 3, 3]);
                self.publish(service, channel, Some(first_frames))
            }
            Kind::Consume => match choices.below(10) {
                0..5 => {
                    Action::Request(Request::Consume { queue: tenant.jobs(), no_ack: choices.percent(40) })
                }
                5 => Action::Request(Request::Get { queue: tenant.jobs(), no_ack: choices.percent(40) }),
                6 | 7 => Action::Settle { is_ack: choices.percent(70) },
                _ => {
                    return self
                        .steps
                        .push((0, Step::Jobs { count: 1 + choices.below(4), size: self.job_size }));
                }
            },
            Kind::Request => Action::Request(request(tenant, choices)),
            Kind::UpdateSecret => {
                let step = Step::Amqp { service, channel, action: Action::UpdateSecret };
                return self.add_amid_publishes(step, service, channel);
            }
            Kind::Reload | Kind::Shutdown | Kind::Cut | Kind::Alarm if choices.percent(60) => {
                let step = self.other_step(kind, service);
                return self.add_amid_publishes(step, service, channel);
            }
            Kind::Close if choices.percent(50) => Action::CloseChannel,
            Kind::Close => Action::Close,
            Kind::Death if heartbeat_seconds > 0 && choices.percent(20) => Action::Die(Death::Silence),
            Kind::Death => {
                Action::Die(choices.pick(&[Death::Close, Death::Close, Death::Reset, Death::HalfClose]))
            }
            Kind::StopReading => Action::StopReading(choices.pick(&[50, 600, 2500])),
            Kind::Noise if choices.percent(50) => Action::Noise(noise(choices)),
            _ => {
                let step = self.other_step(kind, service);
                return self.steps.push((0, step));
            }
        };
        self.steps.push((0, Step::Amqp { service, channel, action }));
    }

    /// Adds a step that a client is in the middle of publishing through, as clients are in production.
    fn add_amid_publishes(&mut self, step: Step, service: usize, channel: usize) {
        let (first_frames, count) =
            (self.choices.pick(&[None, None, Some(2), Some(3)]), self.choices.pick(&[0, 0, 2, 6]));
        let action = self.publish(service, channel, first_frames);
        self.steps.push((0, Step::Amqp { service, channel, action }));
        self.steps.push((self.choices.pick(&[0, 2, 20]), step));
        for _ in 0..count {
            let action = self.publish(service, channel, None);
            self.steps.push((self.choices.pick(&[0, 2, 10, 25]), Step::Amqp { service, channel, action }));
        }
    }

    fn publish(&mut self, service: usize, channel: usize, first_frames: Option<usize>) -> Action {
        let Service { tenant, modes, .. } = self.services[service];
        let stays_home = modes[channel] == Mode::Transaction && self.choices.percent(95);
        let message = self.messages.next(service, tenant, stays_home, &mut self.choices);
        Action::Publish { message, mandatory: self.choices.percent(self.mandatory_percent), first_frames }
    }

    fn other_step(&mut self, kind: Kind, service: usize) -> Step {
        let choices = &mut self.choices;
        let (pick, time) = (choices.below(4), choices.pick(&[30, 300, 1500, 3000]));
        let fault = match kind {
            Kind::Http => {
                let (is_batch, tenant) = (choices.percent(50), self.services[service].tenant);
                let count = if is_batch { 1 + choices.below(6) } else { 1 };
                let messages =
                    (0..count).map(|_| self.messages.next(service, tenant, false, choices)).collect();
                return Step::Http {
                    service,
                    is_batch,
                    mandatory: choices.percent(75),
                    messages,
                    manner: Manner::Prompt,
                };
            }
            Kind::Reload => return Step::Reload(choices.pick(&CHANGES)),
            Kind::Shutdown => return Step::Shutdown,
            Kind::RevokePassword => return Step::RevokePassword,
            Kind::Cut => match choices.below(6) {
                0 => Fault::CloseConnection(pick),
                1 => Fault::CloseChannel(pick),
                2 => Fault::RestartNode(pick, time),
                _ => Fault::Reset(pick),
            },
            // Long enough for keyway to miss the broker's heartbeats.
            Kind::Stall if choices.percent(15) => Fault::Stall(Some(pick), 13_000),
            Kind::Stall => Fault::Stall(choices.percent(50).then_some(pick), time),
            Kind::Alarm => Fault::Alarm(time),
            Kind::ConnectionLimit => Fault::ConnectionLimit(time),
            Kind::Noise => Fault::Noise(pick, noise(choices)),
            _ => unreachable!("it is an AMQP client's"),
        };
        Step::Fault { broker: choices.pick(&[MAIN, FAR]), fault }
    }
}

fn request(tenant: Tenant, choices: &mut Choices<'_>) -> Request {
    let own = format!("{}.own", tenant.name());
    match choices.below(16) {
        0 | 1 => Request::Cancel,
        2 | 3 => Request::Prefetch(choices.pick(&[1, 3])),
        4 | 5 => Request::Flow,
        6 | 7 => Request::DeclareLocalExchange,
        8 | 9 => Request::DeclareQueue(own),
        10 | 11 => Request::DeclareQueue(String::new()),
        12 => Request::Bind { queue: tenant.jobs(), key: format!("{}.home.#", tenant.name()) },
        13 => Request::Get { queue: choices.pick(&["private", &own]).into(), no_ack: true },
        14 => Request::Consume { queue: "private".into(), no_ack: false },
        _ => Request::Rollback,
    }
}
