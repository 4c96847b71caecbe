//! Field tables and properties as JSON, spelled as RabbitMQ's management API spells them.

use serde_json::{Map, Value as Json};

use super::content::{Properties, Property};
use super::reader::{put_short_string, put_sized};
use super::table::{MAX_DEPTH, Table, Value};
use super::{MAX_SHORT_STRING, Malformed};

/// What a line of JSON Lines holds, without a byte order mark or white space. `None` for a blank line.
pub fn line_content(line: &[u8]) -> Option<&[u8]> {
    Some(line.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(line).trim_ascii())
        .filter(|content| !content.is_empty())
}

/// Appends an object's members as the entries of a table.
pub fn put_entries(out: &mut Vec<u8>, object: &Map<String, Json>) -> Result<(), Malformed> {
    put_members(out, object, 1)
}

fn put_members(out: &mut Vec<u8>, object: &Map<String, Json>, depth: usize) -> Result<(), Malformed> {
    object.iter().try_for_each(|(name, value)| {
        if name.len() > MAX_SHORT_STRING {
            return Err(Malformed("a header's name is longer than 255 bytes"));
        }
        put_short_string(out, name.as_bytes());
        put_value(out, value, depth)
    })
}

fn put_value(out: &mut Vec<u8>, value: &Json, depth: usize) -> Result<(), Malformed> {
    let mut put = |letter, bytes: &[u8]| Value { letter, bytes }.put(out);
    match value {
        Json::Null => put(b'V', &[]),
        Json::Bool(flag) => put(b't', &[u8::from(*flag)]),
        Json::String(text) => put(b'S', text.as_bytes()),
        Json::Number(number) => match (number.as_i64(), number.as_f64()) {
            (Some(integer), _) => put(b'l', &integer.to_be_bytes()),
            (None, Some(float)) if number.is_f64() => put(b'd', &float.to_be_bytes()),
            _ => return Err(Malformed("an integer does not fit in 64 signed bits")),
        },
        Json::Array(_) | Json::Object(_) if depth > MAX_DEPTH => {
            return Err(Malformed("tables nest more than 64 deep"));
        }
        Json::Array(elements) => {
            out.push(b'A');
            put_sized(out, |out| elements.iter().try_for_each(|element| put_value(out, element, depth + 1)))?;
        }
        Json::Object(object) => {
            out.push(b'F');
            put_sized(out, |out| put_members(out, object, depth + 1))?;
        }
    }
    Ok(())
}

/// The table in `properties` must have passed [`Table::validate`], which bounds the recursion.
pub fn from_properties(properties: &Properties<'_>) -> Json {
    let member = |(property, bytes): (Property, &[u8])| match property {
        Property::Headers => (property.name(), from_value(Value { letter: b'F', bytes })),
        _ if property.integer_width().is_some() => (property.name(), unsigned(bytes)),
        _ => (property.name(), from_value(Value::string(bytes))),
    };
    properties.iter().map(member).collect()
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
        let mut table = Vec::new();
        put_entries(&mut table, headers.as_object().unwrap()).unwrap();
        assert_eq!(Table(&table).validate(), Ok(()));
        let mut properties = Properties::default();
        properties.set(Property::Headers, &table);
        properties.set(Property::Priority, &[7]);
        assert_eq!(from_properties(&properties), json!({"headers": headers, "priority": 7}));
    }
}
