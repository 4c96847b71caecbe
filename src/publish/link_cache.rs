//! The links that one connection has used, so that finding one again takes no lock.

use std::sync::Arc;

use super::{Hub, Identity};
use crate::policy::UpstreamId;
use crate::upstream::{Budget, Failure, Link, Parcel};

#[derive(Default)]
pub struct LinkCache {
    /// Whom the links are for. It is weak so as not to keep old rules alive.
    owner: std::sync::Weak<Identity>,
    links: Vec<(UpstreamId, Link)>,
}

impl LinkCache {
    pub fn get(
        &mut self,
        hub: &Hub,
        identity: &Arc<Identity>,
        upstream: UpstreamId,
    ) -> Result<&Link, Failure> {
        if self.owner.as_ptr() != Arc::as_ptr(identity) {
            *self = Self { owner: Arc::downgrade(identity), links: Vec::new() };
        }
        Ok(match self.links.iter().position(|known| known.0 == upstream) {
            Some(index) => &self.links[index].1,
            None => &self.links.push_mut((upstream, hub.links.get(identity.link_key(upstream))?)).1,
        })
    }

    /// Gives the upstream's share of the budget if this used it up. The sender must then wait for room in it.
    pub fn send(
        &mut self,
        hub: &Hub,
        identity: &Arc<Identity>,
        upstream: UpstreamId,
        parcel: Box<Parcel>,
    ) -> Option<Arc<Budget>> {
        match self.get(hub, identity, upstream) {
            Ok(link) => {
                let is_required = !parcel.is_optional;
                link.send(parcel);
                link.full_share().filter(|_| is_required).cloned()
            }
            Err(failure) => {
                parcel.fail(failure);
                None
            }
        }
    }
}
