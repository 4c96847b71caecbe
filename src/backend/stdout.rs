//! The `stdout:` upstream: a stand-in broker that confirms every publish and prints it as a JSON line.
//!
//! It speaks AMQP over an in-memory pipe, so a dry run takes the same path as a real one.

use std::collections::HashMap;

use amq_protocol::protocol::basic::{self, AMQPMethod as Basic};
use amq_protocol::protocol::channel::{self, AMQPMethod as Channel};
use amq_protocol::protocol::confirm::{self, AMQPMethod as Confirms};
use amq_protocol::protocol::exchange::{self, AMQPMethod as Exchange};
use amq_protocol::protocol::queue::{self, AMQPMethod as Queue};
use amq_protocol::protocol::tx::{self, AMQPMethod as Tx};
use amq_protocol::protocol::{AMQPClass as Class, connection};
use amq_protocol::types::ShortString;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tokio::io::{AsyncWriteExt, DuplexStream};

use crate::key::text;
use crate::net::{HandshakeError, Socket, accept};
use crate::wire::content::ContentHeader;
use crate::wire::frame::{self, Frame, Kind};
use crate::wire::message::{Assembly, Message};
use crate::wire::method::{self, Ack, Close, Code, Method, MethodId, Publish};
use crate::wire::{Malformed, handshake};

pub fn connect(upstream: &str) -> DuplexStream {
    let (ours, theirs) = tokio::io::duplex(64 << 10);
    tokio::spawn(serve(
        Socket::new(Box::new(theirs)),
        DryRun { upstream: upstream.to_owned(), ..DryRun::default() },
    ));
    ours
}

async fn serve(mut socket: Socket, mut dry_run: DryRun) -> Result<(), HandshakeError> {
    // One writer at a time, or long lines of two connections could mix.
    static STDOUT: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    accept::start(&mut socket, handshake::own_properties()).await?;
    accept::tune(&mut socket, &handshake::usual_offer()).await?;
    accept::open(&mut socket)?;
    loop {
        socket.flush().await?;
        socket.fill().await?;
        let handled = dry_run.handle(&mut socket);
        if !dry_run.lines.is_empty() {
            let _turn = STDOUT.lock().await;
            let mut stdout = tokio::io::stdout();
            stdout.write_all(std::mem::take(&mut dry_run.lines).as_bytes()).await?;
            stdout.flush().await?;
        }
        if let Err(close) = handled {
            socket.close(&close).await;
            return Ok(());
        }
    }
}

#[derive(Default)]
struct DryRun {
    upstream: String,
    channels: HashMap<u16, ChannelState>,
    lines: String,
}

#[derive(Default)]
struct ChannelState {
    arriving: Option<Assembly>,
    /// The last tag, once confirms are on.
    confirmed: Option<u64>,
    /// The lines of the open transaction.
    uncommitted: Option<String>,
}

impl DryRun {
    const MAX_UNCOMMITTED: usize = 64 << 20;

    fn handle(&mut self, socket: &mut Socket) -> Result<(), Close> {
        while let Some(frame) = Frame::split(socket.input.pending(), frame::MAX_BROKER_PAYLOAD)? {
            match frame.kind {
                Kind::Heartbeat => {}
                Kind::Method => self.handle_method(frame, socket.output.tail())?,
                Kind::Header | Kind::Body => self.handle_content(frame, socket.output.tail())?,
            }
            socket.input.consume(frame.bytes.len());
        }
        Ok(())
    }

    fn handle_content(&mut self, frame: Frame<'_>, out: &mut Vec<u8>) -> Result<(), Close> {
        let channel = self.channels.entry(frame.channel).or_default();
        let mut assembly = channel.arriving.take().ok_or(Malformed("content without a publish"))?;
        if !assembly.push(frame)? {
            channel.arriving = Some(assembly);
            return Ok(());
        }
        if channel.uncommitted.as_ref().is_some_and(|lines| lines.len() > Self::MAX_UNCOMMITTED) {
            return Err(Close::new(Code::NOT_ALLOWED, "the dry run holds at most 64 MiB in a transaction"));
        }
        channel
            .uncommitted
            .as_mut()
            .unwrap_or(&mut self.lines)
            .push_str(&line(&self.upstream, &assembly.finish())?);
        if let Some(tag) = &mut channel.confirmed {
            *tag += 1;
            Ack { tag: *tag, multiple: false, positive: true }.put(out, frame.channel);
        }
        Ok(())
    }

    fn handle_method(&mut self, frame: Frame<'_>, out: &mut Vec<u8>) -> Result<(), Close> {
        let method = Method::parse(frame.payload())?;
        let channel = self.channels.entry(frame.channel).or_default();
        match method.id {
            MethodId::PUBLISH => {
                channel.arriving = Some(Assembly::new(Publish::parse(method.arguments)?.address));
                return Ok(());
            }
            MethodId::CONNECTION_CLOSE | MethodId::CHANNEL_CLOSE => {
                self.channels.remove(&frame.channel);
                Close::put_ok(out, frame.channel);
            }
            MethodId::CONFIRM_SELECT => channel.confirmed = channel.confirmed.or(Some(0)),
            MethodId::TX_SELECT => channel.uncommitted = channel.uncommitted.take().or(Some(String::new())),
            MethodId::TX_COMMIT => self.lines.extend(channel.uncommitted.as_mut().map(std::mem::take)),
            MethodId::TX_ROLLBACK => channel.uncommitted.iter_mut().for_each(String::clear),
            _ => {}
        }
        Ok(reply_to(method::decode(frame.payload())?)
            .map_or(Ok(()), |reply| method::encode(out, frame.channel, &reply))?)
    }
}

fn line(upstream: &str, message: &Message) -> Result<String, Malformed> {
    let address = message.head.address().parts();
    let header = ContentHeader::parse(message.head.header())?;
    header.headers.validate()?;
    let (payload, encoding) = match str::from_utf8(&message.body) {
        Ok(payload) => (payload.to_owned(), "string"),
        Err(_) => (BASE64_STANDARD.encode(&message.body), "base64"),
    };
    let line = json!({
        "upstream": upstream,
        "exchange": text(address.exchange),
        "routing_key": text(address.key),
        "properties": crate::wire::json::from_properties(&header.properties()),
        "payload": payload,
        "payload_encoding": encoding,
    });
    Ok(format!("{line}\n"))
}

/// Everything exists, and every queue is empty.
fn reply_to(request: Class) -> Option<Class> {
    let or_generated = |name: ShortString, start: &str| match name.is_empty() {
        true => format!("{start}{:x}", fastrand::u128(..)).into(),
        false => name,
    };
    Some(match request {
        Class::Connection(connection::AMQPMethod::UpdateSecret(_)) => {
            Class::Connection(connection::AMQPMethod::UpdateSecretOk(connection::UpdateSecretOk {}))
        }
        Class::Channel(Channel::Open(_)) => Class::Channel(Channel::OpenOk(channel::OpenOk {})),
        Class::Channel(Channel::Flow(flow)) => {
            Class::Channel(Channel::FlowOk(channel::FlowOk { active: flow.active }))
        }
        Class::Confirm(Confirms::Select(select)) if !select.nowait => {
            Class::Confirm(Confirms::SelectOk(confirm::SelectOk {}))
        }
        Class::Tx(Tx::Select(_)) => Class::Tx(Tx::SelectOk(tx::SelectOk {})),
        Class::Tx(Tx::Commit(_)) => Class::Tx(Tx::CommitOk(tx::CommitOk {})),
        Class::Tx(Tx::Rollback(_)) => Class::Tx(Tx::RollbackOk(tx::RollbackOk {})),
        Class::Exchange(request) => Class::Exchange(match request {
            Exchange::Declare(declare) if !declare.nowait => Exchange::DeclareOk(exchange::DeclareOk {}),
            Exchange::Delete(delete) if !delete.nowait => Exchange::DeleteOk(exchange::DeleteOk {}),
            Exchange::Bind(bind) if !bind.nowait => Exchange::BindOk(exchange::BindOk {}),
            Exchange::Unbind(unbind) if !unbind.nowait => Exchange::UnbindOk(exchange::UnbindOk {}),
            _ => return None,
        }),
        Class::Queue(request) => Class::Queue(match request {
            Queue::Declare(declare) if !declare.nowait => Queue::DeclareOk(queue::DeclareOk {
                queue: or_generated(declare.queue, "amq.gen-"),
                ..Default::default()
            }),
            Queue::Bind(bind) if !bind.nowait => Queue::BindOk(queue::BindOk {}),
            Queue::Unbind(_) => Queue::UnbindOk(queue::UnbindOk {}),
            Queue::Purge(purge) if !purge.nowait => Queue::PurgeOk(Default::default()),
            Queue::Delete(delete) if !delete.nowait => Queue::DeleteOk(Default::default()),
            _ => return None,
        }),
        Class::Basic(request) => Class::Basic(match request {
            Basic::Qos(_) => Basic::QosOk(basic::QosOk {}),
            Basic::Get(_) => Basic::GetEmpty(basic::GetEmpty {}),
            Basic::Recover(_) => Basic::RecoverOk(basic::RecoverOk {}),
            Basic::Consume(consume) if !consume.nowait => Basic::ConsumeOk(basic::ConsumeOk {
                consumer_tag: or_generated(consume.consumer_tag, "amq.ctag-"),
            }),
            Basic::Cancel(cancel) if !cancel.nowait => {
                Basic::CancelOk(basic::CancelOk { consumer_tag: cancel.consumer_tag })
            }
            _ => return None,
        }),
        _ => return None,
    })
}
