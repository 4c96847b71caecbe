//! The content header: a message's size and properties.

use super::Malformed;
use super::reader::{Reader, put_short_string, put_sized};
use super::table::{Table, Value};

pub const CC: &[u8] = b"CC";
pub const BCC: &[u8] = b"BCC";
pub const ORIGINAL_KEY: &[u8] = b"x-original-routing-key";
pub const ORIGINAL_EXCHANGE: &[u8] = b"x-original-exchange";
const DELAY: &[u8] = b"x-delay";
const BASIC_CLASS: u16 = 60;
/// After the class, the weight and the body size.
const FLAGS_AT: usize = 12;

/// In the order of their flags, highest bit first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Property {
    ContentType,
    ContentEncoding,
    Headers,
    DeliveryMode,
    Priority,
    CorrelationId,
    ReplyTo,
    Expiration,
    MessageId,
    Timestamp,
    Type,
    UserId,
    AppId,
    ClusterId,
}

enum Encoding {
    ShortString,
    Table,
    Fixed(usize),
}

impl Property {
    pub const ALL: [Self; 14] = [
        Self::ContentType,
        Self::ContentEncoding,
        Self::Headers,
        Self::DeliveryMode,
        Self::Priority,
        Self::CorrelationId,
        Self::ReplyTo,
        Self::Expiration,
        Self::MessageId,
        Self::Timestamp,
        Self::Type,
        Self::UserId,
        Self::AppId,
        Self::ClusterId,
    ];

    /// As RabbitMQ's management API spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::ContentType => "content_type",
            Self::ContentEncoding => "content_encoding",
            Self::Headers => "headers",
            Self::DeliveryMode => "delivery_mode",
            Self::Priority => "priority",
            Self::CorrelationId => "correlation_id",
            Self::ReplyTo => "reply_to",
            Self::Expiration => "expiration",
            Self::MessageId => "message_id",
            Self::Timestamp => "timestamp",
            Self::Type => "type",
            Self::UserId => "user_id",
            Self::AppId => "app_id",
            Self::ClusterId => "cluster_id",
        }
    }

    /// The width in bytes of a property that is an unsigned integer.
    pub fn integer_width(self) -> Option<usize> {
        if let Encoding::Fixed(width) = self.encoding() { Some(width) } else { None }
    }

    #[inline]
    fn encoding(self) -> Encoding {
        match self {
            Self::Headers => Encoding::Table,
            Self::DeliveryMode | Self::Priority => Encoding::Fixed(1),
            Self::Timestamp => Encoding::Fixed(8),
            _ => Encoding::ShortString,
        }
    }

    #[inline]
    fn flag(self) -> u16 {
        0x8000 >> self as u16
    }
}

/// A header frame's payload, with what every publish is judged on picked out in one pass.
#[derive(Debug, Clone, Copy)]
pub struct ContentHeader<'a> {
    pub payload: &'a [u8],
    pub body_size: u64,
    pub headers: Table<'a>,
    pub user_id: Option<&'a [u8]>,
    /// Whether `CC` or `BCC` is among the headers.
    pub has_copies: bool,
    /// Whether `x-delay` is, and asks for a delay. The plugin negates it in the messages that it has delayed.
    pub is_delayed: bool,
}

impl<'a> ContentHeader<'a> {
    #[inline(always)]
    pub fn parse(payload: &'a [u8]) -> Result<Self, Malformed> {
        let (mut headers, mut user_id) = (Table::default(), None);
        let body_size = visit_properties(payload, |property, value| match property {
            Property::Headers => headers = Table(value),
            Property::UserId => user_id = Some(value),
            _ => {}
        })?;
        let (mut has_copies, mut is_delayed) = (false, false);
        for entry in headers.try_entries() {
            match entry? {
                (CC | BCC, _) => has_copies = true,
                (DELAY, value) => is_delayed |= value.as_integer().is_none_or(|millis| millis > 0),
                _ => {}
            }
        }
        Ok(Self { payload, body_size, headers, user_id, has_copies, is_delayed })
    }

    /// The size alone, for content that is only passed along.
    #[inline]
    pub fn body_size_of(payload: &[u8]) -> Result<u64, Malformed> {
        let mut reader = Reader(payload);
        reader.take(4)?;
        reader.u64()
    }

    pub fn properties(&self) -> Properties<'a> {
        let mut properties = Properties::default();
        // `parse` has been over the same bytes, so this cannot fail.
        let _ = visit_properties(self.payload, |property, value| properties.set(property, value));
        properties
    }

    /// Costs next to nothing when the property is absent.
    #[inline]
    pub fn property(&self, property: Property) -> Option<&'a [u8]> {
        let flags = u16::from_be_bytes([self.payload[FLAGS_AT], self.payload[FLAGS_AT + 1]]);
        if flags & property.flag() == 0 { None } else { self.properties().get(property) }
    }

    /// The value of `CC` or `BCC`. RabbitMQ routes on the first of a repeated name.
    #[inline]
    pub fn copies(&self, name: &[u8]) -> Option<Value<'a>> {
        if self.has_copies { self.headers.get(name) } else { None }
    }
}

/// Returns the body size.
#[inline]
fn visit_properties<'a>(
    payload: &'a [u8],
    mut visit: impl FnMut(Property, &'a [u8]),
) -> Result<u64, Malformed> {
    let mut reader = Reader(payload);
    if (reader.u16()?, reader.u16()?) != (BASIC_CLASS, 0) {
        return Err(Malformed("a content header is not of class basic"));
    }
    let body_size = reader.u64()?;
    let mut flags = reader.u16()?;
    while flags != 0 {
        let &property = Property::ALL
            .get(flags.leading_zeros() as usize)
            .ok_or(Malformed("a content header has an unknown property"))?;
        flags &= !property.flag();
        let value = match property.encoding() {
            Encoding::ShortString => reader.short_string(),
            Encoding::Table => reader.long_string(),
            Encoding::Fixed(width) => reader.take(width),
        };
        visit(property, value?);
    }
    reader.finish()?;
    Ok(body_size)
}

/// Every property's bytes, without any length before them.
#[derive(Debug, Clone, Copy, Default)]
pub struct Properties<'a> {
    /// Which are set, as in a content header.
    flags: u16,
    values: [&'a [u8]; Property::ALL.len()],
}

impl<'a> Properties<'a> {
    pub fn get(&self, property: Property) -> Option<&'a [u8]> {
        (self.flags & property.flag() != 0).then(|| self.values[property as usize])
    }

    /// `value` must fit the property: at most 255 bytes of text, or an integer of the right width.
    pub fn set(&mut self, property: Property, value: &'a [u8]) {
        self.flags |= property.flag();
        self.values[property as usize] = value;
    }

    pub fn unset(&mut self, property: Property) {
        self.flags &= !property.flag();
    }

    pub fn iter(&self) -> impl Iterator<Item = (Property, &'a [u8])> {
        let mut flags = self.flags;
        std::iter::from_fn(move || {
            let &property = Property::ALL.get(flags.leading_zeros() as usize)?;
            flags &= !property.flag();
            Some((property, self.values[property as usize]))
        })
    }

    /// Appends a header frame's payload.
    pub fn put(&self, out: &mut Vec<u8>, body_size: u64) {
        out.extend_from_slice(&[0, BASIC_CLASS as u8, 0, 0]);
        out.extend_from_slice(&body_size.to_be_bytes());
        out.extend_from_slice(&self.flags.to_be_bytes());
        for (property, value) in self.iter() {
            match property.encoding() {
                Encoding::ShortString => put_short_string(out, value),
                Encoding::Table => put_sized(out, |out| out.extend_from_slice(value)),
                Encoding::Fixed(_) => out.extend_from_slice(value),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use amq_protocol::frame::{AMQPContentHeader, AMQPFrame, gen_frame};
    use amq_protocol::protocol::BasicProperties;
    use amq_protocol::types::{AMQPValue, FieldTable};

    use super::*;
    use crate::wire::frame::Frame;

    /// A header with most properties set, from an encoder that is not ours.
    fn foreign_payload() -> Vec<u8> {
        let mut headers = FieldTable::default();
        headers.insert("CC".into(), AMQPValue::FieldArray(vec![AMQPValue::LongString("a.b".into())].into()));
        let properties = BasicProperties::default()
            .with_content_type("text/plain".into())
            .with_headers(headers)
            .with_priority(3)
            .with_timestamp(7)
            .with_user_id("zoe".into())
            .with_cluster_id("c".into());
        let frame = AMQPFrame::Header(1, AMQPContentHeader { class_id: 60, body_size: 99, properties });
        let bytes = gen_frame(&frame)(Vec::new().into()).unwrap().write;
        Frame::split(&bytes, 4096).unwrap().unwrap().payload().to_vec()
    }

    #[test]
    fn a_header_is_read_and_written_back_unchanged() {
        let payload = foreign_payload();
        let header = ContentHeader::parse(&payload).unwrap();
        assert_eq!((header.body_size, header.user_id), (99, Some(&b"zoe"[..])));
        assert_eq!(header.copies(CC).unwrap().strings().collect::<Vec<_>>(), [b"a.b"]);
        let mut written = Vec::new();
        header.properties().put(&mut written, 99);
        assert_eq!(written, payload);
    }

    #[test]
    fn every_truncation_is_an_error() {
        let payload = foreign_payload();
        assert!((0..payload.len()).all(|cut| ContentHeader::parse(&payload[..cut]).is_err()));
    }
}
