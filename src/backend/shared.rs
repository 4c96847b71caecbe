//! What every connection to a broker consults or updates.

use std::sync::Arc;

use super::pool::Pool;
use super::{Budget, EndpointHealth, ProbeSignals, Shares, Topologies};
use crate::metrics::Metrics;
use crate::net::Network;

pub struct Backends {
    pub(super) metrics: Arc<Metrics>,
    pub(super) network: Arc<dyn Network>,
    pub endpoint_health: Arc<EndpointHealth>,
    pub topologies: Topologies,
    pub shares: Shares,
    pub probe_signals: ProbeSignals,
    pub pool: Arc<Pool>,
}

impl Backends {
    pub fn new(metrics: Arc<Metrics>, budget: Arc<Budget>, network: Arc<dyn Network>) -> Arc<Self> {
        let endpoint_health = Arc::<EndpointHealth>::default();
        let topologies = Topologies::new(metrics.clone(), endpoint_health.clone());
        let (shares, probe_signals) = (Shares::new(budget), ProbeSignals::default());
        Arc::new(Self {
            metrics,
            network,
            endpoint_health,
            topologies,
            shares,
            probe_signals,
            pool: Pool::start(),
        })
    }
}
