//! `${NAME}` and `${file:PATH}`. They expand after parsing, so a value cannot change the file's structure.

use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Problems, Sources};

pub fn expand_table(table: &mut DeTable<'_>, folder: &Path, sources: &mut Sources, problems: &mut Problems) {
    table.iter_mut().for_each(|(_, value)| expand_value(value, folder, sources, problems));
}

fn expand_value(
    value: &mut Spanned<DeValue<'_>>,
    folder: &Path,
    sources: &mut Sources,
    problems: &mut Problems,
) {
    match value.get_mut() {
        DeValue::Table(table) => expand_table(table, folder, sources, problems),
        DeValue::Array(items) => {
            items.iter_mut().for_each(|item| expand_value(item, folder, sources, problems))
        }
        DeValue::String(text) if text.contains("${") => match expand(text, folder, sources) {
            Ok(expanded) => *text = expanded.into(),
            Err(message) => problems.add(value, message),
        },
        _ => {}
    }
}

fn expand(mut text: &str, folder: &Path, sources: &mut Sources) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, rest)) = text.split_once("${") {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            text = rest;
            continue;
        }
        let (name, after) =
            rest.split_once('}').ok_or("`${` has no closing `}`; write `$${` for a literal")?;
        if let Some(path) = name.strip_prefix("file:") {
            let path = folder.join(path);
            let contents = sources.read(&path).map_err(|error| format!("{}: {error}", path.display()))?;
            expanded.push_str(contents.trim_end_matches(['\r', '\n']));
        } else {
            let value =
                std::env::var(name).map_err(|_| format!("the environment variable `{name}` is not set"))?;
            expanded.push_str(&value);
        }
        text = after;
    }
    Ok(expanded + text)
}
