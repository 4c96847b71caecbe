//! What the connections to an upstream tell its probe, so that the probe need not keep dialing.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::config::Upstream;

/// An upstream's probe holds it, and so does each connection.
#[derive(Default)]
pub struct Contact {
    trouble: Notify,
}

#[derive(Default)]
pub struct Contacts(Mutex<HashMap<Arc<Upstream>, Weak<Contact>>>);

impl Contacts {
    pub fn of(&self, upstream: &Arc<Upstream>) -> Arc<Contact> {
        let mut contacts = self.0.lock();
        contacts.get(upstream).and_then(Weak::upgrade).unwrap_or_else(|| {
            let contact = Arc::default();
            contacts.retain(|_, contact| contact.strong_count() > 0);
            contacts.insert(upstream.clone(), Arc::downgrade(&contact));
            contact
        })
    }
}

impl Contact {
    /// A dial failed or a connection was lost. The probe finds out whether the whole upstream is down.
    pub fn report_trouble(&self) {
        self.trouble.notify_one();
    }

    pub(super) async fn trouble(&self) {
        self.trouble.notified().await;
    }

    /// For the probe: whether a connection is open, whose heartbeats would show an outage.
    pub(super) fn has_connections(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) > 1
    }
}
