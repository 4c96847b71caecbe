//! A snapshot's upstreams, and the rules' references to them.

use std::sync::Arc;

use crate::config::schema::Text;
use crate::config::{Problems, Spanned, Upstream, did_you_mean};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct UpstreamId(pub(super) u32);

impl UpstreamId {
    /// Its place among [`Snapshot::upstreams`](super::Snapshot::upstreams).
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// In the order of their names.
#[derive(Debug)]
pub(super) struct Upstreams(pub Vec<Arc<Upstream>>);

impl Upstreams {
    pub fn get(&self, id: UpstreamId) -> &Arc<Upstream> {
        &self.0[id.index()]
    }

    pub fn named(&self, name: &Text, problems: &mut Problems) -> Option<UpstreamId> {
        let found = self.0.binary_search_by(|upstream| upstream.name.cmp(name.get_ref()));
        let id = found.map(|index| UpstreamId(index as u32));
        problems.check(
            name,
            id.map_err(|_| {
                format!(
                    "there is no upstream named `{name}`{}",
                    did_you_mean(name.as_str(), self.0.iter().map(|it| &*it.name))
                )
            }),
        )
    }

    /// Reports an upstream without a login of keyway's own, which a tenant with a secret needs to reach it.
    pub fn require_login<T>(&self, id: UpstreamId, at: &Spanned<T>, problems: &mut Problems) {
        if let Upstream { name, login: None, .. } = &**self.get(id) {
            problems.add(
                at,
                format!("upstream `{name}` needs a `user` and `password` to serve tenants with a secret"),
            );
        }
    }
}
