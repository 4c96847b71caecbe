//! Each upstream's part of the budget, so that one which is slow or down cannot take it all.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Budget;

const OPTIONAL_BYTES: usize = 16 << 20;

pub struct Share {
    /// What waits on the upstream's links. It also counts against the whole budget.
    pub required: Arc<Budget>,
    /// Apart from the whole budget, so that a mirror which is down takes no room from anything else.
    pub optional: Arc<Budget>,
}

pub struct Shares {
    whole: Arc<Budget>,
    by_upstream: Mutex<HashMap<String, Arc<Share>>>,
}

impl Shares {
    pub fn new(whole: Arc<Budget>) -> Self {
        Self { whole, by_upstream: Mutex::default() }
    }

    pub fn of(&self, upstream: &str) -> Arc<Share> {
        let mut shares = self.by_upstream.lock();
        if let Some(share) = shares.get(upstream) {
            return share.clone();
        }
        shares.retain(|_, share| Arc::strong_count(share) > 1);
        let share = Share { required: self.whole.share(), optional: Budget::new(OPTIONAL_BYTES) };
        shares.entry(upstream.to_owned()).or_insert(share.into()).clone()
    }
}
