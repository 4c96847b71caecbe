//! A line of the rules file, with a mark under a part of it and everything hidden that could be a secret.

use std::ops::Range;

/// Only the values of these fields are shown. A misspelt field may be a secret's, so the rest are hidden.
const HARMLESS: &[&str] = &[
    "admin",
    "alternate",
    "amqp",
    "broker_type",
    "burst",
    "declare",
    "deliver",
    "drain_delay",
    "drain_timeout",
    "except",
    "exchange",
    "expect",
    "forbid",
    "from",
    "home",
    "http",
    "internal",
    "key",
    "keys",
    "local",
    "loopback_users",
    "max_message_bytes",
    "max_words",
    "mode",
    "name",
    "name_claim",
    "normalize",
    "optional",
    "outcome",
    "per_second",
    "present",
    "publish_timeout",
    "queue",
    "queues",
    "reason",
    "replies",
    "tenant",
    "to",
    "type",
    "unrestricted",
    "upstream",
    "vhosts",
    "x-match",
    "keep_old",
];
const MOST_BEFORE: usize = 70;
const MOST_SHOWN: usize = 120;

pub fn render(text: &str, span: &Range<usize>, line_number: usize) -> String {
    let start = text.floor_char_boundary(span.start);
    let line_start = text[..start].rfind('\n').map_or(0, |end| end + 1);
    let line = text[line_start..].lines().next().unwrap_or_default();
    let column = text[line_start..start].chars().count();
    let skipped = column.saturating_sub(MOST_BEFORE);
    let shown: String = hide(line).into_iter().skip(skipped).take(MOST_SHOWN).collect();
    let marked = text[start..text.floor_char_boundary(span.end.max(start))].chars().count();
    let marks = "^".repeat(marked.min(shown.chars().count().saturating_sub(column - skipped)).max(1));
    let gutter = " ".repeat(line_number.to_string().len());
    format!(" {line_number} | {}\n {gutter} | {}{marks}\n", shown.trim_end(), " ".repeat(column - skipped))
}

/// Character for character, so that columns stay right. A comment is dropped.
fn hide(line: &str) -> Vec<char> {
    let mut chars: Vec<char> = line.chars().map(|c| if c.is_control() { ' ' } else { c }).collect();
    let trimmed = line.split('#').next().unwrap_or_default().trim();
    let is_header = trimmed.starts_with('[') && !trimmed.contains(['=', ',', ':', '@']);
    let (mut at, mut shows_values) = (0, is_header);
    while let Some(&first) = chars.get(at) {
        let is_quoted = matches!(first, '"' | '\'');
        let end = match first {
            '#' => break,
            _ if is_quoted => closing_quote(&chars, at),
            _ if is_punctuation(first) => {
                at += 1;
                continue;
            }
            _ => (at..chars.len())
                .find(|&index| is_punctuation(chars[index]) || chars[index] == '#')
                .unwrap_or(chars.len()),
        };
        let (inner, next) = if is_quoted { (at + 1..end, end + 1) } else { (at..end, end) };
        let token: String = chars[inner.clone()].iter().collect();
        // Base64 ends in `=` too, but then no value follows, or it stands where a value would.
        let mut after = chars.iter().skip(next).filter(|c| !c.is_whitespace());
        let starts_entry =
            chars[..at].iter().rfind(|c| !c.is_whitespace()).is_none_or(|c| "{,.".contains(*c))
                || token.starts_with('.');
        let is_key = starts_entry && after.next() == Some(&'=') && after.next().is_some_and(|c| *c != '=');
        if is_key && !token.contains([':', '@']) {
            shows_values = HARMLESS.contains(&token.rsplit('.').next().unwrap_or_default());
        } else if !shows_values || token.contains("://") || token.contains("-----") {
            chars[inner].fill('*');
        }
        at = next;
    }
    chars.truncate(at);
    chars
}

fn is_punctuation(c: char) -> bool {
    c.is_whitespace() || "=,[]{}".contains(c)
}

/// The end of the line, if there is none.
fn closing_quote(chars: &[char], opening: usize) -> usize {
    let mut at = opening + 1;
    while at < chars.len() && chars[at] != chars[opening] {
        at += if chars[at] == '\\' && chars[opening] == '"' { 2 } else { 1 };
    }
    at.min(chars.len())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_harmless_values_are_shown() {
        for (line, expected) in [
            (
                r#"a = { key = "x.#", pasword = "a\"b", home = 'eu' } # was hunter2"#,
                r#"a = { key = "x.#", pasword = "****", home = 'eu' } "#,
            ),
            (r#"  "amqp://u:p@h","#, r#"  "************","#),
            ("secret aHVudGVy== # typo", "****** ********== "),
            ("secret = aHVudGVyMg=", "secret = **********="),
            ("secret = hunter2", "secret = *******"),
            (r#"secret = "unclosed"#, r#"secret = "********"#),
            (r#"[tenants."a.b"]"#, r#"[tenants."a.b"]"#),
        ] {
            assert_eq!(String::from_iter(super::hide(line)), expected);
        }
    }
}
