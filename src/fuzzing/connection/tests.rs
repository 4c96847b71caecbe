//! Conversations that once broke a guarantee. The peers check those as they go.

use super::play;
use super::record::Reached;
use super::script::{
    BrokerEvent, EXCHANGES, Event, KEYS, Mode, Pick, Publishing, Rare, Request, Setup, Step,
};

const NACK: Event = Event::LinkAnswer { parcel: Pick(0), answer: Pick(12) };
const NOTHING: Event = Event::Tick { seconds: Pick(0) };
/// As a `Pick` for the share of the waiting bytes.
const NOTHING_READ: u8 = 2;

/// On one channel, with all that is sent read in the next turn.
fn converse(mode: Mode, events: impl IntoIterator<Item = Event>) -> Reached {
    let setup = Setup { is_restricted: true, hears_blocked: false, noise: Pick(0), modes: [mode; _] };
    let step = |event| Step { event, channel: 1, broker_read: Pick(0), client_read: Pick(0) };
    play(&setup, events.into_iter().map(step))
}

fn pick(choices: &[&str], wanted: &str) -> Pick {
    Pick(choices.iter().position(|choice| *choice == wanted).unwrap() as u8)
}

fn message(exchange: &str, key: &str) -> Publishing {
    let (exchange, key, first) = (pick(EXCHANGES, exchange), pick(KEYS, key), Pick(0));
    Publishing {
        exchange,
        key,
        mandatory: false,
        extra: Pick(31),
        copy_key: first,
        size: first,
        frames: first,
    }
}

#[test]
fn a_late_answer_from_a_link_does_not_follow_the_connections_close() {
    let publish = Event::Publish(message("local", "acme.far"));
    let reached = converse(Mode::Confirm, [publish, NOTHING, Event::Rare(Rare::BrokerCloses), NACK]);
    assert_eq!((reached.link_answers, reached.nacks), (1, 0));
}

#[test]
fn a_failure_on_a_link_is_nacked_although_a_close_cuts_off_the_confirm_from_home() {
    for close in [|| Event::Request(Request::CloseChannel), || Event::Rare(Rare::ClientCloses)] {
        for ending in [[NACK, close(), NOTHING], [close(), NOTHING, NACK]] {
            let publish = Event::Publish(message("local", "acme.home.far"));
            assert_eq!(converse(Mode::Confirm, [publish].into_iter().chain(ending)).nacks, 1);
        }
    }
}

#[test]
fn a_return_is_not_taken_for_that_of_a_message_which_the_old_key_of_its_cc_routed() {
    let with_cc = |key| Publishing {
        mandatory: true,
        extra: Pick(0),
        copy_key: pick(KEYS, key),
        ..message("relayed", "acme.lost")
    };
    let reached = converse(Mode::Confirm, ["old.lost", "ACME.lost"].map(with_cc).map(Event::Publish));
    assert_eq!((reached.acks, reached.returns), (2, 1));
}

#[test]
fn without_confirms_a_failure_on_a_link_closes_the_channel_although_the_copy_at_home_is_watched() {
    let publish = Event::Publish(message("local", "acme.home.far"));
    assert_eq!(converse(Mode::Plain, [publish, NACK]).channel_errors, 1);
}

#[test]
fn a_clients_close_may_overtake_the_brokers() {
    let setup =
        Setup { is_restricted: true, hears_blocked: false, noise: Pick(0), modes: [Mode::Confirm; _] };
    let step = |(event, read)| Step { event, channel: 1, broker_read: Pick(read), client_read: Pick(0) };
    let (bad_request, closes) = (Event::Request(Request::Rollback), [Rare::BrokerCloses, Rare::ClientCloses]);
    let events = [bad_request].into_iter().chain(closes.map(Event::Rare));
    assert_eq!(play(&setup, events.zip([43, 43, 47]).map(step)).channel_errors, 1);
}

#[test]
fn in_a_transaction_a_return_is_not_taken_for_that_of_a_message_which_its_bcc_routed() {
    let plain = Publishing { mandatory: true, size: Pick(37), ..message("relayed", "acme.far.lost") };
    let with_bcc = Publishing { extra: Pick(101), copy_key: pick(KEYS, "Acme/Home/Secret"), ..plain };
    let setup =
        Setup { is_restricted: false, hears_blocked: false, noise: Pick(0), modes: [Mode::Transaction; _] };
    let step =
        |it| Step { event: Event::Publish(it), channel: 1, broker_read: Pick(0), client_read: Pick(0) };
    assert_eq!(play(&setup, [with_bcc, plain].map(step)).returns, 1);
}

#[test]
fn a_channel_is_opened_again_only_after_closes_that_crossed_are_both_answered() {
    let setup = Setup { is_restricted: true, hears_blocked: false, noise: Pick(0), modes: [Mode::Plain; _] };
    let step = |(event, broker, client)| Step {
        event,
        channel: 1,
        broker_read: Pick(broker),
        client_read: Pick(client),
    };
    let steps = [
        (Event::Publish(message("local", "acme.far")), 0, 0),
        (NACK, 0, 0),
        (Event::Broker(BrokerEvent::CloseChannel), NOTHING_READ, 0),
        (Event::Publish(message("orders", "acme.home")), 0, 0),
    ];
    assert_eq!(play(&setup, steps.map(step)).channel_errors, 1);
}

#[test]
fn what_is_written_while_the_close_is_on_its_way_arrives() {
    let publish = || Event::Publish(message("orders", "acme.home"));
    for mode in [Mode::Plain, Mode::Confirm] {
        for cause in [Rare::Shutdown, Rare::Reload(Pick(2)), Rare::Reload(Pick(3))] {
            let setup = Setup { is_restricted: true, hears_blocked: false, noise: Pick(0), modes: [mode; _] };
            // keyway reads nothing of the second publish until the cause has come.
            let step =
                |(event, read)| Step { event, channel: 1, broker_read: Pick(0), client_read: Pick(read) };
            let steps = [(publish(), 0), (publish(), NOTHING_READ), (Event::Rare(cause), NOTHING_READ)];
            assert_eq!(play(&setup, steps.map(step)).dismissals, 2);
        }
    }
}

#[test]
fn a_consumer_whose_channel_is_left_in_half_a_message_does_not_wait_for_a_link() {
    let setup =
        Setup { is_restricted: false, hears_blocked: false, noise: Pick(0), modes: [Mode::Confirm; _] };
    let step = |(event, channel)| Step { event, channel, broker_read: Pick(0), client_read: Pick(0) };
    let steps = [
        (Event::Request(Request::Consume { queue: Pick(0), nowait: false }), 1),
        (Event::Publish(Publishing { frames: Pick(6), ..message("orders", "acme.home") }), 1),
        (Event::Publish(message("local", "acme.far")), 2),
        (Event::Rare(Rare::ClientCloses), 1),
        (Event::Rare(Rare::LoseClient), 1),
    ];
    assert_eq!(play(&setup, steps.map(step)).clean_closes, 0);
}
