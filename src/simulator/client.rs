//! A simulated AMQP client: one connection to keyway, from the handshake to its end.

mod channel;
mod context;

use std::collections::VecDeque;

use amq_protocol::protocol::AMQPClass;
use amq_protocol::protocol::connection::AMQPMethod;
use amq_protocol::types::FieldTable;

use super::clock::{Millis, NEVER};
use super::codec::{Command, Decoder, amqp};
use super::history::{self, Error, History, Promise};
use super::pipe::End;
use super::rules::PASSWORDS;
use super::scenario::{Action, CHANNELS, Death, Fault, Service};
use super::socket::Socket;
use super::trace::note;
use crate::wire::frame::{HEARTBEAT, PROTOCOL_HEADER};
use crate::wire::handshake::{self, Login};
use channel::Channel;
use context::Context;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Handshake,
    Open,
    /// It has sent its close or shut its side, and only reads.
    Closing,
    Over,
}

pub struct Client {
    /// Its place in the history.
    record: usize,
    service: Service,
    socket: Socket,
    decoder: Decoder,
    state: State,
    /// Until the handshake is over, each with its channel.
    postponed: VecDeque<(usize, Action)>,
    channels: [Option<Channel>; CHANNELS],
    awaited_secret_updates: usize,
    reads_from: Millis,
    next_beat: Millis,
}

impl Client {
    pub fn connect(record: usize, service: Service, socket: Socket, now: Millis) -> Self {
        socket.write(PROTOCOL_HEADER, now);
        Self {
            record,
            service,
            socket,
            decoder: Decoder::default(),
            state: State::Handshake,
            postponed: VecDeque::new(),
            channels: Default::default(),
            awaited_secret_updates: 0,
            reads_from: 0,
            next_beat: NEVER,
        }
    }

    pub fn is_usable(&self) -> bool {
        matches!(self.state, State::Handshake | State::Open)
    }

    pub fn is_in_handshake(&self) -> bool {
        self.state == State::Handshake
    }

    pub fn is_over(&self) -> bool {
        self.state == State::Over
    }

    pub fn awaits_answers(&self) -> bool {
        match self.state {
            State::Handshake | State::Closing => true,
            State::Open => {
                self.awaited_secret_updates > 0 || self.channels.iter().flatten().any(Channel::awaits_answers)
            }
            State::Over => false,
        }
    }

    fn context<'a>(&self, history: &'a mut History, now: Millis) -> Context<'a> {
        Context { history, client: self.record, now, sent_at: now, can_write: self.is_usable() }
    }

    pub fn act(&mut self, channel: usize, action: Action, history: &mut History, now: Millis) {
        let cx = &mut self.context(history, now);
        match (self.state, action) {
            (State::Over, _) => {}
            (_, Action::Die(Death::Reset)) => self.die(Death::Reset, cx),
            // Silence would hold back the end of its stream, which the checks count on.
            (_, Action::Die(Death::Silence)) if cx.history.clients[self.record].death.is_some() => {}
            (State::Handshake, action) => self.postponed.push_back((channel, action)),
            (_, Action::Die(death)) => self.die(death, cx),
            (State::Closing, _) => {}
            (_, Action::Close) => {
                cx.send(0, &amqp!(Connection, connection::Close { reply_code: 200, ..Default::default() }));
                (self.state, cx.history.clients[self.record].closed_at) = (State::Closing, now);
            }
            (_, Action::UpdateSecret) => {
                let own = &cx.history.clients[self.record].password;
                let secret = if self.service.tenant.has_secret() { own } else { PASSWORDS[1] };
                let (new_secret, reason) = (secret.into(), "renewed".into());
                cx.send(0, &amqp!(Connection, connection::UpdateSecret { new_secret, reason }));
                self.awaited_secret_updates += 1;
            }
            (_, Action::StopReading(time)) => {
                note!("client {} stops reading for {time} ms", self.record);
                (self.reads_from, cx.history.clients[self.record].has_stopped_reading) = (now + time, true);
            }
            (_, Action::Noise(bytes)) => {
                note!("client {} writes noise: {bytes:?}", self.record);
                cx.history.has_noise = true;
                cx.write(&bytes);
            }
            (_, action) => self.act_on_channel(channel, action, cx),
        }
    }

    fn act_on_channel(&mut self, index: usize, action: Action, cx: &mut Context<'_>) {
        let (number, mode) = (history::channel_number(self.record, index), self.service.modes[index]);
        let channel = self.channels[index].get_or_insert_with(|| Channel::open(number, mode, cx));
        match action {
            _ if !channel.is_usable() => {}
            Action::Publish { message, mandatory, first_frames } => {
                channel.publish(message, mandatory, first_frames, cx)
            }
            Action::NextFrame => channel.write_frames(1, cx),
            Action::EmptyFrame => channel.write_empty_frame(cx),
            Action::OpenChannels(count) => {
                if !std::mem::replace(&mut cx.history.clients[self.record].has_many_channels, true) {
                    (1..=count).for_each(|number| cx.send(number, &amqp!(Channel, channel::Open {})));
                }
            }
            Action::Request(request) => channel.request(request, cx),
            Action::Settle { is_ack } => channel.settle(is_ack, cx),
            Action::CloseChannel => channel.close(cx),
            _ => unreachable!("it is the connection's"),
        }
    }

    /// Finishes its messages and commits its transactions.
    pub fn finish_work(&mut self, history: &mut History, now: Millis) {
        let cx = &mut self.context(history, now);
        if self.state == State::Open {
            self.channels.iter_mut().flatten().for_each(|channel| channel.finish_work(cx));
            // Its channels are charged for as long as it stays.
            if cx.history.clients[self.record].has_many_channels {
                self.act(0, Action::Close, history, now);
            }
        }
    }

    fn die(&mut self, death: Death, cx: &mut Context<'_>) {
        note!("client {} dies: {death:?}", self.record);
        cx.history.clients[self.record].death.get_or_insert((cx.now, death));
        match death {
            Death::Close => self.socket.close(End::Close, cx.now),
            Death::Reset => self.socket.close(End::Reset, cx.now),
            Death::HalfClose => self.socket.shut_down(cx.now),
            Death::Silence => self.socket.silence(NEVER),
        }
        self.state = if death == Death::HalfClose { State::Closing } else { State::Over };
    }

    fn end(&mut self, now: Millis) {
        self.socket.close(End::Close, now);
        self.state = State::Over;
    }

    /// Reads and answers. Gives the time at which it has something to do by itself.
    pub fn poll(&mut self, history: &mut History, now: Millis) -> Millis {
        // It beats until its close is answered. RabbitMQ too would drop it otherwise.
        if self.is_over() || history.clients[self.record].death.is_some() {
            self.next_beat = NEVER;
        } else if now >= self.next_beat {
            self.socket.write(HEARTBEAT, now);
            self.next_beat = now + 500 * Millis::from(self.service.heartbeat_seconds);
        }
        if now < self.reads_from {
            return self.reads_from.min(self.next_beat);
        }
        let (bytes, end) = self.socket.read(now);
        if !bytes.is_empty() {
            self.decoder.push(&bytes);
            self.handle_input(history, now);
        }
        if end.is_some() && !self.is_over() {
            note!("client {} meets the end of its stream", self.record);
            history.clients[self.record].dropped_at = now;
            self.end(now);
        }
        self.next_beat.min(if self.reads_from > now { self.reads_from } else { NEVER })
    }

    fn handle_input(&mut self, history: &mut History, now: Millis) {
        while !self.is_over() {
            match self.decoder.next_frame() {
                Ok(None) => return,
                Ok(Some(None)) => {}
                Ok(Some(Some(command))) => {
                    note!("client {} hears {command}", self.record);
                    let sent_at = self.socket.state().to_peer.written.time_of(self.decoder.position);
                    self.handle(command, &mut Context { sent_at, ..self.context(history, now) });
                }
                Err(error) => {
                    if !history.faults.iter().any(|fault| matches!(fault.2, Fault::Noise(..))) {
                        history.fail(
                            Promise::Protocol,
                            format!("client {} cannot read on: {error}", self.record),
                        );
                    }
                    self.end(now);
                }
            }
        }
    }

    fn handle(&mut self, Command { channel: number, method, message }: Command, cx: &mut Context<'_>) {
        let is_unused = number != 0 && history::client_of(number).is_none();
        if is_unused && cx.history.clients[self.record].has_many_channels {
            if matches!(method, amqp!(Channel, channel::Close { .. })) {
                cx.send(number, &amqp!(Channel, channel::CloseOk {}));
            }
            return;
        }
        if let Some(publish) = message.as_ref().and_then(|it| cx.history.publishes.get_mut(it.id?))
            && matches!(method, amqp!(Basic, basic::Return { .. }))
        {
            publish.return_start = Some(self.decoder.message_starts[&number]);
        }
        if number != 0 {
            let index = usize::from(number.wrapping_sub(history::channel_number(self.record, 0)));
            let Some(place @ Some(_)) = self.channels.get_mut(index) else {
                return cx.object(
                    Promise::Protocol,
                    &format!("a method comes on channel {number}, which is closed"),
                );
            };
            place.iter_mut().for_each(|channel| channel.handle(&method, message.clone(), cx));
            place.take_if(|channel| channel.is_over);
            return;
        }
        match (self.state, &method) {
            (State::Handshake, amqp!(Connection, connection::Start { .. })) => {
                let mut properties = FieldTable::default();
                if self.service.hears_blocked {
                    handshake::add_capability(&mut properties, "connection.blocked");
                }
                let password = cx.history.clients[self.record].password.as_bytes();
                let login = Login::new(self.service.tenant.name().as_bytes(), password).unwrap();
                cx.send(0, &AMQPClass::Connection(AMQPMethod::StartOk(login.start_ok(properties))));
            }
            (State::Handshake, &amqp!(Connection, connection::Tune { channel_max, frame_max, .. })) => {
                let heartbeat = self.service.heartbeat_seconds;
                cx.send(0, &amqp!(Connection, connection::TuneOk { channel_max, frame_max, heartbeat }));
                cx.send(0, &amqp!(Connection, connection::Open { virtual_host: "/".into() }));
            }
            (State::Handshake, amqp!(Connection, connection::OpenOk {})) => {
                (self.state, cx.history.clients[self.record].opened_at) = (State::Open, cx.sent_at);
                self.next_beat = if self.service.heartbeat_seconds == 0 { NEVER } else { cx.now + 500 };
                while let Some((channel, action)) = self.postponed.pop_front() {
                    self.act(channel, action, cx.history, cx.now);
                }
            }
            (_, amqp!(Connection, connection::Close { reply_code, reply_text, .. })) => {
                let error = Error { code: *reply_code, text: reply_text.to_string(), sent_at: cx.sent_at };
                cx.history.clients[self.record].error = Some(error);
                cx.send(0, &amqp!(Connection, connection::CloseOk {}));
                self.end_after_last_method(cx);
            }
            (State::Closing, amqp!(Connection, connection::CloseOk {})) => {
                cx.history.clients[self.record].has_close_ok = true;
                self.end_after_last_method(cx);
            }
            (_, amqp!(Connection, connection::UpdateSecretOk {})) if self.awaited_secret_updates > 0 => {
                self.awaited_secret_updates -= 1;
                cx.history.reach("update-secret");
            }
            (
                _,
                amqp!(Connection, connection::Blocked { .. }) | amqp!(Connection, connection::Unblocked {}),
            ) if self.service.hears_blocked => {}
            _ => cx.object(Promise::Protocol, &format!("it did not expect {method:?}")),
        }
    }

    fn end_after_last_method(&mut self, cx: &mut Context<'_>) {
        while let Ok(Some(command)) = self.decoder.next_frame() {
            if let Some(command) = command {
                cx.object(Promise::Protocol, &format!("{command} follows the connection's close"));
            }
        }
        self.end(cx.now);
    }
}
