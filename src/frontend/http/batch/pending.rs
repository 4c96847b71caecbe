//! The lines of a batch whose results have not been passed on, oldest first.

use std::collections::VecDeque;
use std::sync::Arc;

use super::results::Results;
use crate::backend::{Permit, Share};
use crate::frontend::http::Problem;
use crate::frontend::http::send::Sent;
use crate::metrics::Metrics;

/// How many lines may await their brokers.
const WINDOW: usize = 1024;
/// So many are covered by the batch itself, and the rest are charged in steps of as many.
const STEP: usize = 32;
const BYTES_PER_LINE: usize = 768;

pub struct PendingLines {
    lines: VecDeque<Result<Sent, Problem>>,
    pub results: Results,
    permit: Permit,
    metrics: Arc<Metrics>,
}

impl PendingLines {
    pub fn new(results: Results, share: Arc<Share>, metrics: Arc<Metrics>) -> Self {
        Self { lines: VecDeque::new(), results, permit: Permit::new(share), metrics }
    }

    #[inline]
    pub fn push(&mut self, line: Result<Sent, Problem>) {
        match line {
            Err(problem) if self.lines.is_empty() => self.results.push(Err(problem)),
            line => self.lines.push_back(line),
        }
        let needed = self.lines.len() / STEP * STEP * BYTES_PER_LINE;
        self.permit.resize(needed.max(self.permit.bytes()));
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.lines.len() >= WINDOW || (self.lines.len() >= STEP && !self.permit.share().fits(0))
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// It can be dropped and called again.
    pub async fn pass_on_oldest(&mut self) {
        if let Some(Ok(sent)) = self.lines.front_mut() {
            sent.settled(&self.metrics).await;
        }
        if let Some(line) = self.lines.pop_front() {
            self.results.push(line.and_then(|sent| sent.result(&self.metrics)));
        }
        if self.lines.is_empty() && self.permit.bytes() > 0 {
            self.lines.shrink_to(STEP);
            self.permit.resize(0);
        }
    }

    /// Passes results on while `step` takes its time.
    #[inline]
    pub async fn meanwhile<T>(&mut self, step: impl Future<Output = T>) -> T {
        let pass_on_all = async {
            while !self.is_empty() {
                self.pass_on_oldest().await;
            }
            std::future::pending().await
        };
        tokio::select! { biased; done = step => done, never = pass_on_all => never }
    }
}
