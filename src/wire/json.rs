//! Field tables and properties as JSON, spelled as RabbitMQ's management API spells them.

mod encode;
mod object;

use std::borrow::Cow;

use base64::DecodeError::{InvalidByte, InvalidLength, InvalidPadding};
use base64::engine::GeneralPurpose;
use base64::engine::general_purpose::PAD;
use base64::{DecodeSliceError, Engine};
use serde_json::Value as Json;

use super::content::{Properties, Property};
use super::table::{Table, Value};

pub use encode::{OwnedTable, Text};
pub use object::deserialize_object;

/// What a line of JSON Lines holds, without a byte order mark or white space. `None` for a blank line.
pub fn line_content(line: &[u8]) -> Option<&[u8]> {
    Some(line.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(line).trim_ascii())
        .filter(|content| !content.is_empty())
}

/// As RabbitMQ does, it skips white space, and ignores the unused bits of the last character.
pub fn decode_base64(text: Cow<'_, [u8]>) -> Result<Vec<u8>, base64::DecodeError> {
    const PIECE: usize = 4096;
    const ENGINE: GeneralPurpose =
        GeneralPurpose::new(&base64::alphabet::STANDARD, PAD.with_decode_allow_trailing_bits(true));
    let mut bytes = match text {
        // Most payloads are small, and have no white space.
        Cow::Borrowed(text) if let Ok(bytes) = ENGINE.decode(text) => return Ok(bytes),
        text => text.into_owned(),
    };
    if memchr::memchr3(b' ', b'\t', b'\n', &bytes).or_else(|| memchr::memchr(b'\r', &bytes)).is_some() {
        bytes.retain(|byte| !b" \t\r\n".contains(byte));
    }
    // It is decoded where it lies, since a copy of a large one would be outside the budget.
    let (mut piece, mut written) = ([0; PIECE / 4 * 3], 0);
    for start in (0..bytes.len()).step_by(PIECE) {
        let end = bytes.len().min(start + PIECE);
        let len = ENGINE.decode_slice(&bytes[start..end], &mut piece).map_err(|error| match error {
            DecodeSliceError::DecodeError(InvalidByte(at, byte)) => InvalidByte(start + at, byte),
            DecodeSliceError::DecodeError(InvalidLength(len)) => InvalidLength(start + len),
            _ => InvalidPadding,
        })?;
        if end < bytes.len() && len < piece.len() {
            return Err(InvalidPadding);
        }
        bytes[written..][..len].copy_from_slice(&piece[..len]);
        written += len;
    }
    bytes.truncate(written);
    Ok(bytes)
}

/// The table in `properties` must have passed [`Table::validate`], which bounds the recursion.
pub fn from_properties(properties: &Properties<'_>) -> Json {
    let member = |(property, bytes): (Property, &[u8])| match property {
        Property::Headers => (property.name(), from_table(Table(bytes))),
        _ if property.integer_width().is_some() => (property.name(), unsigned(bytes)),
        _ => (property.name(), from_value(Value::string(bytes))),
    };
    properties.iter().map(member).collect()
}

pub fn from_table(table: Table<'_>) -> Json {
    from_value(Value { letter: b'F', bytes: table.0 })
}

fn from_value(value: Value<'_>) -> Json {
    match (value.letter, value.bytes) {
        (b'S' | b'x', text) => String::from_utf8_lossy(text).into(),
        (b't', flag) => (flag != [0]).into(),
        (b'T', seconds) => unsigned(seconds),
        (b'D', &[scale, a, b, c, d]) => {
            (f64::from(i32::from_be_bytes([a, b, c, d])) / 10f64.powi(scale.into())).into()
        }
        (b'A', _) => value.elements().flatten().map(from_value).collect(),
        (b'F', entries) => Table(entries)
            .entries()
            .map(|(name, value)| (String::from_utf8_lossy(name), from_value(value)))
            .collect(),
        _ => value.as_integer().map_or_else(|| value.as_float().into(), Json::from),
    }
}

fn unsigned(bytes: &[u8]) -> Json {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)).into()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn json_survives_the_trip_through_a_table() {
        let headers = json!({"s": "é", "i": -4, "d": 1.0, "t": true, "v": null, "a": [1, {"x": "y"}]});
        let OwnedTable(table) = serde_json::from_value(headers.clone()).unwrap();
        assert_eq!(Table(&table).validate(), Ok(()));
        let mut properties = Properties::default();
        properties.set(Property::Headers, &table);
        properties.set(Property::Priority, &[7]);
        assert_eq!(from_properties(&properties), json!({"headers": headers, "priority": 7}));
    }

    proptest::proptest! {
        #![proptest_config(crate::testing::seeded(300))]

        #[test]
        fn base64_in_pieces_is_read_as_it_would_be_whole(
            size in proptest::prop_oneof![0..20usize, 3060..3080usize, 6140..6150usize],
            inserted in "(||| |\r\n|=|!|QQ==)",
            place in proptest::prop_oneof![4092..4093usize, 0..9000usize],
        ) {
            let engine = base64::prelude::BASE64_STANDARD;
            let mut text = engine.encode(Vec::from_iter((0..size).map(|it| (it % 251) as u8)));
            text.insert_str(place.min(text.len()) / 4 * 4, &inserted);
            let whole = engine.decode(text.replace([' ', '\r', '\n'], "")).ok();
            assert_eq!(decode_base64(text.as_bytes().into()).ok(), whole);
            assert_eq!(decode_base64(text.into_bytes().into()).ok(), whole);
        }
    }
}
