//! One connection's state machine between a scripted client, its home broker and the links.

mod broker;
mod client;
mod record;
mod script;
mod stream;
#[cfg(test)]
mod tests;

use std::net::Ipv4Addr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use amq_protocol::protocol::connection::TuneOk;
use arbitrary::Unstructured;
use tokio::runtime::Runtime;
use tokio::time::Instant;

use crate::auth::Principal;
use crate::backend::{Confirm, Failure, OutboundMessage};
use crate::config::{Config, Endpoint};
use crate::frontend::amqp::context::{OutBuffers, Pause};
use crate::frontend::amqp::drain::{Cause, Input};
use crate::frontend::amqp::session::Session;
use crate::metrics::Metrics;
use crate::pipeline::WorkerScratch;
use crate::policy::Snapshot;
use crate::state::AppState;
use crate::wire::handshake::Login;
use crate::wire::method::{Close, Code};
use broker::Broker;
use client::Client;
use record::{Record, serial_of};
use script::{BrokerEvent, CHANNELS, Event, Pick, Rare, Setup, Step};

pub use record::Reached;

/// Below what the protocol allows, so that small messages meet it.
const FRAME_MAX: usize = 512;
const MAX_STEPS: usize = 256;
const BURST: usize = 260;
const RULES: &str = include_str!("connection/rules.toml");
/// Each reload replaces one text in the rules. None changes where a message goes.
const EDITS: [(&str, &str); 4] = [
    ("", ""),
    ("queues = [\"{tenant}.#\"]", "queues = []"),
    ("secret = \"s3\"", "secret = \"other\""),
    ("user = \"keyway\"", "user = \"other\""),
];

/// What is too slow to make for each input.
struct World {
    app: Arc<AppState>,
    reloads: [Arc<Snapshot>; EDITS.len()],
    /// It takes the app's tasks, and never runs them.
    _runtime: Runtime,
}

impl World {
    fn new() -> Self {
        let compile =
            |rules: &str| Snapshot::compile(&Config::of_text("rules.toml", rules).unwrap()).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let entered = runtime.enter();
        let app = AppState::start(compile(RULES), Metrics::new(), Arc::new(crate::net::Tcp));
        drop(entered);
        Self {
            app,
            reloads: EDITS.map(|(old, new)| compile(&RULES.replace(old, new)).into()),
            _runtime: runtime,
        }
    }
}

pub fn check(data: &[u8]) -> Reached {
    let mut input = Unstructured::new(data);
    let setup = input.arbitrary().unwrap();
    play(
        &setup,
        std::iter::from_fn(|| (!input.is_empty()).then(|| input.arbitrary().unwrap())).take(MAX_STEPS),
    )
}

fn play(setup: &Setup, steps: impl IntoIterator<Item = Step>) -> Reached {
    // Never dropped, since the thread's other locals may be gone by then.
    thread_local!(static WORLD: &'static World = Box::leak(Box::new(World::new())));
    let world = WORLD.with(|world| *world);
    trace(format_args!("{setup:?}"));
    let mut run = Run::new(world, setup);
    for step in steps {
        trace(format_args!("{step:?}"));
        run.step(step);
    }
    let reached = run.finish();
    assert_eq!(world.app.budget.used(), 0, "a part of the budget was never given back");
    reached
}

/// For reading a failure.
fn trace(line: std::fmt::Arguments<'_>) {
    static IS_ON: LazyLock<bool> = LazyLock::new(|| std::env::var_os("FUZZ_TRACE").is_some());
    if *IS_ON {
        eprintln!("{line}");
    }
}

/// Stands where `amqp::relay` does.
struct Run {
    world: &'static World,
    session: Session,
    client: Client,
    broker: Broker,
    record: Record,
    /// On the links, unanswered.
    parcels: Vec<OutboundMessage>,
    now: Instant,
    allows_noise: bool,
    has_client: bool,
    is_paused: bool,
    /// Whether something has happened that can cost a client what it wrote.
    is_disturbed: bool,
}

impl Run {
    fn new(world: &'static World, setup: &Setup) -> Self {
        let login = Login::new(if setup.is_restricted { b"acme" } else { b"zoe" }, b"s3").unwrap();
        let principal = Principal::admit(world.app.snapshot(), login, Ipv4Addr::LOCALHOST.into()).unwrap();
        let tune = TuneOk { channel_max: CHANNELS, frame_max: FRAME_MAX as u32, heartbeat: 0 };
        Self {
            world,
            session: Session::new(&world.app, principal, Endpoint::Stdout, &tune, setup.hears_blocked),
            client: Client::new(setup.modes),
            broker: Broker::new(),
            record: Record { is_restricted: setup.is_restricted, ..Record::default() },
            parcels: Vec::new(),
            now: Instant::now(),
            allows_noise: setup.noise.below(4) == 3,
            has_client: true,
            is_paused: false,
            is_disturbed: false,
        }
    }

    fn step(&mut self, Step { event, channel, broker_read, client_read }: Step) {
        match event {
            Event::Publish(publishing) => self.client.publish(channel, publishing, &mut self.record),
            Event::Continue => self.client.send_frames(channel, 1),
            Event::Request(request) => self.client.request(channel, &request),
            Event::Broker(event) => {
                self.is_disturbed |= matches!(event, BrokerEvent::CloseChannel | BrokerEvent::Block(_));
                self.broker.act(channel, &event, &mut self.record);
            }
            Event::LinkAnswer { parcel, answer } => self.answer_parcel(parcel, answer),
            Event::Tick { seconds } => {
                self.now += Duration::from_secs(seconds.below(8) as u64);
                self.session.handle_tick(self.now, self.has_client && !self.is_paused);
            }
            Event::Rare(event) => self.rare_event(event, channel),
        }
        self.turn(broker_read, client_read);
    }

    fn rare_event(&mut self, event: Rare, channel: u16) {
        self.is_disturbed |= !matches!(event, Rare::Burst(_) | Rare::Reload(_) | Rare::Shutdown);
        match event {
            Rare::Burst(publishing) if self.record.fates.len() < BURST => {
                (0..BURST).for_each(|_| self.client.publish(channel, publishing, &mut self.record));
            }
            Rare::Reload(which) => {
                self.session.renew(&self.world.reloads[which.below(EDITS.len())], &self.world.app.rates);
            }
            Rare::UpdateSecret { is_right } => {
                self.client.update_secret(if is_right { "s3" } else { "wrong" })
            }
            Rare::ClientCloses => self.client.close(),
            Rare::BrokerCloses => self.broker.close(),
            Rare::Shutdown => self.session.drain(Cause::Shutdown),
            Rare::LoseClient => self.lose_client(),
            Rare::LoseBroker => self.session.lose_broker("cut"),
            Rare::ClientNoise(noise) if self.allows_noise => {
                self.record.is_client_noisy = true;
                noise.add_to(&mut self.client.sent);
            }
            Rare::BrokerNoise(noise) if self.allows_noise => {
                self.record.is_broker_noisy = true;
                noise.add_to(&mut self.broker.sent);
            }
            Rare::Burst(_) | Rare::ClientNoise(_) | Rare::BrokerNoise(_) => {}
        }
    }

    fn lose_client(&mut self) {
        self.has_client = false;
        self.session.lose_client();
    }

    fn answer_parcel(&mut self, which: Pick, answer: Pick) {
        if self.parcels.is_empty() {
            return;
        }
        let parcel = self.parcels.remove(which.below(self.parcels.len()));
        let failure = match answer.below(16) {
            12 => Some(Failure::Nacked),
            13 => Some(Failure::Unavailable("down".into())),
            14 => Some(Failure::Unknown("no confirm".into())),
            15 => Some(Failure::Refused(Close::new(Code::NOT_FOUND, "no exchange"))),
            _ => None,
        };
        let is_confirmed = failure.is_none();
        let is_routable = record::is_routable(&parcel.message);
        if !self.record.is_noisy() {
            let fate = &mut self.record.fates[serial_of(&parcel.message)];
            fate.is_queued |= is_confirmed && is_routable && (!parcel.is_optional || fate.required == 0);
            if !parcel.is_optional {
                fate.arrived += usize::from(is_confirmed);
                fate.confirmed += usize::from(is_confirmed);
                fate.has_failed |= !is_confirmed;
            }
        }
        self.record.reached.link_answers += 1;
        let OutboundMessage { publish_id: Some(publish_id), message, on_return, is_optional, .. } = parcel
        else {
            return;
        };
        let answer = match failure {
            Some(failure) if !is_optional => Confirm::Failed(failure.into()),
            None if is_routable || on_return.is_none() => Confirm::Confirmed,
            _ => Confirm::Returned(message.into()),
        };
        self.session.handle_answer(publish_id, answer);
    }

    /// Whether any bytes moved.
    fn turn(&mut self, broker_read: Pick, client_read: Pick) -> bool {
        let Self { session, client, broker, record, world: World { app, .. }, .. } = self;
        let (mut to_client, mut to_broker, mut used) = (Vec::new(), Vec::new(), 0);
        let out = &mut OutBuffers { client: &mut to_client, broker: &mut to_broker };
        session.set_time(self.now);
        if session.has_broker() {
            used += session.handle_broker(&broker.sent[..broker_read.share_of(broker.sent.len())], out);
            broker.sent.drain(..used);
        }
        self.is_paused &= !app.budget.has_room();
        if self.has_client && !self.is_paused && session.wants_client_input() {
            let input = &client.sent[..client_read.share_of(client.sent.len())];
            let (taken, pause) =
                WorkerScratch::with(&app.metrics, |worker| session.handle_client(input, worker, out));
            client.sent.drain(..taken);
            used += taken;
            self.is_paused = matches!(pause, Some(Pause::ForBudget));
            record.reached.budget_pauses += usize::from(self.is_paused);
        }
        if session.needs_looks() {
            let is_read = self.has_client && !self.is_paused && session.wants_client_input();
            session.handle_look(self.now, Input { is_read, is_drained: is_read && client.sent.is_empty() });
        }
        if self.has_client && session.is_cut_off() && client.sent.is_empty() {
            self.has_client = false;
            session.lose_client();
        }
        for parcel in session.take_parcels().flat_map(|(_, _, parcels)| parcels) {
            record.check_copy(&parcel.message);
            self.parcels.push(*parcel);
        }
        session.flush(out);
        broker.read(&to_broker, record);
        client.read(&to_client, record);
        used + to_broker.len() + to_client.len() > 0
    }

    /// The brokers answer all that they get, until nothing moves.
    fn settle(&mut self) {
        loop {
            self.broker.confirm_all(&mut self.record);
            (0..self.parcels.len()).for_each(|_| self.answer_parcel(Pick(0), Pick(0)));
            let was_paused = self.is_paused;
            let has_moved = self.turn(Pick(0), Pick(0));
            if !(has_moved || (was_paused && self.world.app.budget.has_room())) {
                return;
            }
        }
    }

    /// Whatever happened, a connection with willing peers owes nothing in the end, and can be closed.
    fn finish(mut self) -> Reached {
        if !self.has_client && !self.record.is_noisy() {
            while self.turn(Pick(0), Pick(0)) {}
            assert!(
                !(self.session.has_broker() && self.broker.has_consumers()),
                "a consumer outlives its client"
            );
        }
        self.client.finish_work();
        self.settle();
        if self.record.is_noisy() {
            self.session.lose_broker("cut");
            self.settle();
        } else {
            if self.has_client && !self.client.has_heard_the_end {
                self.client.check_nothing_is_owed(&self.record);
                assert_eq!(self.world.app.budget.used(), 0, "an idle connection holds budget");
            }
            self.client.close();
            self.settle();
            if self.client.is_dismissed && !self.is_disturbed {
                self.client.check_dismissal(&mut self.record);
            }
            assert!(
                !self.session.leaves_home_clean() || self.broker.is_fit_for_the_pool(),
                "a used connection is parked"
            );
        }
        assert!(self.session.is_over(), "the connection never ends");
        self.record.reached
    }
}
