//! Which tenant a request is from, and charging the request to it.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;

use constant_time_eq::constant_time_eq;
use futures_util::future::poll_immediate;
use hyper::HeaderMap;
use hyper::body::Body;
use hyper::header::{AUTHORIZATION, HeaderValue};
use hyper::http::request::Parts;

use super::server::{Account, RequestBody};
use super::window_charge::WindowCharge;
use super::{Connection, Credentials, Problem};
use crate::auth::Principal;
use crate::backend::Purpose;
use crate::frontend::link_cache::LinkCache;
use crate::state::AppState;

/// The last caller on a connection. The next is nearly always the same.
#[derive(Default)]
pub struct Remembered {
    /// Its `Authorization`, the vhost that it asked for, and who that made it.
    pub last: Option<(HeaderValue, Option<String>, Arc<Principal>)>,
    pub links: LinkCache,
}

/// The sender of one request.
pub struct Caller<'a> {
    pub(super) connection: &'a Connection,
    pub principal: Arc<Principal>,
    pub headers: &'a HeaderMap,
    pub vhost: &'a Option<String>,
    /// Its connection's, if other requests can be open there.
    pub account: Option<Arc<Account>>,
}

impl<'a> Caller<'a> {
    pub(super) async fn of(
        connection: &'a Connection,
        head: &'a Parts,
        body: &RequestBody,
        vhost: &'a Option<String>,
    ) -> Result<(Self, WindowCharge), Problem> {
        let (headers, budget) = (&head.headers, &connection.app.budget);
        let mut login = pin!(authenticate(connection, headers, vhost));
        let Some(account) = body.account() else {
            return Ok((
                Self { connection, principal: login.await?, headers, vhost, account: None },
                WindowCharge::default(),
            ));
        };
        if body.is_refused() {
            return Err(Problem::too_many_streams());
        }
        let principal = match poll_immediate(&mut login).await {
            Some(principal) => principal?,
            None => {
                // Anyone can claim a tenant's name, so until the login holds this is charged to none.
                let mut unverified = WindowCharge::new(budget.share(Purpose::State, ""));
                unverified.cover_body(body.size_hint().upper().map_or(usize::MAX, |size| size as usize))?;
                login.await?
            }
        };
        account.move_to(principal.state_share(budget));
        let charge = WindowCharge::new(principal.state_share(budget).clone());
        Ok((Self { connection, principal, headers, vhost, account: Some(account.clone()) }, charge))
    }

    pub fn app(&self) -> &'a AppState {
        &self.connection.app
    }

    /// Moves to the rules that have come since it was authenticated.
    #[inline]
    pub async fn renew(&mut self) -> Result<(), Problem> {
        if !is_current(self.connection, &self.principal) {
            self.principal = Box::pin(authenticate(self.connection, self.headers, self.vhost)).await?;
        }
        Ok(())
    }

    /// So that a long wait does not keep old rules in memory.
    #[inline]
    pub async fn renewing_during<T>(&mut self, wait: impl Future<Output = T>) -> T {
        // Most waits end at once, and need no more than their own future.
        tokio::select! {
            biased;
            done = wait => done,
            never = async { Box::pin(self.keep_renewing()).await } => match never {},
        }
    }

    async fn keep_renewing(&mut self) -> Infallible {
        loop {
            let changed = self.app().changed();
            let _told_at_its_next_message = self.renew().await;
            changed.await;
        }
    }
}

/// A login that is the broker's to check is checked here too, before it can move a metric or learn a rule.
async fn authenticate(
    connection: &Connection,
    headers: &HeaderMap,
    vhost: &Option<String>,
) -> Result<Arc<Principal>, Problem> {
    let Connection { app, peer, remembered, .. } = connection;
    let authenticated = async {
        let principal = identify(connection, headers, vhost)?;
        if !principal.borrows_logins() {
            let link = remembered.lock().links.get(app, &principal, principal.caller.home).clone();
            Box::pin(link.verify()).await.map_err(|failure| Problem::of_failure(&failure, false))?;
        }
        Ok(principal)
    };
    let authenticated: Result<_, Problem> = authenticated.await;
    if authenticated.is_err() {
        // Or the link of a refused login would stay for as long as the connection.
        *remembered.lock() = Remembered::default();
    }
    if headers.contains_key(AUTHORIZATION) && authenticated.as_ref().is_err_and(Problem::is_failed_login) {
        Box::pin(app.throttle.after_failure(*peer)).await;
    }
    authenticated
}

fn is_current(connection: &Connection, principal: &Principal) -> bool {
    Arc::ptr_eq(&principal.snapshot, &connection.app.rules())
}

fn identify(
    connection: &Connection,
    headers: &HeaderMap,
    vhost: &Option<String>,
) -> Result<Arc<Principal>, Problem> {
    let header = headers.get(AUTHORIZATION).ok_or_else(Problem::no_credentials)?;
    let (mut remembered, app) = (connection.remembered.lock(), &connection.app);
    if let Some((known, known_vhost, principal)) = &remembered.last
        && constant_time_eq(known.as_bytes(), header.as_bytes())
        && known_vhost == vhost
        && is_current(connection, principal)
    {
        return Ok(principal.clone());
    }
    let principal = match Credentials::of(headers).ok_or_else(Problem::no_credentials)? {
        Credentials::Basic(login) => Principal::admit(app.snapshot(), login, connection.peer),
        Credentials::Bearer(secret) => Principal::admit_bearer(app.snapshot(), &secret, connection.peer),
    };
    let principal = Arc::new(principal?.in_vhost(vhost.clone())?);
    connection.names_span.call_once(|| _ = connection.span.record("tenant", &principal.caller.name));
    tracing::debug!(tenant = principal.caller.name, "client logs in");
    // A copy, since the request's own value keeps the whole read buffer alive.
    let header = HeaderValue::from_bytes(header.as_bytes()).map_err(|_| Problem::no_credentials())?;
    remembered.last = Some((header, vhost.clone(), principal.clone()));
    Ok(principal)
}
