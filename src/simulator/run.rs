//! One run: the scenario's steps, then an end in good order, then the checks.

use std::collections::BTreeSet;

use super::clock::{self, Millis, NEVER};
use super::history::{History, Promise, Violation};
use super::promises;
use super::rules::{DRAIN_TIMEOUT, RATE, Tenant};
use super::scenario::{Action, Death, Scenario};
use super::trace::{self, Detail, note};
use super::world::World;

/// Long enough to see that a dead client or a withdrawn right has outlived its second.
const OBSERVATION: Millis = 1400;
/// For the backlog of a tenant with a rate, and for missed heartbeats.
const PATIENCE: Millis = 90_000;
/// For a peer whose noise has left it or keyway waiting.
const PATIENCE_AFTER_NOISE: Millis = 3000;
/// For the redials after the last fault.
const BEFORE_IDLING: Millis = 4000;
/// More than twice the time between a link's login checks.
const IDLING: Millis = 25_000;

pub struct Outcome {
    pub violations: Vec<Violation>,
    pub reached: BTreeSet<&'static str>,
    pub trace: String,
}

pub fn run(scenario: Scenario, detail: Detail) -> Outcome {
    // A pooled buffer may have grown in an earlier run, and keyway charges a buffer by its capacity.
    crate::net::empty_buffer_pool();
    let (history, trace, panics) = trace::record(detail, || {
        let mut history = clock::start().block_on(play(scenario));
        let broken = promises::check(&history);
        history.violations.extend(broken);
        promises::note_parts_reached(&mut history);
        (history.violations, history.reached)
    });
    let (violations, reached) = history.unwrap_or_default();
    let panics = panics.into_iter().map(|text| Violation { promise: Promise::NoPanic, text });
    Outcome { violations: panics.chain(violations).collect(), reached, trace }
}

async fn play(Scenario { setup, steps }: Scenario) -> History {
    note!("{setup:?}");
    let ends_idle = setup.ends_idle;
    let mut world = World::start(setup);
    world.run_for(1).await;
    for (wait, step) in steps {
        // Steps with no time between them are all taken before keyway runs again.
        if wait > 0 {
            world.run_for(wait).await;
        }
        world.take(step).await;
    }
    settle(&mut world).await;
    if ends_idle {
        idle(&mut world).await;
    }
    close_clients(&mut world).await;
    stop(&mut world).await;
    std::mem::take(&mut world.history)
}

/// Once the faults are over, all that a client waits for must come, and keyway must hold nothing.
async fn settle(world: &mut World) {
    world.run_until(PATIENCE, |world| world.clients.iter().all(|client| !client.1.is_in_handshake())).await;
    let history = &world.history;
    let deaths = history.clients.iter().filter_map(|client| Some(client.death?.0));
    let last_end =
        deaths.chain(history.rules.iter().skip(1).map(|rules| rules.0)).chain(history.shutdown_at).max();
    let until = last_end.map_or(0, |time| time + OBSERVATION).max(world.calm_at);
    world.run_for(until.saturating_sub(clock::now())).await;
    note!("SETTLING");
    world.next_job = NEVER;
    world.clients.iter_mut().for_each(|client| client.1.finish_work(&mut world.history, clock::now()));
    world.callers.iter_mut().for_each(|caller| caller.finish_work(clock::now()));
    let patience = if world.history.has_noise { PATIENCE_AFTER_NOISE } else { PATIENCE };
    let is_answered = |world: &World| {
        world.callers.is_empty() && !world.clients.iter().any(|client| client.1.awaits_answers())
    };
    if !world.run_until(patience, is_answered).await {
        return world
            .history
            .fail_unless_noisy(Promise::Invisible, "a client waits for an answer for ever".into());
    }
    let holds_nothing = |world: &World| {
        let open = world.clients.iter().filter(|client| !client.1.is_over()).count();
        world.app().budget.used() == 0 && world.served.len() <= open
    };
    if !world.run_until(patience, holds_nothing).await {
        let text = format!("with nothing open, {}", what_is_held(world));
        world.history.fail_unless_noisy(Promise::Bounded, text);
    }
}

async fn idle(world: &mut World) {
    // A rate can still be holding back publishes that get no answer.
    world.run_for(BEFORE_IDLING + 1000 * world.history.publishes.len() as Millis / RATE).await;
    note!("IDLING");
    let since = clock::now();
    world.run_for(IDLING).await;
    world.history.idle = Some(since..clock::now());
}

async fn close_clients(world: &mut World) {
    note!("CLOSING");
    world.brokers.iter_mut().for_each(|it| it.end_noisy_connections(&mut world.history, clock::now()));
    let act = |world: &mut World, action: Action| {
        for (_, client) in &mut world.clients {
            client.act(0, action.clone(), &mut world.history, clock::now());
        }
    };
    act(world, if world.history.has_noise { Action::Die(Death::Close) } else { Action::Close });
    let has_ended = |world: &World| {
        let is_over = world.callers.is_empty() && world.clients.iter().all(|client| client.1.is_over());
        is_over && world.served.is_empty() && world.app().budget.used() == 0
    };
    if !world.run_until(PATIENCE, has_ended).await {
        let text = format!("after every client has closed, {}", what_is_held(world));
        world.history.fail(Promise::Bounded, text);
    }
}

fn what_is_held(world: &World) -> String {
    format!("keyway holds {} bytes and serves {} clients", world.app().budget.used(), world.served.len())
}

async fn stop(world: &mut World) {
    if world.history.clients.iter().any(|client| client.tenant == Tenant::Trial) {
        world.history.metrics = world.app().metrics.render(0, 0).expect("the metrics can be exported");
    }
    world.shut_down(false);
    world.run_until(2 * DRAIN_TIMEOUT, |world| world.history.exit_at.is_some()).await;
    // keyway drops its probes in the order of a hash map, which is not the same each time.
    trace::stop_if_exact();
    world.app = None;
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let open = |world: &World| world.history.connections.iter().filter(|it| it.ended_at == NEVER).count();
    if !world.run_until(PATIENCE, |world| tasks() + open(world) == 0).await {
        let text = format!("{} tasks and {} connections to brokers outlive keyway", tasks(), open(world));
        world.history.fail(Promise::Bounded, text);
    }
}
