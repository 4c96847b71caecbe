//! Reading the name in a JSON Web Token that stands in a password's place. The broker checks the token.

use base64::Engine;
use base64::alphabet::URL_SAFE;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use serde::de::{Deserializer, Error, MapAccess, Visitor};
use serde_json::{Map, Value};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &URL_SAFE,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Where RabbitMQ looks for a name, and what it calls a user whose token has none.
const NAME_CLAIMS: [&str; 2] = ["sub", "client_id"];
const NAMELESS: &str = "unknown";

pub struct Token {
    /// `None` if they cannot be read.
    claims: Option<Map<String, Value>>,
}

impl Token {
    /// `None` for any other password.
    ///
    /// Only the header decides. A broker may accept the other two parts in spellings that keyway cannot
    /// read, and such a token must not pass for a password, whose login name would pick the tenant.
    pub fn parse(password: &[u8]) -> Option<Self> {
        let mut parts = password.splitn(3, |&byte| byte == b'.');
        let (header, claims, _signature) = (parts.next()?, parts.next()?, parts.next()?);
        let header: Map<_, _> = serde_json::from_slice(&BASE64.decode(header).ok()?).ok()?;
        let claims = || {
            serde_json::Deserializer::from_slice(&BASE64.decode(claims).ok()?).deserialize_map(Claims).ok()
        };
        header.contains_key("alg").then(|| Self { claims: claims() })
    }

    /// `None` if the claims cannot be read.
    pub fn name(&self, preferred_claim: Option<&str>) -> Option<&str> {
        let claims = self.claims.as_ref()?;
        let name = preferred_claim.into_iter().chain(NAME_CLAIMS).find_map(|name| claims.get(name)?.as_str());
        Some(name.unwrap_or(NAMELESS))
    }
}

/// It refuses a repeated name, since the broker might go by the other value.
struct Claims;

impl<'de> Visitor<'de> for Claims {
    type Value = Map<String, Value>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object of claims")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut claims = Map::new();
        while let Some((name, value)) = members.next_entry()? {
            if claims.insert(name, value).is_some() {
                return Err(Error::custom("a claim is repeated"));
            }
        }
        Ok(claims)
    }
}
