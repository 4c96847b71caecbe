//! A thread's working memory for publishes. Connections share it, so an idle one costs none.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use super::cache::DecisionCache;
use super::rate::{Bucket, Rates};
use super::rewrite::Rewriter;
use crate::auth::Principal;
use crate::metrics::Metrics;
use crate::policy::Scratch;

pub struct WorkerScratch {
    /// What the cache counts into. The handle keeps another `Metrics` from getting the same address.
    metrics: Weak<Metrics>,
    pub(super) cache: DecisionCache,
    pub(super) rewriter: Rewriter,
    pub(super) last_bucket: LastBucket,
}

/// The bucket that the thread used last, with the id of its caller, so that most publishes find theirs without a lock.
#[derive(Default)]
pub(super) struct LastBucket(Option<(u64, Arc<Bucket>)>);

impl WorkerScratch {
    /// Lends the thread's scratch for one batch of work.
    pub fn with<T>(metrics: &Arc<Metrics>, work: impl FnOnce(&mut Self) -> T) -> T {
        thread_local!(static SCRATCH: RefCell<Option<WorkerScratch>> = const { RefCell::new(None) });
        SCRATCH.with_borrow_mut(|worker| {
            worker.take_if(|worker| worker.metrics.as_ptr() != Arc::as_ptr(metrics));
            let worker = worker.get_or_insert_with(|| Self {
                metrics: Arc::downgrade(metrics),
                cache: DecisionCache::new(metrics),
                rewriter: Rewriter::default(),
                last_bucket: LastBucket::default(),
            });
            worker.cache.begin_batch(metrics);
            work(worker)
        })
    }

    pub fn for_rules(&mut self) -> &mut Scratch {
        &mut self.cache.scratch
    }
}

impl LastBucket {
    /// `None` for a tenant with no rate.
    #[inline(always)]
    pub fn get(&mut self, principal: &Principal, rates: &Rates) -> Option<&Bucket> {
        let (rate, id) = (principal.caller.rate?, principal.caller.id);
        self.0.take_if(|known| known.0 != id);
        Some(&self.0.get_or_insert_with(|| (id, rates.bucket(principal, rate))).1)
    }
}
