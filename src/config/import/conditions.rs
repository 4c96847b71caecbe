//! The arguments of a headers binding, as the `headers` and `present` of the rules.

use serde::Deserialize;
use serde_json::{Value, json};

use super::definitions::Arguments;
use crate::config::emit;
use crate::wire::json::OwnedTable;

const X_MATCH: &str = "x-match";

/// How a broker exports a void value.
const VOID: &str = "undefined";

/// The first argument that rules would not match as the broker does, and why.
///
/// `is_from_broker` says that the arguments went through a broker's export, which loses some types.
pub fn inexpressible(arguments: &Arguments, is_from_broker: bool) -> Option<(&str, &'static str)> {
    let matches_x_names = match arguments.get(X_MATCH).map(Value::as_str) {
        None | Some(Some("all" | "any")) => false,
        Some(Some("all-with-x" | "any-with-x")) => true,
        Some(_) => return Some((X_MATCH, "is not a mode that rules know")),
    };
    let mut matched = arguments.iter().filter(|(name, _)| matches_x_names || !name.starts_with("x-"));
    matched.find_map(|(name, value)| {
        let reason = if !fits_table(name, value) || (!value.is_null() && emit::member(name, value).is_none())
        {
            "holds a null or a huge integer, or is too long or too deep, which rules cannot express"
        } else if is_from_broker && holds(value, |value| value == VOID) {
            "holds \"undefined\", which is also how a void value is exported"
        } else if is_from_broker && !value.is_number() && holds(value, Value::is_number) {
            "has a number inside a table or an array, whose type the export does not keep"
        } else {
            return None;
        };
        Some((name.as_str(), reason))
    })
}

/// Whether loading the rules would accept it as a header.
fn fits_table(name: &str, value: &Value) -> bool {
    OwnedTable::deserialize(json!({ name: value })).is_ok()
}

/// Whether `test` holds for a plain value at any depth.
fn holds(value: &Value, test: fn(&Value) -> bool) -> bool {
    match value {
        Value::Array(items) => items.iter().any(|item| holds(item, test)),
        Value::Object(members) => members.values().any(|member| holds(member, test)),
        _ => test(value),
    }
}

/// The fields of a binding that has no [`inexpressible`] argument. So any that is left out is one that the broker
/// ignores. `warn` is given an argument's name and what to know about it.
pub fn fields(arguments: &Arguments, mut warn: impl FnMut(&str, &str)) -> Vec<String> {
    let (mut values, mut present) = (Vec::new(), Vec::new());
    for (name, value) in arguments {
        if value == VOID {
            warn(
                name,
                "is \"undefined\", which is also how a void value is exported; if it was one, move it to `present`",
            );
        }
        match (fits_table(name, value), emit::member(name, value)) {
            (true, Some(member)) => values.push(member),
            (true, None) if value.is_null() => present.push(emit::string(name)),
            _ => warn(name, "cannot be written in rules; it is left out, as the broker ignores it"),
        }
    }
    let values = (!values.is_empty()).then(|| format!("headers = {}", emit::table(&values)));
    let present = (!present.is_empty()).then(|| format!("present = [{}]", present.join(", ")));
    values.into_iter().chain(present).collect()
}
