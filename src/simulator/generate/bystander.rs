//! The tenant that only ever behaves well, and publishes all through the scenario.

use crate::simulator::choices::Choices;
use crate::simulator::clock::Millis;
use crate::simulator::codec::Message;
use crate::simulator::rules::{Limits, SMALL_MESSAGE, Tenant};
use crate::simulator::scenario::{Action, Manner, Mode, Request, Service, Setup, Step};
use crate::simulator::socket::Path;

/// How many publishes are spread evenly over the scenario, and how many follow right after another's step.
/// Beside hogs there are twice as many.
const PUBLISHES: usize = 2;
/// It goes on for so long after the last step, while faults and hogs last.
const TAIL: Millis = 400;

/// Adds two services to the setup: one that publishes to its home, and one that publishes over a link.
pub fn steps(
    others: &[(Millis, Step)],
    may_be_large: bool,
    setup: &mut Setup,
    choices: &mut Choices<'_>,
) -> Vec<(Millis, Step)> {
    let service = Service {
        tenant: Tenant::Calm,
        path: Path { latency: choices.pick(&[0, 1]), window: 256 << 10, is_choppy: false },
        modes: [Mode::Confirm; _],
        heartbeat_seconds: 0,
        hears_blocked: false,
        keeps_old_password: true,
    };
    let (home, link, limits) = (setup.services.len(), setup.services.len() + 1, setup.rules.limits);
    setup.services.extend([service; 2]);
    let open = |service| (0, Step::Amqp { service, channel: 0, action: Action::Request(Request::Flow) });
    let mut steps = vec![open(home), open(link)];

    let largest_percent = match limits {
        Limits::Small => 15,
        Limits::Medium => 20,
        Limits::Ample => usize::from(may_be_large && choices.percent(30)),
    };
    // Without the reserve, a budget this small has room for only one of its batches at a time.
    let batch_percent = if setup.has_reserve() || limits == Limits::Ample { 25 } else { 0 };
    let mut last = 0;
    for time in times(others, if limits == Limits::Medium { 2 * PUBLISHES } else { PUBLISHES }, choices) {
        let size = if choices.percent(largest_percent) {
            choices.pick(&[SMALL_MESSAGE, usize::MAX, usize::MAX]).min(limits.message_bytes())
        } else {
            choices.pick(&[4, 200, 1000])
        };
        let message = |exchange: &str, key: &str| Message {
            exchange: exchange.into(),
            key: key.into(),
            body: vec![b'c'; size],
            ..Message::default()
        };
        let publish = |service, message, mandatory| Step::Amqp {
            service,
            channel: 0,
            action: Action::Publish { message, mandatory, first_frames: None },
        };
        let post = |message, is_batch| Step::Http {
            service: link,
            is_batch,
            mandatory: true,
            messages: vec![message],
            manner: Manner::Prompt,
        };
        let step = match choices.below(6) {
            0 => publish(home, message("plain", "calm.kept"), false),
            1 => publish(home, message("relayed", choices.pick(&["CALM/kept", "CALM/lost"])), true),
            2 | 3 => publish(link, message("local", "calm.far.kept"), choices.percent(50)),
            4 => post(message("plain", "calm.kept"), choices.percent(batch_percent)),
            _ => post(message("local", "calm.far.kept"), choices.percent(batch_percent)),
        };
        steps.push((time - std::mem::replace(&mut last, time), step));
    }
    steps
}

fn times(others: &[(Millis, Step)], count: usize, choices: &mut Choices<'_>) -> Vec<Millis> {
    let time_of = |index: usize| others[..index].iter().map(|step| step.0).sum::<Millis>();
    let period = (time_of(others.len()) + TAIL) / count as Millis;
    let mut times = Vec::from_iter((1..=count as Millis).map(|index| index * period));
    for _ in 0..count {
        times.push(time_of((1 + choices.below(256)) * others.len() / 256) + choices.pick(&[0, 1, 5, 40]));
    }
    times.sort();
    times
}
