//! The frame reader, methods and content headers, against `amq-protocol` and against their own encoders.

use amq_protocol::frame::{AMQPFrame, parse_frame};
use amq_protocol::protocol::{AMQPClass, basic, channel, connection, exchange, queue};
use amq_protocol::types::{FieldTable, ShortString};

use super::{pieces, tables, written};
use crate::wire::MAX_SHORT_STRING;
use crate::wire::address::Address;
use crate::wire::command::Command;
use crate::wire::content::{BCC, CC, ContentHeader, Property};
use crate::wire::frame::{self, Frame, FrameError, Kind, MIN_FRAME_MAX, put_payload};
use crate::wire::message::{Assembly, Head};
use crate::wire::method::{self, Ack, Close, Method, MethodId, Publish};

/// Gives the number of frames that both codecs accepted.
pub fn check(data: &[u8]) -> usize {
    let (frames, error) = split_all([data].into_iter());
    assert_eq!(split_all(pieces(data)), (frames.clone(), error), "the cuts changed the frames");
    assert!(data.starts_with(&frames.concat()));
    check_assembly(&frames);
    // A mutation seldom keeps a frame's length right, so the input also counts as a bare payload.
    let bare = [Kind::Method, Kind::Header].map(|kind| written(|out| put_payload(out, kind, 1, data)));
    frames.iter().chain(&bare).filter(|bytes| check_frame(whole(bytes))).count()
}

fn split_all<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> (Vec<Vec<u8>>, Option<FrameError>) {
    let (mut pending, mut frames) = (Vec::new(), Vec::new());
    for piece in pieces {
        pending.extend_from_slice(piece);
        while let Some(split) = Frame::split(&pending, MIN_FRAME_MAX).transpose() {
            match split.map(|frame| frame.bytes.len()) {
                Ok(len) => frames.push(pending.drain(..len).collect()),
                Err(error) => return (frames, Some(error)),
            }
        }
    }
    (frames, None)
}

/// The frame that `bytes` must start with.
pub(super) fn whole(bytes: &[u8]) -> Frame<'_> {
    Frame::split(bytes, usize::MAX).expect("a malformed frame").expect("a part of a frame")
}

/// Whether `amq-protocol` accepts it too.
fn check_frame(frame: Frame<'_>) -> bool {
    let payload = frame.payload();
    assert_eq!(written(|out| put_payload(out, frame.kind, frame.channel, payload)), frame.bytes);
    match frame.kind {
        Kind::Method => Method::parse(payload).into_iter().for_each(check_method_round_trip),
        Kind::Header => ContentHeader::parse(payload).into_iter().for_each(check_header_round_trip),
        Kind::Body | Kind::Heartbeat => {}
    }
    let Ok((rest, theirs)) = parse_frame(frame.bytes) else { return false };
    assert!(rest.is_empty());
    match (frame.kind, theirs) {
        (Kind::Method, AMQPFrame::Method(channel, class)) if channel == frame.channel => {
            compare_method(Method::parse(payload).unwrap(), &class);
        }
        (Kind::Header, AMQPFrame::Header(channel, header)) if channel == frame.channel => {
            assert_eq!(ContentHeader::body_size_of(payload), Ok(header.body_size));
            if let Ok(ours) = ContentHeader::parse(payload) {
                compare_properties(&ours, &header.properties);
            }
        }
        (Kind::Body, AMQPFrame::Body(channel, body)) => {
            assert_eq!((channel, &*body), (frame.channel, payload))
        }
        (Kind::Heartbeat, _) => {}
        (_, theirs) => panic!("{frame:?} is also read as {theirs:?}"),
    }
    true
}

fn check_method_round_trip(method: Method<'_>) {
    fn reread(bytes: &[u8]) -> Method<'_> {
        Method::parse(whole(bytes).payload()).unwrap()
    }
    if let Ok(Some(command)) = Command::parse(method) {
        let bytes = written(|out| command.put(out, 1));
        // The first two bytes are reserved, and written as zeros.
        assert_eq!((reread(&bytes).id, &reread(&bytes).arguments[2..]), (method.id, &method.arguments[2..]));
    }
    if let Ok(publish) = Publish::parse(method.arguments) {
        let bytes = written(|out| Publish::put(out, 1, publish.wire_address, publish.mandatory));
        assert_eq!(Publish::parse(reread(&bytes).arguments), Ok(Publish { immediate: false, ..publish }));
    }
    if let Ok(address) = method::returned_address(method.arguments) {
        assert_eq!(
            method::returned_address(
                reread(&written(|out| method::put_return(out, 1, Head::new(address, &[]).address())))
                    .arguments
            ),
            Ok(address)
        );
    }
    if let Ok(confirm) = Ack::parse(method) {
        assert_eq!(Ack::parse(reread(&written(|out| confirm.put(out, 1)))), Ok(confirm));
    }
    if let Ok(close) = Close::parse(method.arguments) {
        let bytes = written(|out| close.put(out, 1));
        method::decode(whole(&bytes).payload()).expect("a close that clients cannot read");
        let again = Close::parse(reread(&bytes).arguments).unwrap();
        assert_eq!((again.code, again.cause), (close.code, close.cause));
        assert!(again.text == close.text || close.text.len() > MAX_SHORT_STRING || close.text.contains('\0'));
    }
}

fn bytes(text: &ShortString) -> &[u8] {
    text.as_str().as_bytes()
}

fn compare_method(ours: Method<'_>, theirs: &AMQPClass) {
    use AMQPClass::{Basic, Channel, Connection};
    let id = format!("{}.{}", theirs.get_amqp_class_id(), theirs.get_amqp_method_id());
    assert_eq!(ours.id.to_string(), id);
    let confirm = |tag, multiple, positive| assert_eq!(Ack::parse(ours), Ok(Ack { tag, multiple, positive }));
    let close = |code, text: &ShortString, class, method| {
        let ours = Close::parse(ours.arguments).unwrap();
        assert_eq!((ours.code, &*ours.text), (code, text.as_str()));
        assert_eq!(ours.cause.to_string(), format!("{class}.{method}"));
    };
    match theirs {
        Basic(basic::AMQPMethod::Publish(it)) => {
            let address = Address { exchange: bytes(&it.exchange), key: bytes(&it.routing_key) };
            let Publish { address: read, wire_address, mandatory, immediate } =
                Publish::parse(ours.arguments).unwrap();
            assert_eq!(
                ([read, wire_address.parts()], mandatory, immediate),
                ([address; 2], it.mandatory, it.immediate)
            );
        }
        Basic(basic::AMQPMethod::Return(it)) => {
            let address = Address { exchange: bytes(&it.exchange), key: bytes(&it.routing_key) };
            assert_eq!(method::returned_address(ours.arguments), Ok(address));
        }
        Basic(basic::AMQPMethod::Ack(it)) => confirm(it.delivery_tag, it.multiple, true),
        Basic(basic::AMQPMethod::Nack(it)) => confirm(it.delivery_tag, it.multiple, false),
        Basic(basic::AMQPMethod::Cancel(it)) => assert_eq!(ours.leading_name(), Ok(bytes(&it.consumer_tag))),
        Channel(channel::AMQPMethod::Close(it)) => {
            close(it.reply_code, &it.reply_text, it.class_id, it.method_id)
        }
        Connection(connection::AMQPMethod::Close(it)) => {
            close(it.reply_code, &it.reply_text, it.class_id, it.method_id)
        }
        _ => {
            // Only tables are refused here and not there: for their depth, a type letter or a NaN.
            let Ok(command) = Command::parse(ours) else { return };
            compare_command(command.as_ref(), theirs);
        }
    }
}

fn compare_command(ours: Option<&Command>, theirs: &AMQPClass) {
    use AMQPClass::{Basic, Exchange, Queue};
    use basic::AMQPMethod as B;
    use exchange::AMQPMethod as E;
    use queue::AMQPMethod as Q;
    let (no_name, no_table) = (&ShortString::default(), &FieldTable::default());
    let (names, nowait, arguments) = match theirs {
        Exchange(E::Declare(it)) => ([&it.exchange, &it.kind, no_name], it.nowait, &it.arguments),
        Exchange(E::Delete(it)) => ([&it.exchange, no_name, no_name], it.nowait, no_table),
        Exchange(E::Bind(it)) => ([&it.destination, &it.source, &it.routing_key], it.nowait, &it.arguments),
        Exchange(E::Unbind(it)) => ([&it.destination, &it.source, &it.routing_key], it.nowait, &it.arguments),
        Queue(Q::Declare(it)) => ([&it.queue, no_name, no_name], it.nowait, &it.arguments),
        Queue(Q::Bind(it)) => ([&it.queue, &it.exchange, &it.routing_key], it.nowait, &it.arguments),
        Queue(Q::Unbind(it)) => ([&it.queue, &it.exchange, &it.routing_key], false, &it.arguments),
        Queue(Q::Purge(it)) => ([&it.queue, no_name, no_name], it.nowait, no_table),
        Queue(Q::Delete(it)) => ([&it.queue, no_name, no_name], it.nowait, no_table),
        Basic(B::Consume(it)) => ([&it.queue, &it.consumer_tag, no_name], it.nowait, &it.arguments),
        Basic(B::Get(it)) => ([&it.queue, no_name, no_name], false, no_table),
        _ => return assert!(ours.is_none(), "{theirs:?} is no command"),
    };
    let ours = ours.expect("a method that names a queue or an exchange would pass unjudged");
    assert_eq!(ours.names.each_ref().map(|name| &name[..]), names.map(bytes));
    assert_eq!(ours.expects_reply(), !nowait);
    let (is_passive, makes_exclusive) = match theirs {
        Exchange(E::Declare(it)) => (it.passive, false),
        Queue(Q::Declare(it)) => (it.passive, it.exclusive && !it.passive),
        _ => (false, false),
    };
    assert_eq!((ours.is_passive(), ours.is_exclusive_declare()), (is_passive, makes_exclusive));
    tables::compare(ours.arguments(), arguments);
}

fn check_header_round_trip(header: ContentHeader<'_>) {
    let properties = header.properties();
    assert_eq!(written(|out| properties.put(out, header.body_size)), header.payload);
    assert!(Property::ALL.iter().all(|&property| header.property(property) == properties.get(property)));
    assert_eq!(header.user_id, properties.get(Property::UserId));
    assert_eq!(header.headers.0, properties.get(Property::Headers).unwrap_or_default());
    assert!([CC, BCC].iter().all(|name| header.copies(name) == header.headers.get(name)));
}

pub(super) fn compare_properties(ours: &ContentHeader<'_>, theirs: &basic::AMQPProperties) {
    let text = |text: &Option<ShortString>| text.as_ref().map(|text| bytes(text).to_vec());
    for property in Property::ALL {
        let expected = match property {
            Property::ContentType => text(theirs.content_type()),
            Property::ContentEncoding => text(theirs.content_encoding()),
            Property::Headers => theirs.headers().as_ref().map(|_| ours.headers.0.to_vec()),
            Property::DeliveryMode => theirs.delivery_mode().map(|mode| vec![mode]),
            Property::Priority => theirs.priority().map(|priority| vec![priority]),
            Property::CorrelationId => text(theirs.correlation_id()),
            Property::ReplyTo => text(theirs.reply_to()),
            Property::Expiration => text(theirs.expiration()),
            Property::MessageId => text(theirs.message_id()),
            Property::Timestamp => theirs.timestamp().map(|seconds| seconds.to_be_bytes().to_vec()),
            Property::Type => text(theirs.kind()),
            Property::UserId => text(theirs.user_id()),
            Property::AppId => text(theirs.app_id()),
            Property::ClusterId => text(theirs.cluster_id()),
        };
        assert_eq!(ours.property(property), expected.as_deref(), "{property:?}");
    }
    if let Some(headers) = theirs.headers().as_ref().filter(|_| ours.headers.validate().is_ok()) {
        tables::compare(ours.headers, headers);
    }
}

/// A message keeps its header and its body when it is gathered and cut into other frames.
fn check_assembly(frames: &[Vec<u8>]) {
    let assemble = |frames: &[Vec<u8>]| {
        let mut assembly = Assembly::new(Address { exchange: b"e", key: b"k" });
        let last = frames
            .iter()
            .map_while(|bytes| assembly.push(whole(bytes)).ok())
            .position(|is_whole| is_whole)?;
        Some((assembly.finish(), last))
    };
    let content = &frames[frames.iter().take_while(|bytes| whole(bytes).kind == Kind::Method).count()..];
    let Some((message, last)) = assemble(content) else { return };
    assert_eq!(ContentHeader::body_size_of(message.head.header()), Ok(message.body.len() as u64));
    assert!(content[1..=last].iter().flat_map(|bytes| whole(bytes).payload()).eq(&message.body[..]));

    let bytes = written(|out| message.put_publish(out, 1, false, frame::OVERHEAD + 5));
    let (frames, _) = split_all([&bytes[..]].into_iter());
    assert_eq!(Method::parse(whole(&frames[0]).payload()).unwrap().id, MethodId::PUBLISH);
    let (again, last) = assemble(&frames[1..]).unwrap();
    assert_eq!(
        (again.head.header(), &again.body, last + 2),
        (message.head.header(), &message.body, frames.len())
    );
}
