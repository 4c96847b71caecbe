//! An upstream's URLs and credentials, checked and taken apart.

use std::fmt;
use std::sync::Arc;

use percent_encoding::percent_decode_str;
use rustls::ClientConfig;
use url::{Host, Url};

use super::schema::{self, Text};
use super::tls::{BrokerTls, Loader};
use crate::wire::MAX_SHORT_STRING;
use crate::wire::handshake::Login;

/// Short enough to notice a silent broker within the default `publish_timeout`.
const DEFAULT_HEARTBEAT_SECONDS: u16 = 5;

const DEFAULT_WARM_CONNECTIONS: u16 = 32;

/// A named broker or cluster. Two equal values can share connections, also across a reload.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Upstream {
    pub name: String,
    /// Tried in order.
    pub endpoints: Vec<Endpoint>,
    pub vhost: String,
    /// keyway's own login. Of the tenants, only those that have a secret use it.
    pub login: Option<Login>,
    /// For the endpoints that are secure.
    pub tls: Option<BrokerTls>,
    /// How many closed clients' connections are kept for the next.
    pub warm_connections: usize,
    /// The claim of a token that is looked at first for a login name.
    pub name_claim: Option<String>,
    /// The broker's `loopback_users`, or `None` if the rules do not list them.
    pub loopback_users: Option<Vec<String>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Endpoint {
    Tcp {
        host: String,
        port: u16,
        is_secure: bool,
        heartbeat_seconds: u16,
    },
    /// The embedded dry run.
    Stdout,
}

impl Endpoint {
    pub fn is_same_place(&self, other: &Self) -> bool {
        self.to_string() == other.to_string()
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port, .. } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port, .. } => write!(f, "{host}:{port}"),
            Self::Stdout => f.write_str("stdout:"),
        }
    }
}

impl Upstream {
    /// Whether the user may log in only from this host. With no list that is `guest`, since a tunnel on the way to
    /// the broker would make any client look local.
    pub fn keeps_to_loopback(&self, user: &str) -> bool {
        self.loopback_users.as_ref().map_or(user == "guest", |users| users.iter().any(|it| it == user))
    }

    pub fn tls_for(&self, endpoint: &Endpoint) -> Option<&Arc<ClientConfig>> {
        self.tls
            .as_ref()
            .filter(|_| matches!(endpoint, Endpoint::Tcp { is_secure: true, .. }))
            .map(|tls| &tls.config)
    }

    /// The value is only meaningful if no problem was added.
    pub(super) fn load(name: &Text, section: &schema::Upstream, loader: &mut Loader<'_>) -> Self {
        let problems = &mut *loader.problems;
        let mut upstream = Self {
            name: name.get_ref().clone(),
            endpoints: Vec::new(),
            vhost: "/".into(),
            login: None,
            tls: None,
            warm_connections: section.warm_connections.unwrap_or(DEFAULT_WARM_CONNECTIONS).into(),
            name_claim: section.name_claim.as_ref().map(|claim| claim.get_ref().clone()),
            loopback_users: (section.loopback_users.as_ref())
                .map(|users| users.iter().map(|user| user.get_ref().clone()).collect()),
        };
        if section.urls.get_ref().is_empty() {
            problems.add(&section.urls, "an upstream needs at least one URL");
        }
        let (mut user, mut password) = (None, None);
        for text in section.urls.get_ref() {
            let Some(url) = problems.check(text, BrokerUrl::parse(text.get_ref())) else { continue };
            if !upstream.endpoints.is_empty() && url.vhost != upstream.vhost {
                problems.add(text, "every URL of an upstream must name the same vhost");
            }
            if !(agree(&mut user, url.user) && agree(&mut password, url.password)) {
                problems.add(text, "the URLs of an upstream cannot have different credentials");
            }
            upstream.vhost = url.vhost;
            upstream.endpoints.push(url.endpoint);
        }
        for (known, field) in [(&mut user, &section.user), (&mut password, &section.password)] {
            if let Some(field) = field
                && !agree(known, Some(field.get_ref().clone()))
            {
                problems.add(field, "the URL says otherwise; give credentials in one place");
            }
        }
        match (user, password) {
            (Some(user), Some(password)) => {
                upstream.login = problems.check(name, Login::new(user.as_bytes(), password.as_bytes()));
            }
            (None, None) if upstream.endpoints == [Endpoint::Stdout] => {
                upstream.login = Login::new(b"keyway", b"").ok()
            }
            (None, None) if !section.declare.is_empty() => {
                problems.add(name, "`declare` needs a `user` and `password`")
            }
            (None, None) => {}
            _ => problems.add(name, "an upstream needs both `user` and `password`, or neither"),
        }
        if upstream.endpoints.iter().any(|endpoint| matches!(endpoint, Endpoint::Tcp { is_secure: true, .. }))
        {
            upstream.tls = loader.broker(section.tls.as_ref().unwrap_or(&schema::BrokerTls::default()));
        } else if section.tls.is_some() {
            problems.add(name, "`tls` has no effect on an `amqp://` URL; write `amqps://`");
        }
        upstream
    }
}

/// Takes `given` if nothing is known yet. False if the two differ.
fn agree(known: &mut Option<String>, given: Option<String>) -> bool {
    given.is_none_or(|given| *known.get_or_insert_with(|| given.clone()) == given)
}

pub(super) fn check_url(text: &str) -> Result<(), String> {
    match BrokerUrl::parse(text)? {
        url if url.user.is_some() == url.password.is_some() => Ok(()),
        _ => Err("the URL needs both a user and a password, or neither".into()),
    }
}

struct BrokerUrl {
    endpoint: Endpoint,
    vhost: String,
    user: Option<String>,
    password: Option<String>,
}

impl BrokerUrl {
    /// Errors quote no part of the URL: with an unescaped `/` or `?`, a password can land in any.
    fn parse(text: &str) -> Result<Self, String> {
        const FORM: &str = "write `amqp://host:5672/%2F`, `amqps://…` or `stdout:`, and percent-encode any user and password";
        if text == "stdout:" {
            return Ok(Self { endpoint: Endpoint::Stdout, vhost: "/".into(), user: None, password: None });
        }
        if super::host_list::is_host_list(text) {
            return Err("this URL names several hosts; write one URL for each in `urls` of a rules file, \
                        and percent-encode a `,` or `;` that belongs to a login or a vhost"
                .into());
        }
        let url = Url::parse(text).map_err(|error| format!("bad URL ({error}); {FORM}"))?;
        let host = match (url.scheme(), url.host()) {
            ("amqp" | "amqps", Some(Host::Ipv6(address))) => address.to_string(),
            ("amqp" | "amqps", Some(host)) => host.to_string(),
            ("amqp" | "amqps", None) => return Err(format!("the URL has no host; {FORM}")),
            _ => return Err(format!("the URL's scheme is not supported; {FORM}")),
        };
        if url.fragment().is_some() || url.path().contains('@') {
            return Err(format!("bad URL; {FORM}"));
        }
        let mut heartbeat_seconds = DEFAULT_HEARTBEAT_SECONDS;
        for (name, value) in url.query_pairs() {
            heartbeat_seconds = (value.parse().ok().filter(|_| name == "heartbeat"))
                .ok_or("the only parameter that a URL can have is `heartbeat`, in whole seconds")?;
        }
        let decode = |part: &str| {
            percent_decode_str(part)
                .decode_utf8()
                .map(String::from)
                .map_err(|_| "the URL is not UTF-8 once decoded")
        };
        let vhost = match url.path() {
            "" | "/" => "/".to_owned(),
            path => decode(&path[1..])?,
        };
        if vhost.len() > MAX_SHORT_STRING || vhost.contains('\0') {
            return Err("the URL's vhost is longer than 255 bytes or holds a NUL".into());
        }
        let is_secure = url.scheme() == "amqps";
        Ok(Self {
            endpoint: Endpoint::Tcp {
                host,
                port: url.port().unwrap_or(if is_secure { 5671 } else { 5672 }),
                is_secure,
                heartbeat_seconds,
            },
            vhost,
            user: Some(decode(url.username())?).filter(|user| !user.is_empty()),
            password: url.password().map(decode).transpose()?,
        })
    }
}
