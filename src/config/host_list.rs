//! Recognizing several hosts in one URL, as other AMQP clients take them.
//!
//! A URL parser reads such a list as one odd host, password or vhost, so the text is looked at first.

use std::net::Ipv4Addr;

const PUNCTUATION: [char; 3] = [',', ';', '|'];

pub fn is_host_list(url: &str) -> bool {
    let url = url.trim().to_ascii_lowercase();
    let starts_url = |piece: &str| piece.starts_with("amqp://") || piece.starts_with("amqps://");
    let Some((_, rest)) = url.split_once("://") else { return false };
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let (login, host) = authority.rsplit_once('@').unwrap_or(("", authority));
    url.split(is_separator).skip(1).any(starts_url)
        || host.contains(is_separator)
        || login_holds_host(login)
        || path_holds_host(path)
}

fn is_separator(character: char) -> bool {
    PUNCTUATION.contains(&character) || character.is_whitespace()
}

/// In `user:password@one,user:password@two`, all before the last `@` reads as the login.
fn login_holds_host(login: &str) -> bool {
    cuts(login, is_separator).any(|(before, after)| match before.rsplit_once('@') {
        Some((user, host)) => is_host(host) && (after.contains(':') || after == user),
        None => is_host(before) && before.contains(['.', ':']) && after.contains(':'),
    })
}

/// In `one/shop,two/shop`, all after the first `/` reads as the vhost. A plain `sales,eu` may really be one.
fn path_holds_host(path: &str) -> bool {
    cuts(path, |character| PUNCTUATION.contains(&character)).any(|(before, after)| {
        let next = after.split(PUNCTUATION).next().unwrap_or_default().trim();
        let host = next.split(['/', '?']).next().unwrap_or_default();
        matches!(before, "/" | "//" | "/%2f")
            || next.contains('@')
            || host.parse::<Ipv4Addr>().is_ok()
            || (is_host(host) && next.contains([':', '/']))
    })
}

/// The text before and after each separator.
fn cuts(text: &str, is_separator: fn(char) -> bool) -> impl Iterator<Item = (&str, &str)> {
    text.match_indices(is_separator).map(|(at, separator)| (&text[..at], &text[at + separator.len()..]))
}

/// A name or an address, with or without a port.
fn is_host(text: &str) -> bool {
    let host = match text.rsplit_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok() => host,
        _ => text,
    };
    let is_name = !host.is_empty() && host.chars().all(|it| it.is_ascii_alphanumeric() || "-._".contains(it));
    is_name || (host.starts_with('[') && host.ends_with(']'))
}
