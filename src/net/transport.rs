//! The byte streams under a connection, and the network that they come from. The simulator has its own of both.

use std::io;
use std::net::{IpAddr, SocketAddr};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, Empty, Interest, Ready};
use tokio::net::{TcpSocket, TcpStream};

/// With or without TLS.
pub type Stream = Box<dyn Transport>;

/// What keyway asks of a socket besides reading and writing. The defaults suit a pipe in memory.
pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin {
    /// Whether the peer's close has arrived, although some of its data may be unread.
    fn has_hung_up(&self) -> bool {
        false
    }

    /// How many bytes have arrived that were not read yet.
    fn unread_bytes(&self) -> usize {
        0
    }

    /// Makes the drop that follows reset the connection, so that the peer's next write fails.
    fn reset_on_drop(&self) {}
}

/// How brokers are found and reached.
pub trait Network: Send + Sync {
    fn resolve<'a>(&'a self, host: &'a str, port: u16) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>>;

    /// From `source`, if there is one.
    fn connect(&self, address: SocketAddr, source: Option<IpAddr>) -> BoxFuture<'_, io::Result<Stream>>;
}

/// The operating system's network.
pub struct Tcp;

impl Network for Tcp {
    fn resolve<'a>(&'a self, host: &'a str, port: u16) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>> {
        Box::pin(async move { Ok(tokio::net::lookup_host((host, port)).await?.collect()) })
    }

    fn connect(&self, address: SocketAddr, source: Option<IpAddr>) -> BoxFuture<'_, io::Result<Stream>> {
        Box::pin(async move {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_nodelay(true)?;
            source.into_iter().try_for_each(|source| socket.bind((source, 0).into()))?;
            Ok(Box::new(socket.connect(address).await?) as Stream)
        })
    }
}

impl Transport for TcpStream {
    fn has_hung_up(&self) -> bool {
        let ready = self.ready(Interest::READABLE).now_or_never();
        ready.is_some_and(|ready| ready.is_err() || ready.is_ok_and(Ready::is_read_closed))
    }

    fn unread_bytes(&self) -> usize {
        rustix::io::ioctl_fionread(self).map_or(0, |bytes| bytes as usize)
    }

    fn reset_on_drop(&self) {
        let _closes_either_way = self.set_zero_linger();
    }
}

impl Transport for DuplexStream {}

impl Transport for Empty {}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_broker_sees_the_chosen_source() {
        let broker = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let source = IpAddr::from([127, 0, 0, 7]);
        let _stream = Tcp.connect(broker.local_addr().unwrap(), Some(source)).await.unwrap();
        assert_eq!(broker.accept().await.unwrap().1.ip(), source);
    }
}
