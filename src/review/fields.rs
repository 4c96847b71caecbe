//! The fields that differ between two rules files.

mod outline;
mod rewrites;
mod value;

use std::collections::BTreeMap;

use super::Rules;
use crate::config::emit;
use value::Value;

/// Of the items that a list has gained, and of those that it has lost.
const MOST_ITEMS_SHOWN: usize = 10;

#[derive(Debug)]
pub struct FieldChange {
    /// As a dotted TOML key.
    pub name: String,
    /// Lines that say how it has changed. They hold no secret.
    pub details: Vec<String>,
    /// Whether it has other patterns that are proven to do the same.
    pub is_rewrite: bool,
}

pub fn changed_fields(old: &Rules, new: &Rules) -> Vec<FieldChange> {
    let outlines = [old, new].map(|rules| outline::of(&rules.config));
    let mut changes = Vec::new();
    compare(&[], &outlines[0], &outlines[1], &mut |path, details| {
        changes.push(FieldChange {
            name: Vec::from_iter(path.iter().map(|name| emit::key(name))).join("."),
            details,
            is_rewrite: rewrites::is_rewrite([old, new], path),
        })
    });
    changes
}

fn compare<'a>(
    path: &[&'a str],
    old: &Value<'a>,
    new: &Value<'a>,
    report: &mut impl FnMut(&[&str], Vec<String>),
) {
    let details = match (old, new) {
        _ if old == new => return,
        (Value::Table(old), Value::Table(new)) => {
            let mut members = BTreeMap::new();
            for (side, table) in [old, new].into_iter().enumerate() {
                for (name, value) in table {
                    members.entry(*name).or_insert([&Value::Absent; 2])[side] = value;
                }
            }
            for (name, [old, new]) in members {
                compare(&[path, &[name]].concat(), old, new, report);
            }
            return;
        }
        (Value::Set(old), Value::Set(new)) => {
            [list_items("removed", old.difference(new)), list_items("added", new.difference(old))].concat()
        }
        (Value::Absent, _) => vec![format!("added {}", new.summary())],
        (_, Value::Absent) => vec![format!("removed {}", old.summary())],
        (Value::Hidden(_), Value::Hidden(_)) => vec![format!("changed {new}")],
        // An order can change anywhere in a list, so neither is cut short.
        _ => vec![format!("was {old}"), format!("now {new}")],
    };
    report(path, details);
}

fn list_items<'a>(verb: &str, mut items: impl Iterator<Item = &'a Value<'a>>) -> Vec<String> {
    let mut lines =
        Vec::from_iter(items.by_ref().take(MOST_ITEMS_SHOWN).map(|item| format!("{verb} {item}")));
    lines.extend(Some(items.count()).filter(|more| *more > 0).map(|more| format!("{verb} {more} more")));
    lines
}
