//! Writing values into a generated rules file, so that they read back as exactly themselves.

use serde_json::Value;
use toml_writer::{ToTomlKey, ToTomlValue, TomlKeyBuilder, TomlStringBuilder};

/// A list that is longer than this gets a line for each item.
const LONGEST_LINE: usize = 80;

pub fn key(name: &str) -> String {
    let key = TomlKeyBuilder::new(name);
    key.as_unquoted().unwrap_or_else(|| key.as_basic()).to_toml_key()
}

/// A string value on one line, in which nothing will expand.
pub fn string(text: &str) -> String {
    TomlStringBuilder::new(&text.replace("${", "$${")).as_basic().to_toml_value()
}

/// `items` are TOML already.
pub fn list(items: &[String]) -> String {
    let line = items.join(", ");
    if line.len() <= LONGEST_LINE { format!("[{line}]") } else { format!("[\n  {},\n]", items.join(",\n  ")) }
}

/// `members` are TOML already, each `key = value`.
pub fn table(members: &[String]) -> String {
    if members.is_empty() { "{}".into() } else { format!("{{ {} }}", members.join(", ")) }
}

/// `None` if `json` holds what TOML cannot express: a null, or an integer past 63 bits.
pub fn member(name: &str, json: &Value) -> Option<String> {
    Some(format!("{} = {}", key(name), value(json)?))
}

fn value(json: &Value) -> Option<String> {
    Some(match json {
        Value::Null => return None,
        Value::Bool(flag) => flag.to_toml_value(),
        Value::Number(number) if number.is_f64() => number.as_f64()?.to_toml_value(),
        Value::Number(number) => number.as_i64()?.to_toml_value(),
        Value::String(text) => string(text),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(value).collect::<Option<Vec<_>>>()?.join(", "))
        }
        Value::Object(members) => {
            table(&members.iter().map(|(name, json)| member(name, json)).collect::<Option<Vec<_>>>()?)
        }
    })
}
