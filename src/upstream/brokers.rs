//! What every connection to a broker consults or updates.

use std::sync::Arc;

use super::pool::Pool;
use super::{Budget, Contacts, Shares, Suspects, Topologies};
use crate::insight::Insight;

pub struct Brokers {
    pub(super) insight: Arc<Insight>,
    pub suspects: Arc<Suspects>,
    pub topologies: Topologies,
    pub shares: Shares,
    pub contacts: Contacts,
    pub pool: Arc<Pool>,
}

impl Brokers {
    pub fn new(insight: Arc<Insight>, budget: Arc<Budget>) -> Arc<Self> {
        let suspects = Arc::<Suspects>::default();
        let topologies = Topologies::new(insight.clone(), suspects.clone());
        let (shares, contacts) = (Shares::new(budget), Contacts::default());
        Arc::new(Self { insight, suspects, topologies, shares, contacts, pool: Pool::start() })
    }
}
