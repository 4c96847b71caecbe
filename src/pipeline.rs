//! What the AMQP and HTTP listeners both do with a publish.
//!
//! All connections share the [`AppState`], those of one thread share a [`WorkerScratch`], and each has an [`Principal`].

mod cache;
mod merge;
mod rate;
mod rewrite;
mod vet;

use std::cell::RefCell;
use std::sync::{Arc, Weak};

pub use cache::DecisionCache;
pub use merge::{Merge, Outcome};
pub use rate::{Bucket, Rates};
pub use rewrite::{Rewriter, changes_header, restore};
pub use vet::vet_for_link;

use crate::metrics::Metrics;

/// A thread's working memory for publishes. Connections share it, so an idle one costs none.
pub struct WorkerScratch {
    /// What the judge counts for. The handle keeps its address from being used again.
    metrics: Weak<Metrics>,
    pub cache: DecisionCache,
    pub rewriter: Rewriter,
    /// For a content header that did not arrive as one.
    pub header: Vec<u8>,
}

impl WorkerScratch {
    /// Lends the thread's worker for one batch of work.
    pub fn with<T>(metrics: &Arc<Metrics>, work: impl FnOnce(&mut Self) -> T) -> T {
        thread_local!(static SCRATCH: RefCell<Option<WorkerScratch>> = const { RefCell::new(None) });
        SCRATCH.with_borrow_mut(|worker| {
            worker.take_if(|worker| worker.metrics.as_ptr() != Arc::as_ptr(metrics));
            let worker = worker.get_or_insert_with(|| Self {
                metrics: Arc::downgrade(metrics),
                cache: DecisionCache::new(metrics),
                rewriter: Rewriter::default(),
                header: Vec::new(),
            });
            worker.cache.begin_batch(metrics);
            work(worker)
        })
    }
}
