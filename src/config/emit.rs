//! Writing values into a generated rules file, so that they read back as exactly themselves.

use serde_json::Value;

/// JSON's escapes are TOML's too, but for DEL.
fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace('\x7F', "\\u007F")
}

pub fn key(name: &str) -> String {
    let is_bare =
        !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if is_bare { name.to_owned() } else { quoted(name) }
}

/// A string value, in which nothing will expand.
pub fn string(text: &str) -> String {
    quoted(&text.replace("${", "$${"))
}

/// On one line if it is short, and otherwise with a line for each item.
pub fn list(items: &[String]) -> String {
    let line = items.join(", ");
    if line.len() <= 80 { format!("[{line}]") } else { format!("[\n  {},\n]", items.join(",\n  ")) }
}

pub fn table(members: &[String]) -> String {
    if members.is_empty() { "{}".into() } else { format!("{{ {} }}", members.join(", ")) }
}

pub fn member(name: &str, json: &Value) -> Option<String> {
    Some(format!("{} = {}", key(name), value(json)?))
}

/// `None` for what TOML cannot say: null, and integers past 63 bits.
fn value(json: &Value) -> Option<String> {
    Some(match json {
        Value::Null => return None,
        Value::Bool(flag) => flag.to_string(),
        Value::Number(number) if number.is_f64() => format!("{:?}", number.as_f64()?),
        Value::Number(number) => number.as_i64()?.to_string(),
        Value::String(text) => string(text),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(value).collect::<Option<Vec<_>>>()?.join(", "))
        }
        Value::Object(members) => {
            table(&members.iter().map(|(name, json)| member(name, json)).collect::<Option<Vec<_>>>()?)
        }
    })
}
