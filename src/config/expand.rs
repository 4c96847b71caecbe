//! `${NAME}` and `${file:PATH}`. They expand after parsing, so a value cannot change the file's structure.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Problems, Sources};

pub struct Expander<'a> {
    pub folder: &'a Path,
    pub sources: &'a mut Sources,
}

impl Expander<'_> {
    pub fn expand_table(&mut self, table: &mut DeTable<'_>, problems: &mut Problems) {
        table.iter_mut().for_each(|(name, value)| self.expand_value(name.get_ref(), value, problems));
    }

    fn expand_value(&mut self, field: &str, value: &mut Spanned<DeValue<'_>>, problems: &mut Problems) {
        let span = value.span();
        match value.get_mut() {
            DeValue::Table(table) => self.expand_table(table, problems),
            DeValue::Array(items) => {
                items.iter_mut().for_each(|item| self.expand_value(field, item, problems))
            }
            DeValue::String(text) if text.contains("${") => {
                *text = self.expand(field, text, |message| problems.add_at(span.clone(), message)).into();
            }
            _ => {}
        }
    }

    /// What is missing gets a stand-in, so that the rest of the file can still be checked.
    fn expand(&mut self, field: &str, mut text: &str, mut complain: impl FnMut(String)) -> String {
        let mut expanded = String::new();
        while let Some((before, rest)) = text.split_once("${") {
            expanded.push_str(before);
            if before.ends_with('$') {
                expanded.push('{');
                text = rest;
                continue;
            }
            let Some((name, after)) = rest.split_once('}') else {
                complain("`${` has no closing `}`; write `$${` for a literal".into());
                return expanded + rest;
            };
            let value = self.look_up(name).unwrap_or_else(|message| {
                if !self.sources.waives_missing {
                    complain(message);
                }
                let stand_in = format!("missing-{}", name.replace(|c: char| !c.is_ascii_alphanumeric(), "-"));
                match field {
                    "urls" if expanded.is_empty() => format!("amqp://missing:missing@{stand_in}.invalid"),
                    "urls"
                        if expanded.ends_with("heartbeat=")
                            || (expanded.ends_with(':') && !after.contains('@')) =>
                    {
                        // A number, which differs for another name.
                        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(name);
                        (hash % u64::from(u16::MAX) + 1).to_string()
                    }
                    _ => stand_in,
                }
            });
            expanded.push_str(&value);
            text = after;
        }
        expanded + text
    }

    fn look_up(&mut self, name: &str) -> Result<String, String> {
        let Some(path) = name.strip_prefix("file:").map(|path| self.sources.find(self.folder, path)) else {
            return std::env::var(name).map_err(|_| format!("the environment variable `{name}` is not set"));
        };
        let contents = self.sources.read(&path).map_err(|error| format!("{}: {error}", path.display()))?;
        Ok(contents.trim_end_matches(['\r', '\n']).to_owned())
    }
}
