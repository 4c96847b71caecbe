//! The links that exist, so that publishers with the same upstream and login share one.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{Link, LinkKey};
use crate::backend::Backends;
use crate::config::Upstream;

/// The connections of links with logins that clients bring. Those with keyway's own login are bounded by the rules.
const MAX_LINKS: usize = 1024;

pub struct Links {
    pub(super) open: Mutex<HashMap<LinkKey, Link>>,
    pub(super) backends: Arc<Backends>,
    pub(super) tasks: TaskTracker,
    pub(super) closing: CancellationToken,
    slots: Arc<Semaphore>,
}

impl Links {
    pub fn new(backends: Arc<Backends>) -> Arc<Self> {
        Arc::new(Self {
            open: Mutex::default(),
            backends,
            tasks: TaskTracker::new(),
            closing: CancellationToken::new(),
            slots: Semaphore::new(MAX_LINKS).into(),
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
        let count = self.close_spare(|key| key.upstream.name == upstream);
        self.backends.pool.make_room(upstream) || count > 0
    }

    /// For a link that is about to dial. With none left, the spare ones close, so that there is one at the next try.
    pub(super) fn take_slot(&self, key: &LinkKey) -> Result<Option<OwnedSemaphorePermit>, String> {
        key.is_foreign.then(|| self.slots.clone().try_acquire_owned()).transpose().map_err(|_| {
            self.close_spare(|key| key.is_foreign);
            format!("keyway already has links for {MAX_LINKS} logins")
        })
    }

    fn close_spare(&self, is_meant: impl Fn(&LinkKey) -> bool) -> usize {
        let open = self.open.lock();
        let spare = open.iter().filter(|(key, link)| link.status.is_spare.load(Relaxed) && is_meant(key));
        spare.inspect(|(_, link)| link.status.must_make_room.store(true, Relaxed)).count()
    }

    pub(super) fn get_or_insert(&self, key: LinkKey, start: impl FnOnce(&LinkKey) -> Link) -> Link {
        self.open.lock().entry(key).or_insert_with_key(start).clone()
    }

    /// Ends once every link has settled its messages and closed.
    pub async fn close(&self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
