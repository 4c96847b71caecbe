//! The `Authorization` header, for the publish API and the admin listener alike.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::HeaderMap;
use hyper::header::AUTHORIZATION;

use crate::wire::handshake::Login;

pub enum Credentials {
    Basic(Login),
    Bearer(Vec<u8>),
}

impl Credentials {
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let (scheme, token) = str::from_utf8(headers.get(AUTHORIZATION)?.as_bytes()).ok()?.split_once(' ')?;
        if scheme.eq_ignore_ascii_case("bearer") {
            return Some(Self::Bearer(token.trim_start().into()));
        }
        let decoded = BASE64_STANDARD
            .decode(token.trim_start())
            .ok()
            .filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
        let mut parts = decoded.splitn(2, |&byte| byte == b':');
        Login::new(parts.next()?, parts.next()?).ok().map(Self::Basic)
    }

    pub fn secret(&self) -> &[u8] {
        match self {
            Self::Basic(login) => &login.password,
            Self::Bearer(secret) => secret,
        }
    }
}
