//! Which tenant a request is from.

use std::sync::Arc;

use constant_time_eq::constant_time_eq;
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HeaderValue};

use super::{Connection, Credentials, Problem};
use crate::auth::Principal;
use crate::frontend::link_cache::LinkCache;

/// The last caller on a connection. The next is nearly always the same.
#[derive(Default)]
pub struct Remembered {
    /// Its `Authorization`, the vhost that it asked for, and who that made it.
    last: Option<(HeaderValue, Option<String>, Arc<Principal>)>,
    pub links: LinkCache,
}

impl Connection {
    /// A login that is the broker's to check is checked here too, before it can move a metric or learn a rule.
    pub(super) async fn authenticate(
        &self,
        headers: &HeaderMap,
        vhost: &Option<String>,
    ) -> Result<Arc<Principal>, Problem> {
        let authenticated = async {
            let principal = self.identify(headers, vhost)?;
            if !principal.borrows_logins() {
                let link =
                    self.remembered.lock().links.get(&self.app, &principal, principal.caller.home).cloned();
                let verified = Box::pin(async { link?.verify().await });
                verified.await.map_err(|failure| Problem::of_failure(&failure, &principal))?;
            }
            Ok(principal)
        };
        let authenticated: Result<_, Problem> = authenticated.await;
        if authenticated.is_err() {
            // Or the link of a refused login would stay, and count against the limit.
            *self.remembered.lock() = Remembered::default();
        }
        if headers.contains_key(AUTHORIZATION) && authenticated.as_ref().is_err_and(Problem::is_failed_login)
        {
            Box::pin(self.app.throttle.after_failure(self.peer)).await;
        }
        authenticated
    }

    pub(super) fn is_current(&self, principal: &Principal) -> bool {
        Arc::ptr_eq(&principal.snapshot, &self.app.rules())
    }

    /// The same caller, under the rules that have come since it was authenticated.
    pub(super) async fn current(
        &self,
        principal: Arc<Principal>,
        headers: &HeaderMap,
        vhost: &Option<String>,
    ) -> Result<Arc<Principal>, Problem> {
        if self.is_current(&principal) {
            Ok(principal)
        } else {
            Box::pin(self.authenticate(headers, vhost)).await
        }
    }

    fn identify(&self, headers: &HeaderMap, vhost: &Option<String>) -> Result<Arc<Principal>, Problem> {
        let header = headers.get(AUTHORIZATION).ok_or_else(Problem::no_credentials)?;
        let mut remembered = self.remembered.lock();
        if let Some((known, known_vhost, principal)) = &remembered.last
            && constant_time_eq(known.as_bytes(), header.as_bytes())
            && known_vhost == vhost
            && self.is_current(principal)
        {
            return Ok(principal.clone());
        }
        let principal = match Credentials::of(headers).ok_or_else(Problem::no_credentials)? {
            Credentials::Basic(login) => Principal::admit(self.app.snapshot(), login, self.peer),
            Credentials::Bearer(secret) => Principal::admit_bearer(self.app.snapshot(), &secret, self.peer),
        };
        let principal = Arc::new(principal?.in_vhost(vhost.clone())?);
        tracing::Span::current().record("tenant", &principal.caller.name);
        // A copy, since the request's own value keeps the whole read buffer alive.
        let header = HeaderValue::from_bytes(header.as_bytes()).map_err(|_| Problem::no_credentials())?;
        remembered.last = Some((header, vhost.clone(), principal.clone()));
        Ok(principal)
    }
}
