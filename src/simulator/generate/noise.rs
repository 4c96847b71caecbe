//! Bytes that a peer should not send: frames out of place, damaged ones, and garbage.

use crate::simulator::choices::Choices;
use crate::simulator::codec::{self, Message, amqp};
use crate::simulator::history;
use crate::simulator::scenario::CHANNELS;

pub fn noise(choices: &mut Choices<'_>) -> Vec<u8> {
    // The second and third clients are usually the bystander's.
    let clients = history::channel_number(choices.pick(&[0, 0, 3, 4]), choices.below(CHANNELS));
    let channel = choices.pick(&[0, 1, clients, clients, clients]);
    let (delivery_tag, multiple) = (choices.pick(&[0, 1, 2, u64::MAX]), choices.percent(50));
    let methods = [
        amqp!(Basic, basic::Ack { delivery_tag, multiple }),
        amqp!(Basic, basic::Nack { delivery_tag, multiple, requeue: true }),
        amqp!(Basic, basic::Publish { exchange: "private".into(), ..Default::default() }),
        amqp!(Basic, basic::Return { ..Default::default() }),
        amqp!(Basic, basic::Deliver { ..Default::default() }),
        amqp!(Basic, basic::ConsumeOk { consumer_tag: "c1".into() }),
        amqp!(Basic, basic::Cancel { consumer_tag: "c1".into(), nowait: multiple }),
        amqp!(Basic, basic::CancelOk { consumer_tag: "c1".into() }),
        amqp!(Basic, basic::RecoverOk {}),
        amqp!(Channel, channel::Open {}),
        amqp!(Channel, channel::OpenOk {}),
        amqp!(Channel, channel::FlowOk { active: true }),
        amqp!(Channel, channel::Close { ..Default::default() }),
        amqp!(Channel, channel::CloseOk {}),
        amqp!(Confirm, confirm::Select { nowait: multiple }),
        amqp!(Tx, tx::Select {}),
        amqp!(Tx, tx::CommitOk {}),
        amqp!(Queue, queue::DeclareOk { ..Default::default() }),
        amqp!(Connection, connection::CloseOk {}),
    ];
    let mut frames = Message { body: b"noise".into(), ..Message::default() }.content_frames(channel, 8);
    let mut bytes = match choices.below(6) {
        0 => return (0..=choices.below(12)).map(|_| choices.below(256) as u8).collect(),
        1 => frames.swap_remove(choices.below(2)),
        2 => [codec::encode(channel, &methods[2 + choices.below(3)]), frames.concat()].concat(),
        _ => codec::encode(channel, &methods[choices.below(methods.len())]),
    };
    if choices.percent(20) {
        let place = choices.below(bytes.len());
        bytes[place] = choices.below(256) as u8;
    }
    bytes
}
