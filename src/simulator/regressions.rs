//! Scenarios that once broke a promise. Each is played with several seeds, and must reach what it is about.

use super::clock::Millis;
use super::codec::{Header, Message};
use super::rules::{Change, FAR, Limits, MAIN, Rules, Tenant};
use super::run::run;
use super::scenario::{Action, Death, Fault, Habits, Manner, Mode, Request, Scenario, Service, Setup, Step};
use super::socket::Path;
use super::trace::Detail;

/// For a client's handshake, and for a link's.
const CONNECTING: Millis = 200;
const LATENCY: Millis = 5;

/// One service, whose connection is open before the first step.
struct Script(Scenario);

fn script(tenant: Tenant, mode: Mode) -> Script {
    let path = Path { latency: LATENCY, window: 256 << 10, is_choppy: false };
    let service = Service {
        tenant,
        path,
        modes: [mode; _],
        heartbeat_seconds: 0,
        hears_blocked: false,
        keeps_old_password: true,
    };
    let setup = Setup {
        seed: 0,
        rules: Rules::default(),
        services: vec![service],
        broker_paths: vec![path],
        habits: Habits { has_interceptors: true, slowest_confirm: 0 },
        has_steady_jobs: true,
        ends_idle: false,
    };
    Script(Scenario { setup, steps: Vec::new() }).act(0, Action::Request(Request::Flow)).wait(CONNECTING)
}

fn message(exchange: &str, key: &str) -> Message {
    Message { exchange: exchange.into(), key: key.into(), body: b"body".into(), ..Message::default() }
}

fn with_copy(message: &Message, header: &str, key: &str) -> Message {
    Message { headers: vec![(header.into(), Header::Keys(vec![key.into()]))], ..message.clone() }
}

impl Script {
    fn with(mut self, change: impl FnOnce(&mut Setup)) -> Self {
        change(&mut self.0.setup);
        self
    }

    fn step(mut self, step: Step) -> Self {
        self.0.steps.push((0, step));
        self
    }

    fn wait(mut self, time: Millis) -> Self {
        self.0.steps.push((time, Step::Jobs { count: 0, size: 0 }));
        self
    }

    fn act(self, channel: usize, action: Action) -> Self {
        self.step(Step::Amqp { service: 0, channel, action })
    }

    fn publish(self, exchange: &str, key: &str) -> Self {
        self.act(0, Action::Publish { message: message(exchange, key), mandatory: false, first_frames: None })
    }

    fn mandatory(self, message: Message) -> Self {
        self.act(0, Action::Publish { message, mandatory: true, first_frames: None })
    }

    /// On channel 1, where [`Script::consume`] consumes.
    fn withhold(self, key: &str) -> Self {
        self.act(
            1,
            Action::Publish { message: message("plain", key), mandatory: false, first_frames: Some(3) },
        )
    }

    fn consume(self) -> Self {
        let queue = self.0.setup.services[0].tenant.jobs();
        self.act(1, Action::Request(Request::Consume { queue, no_ack: false }))
    }

    fn fault(self, broker: usize, fault: Fault) -> Self {
        self.step(Step::Fault { broker, fault })
    }

    fn reaches(self, parts: &[&str]) {
        for seed in 0..4 {
            let setup = Setup { seed, ..self.0.setup.clone() };
            let outcome = run(Scenario { setup, ..self.0.clone() }, Detail::Exact);
            assert!(outcome.violations.is_empty(), "{}{:#?}", outcome.trace, outcome.violations);
            let missed: Vec<_> = parts.iter().filter(|part| !outcome.reached.contains(*part)).collect();
            assert!(missed.is_empty(), "{}it does not reach {missed:?}", outcome.trace);
        }
    }
}

#[test]
fn a_late_answer_from_a_link_does_not_follow_the_connections_close() {
    let script = script(Tenant::Acme, Mode::Confirm).fault(FAR, Fault::Stall(None, 100));
    script
        .publish("local", "acme.far.full")
        .wait(20)
        .fault(MAIN, Fault::CloseConnection(0))
        .reaches(&["lost home", "link"]);
}

#[test]
fn a_failure_on_a_link_is_nacked_although_a_close_cuts_off_the_confirm_from_home() {
    for close in [Action::CloseChannel, Action::Close] {
        // The close comes before the link's answer, and after it.
        for wait in [0, CONNECTING] {
            let script = script(Tenant::Acme, Mode::Confirm).with(|it| it.habits.slowest_confirm = 100_000);
            let script = script.publish("local", "acme.home.void.kept").wait(wait);
            script.act(0, close.clone()).reaches(&["nack"]);
        }
    }
}

#[test]
fn a_return_is_not_taken_for_that_of_a_message_which_the_old_key_of_its_cc_routed() {
    let [routed, lost] =
        ["acme.old.lost", "ACME.lost"].map(|key| with_copy(&message("relayed", "acme.lost"), "CC", key));
    script(Tenant::Acme, Mode::Confirm).mandatory(routed).mandatory(lost).reaches(&["ack", "return"]);
}

#[test]
fn without_confirms_a_failure_on_a_link_closes_the_channel_although_the_copy_at_home_is_watched() {
    script(Tenant::Acme, Mode::Plain)
        .publish("local", "acme.home.far.full")
        .wait(CONNECTING)
        .reaches(&["channel error"]);
}

#[test]
fn a_clients_close_may_overtake_the_brokers() {
    let script =
        script(Tenant::Acme, Mode::Confirm).act(0, Action::Request(Request::Rollback)).wait(2 * LATENCY + 1);
    script
        .fault(MAIN, Fault::CloseConnection(0))
        .act(0, Action::Close)
        .reaches(&["channel error", "lost home"]);
}

#[test]
fn in_a_transaction_a_return_is_not_taken_for_that_of_a_message_which_its_bcc_routed() {
    let lost = message("relayed", "bob.lost");
    let script = script(Tenant::Bob, Mode::Transaction).mandatory(with_copy(&lost, "BCC", "Bob/Kept"));
    script.mandatory(lost).reaches(&["commit", "return"]);
}

#[test]
fn a_channel_is_opened_again_only_after_closes_that_crossed_are_both_answered() {
    // The broker's close is held up until keyway has sent its own, and the client has opened the channel again.
    let script = script(Tenant::Acme, Mode::Plain).publish("local", "acme.far.kept").wait(CONNECTING);
    let script = script.fault(MAIN, Fault::Stall(None, 100)).fault(MAIN, Fault::CloseChannel(0));
    let script = script.publish("local", "acme.far.full").wait(60).publish("plain", "acme.kept");
    script.reaches(&["channel error", "closes that cross at a broker"]);
}

#[test]
fn what_is_written_while_the_close_is_on_its_way_arrives() {
    for mode in [Mode::Plain, Mode::Confirm] {
        for cause in [Step::Shutdown, Step::Reload(Change::Home), Step::Reload(Change::UpstreamUser)] {
            let script = script(Tenant::Acme, mode).step(cause);
            let script = (0..25).fold(script, |script, _| script.publish("plain", "acme.kept").wait(3));
            script.reaches(&["publish after keyway's close"]);
        }
    }
}

#[test]
fn a_consumer_whose_channel_is_left_in_half_a_message_does_not_wait_for_a_link() {
    let script =
        script(Tenant::Bob, Mode::Confirm).fault(FAR, Fault::Alarm(3000)).consume().withhold("bob.kept");
    let script = script.publish("local", "bob.far").act(0, Action::Close).act(0, Action::Die(Death::Close));
    script.reaches(&["dead consumer"]);
}

#[test]
fn a_dead_client_stops_consuming_while_its_publishes_wait_for_its_rate() {
    let script = script(Tenant::Acme, Mode::Plain).with(|it| it.rules.has_rates = true).consume();
    let script = (0..10).fold(script, |script, _| script.publish("plain", "acme.kept"));
    script.wait(50).act(0, Action::Die(Death::Close)).reaches(&["dead consumer", "pause for a rate"]);
}

#[test]
fn a_return_on_a_link_is_not_lost_to_an_earlier_message_that_differed_in_bcc() {
    let lost = message("local", "acme.far");
    let script = script(Tenant::Acme, Mode::Confirm).with(|it| it.habits.slowest_confirm = 50);
    let script = script.publish("local", "acme.far").mandatory(with_copy(&lost, "BCC", "acme.kept"));
    script.mandatory(lost).reaches(&["return from a link"]);
}

#[test]
fn a_new_secret_does_not_let_a_message_overtake_those_on_the_old_link() {
    let script = script(Tenant::Bob, Mode::Confirm).publish("local", "bob.far.kept").wait(CONNECTING);
    let script = script.fault(FAR, Fault::Stall(Some(0), 500)).publish("local", "bob.far.kept");
    script.act(0, Action::UpdateSecret).publish("local", "bob.far.kept").reaches(&["update-secret", "ack"]);
}

#[test]
fn a_withheld_body_keeps_no_withdrawn_grant_alive() {
    for change in [Change::QueueGrant, Change::PublishGrant] {
        let script = script(Tenant::Acme, Mode::Plain).consume().withhold("acme.red").wait(50);
        script.step(Step::Reload(change)).reaches(&["revoked connection"]);
    }
}

#[test]
fn a_revoked_password_ends_on_a_link_that_is_kept_busy() {
    let post = || Step::Http {
        manner: Manner::Prompt,
        service: 0,
        is_batch: false,
        mandatory: true,
        messages: vec![message("plain", "bob.kept")],
    };
    let script = script(Tenant::Bob, Mode::Plain).step(post()).wait(CONNECTING).step(Step::RevokePassword);
    (0..14).fold(script, |script, _| script.step(post()).wait(900)).reaches(&["HTTP 200", "HTTP 401"]);
}

#[test]
fn in_a_transaction_a_return_is_not_lost_to_a_look_alike_with_several_copies() {
    let lost = message("local", "acme.home");
    let routed = with_copy(&lost, "BCC", "acme.kept.inbox");
    script(Tenant::Acme, Mode::Transaction).mandatory(routed).mandatory(lost).reaches(&["channel error"]);
}

#[test]
fn a_commit_is_not_confirmed_after_a_return_that_fits_two_messages() {
    let lost = message("local", "acme.home");
    let script =
        script(Tenant::Acme, Mode::Transaction).mandatory(with_copy(&lost, "BCC", "acme.kept.inbox"));
    script.mandatory(lost).mandatory(message("plain", "acme.lost")).reaches(&["channel error"]);
}

#[test]
fn a_grant_ends_at_once_for_a_connection_that_is_being_closed_over_its_secret() {
    // The close waits for the confirm that the stall holds up.
    let script = script(Tenant::Acme, Mode::Confirm).fault(MAIN, Fault::Stall(None, 200));
    let script = script.publish("plain", "acme.kept").wait(20).step(Step::Reload(Change::Secret));
    let script = script.step(Step::Reload(Change::PublishGrant)).publish("plain", "acme.red");
    script.reaches(&["changed secret"]);
}

#[test]
fn report_mode_counts_a_withdrawn_grant_for_a_connection_that_must_move() {
    let script = script(Tenant::Trial, Mode::Plain).step(Step::Reload(Change::Home));
    let script = script.step(Step::Reload(Change::PublishGrant)).wait(1).publish("plain", "trial.red");
    script.reaches(&["move", "reported refusal"]);
}

#[test]
fn a_dead_consumer_that_still_reads_hears_why_its_home_connection_was_cut() {
    let script = script(Tenant::Bob, Mode::Plain).with(|it| it.rules.has_rates = true).consume();
    let script = script.fault(MAIN, Fault::Alarm(3000));
    let script = (0..10).fold(script, |script, _| script.publish("plain", "bob.kept"));
    script.wait(50).act(0, Action::Die(Death::HalfClose)).reaches(&["dead consumer", "lost home"]);
}

#[test]
fn half_a_heartbeat_does_not_cost_a_warm_connection() {
    let script = script(Tenant::Acme, Mode::Plain).act(0, Action::Close);
    script.with(|it| (it.broker_paths[0].is_choppy, it.ends_idle) = (true, true)).reaches(&["idle"]);
}

#[test]
fn two_messages_that_break_a_link_leave_time_for_the_next() {
    let script = script(Tenant::Acme, Mode::Confirm).publish("local", "acme.far.kept").wait(CONNECTING);
    let script = (0..2).fold(script, |script, _| script.publish("local", "acme.far.kept.sever").wait(300));
    script.publish("local", "acme.far.kept").reaches(&["broken link", "nack"]);
}

#[test]
fn a_batch_whose_secret_ends_while_its_last_line_waits_gets_one_result_for_it() {
    let large = Message { body: vec![b'x'; 1100], ..message("local", "acme.far.kept") };
    let script = script(Tenant::Acme, Mode::Confirm).with(|it| it.rules.limits = Limits::Small);
    let script =
        script.fault(FAR, Fault::Stall(None, 1000)).mandatory(large.clone()).mandatory(large.clone());
    let (manner, messages) = (Manner::Prompt, vec![large]);
    let batch = Step::Http { manner, service: 0, is_batch: true, mandatory: true, messages };
    script.wait(50).step(batch).wait(50).step(Step::Reload(Change::Secret)).reaches(&["HTTP 401"]);
}
