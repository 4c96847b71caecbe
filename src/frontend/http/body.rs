//! Reading a request's body within the limits.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};

use super::problem::{Kind, Problem};
use crate::backend::Permit;
use crate::state::AppState;

/// For a whole body, or for each piece of a batch.
pub const TIMEOUT: Duration = Duration::from_secs(30);

pub struct WholeBody {
    /// Past the limit, this is only as much as was announced or seen, and `bytes` is incomplete.
    pub size: u64,
    pub bytes: Vec<u8>,
    pub permit: Permit,
}

/// How long the JSON for a message may be. That leaves room for base64, or for many escapes.
pub fn json_limit(max_message_bytes: usize) -> usize {
    max_message_bytes.saturating_mul(2).saturating_add(128 << 10)
}

pub fn too_slow() -> Problem {
    Problem::new(Kind::TooSlow, "the body did not arrive within 30 s")
}

/// `None` at the end of the body.
pub async fn next_piece(body: &mut Incoming, app: &AppState) -> Result<Option<Bytes>, Problem> {
    let frame = (app.unless_closing(body.frame()).await)
        .ok_or_else(Problem::shutting_down)?
        .transpose()
        .map_err(|error| Problem::bad_request(format!("the body broke off: {error}")))?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

/// The budget is charged as bytes arrive, so a caller that only announces a body takes none of it.
pub async fn read_whole(mut body: Incoming, limit: usize, app: &AppState) -> Result<WholeBody, Problem> {
    let mut whole =
        WholeBody { size: body.size_hint().lower(), bytes: Vec::new(), permit: app.budget.acquire(0) };
    let reading = async {
        while whole.size <= limit as u64 {
            if !whole.permit.may_grow() {
                return Err(Problem::buffer_full());
            }
            if body.is_end_stream() {
                break;
            }
            let Some(piece) = next_piece(&mut body, app).await? else { break };
            whole.permit.grow(piece.len());
            whole.bytes.extend_from_slice(&piece);
            whole.size = whole.size.max(whole.bytes.len() as u64);
        }
        Ok(())
    };
    // Most bodies are there at once, and need no timer.
    tokio::select! {
        biased;
        read = reading => read?,
        () = async { Box::pin(tokio::time::sleep(TIMEOUT)).await } => return Err(too_slow()),
    }
    Ok(whole)
}
