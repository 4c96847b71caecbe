//! The field-table walker, against `amq-protocol`, and the way to JSON and back.

use std::collections::BTreeMap;

use amq_protocol::types::parsing::parse_field_table;
use amq_protocol::types::{AMQPValue, FieldTable};

use super::{json_tree, written};
use crate::wire::json::{OwnedTable, from_table};
use crate::wire::table::{self, Table, Value};

/// Reads `data` as a table's entries and as JSON. Gives the number of readings that were compared with an oracle.
pub fn check(data: &[u8]) -> usize {
    usize::from(check_table(Table(data))) + usize::from(check_json(data))
}

fn check_table(table: Table<'_>) -> bool {
    let rewritten =
        written(|out| table.entries().for_each(|(name, value)| table::put_entry(out, name, value)));
    let is_whole = table.try_entries().all(|entry| entry.is_ok());
    assert!(table.0.starts_with(&rewritten));
    assert_eq!(is_whole, rewritten.len() == table.0.len());
    if table.validate().is_err() {
        return false;
    }
    assert!(is_whole);

    let json = from_table(table);
    // It fails for what has no way back: a timestamp past 63 bits, or a name that grew when it was made UTF-8.
    if let Ok(back) = serde_json::from_value::<OwnedTable>(json.clone()) {
        assert_eq!(back.table().validate(), Ok(()));
        assert_eq!(from_table(back.table()), json);
    }

    let sized = [&(table.0.len() as u32).to_be_bytes(), table.0].concat();
    parse_field_table(&sized[..]).map(|(_, theirs)| compare(table, &theirs)).is_ok()
}

fn check_json(text: &[u8]) -> bool {
    let Ok(owned) = serde_json::from_slice::<OwnedTable>(text) else { return false };
    assert_eq!(owned.table().validate(), Ok(()));
    check_table(owned.table());
    // `[]` and `null` are empty tables.
    let members = json_tree(text).map(|tree| tree.as_object().cloned().unwrap_or_default());
    members.map(|members| assert_eq!(from_table(owned.table()).as_object(), Some(&members))).is_some()
}

/// `amq-protocol` sorts the entries, and keeps the last of a repeated name.
pub(super) fn compare(ours: Table<'_>, theirs: &FieldTable) {
    let ours: BTreeMap<_, _> = ours.try_entries().map(Result::unwrap).collect();
    assert_eq!(ours.len(), theirs.inner().len());
    theirs.inner().iter().for_each(|(name, value)| compare_value(ours[name.as_str().as_bytes()], value));
}

fn compare_value(ours: Value<'_>, theirs: &AMQPValue) {
    let integer = |number: i64| assert_eq!(ours.as_integer(), Some(number));
    let raw = |letter, bytes: &[u8]| assert_eq!(ours, Value { letter, bytes });
    match theirs {
        &AMQPValue::ShortShortInt(number) => integer(number.into()),
        &AMQPValue::ShortShortUInt(number) => integer(number.into()),
        &AMQPValue::ShortInt(number) => integer(number.into()),
        &AMQPValue::ShortUInt(number) => integer(number.into()),
        &AMQPValue::LongInt(number) => integer(number.into()),
        &AMQPValue::LongUInt(number) => integer(number.into()),
        &AMQPValue::LongLongInt(number) => integer(number),
        &AMQPValue::Float(number) => assert_eq!(ours.as_float(), Some(number.into())),
        &AMQPValue::Double(number) => assert_eq!(ours.as_float(), Some(number)),
        &AMQPValue::Boolean(flag) => assert_eq!((ours.letter, ours.bytes != [0]), (b't', flag)),
        AMQPValue::DecimalValue(it) => raw(b'D', &[&[it.scale][..], &it.value.to_be_bytes()].concat()),
        AMQPValue::Timestamp(seconds) => raw(b'T', &seconds.to_be_bytes()),
        AMQPValue::ByteArray(bytes) => raw(b'x', bytes.as_slice()),
        AMQPValue::Void => raw(b'V', &[]),
        AMQPValue::LongString(text) => assert_eq!(ours.as_string(), Some(text.as_bytes())),
        AMQPValue::ShortString(_) => panic!("no type letter stands for a short string"),
        AMQPValue::FieldTable(table) => {
            assert_eq!(ours.letter, b'F');
            compare(Table(ours.bytes), table);
        }
        AMQPValue::FieldArray(array) => {
            let elements = array.as_slice();
            assert_eq!((ours.letter, ours.elements().count()), (b'A', elements.len()));
            ours.elements().zip(elements).for_each(|(ours, theirs)| compare_value(ours.unwrap(), theirs));
            let strings = elements.iter().filter_map(|element| Some(element.as_long_string()?.as_bytes()));
            assert!(ours.strings().eq(strings));
        }
    }
}
