//! The server's side of opening an AMQP connection, one step at a time.

use amq_protocol::protocol::connection::{AMQPMethod, OpenOk, StartOk, Tune, TuneOk};
use amq_protocol::types::FieldTable;

use super::{HandshakeError, Peer, Socket};
use crate::wire::frame::{MIN_FRAME_MAX, PROTOCOL_HEADER};
use crate::wire::handshake;
use crate::wire::method::{Close, Code};

/// What some 0-9-1 clients open with. RabbitMQ accepts it too.
const LEGACY_HEADER: &[u8; 8] = b"AMQP\x01\x01\x00\x09";

pub async fn start(client: &mut Socket, server_properties: FieldTable) -> Result<StartOk, HandshakeError> {
    let header = loop {
        match client.input.pending().first_chunk() {
            Some(&header) => break header,
            None => client.fill().await?,
        }
    };
    client.input.consume(header.len());
    if ![PROTOCOL_HEADER, LEGACY_HEADER].contains(&&header) {
        client.output.tail().extend_from_slice(PROTOCOL_HEADER);
        return Err(HandshakeError::OtherProtocol(protocol_of(header)));
    }
    client.send(AMQPMethod::Start(handshake::start(server_properties)))?;
    match client.receive().await? {
        AMQPMethod::StartOk(start_ok) => Ok(start_ok),
        _ => Err(HandshakeError::unexpected("connection.start-ok")),
    }
}

fn protocol_of(header: [u8; 8]) -> &'static str {
    match header {
        [b'A', b'M', b'Q', b'P', _, 1, 0, 0] => "AMQP 1.0",
        [b'A', b'M', b'Q', b'P', ..] => "another version of AMQP",
        [22, 3, ..] => "TLS",
        [b'A'..=b'Z', b'A'..=b'Z', b'A'..=b'Z', ..] if header.contains(&b' ') => "HTTP",
        _ => "something else",
    }
}

/// The limits that the client settled on, with none left open, and the vhost it asks for.
pub async fn tune(client: &mut Socket, offer: &Tune) -> Result<(TuneOk, String), HandshakeError> {
    client.send(AMQPMethod::Tune(offer.clone()))?;
    let AMQPMethod::TuneOk(mut tune) = client.receive().await? else {
        return Err(HandshakeError::unexpected("connection.tune-ok"));
    };
    tune.channel_max = if tune.channel_max == 0 { offer.channel_max } else { tune.channel_max };
    tune.frame_max = if tune.frame_max == 0 { offer.frame_max } else { tune.frame_max };
    if !(MIN_FRAME_MAX as u32..=offer.frame_max).contains(&tune.frame_max)
        || tune.channel_max > offer.channel_max
    {
        let Tune { frame_max, channel_max, .. } = offer;
        let text = format!(
            "frame_max must be {MIN_FRAME_MAX} to {frame_max}, and channel_max at most {channel_max}"
        );
        return Err(HandshakeError::Refused(Close::new(Code::NOT_ALLOWED, text)));
    }
    client.start_heartbeats(tune.heartbeat, Peer::Client);
    match client.receive().await? {
        AMQPMethod::Open(open) => Ok((tune, open.virtual_host.into())),
        _ => Err(HandshakeError::unexpected("connection.open")),
    }
}

pub fn open(client: &mut Socket) -> Result<(), HandshakeError> {
    Ok(client.send(AMQPMethod::OpenOk(OpenOk {}))?)
}
