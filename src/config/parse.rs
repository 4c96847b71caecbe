//! From text to the schema. serde stops at the first mistake, so each is corrected or removed and the rest is
//! tried again.

use std::ops::Range;

use toml::de::{DeTable, DeValue};

use super::deserializer::{Mistake, from_document};
use super::diagnostic::line_and_column;
use super::expand::Expander;
use super::{Problems, schema};

/// How much text may be parsed in all, and how often, in search of further mistakes.
const RETRY_BYTES: usize = 32 << 20;
const MOST_RETRIES: usize = 50;

/// What to do with the name or value that starts at this offset: replace it, or else cut it out.
type Edit = (usize, Option<String>);

/// The rules, if they are whole enough for further checks to make sense. Their mistakes may have been mended.
pub fn parse(text: &str, expander: &mut Expander<'_>, problems: &mut Problems) -> Option<schema::Rules> {
    let (mut edits, mut is_whole) = (Vec::<Edit>::new(), true);
    loop {
        let (mut document, mut errors) = DeTable::parse_recoverable(text);
        // One slip can confuse the parser for the rest of its line.
        errors.dedup_by_key(|error| line_and_column(text, span_of(error).start).0);
        if !errors.is_empty() {
            for error in errors.iter().take(MOST_RETRIES) {
                problems.add_at(span_of(error), error.message());
            }
            return None;
        }
        expander.expand_table(document.get_mut(), problems);
        let is_applied = edits.iter().all(|edit| apply_to_table(document.get_mut(), edit));
        let error = match from_document(document) {
            Ok(rules) => return is_whole.then_some(rules),
            Err(_) if !is_applied => return None,
            Err(error) => error,
        };
        let span = error.span.unwrap_or(0..0);
        // A field that is missing may only have been cut out here.
        if is_whole || !matches!(*error.mistake, Mistake::MissingField(_)) {
            problems.add_at(span.clone(), &error.mistake);
        }
        let mended = if let Mistake::Misspelt { meant, .. } = *error.mistake { Some(meant) } else { None };
        is_whole &= mended.is_some();
        edits.push((span.start, mended));
        if edits.len() > MOST_RETRIES.min(RETRY_BYTES / text.len().max(1)) {
            return None;
        }
    }
}

fn span_of(error: &toml::de::Error) -> Range<usize> {
    error.span().unwrap_or(0..0)
}

/// False if nothing starts at the edit's offset.
fn apply_to_table(table: &mut DeTable<'_>, edit: &Edit) -> bool {
    let (offset, replacement) = edit;
    if let Some(name) = table.keys().find(|name| name.span().start == *offset).cloned() {
        let value = table.remove(&name);
        table.extend(replacement.clone().map(|new| toml::Spanned::new(name.span(), new.into())).zip(value));
        return true;
    }
    if table.iter_mut().any(|(_, value)| apply_within(value, edit)) {
        return true;
    }
    let name = table.iter().find(|(_, value)| value.span().start == *offset).map(|(name, _)| name.clone());
    name.is_some_and(|name| table.remove(&name).is_some())
}

fn apply_within(value: &mut toml::Spanned<DeValue<'_>>, edit: &Edit) -> bool {
    let is_here = value.span().start == edit.0;
    match (value.get_mut(), &edit.1) {
        (DeValue::String(text), Some(replacement)) if is_here => *text = replacement.clone().into(),
        (DeValue::Table(table), _) => return apply_to_table(table, edit),
        (DeValue::Array(items), _)
            if items.iter().any(|item| item.span().start == edit.0 && edit.1.is_none()) =>
        {
            *items = items.iter().filter(|item| item.span().start != edit.0).cloned().collect();
        }
        (DeValue::Array(items), _) => return items.iter_mut().any(|item| apply_within(item, edit)),
        _ => return false,
    }
    true
}
