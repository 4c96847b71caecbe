//! Dividing the threads' time between tenants, however many connections each has.
//!
//! Once a tenant has worked for a slice of time, its connections queue up, and the first lets every other task run before
//! it starts the next slice. That needs no timer, so a tenant that is alone keeps all of its speed. Only after a step
//! that took many slices does it rest, since the others may need several turns to answer one client.
//!
//! Tenants whose single steps are costly also queue up with each other, so that many of them cost the rest no more than one.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_util::sync::ReusableBoxFuture;

const SLICE: Duration = Duration::from_millis(2);
/// Far more than any read of ordinary messages takes.
const COSTLY_STEP: Duration = Duration::from_millis(1);
const LONG_STEP: Duration = Duration::from_millis(12);
/// A step can look far longer than it was, if the process was stopped meanwhile.
const LONGEST_REST: Duration = Duration::from_millis(250);

/// For the tenants with costly steps.
#[derive(Default)]
pub struct CostlyQueue {
    /// Those that have made one wait here. One for each thread may leave at a time.
    places: OnceLock<Semaphore>,
    /// Whether one has been made since every task had its turn. Until then, any tenant's next step could be another.
    is_spent: AtomicBool,
    next: tokio::sync::Mutex<()>,
}

/// One tenant's.
#[derive(Default)]
pub struct Meter {
    costly: Arc<CostlyQueue>,
    spent_nanos: AtomicU64,
    /// 0 unless one was costly.
    longest_step_nanos: AtomicU64,
    queue: tokio::sync::Mutex<()>,
}

/// One task's place in its tenant's queue.
pub struct Metered {
    meter: Arc<Meter>,
    /// It keeps its allocation from one wait to the next.
    wait: Option<ReusableBoxFuture<'static, ()>>,
    is_waiting: bool,
}

impl CostlyQueue {
    async fn rest(&self, step: Duration) {
        let places = || Semaphore::new(Handle::current().metrics().num_workers());
        let _place = self.places.get_or_init(places).acquire().await;
        match step >= LONG_STEP {
            true => tokio::time::sleep(step.min(LONGEST_REST)).await,
            false => tokio::task::yield_now().await,
        }
    }

    async fn next_turn(&self) {
        let _first = self.next.lock().await;
        if self.is_spent.load(Relaxed) {
            tokio::task::yield_now().await;
            self.is_spent.store(false, Relaxed);
        }
    }
}

impl Meter {
    pub fn new(costly: Arc<CostlyQueue>) -> Self {
        Self { costly, ..Self::default() }
    }

    fn is_spent(&self) -> bool {
        self.spent_nanos.load(Relaxed) >= SLICE.as_nanos() as u64
    }

    async fn next_slice(self: Arc<Self>) {
        let _first = self.queue.lock().await;
        if self.is_spent() {
            match Duration::from_nanos(self.longest_step_nanos.swap(0, Relaxed)) {
                Duration::ZERO => tokio::task::yield_now().await,
                step => self.costly.rest(step).await,
            }
            self.spent_nanos.store(0, Relaxed);
        }
        self.costly.next_turn().await;
    }
}

impl Metered {
    pub fn new(meter: Arc<Meter>) -> Self {
        Self { meter, wait: None, is_waiting: false }
    }

    #[inline]
    pub fn may_work(&self) -> bool {
        !self.is_waiting && !self.meter.is_spent() && !self.meter.costly.is_spent.load(Relaxed)
    }

    pub fn add(&self, spent: Duration) {
        self.meter.spent_nanos.fetch_add(spent.as_nanos() as u64, Relaxed);
        if spent >= COSTLY_STEP {
            self.meter.longest_step_nanos.fetch_max(spent.as_nanos() as u64, Relaxed);
            self.meter.costly.is_spent.store(true, Relaxed);
        }
    }

    /// From now on [`Metered::poll_queue`] must be called at each wake-up, or the tenant's other tasks would wait too.
    pub fn join_queue(&mut self) {
        if !std::mem::replace(&mut self.is_waiting, true) {
            let wait = self.meter.clone().next_slice();
            match &mut self.wait {
                Some(reused) => reused.set(wait),
                None => self.wait = Some(ReusableBoxFuture::new(wait)),
            }
        }
    }

    #[inline]
    pub fn is_queued(&self) -> bool {
        self.is_waiting
    }

    #[inline]
    pub fn poll_queue(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(wait) = self.wait.as_mut().filter(|_| self.is_waiting) {
            ready!(wait.poll(cx));
            self.is_waiting = false;
        }
        Poll::Ready(())
    }

    /// Counts the time of each poll of `work`, which must yield now and then.
    pub async fn run<T>(mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|cx| {
            if !self.may_work() {
                self.join_queue();
                ready!(self.poll_queue(cx));
            }
            let started = Instant::now();
            let polled = work.as_mut().poll(cx);
            self.add(started.elapsed());
            polled
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_tenant_rests_only_after_a_long_step() {
        for (step, rest) in [(3, 0), (40, 40), (9000, 250)] {
            let (metered, started) = (Metered::new(Arc::default()), Instant::now());
            metered.add(Duration::from_millis(step));
            metered.run(async {}).await;
            assert_eq!(started.elapsed(), Duration::from_millis(rest));
        }
    }

    #[tokio::test]
    async fn a_tenant_with_many_busy_tasks_works_for_one_slice_between_another_tasks_turns() {
        let meter = Arc::<Meter>::default();
        assert!(most_steps_between_turns(|| meter.clone()).await <= 2);
    }

    #[tokio::test]
    async fn so_do_many_tenants_with_costly_steps() {
        let costly = Arc::<CostlyQueue>::default();
        assert!(most_steps_between_turns(|| Meter::new(costly.clone()).into()).await <= 2);
    }

    async fn most_steps_between_turns(meter: impl Fn() -> Arc<Meter>) -> usize {
        let steps = Arc::new(AtomicUsize::new(0));
        let busy = |_| {
            let (mut metered, steps) = (Metered::new(meter()), steps.clone());
            tokio::spawn(async move {
                for _ in 0..5 {
                    metered.join_queue();
                    poll_fn(|cx| metered.poll_queue(cx)).await;
                    metered.add(SLICE);
                    steps.fetch_add(1, Relaxed);
                }
            })
        };
        let _tasks = Vec::from_iter((0..50).map(busy));
        let longest_gap = tokio::spawn(async move {
            let (mut seen, mut longest) = (0, 0);
            while seen < 250 {
                tokio::task::yield_now().await;
                let now = steps.load(Relaxed);
                longest = longest.max(now - std::mem::replace(&mut seen, now));
            }
            longest
        });
        longest_gap.await.unwrap()
    }
}
