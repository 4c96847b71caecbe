//! Charging for the part of an HTTP/2 request's body that can wait unread, since one connection can have hundreds.

use std::sync::Arc;

use super::Problem;
use super::server::{COVERED_BODY, STREAM_WINDOW};
use crate::backend::{Claim, Permit, Share};

/// The default is for HTTP/1.1, where the connection's own allowance covers its one request.
#[derive(Default)]
pub struct WindowCharge(Option<Permit>);

impl WindowCharge {
    pub fn new(share: Arc<Share>) -> Self {
        Self(Some(Permit::new(share)))
    }

    /// For so many bytes, as far as they can wait unread. A request cannot wait for this room, since it would hold as
    /// much while it waited.
    #[inline]
    pub fn cover_body(&mut self, bytes: usize) -> Result<(), Problem> {
        let Some(permit) = &mut self.0 else { return Ok(()) };
        let wanted = bytes.min(STREAM_WINDOW as usize).saturating_sub(COVERED_BODY);
        if wanted > permit.bytes() && !permit.try_grow(wanted - permit.bytes(), Claim::Optional) {
            return Err(Problem::too_many_streams());
        }
        permit.resize(wanted);
        Ok(())
    }
}
