//! A simulated HTTP caller: one request on a connection of its own.

use base64::Engine;
use serde_json::{Map, Value, json};

use super::clock::Millis;
use super::codec::{Header, Message};
use super::history::{Answer, History, Promise};
use super::pipe::End;
use super::scenario::{Manner, Mode};
use super::socket::Socket;
use super::trace::note;

/// How much of an unfinished request is kept back.
const WITHHELD_BYTES: usize = 3;

pub struct Caller {
    /// Its place in the history.
    record: usize,
    socket: Socket,
    is_batch: bool,
    publishes: Vec<usize>,
    answered: usize,
    reply: String,
    withheld: Vec<u8>,
    is_deaf: bool,
    pub is_over: bool,
}

impl Caller {
    pub fn send(
        record: usize,
        is_batch: bool,
        mandatory: bool,
        messages: Vec<Message>,
        manner: Manner,
        history: &mut History,
        now: Millis,
    ) -> Self {
        let channel = history.add_channel(record, 0, Mode::Confirm, now);
        let publishes =
            Vec::from_iter(messages.into_iter().map(|it| history.add_publish(channel, it, mandatory, now)));
        let (client, messages) =
            (&history.clients[record], publishes.iter().map(|&id| &history.publishes[id].message));
        messages.clone().for_each(|message| note!("client {record} posts {message:?} mandatory={mandatory}"));
        let (path, headers, body) = match messages.clone().next().filter(|_| !is_batch) {
            Some(message) => single(message),
            None => ("batch".into(), String::new(), messages.map(line).collect()),
        };
        let login =
            base64::prelude::BASE64_STANDARD.encode(format!("{}:{}", client.tenant.name(), client.password));
        let request = format!(
            "POST /v1/{path}?mandatory={mandatory} HTTP/1.1\r\nHost: keyway\r\nConnection: close\r\n\
             Authorization: Basic {login}\r\n{headers}Content-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let socket = client.socket.clone();
        let (end, mut request) = (request.len(), request.into_bytes());
        let withheld =
            request.split_off(if manner == Manner::Unfinished { end - WITHHELD_BYTES } else { end });
        socket.write(&request, now);
        let is_deaf = manner == Manner::Deaf;
        history.clients[record].has_stopped_reading = is_deaf;
        publishes.last().into_iter().for_each(|&id| history.publishes[id].is_withheld = !withheld.is_empty());
        // A batch's lines are taken one by one, each after the ones before it.
        let mut position = end - body.len();
        let lengths =
            if is_batch { body.split_inclusive('\n').map(str::len).collect() } else { vec![body.len()] };
        for (&id, length) in publishes.iter().zip(lengths) {
            position += length;
            history.publishes[id].end = Some(position);
        }
        Self {
            record,
            socket,
            is_batch,
            publishes,
            answered: 0,
            reply: String::new(),
            withheld,
            is_deaf,
            is_over: false,
        }
    }

    pub fn finish_work(&mut self, now: Millis) {
        self.socket.write(&std::mem::take(&mut self.withheld), now);
        self.is_deaf = false;
    }

    pub fn poll(&mut self, history: &mut History, now: Millis) {
        if self.is_deaf {
            return;
        }
        let (bytes, end) = self.socket.read(now);
        if !bytes.is_empty() {
            self.reply.push_str(str::from_utf8(&bytes).expect("the replies are ASCII"));
            self.handle_reply(history, now);
        }
        if end.is_some() {
            let (answered, rest) = self.publishes.split_at(self.answered);
            match answered.last().and_then(|&id| history.publishes[id].answer) {
                _ if rest.is_empty() => {}
                // The last result of a batch that cannot go on stands for all later lines.
                last @ Some((_, Answer::Status(401 | 503))) => {
                    rest.iter().for_each(|&id| history.publishes[id].answer = last)
                }
                _ => history.clients[self.record].dropped_at = now,
            }
            self.socket.close(End::Close, now);
            self.is_over = true;
        }
    }

    fn handle_reply(&mut self, history: &mut History, now: Millis) {
        let Some((head, body)) = self.reply.split_once("\r\n\r\n") else { return };
        let status: u16 = head[9..12].parse().expect("a reply starts with its status");
        let body = if head.contains("chunked") { joined_chunks(body) } else { body.into() };
        let results = body.split_inclusive('\n').map_while(|line| serde_json::from_str::<Value>(line).ok());
        let is_for_all = !self.is_batch || status != 200;
        let results: Vec<_> = match is_for_all {
            true => results.take(1).flat_map(|result| vec![result; self.publishes.len()]).collect(),
            false => results.collect(),
        };
        for result in results.iter().skip(self.answered) {
            note!("client {} hears {status} {result}", self.record);
            let status = result["status"].as_u64().map_or(status, |status| status as u16);
            let Some(&id) = self.publishes.get(self.answered) else {
                // One more says that the batch cannot go on.
                if status == 200 || history.shutdown_at.is_none() {
                    history.fail(
                        Promise::HonestAnswers,
                        format!("client {} has a result too many", self.record),
                    );
                }
                return;
            };
            let publish = &mut history.publishes[id];
            let answer = match (status, result["routed"].as_bool()) {
                (200, Some(is_routed)) if is_routed || !publish.mandatory => Answer::Confirmed { is_routed },
                (422, _) if publish.mandatory => Answer::Confirmed { is_routed: false },
                _ => Answer::Status(status),
            };
            publish.answer = Some((now, answer));
            self.answered += 1;
            history.reach(if self.is_batch { "HTTP batch" } else { "HTTP single" });
        }
    }
}

/// The path after the version, the request's headers and its body.
fn single(message: &Message) -> (String, String, String) {
    let mut headers =
        format!("Amqp-Message-Id: {}\r\nAmqp-Headers: {}\r\n", message.id.unwrap(), headers(message));
    headers.extend(message.user_id.iter().map(|user| format!("Amqp-User-Id: {user}\r\n")));
    (format!("publish/{}/{}", message.exchange, message.key), headers, payload(message).into())
}

fn line(message: &Message) -> String {
    let mut properties = json!({"message_id": message.id.unwrap().to_string(), "headers": headers(message)});
    message.user_id.iter().for_each(|user| properties["user_id"] = json!(user));
    let (exchange, key) = (&message.exchange, &message.key);
    let line = json!({"exchange": exchange, "routing_key": key, "payload": payload(message), "properties": properties});
    format!("{line}\n")
}

fn payload(message: &Message) -> &str {
    str::from_utf8(&message.body).expect("the bodies are ASCII")
}

fn headers(message: &Message) -> Value {
    let value = |header: &Header| match header {
        Header::Text(text) => json!(text),
        Header::Keys(keys) => json!(keys),
    };
    Map::from_iter(message.headers.iter().map(|(name, header)| (name.clone(), value(header)))).into()
}

/// As much of a chunked body as has come whole.
fn joined_chunks(mut rest: &str) -> String {
    let mut body = String::new();
    while let Some((size, after)) = rest.split_once("\r\n")
        && let size = usize::from_str_radix(size, 16).expect("a chunk starts with its size")
        && let Some((chunk, after)) = after.split_at_checked(size + 2)
    {
        body.push_str(&chunk[..size]);
        rest = after;
    }
    body
}
