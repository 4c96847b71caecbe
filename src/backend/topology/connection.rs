//! A short-lived lapin connection, with keyway's own login.

use std::time::Duration;

use lapin::protocol::AMQPError;
use lapin::runtime::default_runtime;
use lapin::tcp::{AsyncTcpStream, RustlsConnector};
use lapin::uri::{AMQPAuthority, AMQPUri, AMQPUserInfo};
use lapin::{Connection, ConnectionProperties, ErrorKind};
use tokio::time::{Instant, timeout};

use crate::backend::EndpointHealth;
use crate::config::{Endpoint, Upstream};

/// For connecting, and for each item.
const STEP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum LapinError {
    #[error("no answer in time")]
    TimedOut,
    #[error(transparent)]
    Failed(#[from] lapin::Error),
}

impl LapinError {
    /// The broker's own refusal, if it is one.
    pub fn refusal(&self) -> Option<&AMQPError> {
        let Self::Failed(error) = self else { return None };
        if let ErrorKind::ProtocolError(refusal) = error.kind() { Some(refusal) } else { None }
    }
}

impl From<LapinError> for String {
    fn from(error: LapinError) -> Self {
        error.to_string()
    }
}

pub async fn in_time<T>(step: impl Future<Output = lapin::Result<T>>) -> Result<T, LapinError> {
    Ok(timeout(STEP_TIMEOUT, step).await.map_err(|_| LapinError::TimedOut)??)
}

/// `None` for the dry run, where everything exists.
pub async fn connect(
    upstream: &Upstream,
    endpoint_health: &EndpointHealth,
) -> Result<Option<Connection>, LapinError> {
    let mut result = Ok(None);
    for endpoint in endpoint_health.put_last(&upstream.endpoints, Instant::now()) {
        let (Endpoint::Tcp { host, port, .. }, Some(login)) = (endpoint, &upstream.login) else {
            return Ok(None);
        };
        let userinfo =
            AMQPUserInfo { username: login.user.clone(), password: crate::key::text(&login.password) };
        let authority = AMQPAuthority { userinfo, host: host.clone(), port: *port };
        let uri = AMQPUri { authority, vhost: upstream.vhost.clone(), ..AMQPUri::default() };
        let properties = ConnectionProperties::default().with_connection_name("keyway declare".into());
        let runtime = default_runtime()?;
        let own_runtime = runtime.clone();
        let tls = upstream.tls_for(endpoint).cloned().map(RustlsConnector::from);
        let dial = async move |uri: AMQPUri, _| {
            let (AMQPAuthority { host, port, .. }, runtime) = (uri.authority, own_runtime.clone());
            let stream =
                AsyncTcpStream::connect(&runtime, runtime.to_socket_addrs((host.clone(), port))).await?;
            Ok(if let Some(tls) = &tls { stream.into_rustls(tls, &host).await? } else { stream })
        };
        result = in_time(Connection::connector(uri, runtime, dial, properties)).await.map(Some);
        if result.is_ok() {
            break;
        }
    }
    result
}
