//! Charging an HTTP/2 request for as long as it lasts, since one connection can have hundreds.

use std::sync::Arc;

use hyper::http::request::Parts;

use super::Problem;
use super::server::STREAM_WINDOW;
use crate::backend::{Claim, Permit, Share};

/// For its task and its stream.
const OVERHEAD: usize = 6 << 10;

/// The default is for HTTP/1.1, where the connection's own allowance covers its one request.
#[derive(Default)]
pub struct StreamCharge {
    permit: Option<Permit>,
    head_bytes: usize,
}

impl StreamCharge {
    pub fn new(head: &Parts, share: Arc<Share>) -> Result<Self, Problem> {
        let fields = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 128);
        let path = head.uri.path_and_query().map_or(0, |it| it.as_str().len());
        let mut charge =
            Self { permit: Some(Permit::new(share)), head_bytes: OVERHEAD + path + fields.sum::<usize>() };
        charge.cover_body(0)?;
        Ok(charge)
    }

    /// For so many bytes, as far as they can wait unread. A request cannot wait for this room, since it would hold as
    /// much while it waited.
    #[inline]
    pub fn cover_body(&mut self, bytes: usize) -> Result<(), Problem> {
        let Some(permit) = &mut self.permit else { return Ok(()) };
        let wanted = self.head_bytes + bytes.min(STREAM_WINDOW as usize);
        if wanted > permit.bytes() && !permit.try_grow(wanted - permit.bytes(), Claim::Optional) {
            return Err(Problem::unavailable(
                "the open HTTP/2 requests exceed their share of max_buffered_bytes",
            ));
        }
        permit.resize(wanted);
        Ok(())
    }
}
