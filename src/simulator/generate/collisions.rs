//! Events that are hard on keyway only when they come together, which independent steps seldom do.
//!
//! A collision's steps go to the first service, somewhere among the scenario's other steps.

use crate::simulator::choices::Choices;
use crate::simulator::clock::Millis;
use crate::simulator::codec::{Header, Message};
use crate::simulator::rules::{Change, FAR, MAIN, Tenant};
use crate::simulator::scenario::{Action, Death, Fault, Manner, Mode, Request, Setup, Step};

/// For a client's handshake, or a link's.
const CONNECTING: Millis = 200;

/// It changes the setup to what it needs, and gives its steps, each with the time to wait before it.
pub type Collision = fn(&mut Setup, &mut Choices<'_>) -> Vec<(Millis, Step)>;

/// The first two come in more forms, and so are picked more often.
pub const COLLISIONS: [Collision; 9] = [
    death_behind_a_backlog,
    death_behind_a_backlog,
    withdrawal_inside_a_message,
    withdrawal_inside_a_message,
    withdrawal_inside_a_message,
    new_link_beside_a_slow_one,
    link_cut_before_its_confirms,
    look_alikes_on_a_link,
    revocation_on_a_busy_link,
];

fn death_behind_a_backlog(setup: &mut Setup, choices: &mut Choices<'_>) -> Vec<(Millis, Step)> {
    let tenant = choices.pick(&[Tenant::Acme, Tenant::Bob]);
    (setup.services[0].tenant, setup.rules.has_rates) = (tenant, choices.percent(70));
    let mut steps = vec![(0, consume(tenant, choices))];
    if !setup.rules.has_rates {
        steps.push((CONNECTING, Step::Fault { broker: MAIN, fault: Fault::Alarm(3000) }));
    }
    steps.extend(vec![(0, publish(message("plain", tenant, "kept"), false)); 8 + choices.below(8)]);
    let death = choices.pick(&[Death::Close, Death::Reset, Death::HalfClose]);
    steps.push((choices.pick(&[0, 30, 2 * CONNECTING, 2 * CONNECTING]), act(Action::Die(death))));
    steps
}

fn withdrawal_inside_a_message(setup: &mut Setup, choices: &mut Choices<'_>) -> Vec<(Millis, Step)> {
    let tenant = choices.pick(&[Tenant::Acme, Tenant::Zoe]);
    setup.services[0].tenant = tenant;
    let message = message(choices.pick(&["plain", "relayed", "local"]), tenant, "home.red");
    let (mandatory, first_frames) = (choices.percent(30), Some(choices.pick(&[1, 2, 2, 3, 3])));
    vec![
        (0, consume(tenant, choices)),
        (CONNECTING, act(Action::Publish { message, mandatory, first_frames })),
        (
            choices.pick(&[0, 30, 30, 30]),
            Step::Reload(choices.pick(&[Change::QueueGrant, Change::PublishGrant])),
        ),
        (choices.pick(&[30, 1500, 1500]), act(Action::NextFrame)),
    ]
}

fn new_link_beside_a_slow_one(setup: &mut Setup, choices: &mut Choices<'_>) -> Vec<(Millis, Step)> {
    let far = use_link(setup);
    let change = match setup.services[0].tenant.has_secret() {
        true => Step::Reload(Change::UpstreamPassword),
        false => act(Action::UpdateSecret),
    };
    vec![
        (0, far.clone()),
        (2 * CONNECTING, Step::Fault { broker: FAR, fault: Fault::Stall(Some(0), 500) }),
        (0, far.clone()),
        (choices.pick(&[0, 30]), change),
        (choices.pick(&[0, 30]), far),
    ]
}

fn link_cut_before_its_confirms(setup: &mut Setup, choices: &mut Choices<'_>) -> Vec<(Millis, Step)> {
    let far = use_link(setup);
    setup.habits.slowest_confirm = 60;
    let mut steps = vec![(0, far.clone()), (2 * CONNECTING, far.clone())];
    steps.extend(vec![(1, far.clone()); choices.below(4)]);
    let fault = choices.pick(&[Fault::Reset, Fault::CloseConnection])(0);
    steps.extend([(choices.pick(&[5, 20, 35]), Step::Fault { broker: FAR, fault }), (0, far)]);
    steps
}

/// They have one address and body. Only `BCC` routes some of them, and a return lacks that.
fn look_alikes_on_a_link(setup: &mut Setup, choices: &mut Choices<'_>) -> Vec<(Millis, Step)> {
    let (mut steps, tenant) = (vec![(0, use_link(setup))], setup.services[0].tenant);
    for _ in 0..2 + choices.below(4) {
        let mut message = message("local", tenant, "far");
        let copy = ("BCC".into(), Header::Keys(vec![format!("{}.kept", tenant.name())]));
        message.headers.extend(choices.percent(50).then_some(copy));
        steps.push((0, publish(message, choices.percent(70))));
    }
    steps
}

fn revocation_on_a_busy_link(setup: &mut Setup, choices: &mut Choices<'_>) -> Vec<(Millis, Step)> {
    let service = &mut setup.services[0];
    (service.tenant, service.keeps_old_password) = (choices.pick(&[Tenant::Zoe, Tenant::Bob]), true);
    let messages = vec![message("plain", service.tenant, "kept")];
    let post = Step::Http { service: 0, is_batch: false, mandatory: true, messages, manner: Manner::Prompt };
    let busy = if choices.percent(50) { post } else { use_link(setup) };
    [vec![(0, busy.clone()), (2 * CONNECTING, Step::RevokePassword)], vec![(1500, busy); 8]].concat()
}

/// Puts the channel in confirm mode, and gives a publish that takes a link.
fn use_link(setup: &mut Setup) -> Step {
    setup.services[0].modes[0] = Mode::Confirm;
    publish(message("local", setup.services[0].tenant, "far.kept"), false)
}

fn message(exchange: &str, tenant: Tenant, words: &str) -> Message {
    let key = format!("{}.{words}", tenant.name());
    Message { exchange: exchange.into(), key, body: b"body".into(), ..Message::default() }
}

fn act(action: Action) -> Step {
    Step::Amqp { service: 0, channel: 0, action }
}

fn publish(message: Message, mandatory: bool) -> Step {
    act(Action::Publish { message, mandatory, first_frames: None })
}

fn consume(tenant: Tenant, choices: &mut Choices<'_>) -> Step {
    act(Action::Request(Request::Consume { queue: tenant.jobs(), no_ack: choices.percent(30) }))
}
