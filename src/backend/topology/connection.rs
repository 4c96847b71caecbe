//! A short-lived lapin connection, with keyway's own login.

use std::time::Duration;

use lapin::runtime::default_runtime;
use lapin::tcp::{AsyncTcpStream, RustlsConnector};
use lapin::uri::{AMQPAuthority, AMQPUri, AMQPUserInfo};
use lapin::{Connection, ConnectionProperties};
use tokio::time::{Instant, timeout};

use crate::backend::EndpointHealth;
use crate::config::{Endpoint, Upstream};

/// For connecting, and for each item.
const STEP_TIMEOUT: Duration = Duration::from_secs(5);

/// The error of a step that took longer.
pub const NO_ANSWER: &str = "no answer in time";

pub async fn in_time<T>(step: impl Future<Output = lapin::Result<T>>) -> Result<T, String> {
    timeout(STEP_TIMEOUT, step).await.map_err(|_| NO_ANSWER)?.map_err(|error| error.to_string())
}

/// `None` for the dry run, where everything exists.
pub async fn connect(
    upstream: &Upstream,
    endpoint_health: &EndpointHealth,
) -> Result<Option<Connection>, String> {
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
        let runtime = default_runtime().map_err(|error| error.to_string())?;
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
