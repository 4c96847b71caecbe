//! TLS over a TCP stream, in either role.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, Empty};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

const ACCEPT_TIMEOUT: Duration = Duration::from_secs(10);

pub trait ReadWrite: AsyncRead + AsyncWrite + Send + Unpin {
    /// `None` for a stream in memory.
    fn tcp(&self) -> Option<&TcpStream> {
        None
    }
}

impl ReadWrite for DuplexStream {}

impl ReadWrite for Empty {}

impl ReadWrite for TcpStream {
    fn tcp(&self) -> Option<&TcpStream> {
        Some(self)
    }
}

impl ReadWrite for TlsStream<TcpStream> {
    fn tcp(&self) -> Option<&TcpStream> {
        Some(self.get_ref().0)
    }
}

/// With or without TLS.
pub type Stream = Box<dyn ReadWrite>;

pub async fn accept(stream: TcpStream, config: Option<Arc<ServerConfig>>) -> io::Result<Stream> {
    let Some(config) = config else { return Ok(Box::new(stream)) };
    let handshake = tokio::time::timeout(ACCEPT_TIMEOUT, TlsAcceptor::from(config).accept(stream));
    Ok(Box::new(TlsStream::from(handshake.await??)))
}

/// The certificate must be for `host`.
pub async fn connect(
    stream: TcpStream,
    host: &str,
    config: Option<&Arc<ClientConfig>>,
) -> io::Result<Stream> {
    let Some(config) = config else { return Ok(Box::new(stream)) };
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    Ok(Box::new(TlsStream::from(Box::pin(TlsConnector::from(config.clone()).connect(name, stream)).await?)))
}
