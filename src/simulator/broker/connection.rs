//! One connection of a model broker: the handshake, heartbeats, blocking, and opening and closing channels.

use std::collections::BTreeMap;

use amq_protocol::protocol::AMQPClass;
use amq_protocol::protocol::connection::AMQPMethod;
use amq_protocol::types::LongString;

use super::channel::Channel;
use super::context::{Context, Refusal};
use crate::simulator::clock::{Millis, NEVER};
use crate::simulator::codec::{self, Command, Decoder, FRAME_MAX, Message, Unreadable, amqp};
use crate::simulator::history::{self, DialFailure, FailedDial, Promise};
use crate::simulator::pipe::End;
use crate::simulator::rules::{PASSWORDS, has_word};
use crate::simulator::socket::Socket;
use crate::simulator::trace::note;
use crate::wire::frame::{HEARTBEAT, PROTOCOL_HEADER};
use crate::wire::handshake::{self, Login};

/// How long the answer to a `connection.close` is waited for.
const CLOSE_TIMEOUT: Millis = 3000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Connected,
    Handshake,
    Open,
    Closing { until: Millis },
    Ended,
}

pub struct Connection {
    pub socket: Socket,
    pub state: State,
    pub channels: BTreeMap<u16, Channel>,
    pub has_made_noise: bool,
    decoder: Decoder,
    /// Whether it counts toward the limit on connections.
    is_counted: bool,
    hears_blocked: bool,
    is_blocked: bool,
    /// Since when, and why, it would not be like a new one to another client.
    unclean: Option<(Millis, &'static str)>,
    heartbeat: Millis,
    next_beat: Millis,
    heard_at: Millis,
}

impl Connection {
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            state: State::Connected,
            channels: BTreeMap::new(),
            has_made_noise: false,
            decoder: Decoder::for_broker(),
            is_counted: false,
            hears_blocked: false,
            is_blocked: false,
            unclean: None,
            heartbeat: 0,
            next_beat: NEVER,
            heard_at: 0,
        }
    }

    /// Reads and answers. Gives the time at which it has something to do by itself.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Millis {
        if self.is_blocked && cx.now >= cx.cluster.alarm_until {
            (self.is_blocked, self.heard_at) = (false, cx.now);
            if self.hears_blocked && self.state == State::Open {
                cx.send(0, &amqp!(Connection, connection::Unblocked {}));
            }
            self.handle_input(cx);
        }
        if !self.is_blocked {
            let (bytes, end) = self.socket.read(cx.now);
            if !bytes.is_empty() {
                self.heard_at = cx.now;
                self.decoder.push(&bytes);
                self.handle_input(cx);
            }
            if end.is_some() && !self.is_blocked {
                self.end(End::Close, true, cx);
            }
        }
        let mut next = if self.is_blocked { cx.cluster.alarm_until } else { NEVER };
        for channel in self.channels.values_mut() {
            if channel.publishing.next_confirm() <= cx.now {
                channel.publishing.send_confirms(cx);
            }
            while channel.consuming.deliver(cx) {}
            next = next.min(channel.publishing.next_confirm());
        }
        if cx.now >= self.next_beat {
            self.beat(cx);
        }
        // A blocked broker learns that its peer is gone only when a write fails.
        if !cx.out.is_empty() && self.socket.state().to_peer.is_reset() {
            self.end(End::Reset, true, cx);
        }
        match self.state {
            State::Closing { until } if cx.now >= until => self.end(End::Close, true, cx),
            State::Closing { until } => next = next.min(until),
            _ => {}
        }
        next.min(self.next_beat)
    }

    fn beat(&mut self, cx: &mut Context<'_>) {
        self.next_beat = cx.now + self.heartbeat / 2;
        cx.out.extend_from_slice(HEARTBEAT);
        if !self.is_blocked && cx.now - self.heard_at > 3 * self.heartbeat {
            if cx.history.faults.is_empty() {
                cx.history.fail_unless_noisy(Promise::Invisible, format!("{} got no heartbeats", cx.name));
            }
            self.end(End::Reset, true, cx);
        }
    }

    fn handle_input(&mut self, cx: &mut Context<'_>) {
        if self.state == State::Connected {
            if !self.decoder.pending().starts_with(PROTOCOL_HEADER) {
                return;
            }
            self.decoder.skip(PROTOCOL_HEADER.len());
            let mut properties = handshake::own_properties();
            properties.insert("product".into(), LongString::from("RabbitMQ").into());
            properties.insert("version".into(), LongString::from("4.2.5").into());
            cx.send(0, &AMQPClass::Connection(AMQPMethod::Start(handshake::start(properties))));
            self.state = State::Handshake;
        }
        while self.state != State::Ended {
            if cx.now < cx.cluster.alarm_until && self.state == State::Open && self.decoder.is_at_publish() {
                return self.block(cx);
            }
            let command = match self.decoder.next_frame() {
                Ok(None) => return,
                Ok(Some(None)) => continue,
                Ok(Some(Some(command))) => command,
                Err(error) => {
                    if !(cx.history.has_noise && matches!(error, Unreadable::Payload(_))) {
                        cx.history.fail(Promise::Protocol, format!("{} cannot read on: {error}", cx.name));
                    }
                    return self.end(End::Reset, true, cx);
                }
            };
            note!("{} hears {command}", cx.name);
            let id = codec::id_of(&command.method);
            if !matches!(id, (10, 50 | 51) | (20, 40 | 41)) {
                cx.history.connections[cx.connection].used_at.push(cx.now);
            }
            let number = command.channel;
            if command.message.as_ref().is_some_and(|message| !self.survives(number, message, cx)) {
                continue;
            }
            match if number == 0 {
                self.handle_own(&command.method, cx)
            } else {
                self.handle_channel(command, cx)
            } {
                Ok(()) => {}
                Err(Refusal::Channel(code, text)) => {
                    self.channels.entry(number).and_modify(|channel| channel.close(code, &text, id, cx));
                }
                Err(Refusal::Connection(code, text)) => {
                    if ![403, 530].contains(&code) {
                        cx.history
                            .fail_unless_noisy(Promise::Protocol, format!("{} objects: {text}", cx.name));
                    }
                    if self.state == State::Handshake {
                        let record = &cx.history.connections[cx.connection];
                        let cause = DialFailure::Refused {
                            code,
                            user: record.user.clone(),
                            password: record.password.clone(),
                        };
                        cx.history.failed_dials.push(FailedDial {
                            at: record.used_at[0],
                            failed_at: cx.now,
                            broker: record.broker,
                            cause,
                        });
                    }
                    self.close(code, &text, id, cx);
                }
            }
        }
    }

    /// A key with the word `crash` or `sever` ends a link. On a client's own connection that would only be a lost home.
    fn survives(&mut self, channel: u16, message: &Message, cx: &mut Context<'_>) -> bool {
        if let Some(publish) = message.id.and_then(|id| cx.history.publishes.get_mut(id)) {
            publish.forwarded.get_or_insert((cx.connection, self.decoder.message_starts[&channel]));
        }
        let is_link = self.state == State::Open && cx.history.connections[cx.connection].clients.is_empty();
        if is_link && has_word(&message.key, "crash") {
            self.close(541, "INTERNAL_ERROR", (0, 0), cx);
        } else if is_link && has_word(&message.key, "sever") {
            self.end(End::Reset, true, cx);
        } else {
            return true;
        }
        cx.history.connections[cx.connection].broken_by = message.id;
        false
    }

    fn block(&mut self, cx: &mut Context<'_>) {
        self.is_blocked = true;
        self.unclean.get_or_insert((cx.now, "it was blocked"));
        cx.history.reach("blocked connection");
        if self.hears_blocked {
            cx.send(0, &amqp!(Connection, connection::Blocked { reason: "low on memory".into() }));
        }
    }

    fn handle_own(&mut self, method: &AMQPClass, cx: &mut Context<'_>) -> Result<(), Refusal> {
        match (self.state, method) {
            (_, amqp!(Connection, connection::Close { .. })) => {
                cx.send(0, &amqp!(Connection, connection::CloseOk {}));
                self.end(End::Close, false, cx);
            }
            (State::Closing { .. }, amqp!(Connection, connection::CloseOk {})) => {
                self.end(End::Close, true, cx)
            }
            (State::Closing { .. }, _) => {}
            (State::Handshake, AMQPClass::Connection(AMQPMethod::StartOk(start_ok))) => {
                let login = Login::of(start_ok).expect("keyway logs in with PLAIN");
                let record = &mut cx.history.connections[cx.connection];
                (record.user, record.password) =
                    (login.user, String::from_utf8_lossy(&login.password).into());
                if record.password == PASSWORDS[0] && cx.history.password_revoked_at.is_some() {
                    let text = "ACCESS_REFUSED - Login was refused using authentication mechanism PLAIN.";
                    return Err(Refusal::Connection(403, text.into()));
                }
                if !record.user.starts_with("keyway") && !PASSWORDS.contains(&&*record.password) {
                    let text = format!("{} was sent the secret of {}", cx.name, record.user);
                    cx.history.fail(Promise::RightsEndWhenWithdrawn, text);
                }
                self.hears_blocked =
                    handshake::has_capability(&start_ok.client_properties, "connection.blocked");
                let frame_max = FRAME_MAX as u32;
                cx.send(
                    0,
                    &amqp!(Connection, connection::Tune { channel_max: 2047, frame_max, heartbeat: 60 }),
                );
            }
            (State::Handshake, amqp!(Connection, connection::TuneOk { heartbeat, .. })) => {
                self.heartbeat = 1000 * Millis::from(*heartbeat);
                self.next_beat = if *heartbeat == 0 { NEVER } else { cx.now + self.heartbeat / 2 };
            }
            (State::Handshake, amqp!(Connection, connection::Open { .. })) => {
                let (limit, until) = cx.cluster.connection_limit;
                if cx.now < until && cx.cluster.open_connections >= limit {
                    cx.history.reach("connection limit");
                    let text = format!(
                        "NOT_ALLOWED - access to vhost '/' refused: connection limit ({limit}) is reached"
                    );
                    return Err(Refusal::Connection(530, text));
                }
                cx.cluster.open_connections += 1;
                cx.history.connections[cx.connection].opened_at = cx.now;
                (self.state, self.is_counted) = (State::Open, true);
                cx.send(0, &amqp!(Connection, connection::OpenOk {}));
            }
            (State::Open, amqp!(Connection, connection::UpdateSecret { .. })) => {
                self.unclean.get_or_insert((cx.now, "its secret was updated"));
                cx.send(0, &amqp!(Connection, connection::UpdateSecretOk {}));
            }
            _ => {
                return Err(Refusal::Connection(
                    503,
                    format!("COMMAND_INVALID - {}", codec::describe(method)),
                ));
            }
        }
        Ok(())
    }

    fn handle_channel(&mut self, command: Command, cx: &mut Context<'_>) -> Result<(), Refusal> {
        let Command { channel: number, method, message } = command;
        let error = |text: &str| Err(Refusal::Connection(504, format!("CHANNEL_ERROR - {text}")));
        match (self.state, self.channels.get_mut(&number), &method) {
            (State::Closing { .. }, ..) => {}
            (State::Open, None, amqp!(Channel, channel::Open {})) => {
                history::client_of(number).into_iter().for_each(|client| self.note_client(client, cx));
                self.channels.insert(number, Channel::new(number));
                cx.send(number, &amqp!(Channel, channel::OpenOk {}));
            }
            (_, None, _) => return error("expected 'channel.open'"),
            (_, Some(_), amqp!(Channel, channel::Open {})) => return error("second 'channel.open' seen"),
            (_, Some(channel), amqp!(Channel, channel::Close { .. })) => {
                channel.release(cx);
                cx.send(number, &amqp!(Channel, channel::CloseOk {}));
                if channel.is_closing {
                    cx.history.reach("closes that cross at a broker");
                } else {
                    self.channels.remove(&number);
                }
            }
            (_, Some(channel), amqp!(Channel, channel::CloseOk {})) if channel.is_closing => {
                self.channels.remove(&number);
            }
            (_, Some(channel), _) if channel.is_closing => {}
            (_, Some(channel), _) => {
                if matches!(method, amqp!(Queue, queue::Declare { exclusive: true, .. })) {
                    self.unclean.get_or_insert((cx.now, "it has an exclusive queue"));
                }
                return channel.handle(&method, message, cx);
            }
        }
        Ok(())
    }

    /// A client that gets a warm connection must not be able to tell.
    fn note_client(&mut self, client: usize, cx: &mut Context<'_>) {
        let clients = &mut cx.history.connections[cx.connection].clients;
        if clients.last() == Some(&client) {
            return;
        }
        clients.push(client);
        if clients.len() > 1 {
            cx.history.reach("warm connection");
            let opened_at = cx.history.clients.get(client).map_or(0, |client| client.opened_at);
            let earlier = self.unclean.filter(|unclean| unclean.0 < opened_at).map(|unclean| unclean.1);
            if let Some(cause) = earlier.or(self.channels.keys().next().map(|_| "it has a channel")) {
                let text = format!("client {client} was given {}, although {cause}", cx.name);
                cx.history.fail_unless_noisy(Promise::Invisible, text);
            }
        }
    }

    pub fn close(
        &mut self,
        reply_code: u16,
        text: &str,
        (class_id, method_id): (u16, u16),
        cx: &mut Context<'_>,
    ) {
        self.release(cx);
        self.state = State::Closing { until: cx.now + CLOSE_TIMEOUT };
        cx.history.connections[cx.connection].is_lost = true;
        let reply_text = text.into();
        cx.send(0, &amqp!(Connection, connection::Close { reply_code, reply_text, class_id, method_id }));
    }

    pub fn end(&mut self, end: End, is_lost: bool, cx: &mut Context<'_>) {
        if std::mem::replace(&mut self.state, State::Ended) != State::Ended {
            note!("{} ends with a {end:?}", cx.name);
            self.release(cx);
            self.socket.write(&std::mem::take(cx.out), cx.now);
            self.socket.close(end, cx.now);
            let record = &mut cx.history.connections[cx.connection];
            (record.is_lost, record.ended_at) = (record.is_lost || is_lost, cx.now);
        }
    }

    fn release(&mut self, cx: &mut Context<'_>) {
        std::mem::take(&mut self.channels).values_mut().for_each(|channel| channel.release(cx));
        cx.cluster.queues.queues.retain(|_, queue| queue.owner != Some(cx.connection));
        cx.cluster.open_connections -= usize::from(std::mem::take(&mut self.is_counted));
    }
}
