//! The tenants that have been taken off a shared link, each to a link of its own.
//!
//! When a broker closes a link over a message, it does not say which. So each tenant that had one in flight sends its own
//! again on its own link. Only the culprit's closes again, and no other tenant shares that from then on.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::time::Instant;

use super::batch::Batch;
use super::channels::IDLE;
use super::{Link, LinkKey, Links};

/// Each link with when it may be given up, since all that it was sent is settled by then.
#[derive(Default)]
pub struct Apart(HashMap<String, (Link, Instant)>);

impl Apart {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, tenant: &str, shared: &LinkKey, links: &Arc<Links>, now: Instant) {
        let key = LinkKey { only_for: Some(tenant.to_owned()), ..shared.clone() };
        self.0.entry(tenant.to_owned()).or_insert_with(|| (Link::get(links, key), now + IDLE));
    }

    /// Gives the batch back if its tenant is on the shared link.
    #[inline]
    pub fn forward(&mut self, batch: Batch, now: Instant) -> Option<Batch> {
        let Some((link, until)) = (!self.is_empty()).then(|| self.0.get_mut(&batch.caller.name)).flatten()
        else {
            return Some(batch);
        };
        *until = (now + batch.timeout + IDLE).max(*until);
        link.pass_on(Batch { is_shared: false, ..batch });
        None
    }

    pub fn expire(&mut self, now: Instant) {
        self.0.retain(|_, (_, until)| now < *until);
    }
}
