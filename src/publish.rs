//! What the AMQP and HTTP listeners both do with a publish.
//!
//! All connections share the [`Hub`], those of one thread share a [`Desk`], and each has an [`Identity`].

mod hub;
mod identity;
mod judge;
mod ledger;
mod link_cache;
mod merge;
mod rate;
mod rewrite;
mod throttle;
mod token;
mod vet;

use std::cell::RefCell;
use std::sync::{Arc, Weak};

pub use hub::Hub;
pub use identity::{Identity, LoginError};
pub use judge::Judge;
pub use ledger::{Ledger, OnReturn};
pub use link_cache::LinkCache;
pub use merge::{Merge, Outcome};
pub use rate::{Bucket, Rates};
pub use rewrite::{Rewriter, changes_header, restore};
pub use vet::vet_for_link;

use crate::insight::Insight;

/// A thread's working memory for publishes. Connections share it, so an idle one costs none.
pub struct Desk {
    /// What the judge counts for. The handle keeps its address from being used again.
    insight: Weak<Insight>,
    pub judge: Judge,
    pub rewriter: Rewriter,
    /// For a content header that did not arrive as one.
    pub header: Vec<u8>,
}

impl Desk {
    /// Lends the thread's desk for one batch of work.
    pub fn with<T>(insight: &Arc<Insight>, work: impl FnOnce(&mut Self) -> T) -> T {
        thread_local!(static DESK: RefCell<Option<Desk>> = const { RefCell::new(None) });
        DESK.with_borrow_mut(|desk| {
            desk.take_if(|desk| desk.insight.as_ptr() != Arc::as_ptr(insight));
            let desk = desk.get_or_insert_with(|| Self {
                insight: Arc::downgrade(insight),
                judge: Judge::new(insight),
                rewriter: Rewriter::default(),
                header: Vec::new(),
            });
            desk.judge.begin_batch(insight);
            work(desk)
        })
    }
}
