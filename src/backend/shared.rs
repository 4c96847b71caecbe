//! What every connection to a broker consults or updates.

use std::sync::Arc;

use super::gate::Gates;
use super::meter::{CostlyQueue, Meter};
use super::pool::Pool;
use super::weak_map::WeakMap;
use super::{Budget, EndpointHealth, Metered, ProbeSignals, Topologies};
use crate::metrics::Metrics;
use crate::net::Network;

pub struct Backends {
    pub(super) metrics: Arc<Metrics>,
    pub(super) network: Arc<dyn Network>,
    pub endpoint_health: Arc<EndpointHealth>,
    pub topologies: Topologies,
    pub(super) budget: Arc<Budget>,
    pub(super) gates: Gates,
    meters: WeakMap<String, Meter>,
    costly: Arc<CostlyQueue>,
    pub probe_signals: ProbeSignals,
    pub pool: Arc<Pool>,
}

impl Backends {
    pub fn new(metrics: Arc<Metrics>, budget: Arc<Budget>, network: Arc<dyn Network>) -> Arc<Self> {
        let reported = metrics.clone();
        budget.learn_of_sick_upstreams(move |name| reported.health.is_down_or_blocked(name));
        let endpoint_health = Arc::<EndpointHealth>::default();
        let topologies = Topologies::new(metrics.clone(), endpoint_health.clone());
        Arc::new(Self {
            metrics,
            network,
            endpoint_health,
            topologies,
            budget,
            gates: Gates::default(),
            meters: WeakMap::default(),
            costly: Arc::default(),
            probe_signals: ProbeSignals::default(),
            pool: Pool::start(),
        })
    }

    pub fn metered(&self, tenant: &str) -> Metered {
        Metered::new(self.meters.get_or_insert_with(tenant.to_owned(), || Meter::new(self.costly.clone())))
    }
}
