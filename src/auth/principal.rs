//! A client that has logged in, and the logins that keyway uses on its behalf.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use super::token::Token;
use crate::backend::link::LinkKey;
use crate::backend::{Budget, Purpose, Share};
use crate::config::Upstream;
use crate::policy::{Caller, Decision, Scratch, Snapshot, UnusableName, UpstreamId};
use crate::wire::address::Address;
use crate::wire::content::ContentHeader;
use crate::wire::handshake::Login;
use crate::wire::is_short_name;

pub struct Principal {
    /// The rules that `caller` belongs to.
    pub snapshot: Arc<Snapshot>,
    pub caller: Arc<Caller>,
    pub login: Login,
    /// What the client asked for, if it did.
    vhost: Option<String>,
    peer: IpAddr,
    shares: Shares,
}

/// Its tenant's shares of the budget, each looked up when it is first needed.
#[derive(Default)]
struct Shares {
    clients: OnceLock<Arc<Share>>,
    state: OnceLock<Arc<Share>>,
    by_upstream: OnceLock<Box<[OnceLock<Arc<Share>>]>>,
}

#[derive(Debug, thiserror::Error)]
pub enum LoginError {
    /// One text for both causes, so that it does not tell which tenants exist.
    #[error("login was refused: unknown tenant or wrong secret")]
    Unknown,
    #[error("the new secret is a token for another user")]
    OtherUser,
    #[error(transparent)]
    Name(#[from] UnusableName),
    #[error("access to vhost '{vhost}' refused for user '{user}'")]
    Vhost { vhost: String, user: String },
}

impl Principal {
    /// The password of a tenant without a secret is for the broker to check.
    pub fn admit(snapshot: Arc<Snapshot>, login: Login, peer: IpAddr) -> Result<Self, LoginError> {
        let named = snapshot.caller(&login.user);
        let has_right_secret = |caller: &Caller| caller.secret.is_some_and(|it| it.accepts(&login.password));
        let (caller, login) = match (named, Token::parse(&login.password)) {
            (Ok(Some(caller)), _) if has_right_secret(&caller) => {
                return Ok(Self::new(snapshot, caller, login, peer));
            }
            (_, Some(token)) => owner_of(&token, &login.password, &snapshot)?,
            (named, None) => {
                (named?.filter(|caller| caller.secret.is_none()).ok_or(LoginError::Unknown)?, login)
            }
        };
        Ok(Self::new(snapshot, caller, login, peer))
    }

    /// `secret` is a tenant's, or a token for the broker to check.
    pub fn admit_bearer(snapshot: Arc<Snapshot>, secret: &[u8], peer: IpAddr) -> Result<Self, LoginError> {
        let user = match snapshot.caller_with_secret(secret) {
            Some(caller) => caller.name.clone(),
            None if Token::parse(secret).is_some() => String::new(),
            None => return Err(LoginError::Unknown),
        };
        Self::admit(snapshot, Login { user, password: secret.to_vec() }, peer)
    }

    fn new(snapshot: Arc<Snapshot>, caller: Arc<Caller>, login: Login, peer: IpAddr) -> Self {
        Self { snapshot, caller, login, vhost: None, peer, shares: Shares::default() }
    }

    pub fn in_vhost(self, vhost: Option<String>) -> Result<Self, LoginError> {
        let principal = Self { vhost, ..self };
        let used = principal.vhost_on(principal.caller.home);
        let is_allowed = match &principal.caller.vhosts {
            Some(listed) => listed.iter().any(|vhost| vhost == used),
            None if principal.borrows_logins() => used == principal.home().vhost,
            None => is_short_name(used),
        };
        if is_allowed {
            return Ok(principal);
        }
        let vhost = principal.vhost.as_deref().unwrap_or(used).to_owned();
        Err(LoginError::Vhost { vhost, user: principal.login.user })
    }

    /// The same client under other rules.
    pub fn renewed(&self, snapshot: Arc<Snapshot>) -> Result<Self, LoginError> {
        Self::admit(snapshot, self.login.clone(), self.peer)?.in_vhost(self.vhost.clone())
    }

    /// For a client whose login `snapshot` turns away: the grants that its tenant has there, if it is still named.
    pub fn revoked_under(&self, snapshot: Arc<Snapshot>) -> Option<Self> {
        let caller = snapshot.caller(&self.caller.name).ok()?.filter(|it| snapshot.has_tenant(&it.name))?;
        Some(Self::new(snapshot, caller, self.login.clone(), self.peer))
    }

    pub fn with_password(&self, password: &[u8]) -> Result<Self, LoginError> {
        let login = Login::new(self.login.user.as_bytes(), password).map_err(|_| LoginError::Unknown)?;
        let next = Self::admit(self.snapshot.clone(), login, self.peer)?;
        if next.login.user != self.login.user || next.borrows_logins() != self.borrows_logins() {
            return Err(LoginError::OtherUser);
        }
        next.in_vhost(self.vhost.clone())
    }

    /// Whether keyway has checked the client itself, and so logs in to brokers with its own credentials.
    #[inline]
    pub fn borrows_logins(&self) -> bool {
        self.caller.secret.is_some()
    }

    /// For a publish that other rules have decided on. It goes past the decision cache, and counts nothing.
    #[cold]
    pub fn decide(&self, address: Address<'_>, header: &ContentHeader<'_>) -> Box<Decision> {
        let mut decision = Box::default();
        self.snapshot.decide(&self.caller, address, header, &mut Scratch::default(), &mut decision);
        decision
    }

    /// Whether the brokers get the login of a client on another host.
    pub fn is_remote(&self) -> bool {
        !self.borrows_logins() && !self.peer.to_canonical().is_loopback()
    }

    /// Whether `user_id` is its login name, or the one that its own messages show when it consumes them.
    pub fn is_called(&self, user_id: &[u8]) -> bool {
        [&self.login, self.login_on(self.caller.home)].iter().any(|login| login.user.as_bytes() == user_id)
    }

    /// Under a client's own login, only the broker knows its name and whether it may impersonate.
    #[inline]
    pub fn has_unchecked_user(&self, header: &ContentHeader<'_>) -> bool {
        header.user_id.is_some() && !self.borrows_logins()
    }

    pub fn home(&self) -> &Arc<Upstream> {
        self.snapshot.upstream(self.caller.home)
    }

    pub fn login_on(&self, upstream: UpstreamId) -> &Login {
        let own = self.snapshot.upstream(upstream).login.as_ref().filter(|_| self.borrows_logins());
        own.unwrap_or(&self.login)
    }

    pub fn vhost_on(&self, upstream: UpstreamId) -> &str {
        // Clients ask for `/` when their URL names no vhost. For a tenant with a secret, that means its home's.
        let lists_root = || self.caller.vhosts.as_ref().is_some_and(|all| all.iter().any(|it| it == "/"));
        let is_meant = |asked: &&String| *asked != "/" || !self.borrows_logins() || lists_root();
        let asked = self.vhost.as_ref().filter(|_| upstream == self.caller.home).filter(is_meant);
        asked.unwrap_or(&self.snapshot.upstream(upstream).vhost)
    }

    #[inline]
    pub fn share_of(&self, upstream: UpstreamId, budget: &Arc<Budget>) -> &Arc<Share> {
        let all = self
            .shares
            .by_upstream
            .get_or_init(|| self.snapshot.upstreams().map(|_| OnceLock::new()).collect());
        let purpose = || Purpose::Upstream(self.snapshot.upstream(upstream).name.clone());
        all[upstream.index()].get_or_init(|| budget.share(purpose(), &self.caller.name))
    }

    /// Of [`Purpose::Clients`].
    pub fn clients_share(&self, budget: &Arc<Budget>) -> &Arc<Share> {
        self.shares.clients.get_or_init(|| budget.share(Purpose::Clients, &self.caller.name))
    }

    /// Of [`Purpose::State`].
    pub fn state_share(&self, budget: &Arc<Budget>) -> &Arc<Share> {
        self.shares.state.get_or_init(|| budget.share(Purpose::State, &self.caller.name))
    }

    /// Whether each upstream's id means the same link under both.
    pub fn has_links_of(&self, other: &Self) -> bool {
        let [own, others] =
            [self, other].map(|it| it.snapshot.upstreams().map(move |(id, _)| it.link_key(id)));
        own.eq(others)
    }

    pub fn link_key(&self, upstream: UpstreamId) -> LinkKey {
        LinkKey {
            upstream: self.snapshot.upstream(upstream).clone(),
            login: self.login_on(upstream).clone(),
            vhost: self.vhost_on(upstream).to_owned(),
            is_foreign: !self.borrows_logins(),
            is_remote: self.is_remote(),
            only_for: None,
        }
    }
}

/// A broker ignores the login name beside a token, so the token's own name picks the tenant. It goes to the
/// broker too, where a password that only looks like a token then fails.
fn owner_of(token: &Token, password: &[u8], snapshot: &Snapshot) -> Result<(Arc<Caller>, Login), LoginError> {
    // Which claim holds the name is up to the home, and the home is up to the name.
    let names = snapshot
        .homes()
        .iter()
        .filter_map(|&home| Some((home, token.name(snapshot.upstream(home).name_claim.as_deref())?)));
    let (named, others): (Vec<_>, Vec<_>) = names.partition(|(_, name)| snapshot.has_tenant(name));
    // A tenant with a secret or another home must not be let in as `"*"`.
    for (home, name) in if named.is_empty() { others } else { named } {
        if let Some(caller) = snapshot.caller(name)?.filter(|it| it.home == home && it.secret.is_none()) {
            let login = Login::new(name.as_bytes(), password).map_err(|_| LoginError::Unknown)?;
            return Ok((caller, login));
        }
    }
    Err(LoginError::Unknown)
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::compile;

    const RULES: &str = r#"
        upstreams.eu.urls = ["amqp://keyway:own@eu/shop"]
        tenants.acme = { secret = "s3", unrestricted = true }
        tenants.both = { secret = "b", unrestricted = true, vhosts = ["shop", "test"] }
        tenants.test = { unrestricted = true, vhosts = ["test"] }
        tenants."*".unrestricted = true
    "#;

    fn token(claims: Value) -> String {
        [json!({"alg": "HS256"}), claims, json!("signature")]
            .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
            .join(".")
    }

    fn admit(user: &str, password: &str, peer: &str) -> Result<Principal, LoginError> {
        let login = Login::new(user.as_bytes(), password.as_bytes()).unwrap();
        Principal::admit(compile(RULES).unwrap().into(), login, peer.parse().unwrap())
    }

    fn on_broker(
        principal: Result<Principal, LoginError>,
        vhost: &str,
    ) -> Result<(String, String), LoginError> {
        let principal = principal?.in_vhost(Some(vhost.into()))?;
        let key = principal.link_key(principal.caller.home);
        Ok((key.login.user, key.vhost))
    }

    #[test]
    fn only_a_tenant_with_a_secret_is_lent_the_upstreams_login() {
        assert_eq!(on_broker(admit("acme", "s3", "::1"), "/").unwrap(), ("keyway".into(), "shop".into()));
        assert_eq!(on_broker(admit("zoe", "s3", "::1"), "/").unwrap(), ("zoe".into(), "/".into()));
        assert!(matches!(on_broker(admit("acme", "s3", "::1"), "other"), Err(LoginError::Vhost { .. })));
        assert!(matches!(admit("acme", "wrong", "::1"), Err(LoginError::Unknown)));
    }

    #[test]
    fn a_tenant_goes_only_to_the_vhosts_that_it_lists() {
        let vhost =
            |user, password, asked| on_broker(admit(user, password, "::1"), asked).ok().map(|it| it.1);
        let asked = ["/", "shop", "test", "other"];
        let some = |name: &str| Some(name.to_owned());
        assert_eq!(asked.map(|it| vhost("both", "b", it)), [some("shop"), some("shop"), some("test"), None]);
        assert_eq!(asked.map(|it| vhost("test", "own", it)), [None, None, some("test"), None]);
        assert!(admit("test", "own", "::1").unwrap().in_vhost(None).is_err());
    }

    #[test]
    fn a_token_names_its_tenant_whatever_the_login_name() {
        let tenant = |user, password: &str| {
            let principal = admit(user, password, "::1").ok()?;
            assert_eq!(principal.login.user, principal.caller.name);
            Some(principal.login.user)
        };
        for user in ["", "test", "acme"] {
            assert_eq!(tenant(user, &token(json!({"sub": "zoe", "client_id": "app"}))).unwrap(), "zoe");
            assert_eq!(tenant(user, &token(json!({"sub": 7, "client_id": "app"}))).unwrap(), "app");
            assert_eq!(tenant(user, &token(json!({}))).unwrap(), "unknown");
            assert_eq!(tenant(user, &token(json!({"sub": "acme"}))), None);
            assert_eq!(tenant(user, &token(json!({"sub": "zoe"})).replacen('.', ". ", 1)), None);
        }
        let twice = [r#"{"alg": "HS256"}"#, r#"{"sub": "zoe", "sub": "test"}"#, ""];
        assert_eq!(tenant("zoe", &twice.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join(".")), None);
        assert_eq!(tenant("test", "no.token.here").unwrap(), "test");
    }

    #[test]
    fn each_home_says_which_claim_is_the_name() {
        let rules = r#"
            upstreams.eu = { urls = ["amqp://eu"], name_claim = "azp" }
            upstreams.us.urls = ["amqp://us"]
            tenants.near = { home = "eu" }
            tenants."*" = { home = "us", unrestricted = true }"#;
        let tenant = |claims| {
            let admitted = Principal::admit_bearer(
                compile(rules).unwrap().into(),
                token(claims).as_bytes(),
                [127, 0, 0, 1].into(),
            );
            admitted.ok().map(|principal| principal.caller.name.clone())
        };
        assert_eq!(tenant(json!({"azp": "near", "sub": "4711"})).unwrap(), "near");
        assert_eq!(tenant(json!({"azp": "other", "sub": "4711"})).unwrap(), "4711");
        assert_eq!(tenant(json!({"azp": "other", "sub": "near"})), None);
    }

    #[test]
    fn a_new_token_must_be_for_the_same_tenant() {
        let principal = admit("", &token(json!({"sub": "zoe"})), "::1").unwrap();
        let renewed = |sub| principal.with_password(token(json!({"sub": sub, "exp": 1})).as_bytes());
        assert!(renewed("zoe").is_ok() && matches!(renewed("test"), Err(LoginError::OtherUser)));
    }

    #[test]
    fn only_a_login_that_is_passed_on_can_be_remote() {
        let is_remote = |user, peer| admit(user, "s3", peer).unwrap().is_remote();
        assert!(is_remote("zoe", "192.0.2.1"));
        assert!(!is_remote("zoe", "::ffff:127.0.0.1") && !is_remote("acme", "192.0.2.1"));
    }
}
