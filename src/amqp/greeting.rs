//! A client's handshake, interleaved with the one to its home broker.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use super::session::Session;
use crate::net::{HandshakeError, Socket, accept};
use crate::publish::{Hub, Identity};
use crate::upstream::dial::{self, DialError};
use crate::wire::handshake::{self, Login};
use crate::wire::method::{Close, Code, MethodId};

/// For each of the client's two turns. Time spent on the broker does not count.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_HEARTBEAT_SECONDS: u16 = 60;

pub async fn greet(
    hub: &Hub,
    client: &mut Socket,
    peer: IpAddr,
) -> Result<(Socket, Session), HandshakeError> {
    // The server speaks before the client says who it is, so these are the first home's that has answered.
    let properties = {
        let rules = hub.rules();
        rules.homes().iter().find_map(|&home| hub.probes.server_properties(&rules.upstream(home).name))
    };
    let start_ok =
        in_time(accept::start(client, properties.unwrap_or_else(handshake::own_properties))).await?;
    let login = Login::of(&start_ok).map_err(|error| refused(Code::ACCESS_REFUSED, error))?;
    let identity =
        Identity::admit(hub.snapshot(), login, peer).map_err(|error| refused(Code::ACCESS_REFUSED, error))?;

    let home = identity.caller.home;
    let broker = dial::greet(identity.home()).await.map_err(|error| unavailable(&identity, error))?;
    let broker = broker.log_in(identity.login_on(home), start_ok.client_properties).await;
    let broker = broker.map_err(|error| unavailable(&identity, error))?;

    let mut offer = broker.offer.clone();
    offer.heartbeat = if offer.heartbeat == 0 { DEFAULT_HEARTBEAT_SECONDS } else { offer.heartbeat };
    let (tune, vhost) = in_time(accept::tune(client, &offer)).await?;
    let identity = identity.in_vhost(Some(vhost)).map_err(|error| {
        HandshakeError::Refused(Close::new(Code::NOT_ALLOWED, error).caused_by(MethodId::CONNECTION_OPEN))
    })?;

    // Both sides get the same limits, so frames and channel numbers pass as they are.
    let endpoint = broker.endpoint.clone();
    let broker = broker.open(tune.channel_max, tune.frame_max, identity.vhost_on(home)).await;
    let broker = broker.map_err(|error| unavailable(&identity, error))?;
    hub.topologies.ensure(&identity.home().name).await;
    accept::open(client)?;
    tracing::debug!(%peer, tenant = identity.caller.name, "client connected");
    Ok((broker, Session::new(hub, identity, endpoint, &tune)))
}

async fn in_time<T>(turn: impl Future<Output = Result<T, HandshakeError>>) -> Result<T, HandshakeError> {
    tokio::time::timeout(CLIENT_TIMEOUT, turn).await.map_err(io::Error::from)?
}

fn refused(code: Code, text: impl std::fmt::Display) -> HandshakeError {
    HandshakeError::Refused(Close::new(code, text))
}

fn unavailable(identity: &Identity, error: DialError) -> HandshakeError {
    match error {
        DialError::Refused(close) if !identity.borrows_logins() => HandshakeError::Refused(close),
        // It is keyway's login that failed. A 403 would tell the client to doubt its own, and to stop retrying.
        error => refused(
            Code::CONNECTION_FORCED,
            format!("upstream '{}' is unavailable: {error}", identity.home().name),
        ),
    }
}
