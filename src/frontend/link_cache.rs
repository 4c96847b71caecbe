//! The links that one connection has used, so that finding one again takes no lock.
//!
//! A new secret or a reload can give the connection another link to the same broker. What it sends then
//! waits until its messages on the old one are settled, so that none is overtaken.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio_util::task::TaskTracker;

use crate::auth::Principal;
use crate::backend::link::{Batch, Link, OutboundMessages, Reply};
use crate::policy::UpstreamId;
use crate::state::AppState;

#[derive(Default)]
pub struct LinkCache {
    /// Whom the links are for. It is weak so as not to keep old rules alive.
    owner: Weak<Principal>,
    links: Vec<(UpstreamId, Used)>,
    /// Those of earlier owners that still had messages out.
    earlier: Vec<Used>,
}

struct Used {
    /// The tenant, the upstream and the vhost. Order is kept for each.
    way: [String; 3],
    link: Link,
    /// It moves on only while nothing is out, since two periods' channels keep no order.
    period: u64,
    /// It has a token out for each of this connection's batches.
    unsettled: TaskTracker,
}

impl LinkCache {
    pub fn get(&mut self, app: &AppState, principal: &Arc<Principal>, upstream: UpstreamId) -> &Link {
        &self.find(app, principal, upstream).link
    }

    pub fn send(
        &mut self,
        app: &AppState,
        principal: &Arc<Principal>,
        upstream: UpstreamId,
        messages: OutboundMessages,
        reply: Reply,
        waited: Duration,
    ) {
        // A message that has waited for room is not sent with too little time left for its confirm.
        let whole = principal.snapshot.limits.publish_timeout;
        let timeout = whole.saturating_sub(waited).max(whole / 4);
        let used = self.find(app, principal, upstream);
        if used.unsettled.is_empty() {
            used.period = used.link.period();
        }
        used.link.send(Batch {
            period: used.period,
            caller: principal.caller.clone(),
            is_shared: principal.borrows_logins() && principal.snapshot.count_secrets() > 1,
            timeout,
            unsettled: used.unsettled.token(),
            reply,
            messages,
        });
    }

    fn find(&mut self, app: &AppState, principal: &Arc<Principal>, upstream: UpstreamId) -> &mut Used {
        if self.owner.as_ptr() != Arc::as_ptr(principal) {
            self.owner = Arc::downgrade(principal);
            self.earlier.extend(self.links.drain(..).map(|(_, used)| used));
            self.earlier.retain(|used| !used.unsettled.is_empty());
        }
        if let Some(index) = self.links.iter().position(|known| known.0 == upstream) {
            return &mut self.links[index].1;
        }
        let key = principal.link_key(upstream);
        let way = [&principal.caller.name, &key.upstream.name, &key.vhost].map(String::clone);
        let (link, unsettled) = (Link::get(&app.links, key), TaskTracker::new());
        let earlier = self.earlier.iter().position(|used| used.way == way);
        let used = match earlier.map(|index| self.earlier.swap_remove(index)) {
            None => Used { way, period: link.period(), link, unsettled },
            Some(earlier) if earlier.link.is_same(&link) => earlier,
            Some(earlier) => {
                // The token makes a third link wait for the first too.
                let token = unsettled.token();
                let link = link.after(async move {
                    earlier.unsettled.close();
                    earlier.unsettled.wait().await;
                    drop(token);
                });
                Used { way, period: link.period(), link, unsettled }
            }
        };
        &mut self.links.push_mut((upstream, used)).1
    }
}
