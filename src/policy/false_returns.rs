//! The messages that a broker returns although it has accepted them. keyway does not set `mandatory` on those.

use super::{Caller, Decision, Delivery, Snapshot, UpstreamId};
use crate::config::schema::ExchangeKind;
use crate::key::REPLY_ADDRESS;
use crate::wire::address::Address;
use crate::wire::content::{BCC, CC, ContentHeader};

impl Snapshot {
    /// Whether a delivery may reach an exchange of the delayed-message plugin, which returns what it keeps.
    #[inline]
    pub fn may_be_delayed(&self, caller: &Caller, decision: &Decision, header: &ContentHeader<'_>) -> bool {
        header.is_delayed
            && decision.decisive().any(|(delivery, to)| !self.never_delays(caller, delivery, to.exchange))
    }

    #[cold]
    fn never_delays(&self, caller: &Caller, delivery: &Delivery, exchange: &[u8]) -> bool {
        let declared = self.topologies[delivery.upstream.index()].exchanges.iter();
        let declared_type =
            declared.filter(|it| it.name.0.as_bytes() == exchange).map(|it| &it.kind.0).next();
        // A delayed exchange may have the `broker_type` that it routes by, but then it cannot be watched.
        let has_plain_type = || {
            let rules =
                self.exchanges.get(caller.view(), exchange).filter(|_| delivery.upstream == caller.home);
            rules.is_some_and(|rules| rules.broker_type.is_some() && rules.watch_returns)
        };
        exchange.is_empty()
            || exchange.starts_with(b"amq.")
            || declared_type.map_or_else(has_plain_type, |kind| ExchangeKind::named(kind).is_some())
    }
}

impl Decision {
    /// The deliveries whose answers decide whether the message was routed.
    fn decisive(&self) -> impl Iterator<Item = (&Delivery, Address<'_>)> {
        self.addressed().filter(|(delivery, _)| self.awaits(delivery, true))
    }

    /// The upstreams where it goes to a direct reply-to address. Before 4.2, RabbitMQ returns those although it delivers them.
    pub fn direct_replies(&self, header: &ContentHeader<'_>) -> impl Iterator<Item = UpstreamId> {
        let replies = self.decisive().filter(|(delivery, to)| {
            let lists = [CC, BCC]
                .into_iter()
                .filter(|_| delivery.copies.is_none())
                .filter_map(|name| header.copies(name));
            let mut keys = lists.flat_map(|keys| keys.strings()).chain([to.key]);
            to.exchange.is_empty() && keys.any(|key| key.starts_with(REPLY_ADDRESS))
        });
        replies.map(|(delivery, _)| delivery.upstream)
    }
}
