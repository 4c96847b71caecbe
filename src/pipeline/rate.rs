//! Each tenant's rate limit. A bucket outlives a reload that leaves its rate alone.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use governor::clock::Clock;
use governor::middleware::NoOpMiddleware;
use governor::state::{InMemoryState, NotKeyed};
use governor::{Quota, RateLimiter};
use parking_lot::Mutex;

use crate::auth::Principal;
use crate::config::schema::Rate;

/// Past so many, the full buckets are forgotten: a new one would be the same.
const MOST_IDLE_BUCKETS: usize = 4096;

/// Each bucket with the newest generation of the rules that has asked for it.
#[derive(Default)]
pub struct Rates(Mutex<HashMap<String, (u64, Arc<Bucket>)>>);

pub struct Bucket {
    rate: Rate,
    limiter: RateLimiter<NotKeyed, InMemoryState, TokioClock, NoOpMiddleware<Instant>>,
}

/// The clock that the rest of keyway reads, and that the simulator drives.
struct TokioClock;

impl Clock for TokioClock {
    type Instant = Instant;

    fn now(&self) -> Instant {
        tokio::time::Instant::now().into_std()
    }
}

impl Rates {
    pub fn bucket(&self, principal: &Principal, rate: Rate) -> Arc<Bucket> {
        let (caller, generation) = (&principal.caller, principal.snapshot.generation);
        let mut buckets = self.0.lock();
        // A client that is still on older rules must not put their bucket back, or the tenant would have two.
        if let Some((newest, bucket)) = buckets.get_mut(&caller.name)
            && (bucket.rate == rate || *newest > generation)
        {
            *newest = generation.max(*newest);
            return bucket.clone();
        }
        if buckets.len() >= MOST_IDLE_BUCKETS {
            buckets.retain(|_, (_, bucket)| Arc::strong_count(bucket) > 1 || !bucket.take_all());
        }
        let quota = Quota::per_second(rate.per_second).allow_burst(rate.burst.unwrap_or(rate.per_second));
        let bucket = Arc::new(Bucket { rate, limiter: RateLimiter::direct_with_clock(quota, TokioClock) });
        buckets.insert(caller.name.clone(), (generation, bucket.clone()));
        bucket
    }
}

impl Bucket {
    /// False, and it takes nothing, unless the bucket is full.
    fn take_all(&self) -> bool {
        self.limiter.check_n(self.rate.burst.unwrap_or(self.rate.per_second)).is_ok_and(|taken| taken.is_ok())
    }

    /// Takes one publish's worth, or says how long that will take to come in.
    pub fn take(&self) -> Result<(), Duration> {
        self.limiter.check().map_err(|until| until.wait_time_from(self.limiter.clock().now()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::compile;
    use crate::wire::handshake::Login;

    #[test]
    fn a_client_on_older_rules_shares_the_newer_bucket() {
        let [old, new] = [5, 7].map(|rate| {
            let rules = format!("upstreams.a.urls = ['stdout:']\ntenants.acme.rate.per_second = {rate}");
            let login = Login::new(b"acme", b"").unwrap();
            Principal::admit(compile(&rules).unwrap().into(), login, [127, 0, 0, 1].into()).unwrap()
        });
        let rates = Rates::default();
        let [first, second, third] =
            [&new, &old, &new].map(|principal| rates.bucket(principal, principal.caller.rate.unwrap()));
        assert!(Arc::ptr_eq(&first, &second) && Arc::ptr_eq(&first, &third));
    }
}
