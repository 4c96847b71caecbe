//! A thread's working memory for publishes. Connections share it, so an idle one costs none.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use super::cache::DecisionCache;
use super::rate::{Bucket, Rates};
use super::rewrite::Rewriter;
use crate::auth::Principal;
use crate::backend::{Share, Shares};
use crate::metrics::Metrics;
use crate::policy::{Scratch, Snapshot};

pub struct WorkerScratch {
    /// What the cache counts into. The handle keeps another `Metrics` from getting the same address.
    metrics: Weak<Metrics>,
    pub(super) cache: DecisionCache,
    pub(super) rewriter: Rewriter,
    pub(super) limits: Limits,
    /// For encoding a content header that did not arrive as one.
    pub header: Vec<u8>,
}

/// The rate and the shares that the thread used last, so that most publishes find them without a lock.
#[derive(Default)]
pub(super) struct Limits {
    /// With the id of its caller.
    bucket: Option<(u64, Arc<Bucket>)>,
    /// By upstream, with the generation of their rules.
    shares: Option<(u64, Box<[Arc<Share>]>)>,
}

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
                limits: Limits::default(),
                header: Vec::new(),
            });
            worker.cache.begin_batch(metrics);
            work(worker)
        })
    }

    pub fn for_rules(&mut self) -> &mut Scratch {
        &mut self.cache.scratch
    }
}

impl Limits {
    /// `None` for a tenant with no rate.
    #[inline(always)]
    pub fn bucket(&mut self, principal: &Principal, rates: &Rates) -> Option<&Bucket> {
        let (rate, id) = (principal.caller.rate?, principal.caller.id);
        self.bucket.take_if(|known| known.0 != id);
        Some(&self.bucket.get_or_insert_with(|| (id, rates.bucket(principal, rate))).1)
    }

    #[inline]
    pub fn shares(&mut self, rules: &Snapshot, shares: &Shares) -> &[Arc<Share>] {
        if self.shares.as_ref().is_none_or(|known| known.0 != rules.generation) {
            let all = rules.upstreams().map(|(_, upstream)| shares.of(&upstream.name));
            self.shares = Some((rules.generation, all.collect()));
        }
        self.shares.as_ref().map_or(&[], |known| &known.1)
    }
}
