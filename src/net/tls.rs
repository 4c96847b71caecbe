//! TLS over a stream, in either role.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::{Stream, Transport};

const ACCEPT_TIMEOUT: Duration = Duration::from_secs(10);

impl Transport for TlsStream<Stream> {
    fn has_hung_up(&self) -> bool {
        self.get_ref().0.has_hung_up()
    }

    fn unread_bytes(&self) -> usize {
        self.get_ref().0.unread_bytes()
    }

    fn reset_on_drop(&self) {
        self.get_ref().0.reset_on_drop();
    }
}

pub async fn accept(stream: Stream, config: Option<Arc<ServerConfig>>) -> io::Result<Stream> {
    let Some(config) = config else { return Ok(stream) };
    let handshake = tokio::time::timeout(ACCEPT_TIMEOUT, TlsAcceptor::from(config).accept(stream));
    Ok(Box::new(TlsStream::from(handshake.await??)))
}

/// The certificate must be for `host`.
pub async fn connect(stream: Stream, host: &str, config: Option<&Arc<ClientConfig>>) -> io::Result<Stream> {
    let Some(config) = config else { return Ok(stream) };
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    Ok(Box::new(TlsStream::from(Box::pin(TlsConnector::from(config.clone()).connect(name, stream)).await?)))
}
