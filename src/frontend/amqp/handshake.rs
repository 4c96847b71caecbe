//! A client's handshake, interleaved with the one to its home broker.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::types::FieldTable;
use tokio::time::Instant;

use super::connection::Connection;
use super::drain::successor;
use crate::auth::Principal;
use crate::backend::Failure;
use crate::backend::dial::{Dial, DialError, Opened};
use crate::backend::pool::{HomeInfo, PoolKey};
use crate::net::{HandshakeError, Socket, accept};
use crate::policy::Caller;
use crate::state::AppState;
use crate::wire::handshake::{self, Login, Tuning};
use crate::wire::method::{Close, Code, MethodId};

/// For each of the client's two turns. Time spent on the broker does not count.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Greeted {
    pub broker: Socket,
    pub connection: Connection,
    pub tenant: Arc<Caller>,
}

pub async fn greet(
    app: &Arc<AppState>,
    client: &mut Socket,
    peer: IpAddr,
) -> Result<Greeted, HandshakeError> {
    let start_ok = in_time(app, accept::start(client, server_properties(app).await)).await?;
    let login = Login::of(&start_ok).map_err(|error| refused(Code::ACCESS_REFUSED, error))?;
    let principal = Principal::admit(app.snapshot(), login, peer)
        .map_err(|error| refused(Code::ACCESS_REFUSED, error))?;
    tracing::Span::current().record("tenant", &principal.caller.name);
    let (client_properties, hears_blocked) = passed_on(start_ok.client_properties)?;
    let (upstream, pool) = (principal.home().clone(), &app.backends.pool);
    let login = principal.login_on(principal.caller.home).clone();
    let pool_key = PoolKey {
        upstream: upstream.clone(),
        login: login.clone(),
        is_remote: principal.is_remote(),
        client_properties: client_properties.clone(),
    };
    let mut dial = Dial::new(&upstream, &app.backends, &login, client_properties, principal.is_remote());

    // keyway has checked such a client itself, so a broker that refuses it need not be asked before the vhost is known.
    let before_refusal = || {
        let vhost = principal.borrows_logins().then(|| principal.vhost_on(principal.caller.home))?;
        dial.offer_before_refusal(vhost)
    };
    // The vhost comes last, so whether a warm connection fits is known only after the limits are agreed.
    let (offer, dialed) = match pool.offer(&pool_key).or_else(before_refusal) {
        Some(offer) => (offer, Ok(None)),
        None => match dial.log_in().await.map_err(|error| close_for(&principal, error)) {
            Ok(node) => (node.offer.clone(), Ok(Some(node))),
            Err(close) if close.is(Code::ACCESS_REFUSED) => return Err(HandshakeError::Refused(close)),
            // Java and pika take any close at this point for a bad password, and Spring then stops retrying.
            Err(close) => (handshake::usual_offer(), Err(close)),
        },
    };
    let (tune, vhost) = in_time(app, accept::tune(client, &offer)).await?;
    let at_open = |close: Close| HandshakeError::Refused(close.caused_by(MethodId::CONNECTION_OPEN));
    let principal =
        principal.in_vhost(Some(vhost)).map_err(|error| at_open(Close::new(Code::NOT_ALLOWED, error)))?;
    let dialed = dialed.map_err(at_open)?;

    // Both sides get the same limits, so frames and channel numbers pass as they are.
    let vhost = principal.vhost_on(principal.caller.home).into();
    let tuning = Tuning { channel_max: tune.channel_max, frame_max: tune.frame_max, vhost };
    let (info, mut broker) = match dialed.is_none().then(|| pool.take(&pool_key, &tuning)).flatten() {
        Some(warm) => warm,
        None => {
            let opened = dial
                .open(dialed, &tuning.vhost, |_| tuning.clone(), || app.links.make_room(&upstream.name))
                .await;
            let Opened { socket, endpoint, offer, logged_in, probe_signal } =
                opened.map_err(|error| at_open(close_for(&principal, error)))?;
            (Box::new(HomeInfo { pool_key, tuning, offer, endpoint, logged_in, probe_signal }), socket)
        }
    };
    broker.beating_during(app.backends.topologies.ensure(&upstream.name)).await;
    // A reload may have come meanwhile, and a client that it turns away must not get to publish first.
    let rules = app.snapshot();
    if !Arc::ptr_eq(&rules, &principal.snapshot)
        && let Err(cause) = successor(&principal, &rules, &info.endpoint)
    {
        pool.park(info, broker);
        return Err(at_open(cause.reason()));
    }
    accept::open(client)?;
    tracing::debug!(to = "Open", upstream = upstream.name, node = %info.endpoint, "client connection");
    Ok(Greeted {
        broker,
        tenant: principal.caller.clone(),
        connection: Connection::new(app.clone(), principal, info, hears_blocked),
    })
}

/// The client's properties for the broker, and whether it can be sent `connection.blocked`.
fn passed_on(mut properties: FieldTable) -> Result<(Box<[u8]>, bool), HandshakeError> {
    let hears_blocked = handshake::has_capability(&properties, "connection.blocked");
    handshake::add_capability(&mut properties, "connection.blocked");
    Ok((handshake::encoded(&properties)?, hears_blocked))
}

/// The server speaks before the client says who it is, so these are the first home's that has answered.
/// Just after the start, that is worth a short wait.
async fn server_properties(app: &AppState) -> FieldTable {
    let deadline = Instant::now() + Duration::from_secs(1);
    loop {
        let rules = app.snapshot();
        let mut homes = rules.homes().iter().map(|&home| rules.upstream(home));
        match homes.clone().find_map(|home| app.probes.server_properties(&home.name)) {
            Some(properties) => return properties,
            None if Instant::now() > deadline || homes.all(|home| app.probes.is_known_down(home)) => {
                return handshake::own_properties();
            }
            None => tokio::time::sleep(Duration::from_millis(5)).await,
        }
    }
}

async fn in_time<T>(
    app: &AppState,
    turn: impl Future<Output = Result<T, HandshakeError>>,
) -> Result<T, HandshakeError> {
    let turn = app.unless_closing(tokio::time::timeout(CLIENT_TIMEOUT, turn)).await;
    turn.ok_or_else(|| io::Error::other(Failure::SHUTTING_DOWN))?.map_err(io::Error::from)?
}

fn refused(code: Code, text: impl std::fmt::Display) -> HandshakeError {
    HandshakeError::Refused(Close::new(code, text))
}

fn close_for(principal: &Principal, error: DialError) -> Close {
    match error {
        DialError::Unacceptable(close) => close,
        DialError::Refused(close) | DialError::Full(close) if !principal.borrows_logins() => close,
        // Even if it is keyway's login that failed: a 403 would make the client doubt its own, and stop retrying.
        error => Close::new(
            Code::CONNECTION_FORCED,
            format!("upstream '{}' is unavailable: {error}", principal.home().name),
        ),
    }
}
