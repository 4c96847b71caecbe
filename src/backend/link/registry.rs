//! The links that exist, so that publishers with the same upstream and login share one.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{Link, LinkKey};
use crate::backend::{Backends, Failure};
use crate::config::Upstream;

/// Links for logins that clients bring along. Those with keyway's own login are bounded by the rules.
const MAX_LINKS: usize = 1024;

pub struct Links {
    pub(super) open: Mutex<HashMap<LinkKey, Link>>,
    pub(super) backends: Arc<Backends>,
    pub(super) tasks: TaskTracker,
    pub(super) closing: CancellationToken,
}

impl Links {
    pub fn new(backends: Arc<Backends>) -> Arc<Self> {
        Arc::new(Self {
            open: Mutex::default(),
            backends,
            tasks: TaskTracker::new(),
            closing: CancellationToken::new(),
        })
    }

    /// The links to any other upstream close once their messages are settled.
    pub fn keep_only<'a>(&self, upstreams: impl Iterator<Item = &'a Arc<Upstream>>) {
        let current: Vec<_> = upstreams.collect();
        for (key, link) in self.open.lock().iter() {
            link.status.is_outdated.store(!current.contains(&&key.upstream), Relaxed);
        }
    }

    /// Closes the links and warm connections that an upstream has in reserve. False if there are none.
    pub fn make_room(&self, upstream: &str) -> bool {
        let open = self.open.lock();
        let spare = open
            .iter()
            .filter(|(key, link)| key.upstream.name == upstream && link.status.is_spare.load(Relaxed));
        let count = spare.inspect(|(_, link)| link.status.must_make_room.store(true, Relaxed)).count();
        self.backends.pool.make_room(upstream) || count > 0
    }

    pub(super) fn get_or_insert(
        &self,
        key: LinkKey,
        start: impl FnOnce(&LinkKey) -> Link,
    ) -> Result<Link, Failure> {
        let mut open = self.open.lock();
        if let Some(link) = open.get(&key) {
            return Ok(link.clone());
        }
        if open.len() >= MAX_LINKS && key.is_foreign {
            return Err(Failure::Unavailable(format!("keyway already has links for {MAX_LINKS} logins")));
        }
        let link = start(&key);
        open.insert(key, link.clone());
        Ok(link)
    }

    /// Ends once every link has settled its messages and closed.
    pub async fn close(&self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
