//! Keeping a client on another host from looking local to a broker on this one.
//!
//! RabbitMQ lets its `loopback_users` in only over loopback, and tells nobody who they are. Where the rules do not
//! list them, the broker must be able to see that the client is remote.

use std::io::{self, ErrorKind};
use std::net::IpAddr;

use amq_protocol::types::FieldTable;

use crate::wire::handshake::rabbitmq_version;
use crate::wire::method::{Close, Code};

/// Earlier versions go by the address that they were reached at, whatever the connection's source.
const FIRST_TO_GO_BY_SOURCE: [u32; 3] = [4, 2, 6];

fn is_local(broker: IpAddr) -> bool {
    broker.to_canonical().is_loopback() || broker.is_unspecified()
}

/// The address to connect from, if the usual one would be loopback.
pub fn source(broker: IpAddr, own: impl FnOnce() -> io::Result<Vec<IpAddr>>) -> io::Result<Option<IpAddr>> {
    if !is_local(broker) {
        return Ok(None);
    }
    let source = own()?.into_iter().find(|own| own.is_ipv4() == broker.is_ipv4() && !own.is_loopback());
    let none =
        || io::Error::new(ErrorKind::AddrNotAvailable, "a remote client would look local to the broker");
    source.map(Some).ok_or_else(none)
}

pub fn own_addresses() -> io::Result<Vec<IpAddr>> {
    Ok(if_addrs::get_if_addrs()?.iter().map(if_addrs::Interface::ip).collect())
}

/// An error if the broker would take the client for a local one all the same.
pub fn check(broker: IpAddr, server_properties: &FieldTable) -> Result<(), Close> {
    if is_local(broker) && rabbitmq_version(server_properties).is_some_and(|it| it < FIRST_TO_GO_BY_SOURCE) {
        let text = "the broker would take this remote client for a local one; in keyway's rules, list the upstream's \
                    loopback_users or give it an address that is not loopback";
        return Err(Close::new(Code::NOT_ALLOWED, text));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use amq_protocol::types::LongString;

    use super::*;

    #[test]
    fn a_remote_client_never_reaches_the_broker_from_loopback() {
        let source = |broker: &str| {
            let own = || Ok(["127.0.0.1", "::1", "192.0.2.7"].map(|it| it.parse().unwrap()).into());
            let source = source(broker.parse().unwrap(), own);
            source.map(|source| source.map(|it| it.to_string())).map_err(|error| error.kind())
        };
        assert_eq!(source("127.0.0.1"), Ok(Some("192.0.2.7".into())));
        assert_eq!(source("0.0.0.0"), Ok(Some("192.0.2.7".into())));
        assert_eq!(source("192.0.2.9"), Ok(None));
        assert_eq!(source("::1"), Err(ErrorKind::AddrNotAvailable));
    }

    #[test]
    fn nor_a_local_broker_that_ignores_the_source() {
        let passes = |broker: &str, version: &str| {
            let mut properties = FieldTable::default();
            for (name, text) in [("product", "RabbitMQ"), ("version", version)] {
                properties.insert(name.into(), LongString::from(text).into());
            }
            check(broker.parse().unwrap(), &properties).is_ok()
        };
        let versions = ["3.10.8", "4.2.5", "4.2.6", "4.3.0-rc.1", "4.10.0"];
        assert_eq!(versions.map(|version| passes("127.0.0.1", version)), [false, false, true, true, true]);
        assert!(passes("192.0.2.9", "3.10.8"));
    }
}
