//! Reading a request's body within the limits.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Body;
use tokio::time::{Instant, sleep_until};

use super::authentication::Caller;
use super::problem::{Kind, Problem};
use super::server::RequestBody;
use super::upload::{UNCHARGED, Upload};
use super::window_charge::WindowCharge;
use crate::state::AppState;

/// For a whole body, or for each piece of a batch.
pub const TIMEOUT: Duration = Duration::from_secs(30);

pub struct WholeBody {
    /// Past the limit, this is only as much as was announced or seen, and `bytes` is incomplete.
    pub size: u64,
    pub bytes: Vec<u8>,
    pub upload: Upload,
}

/// How long the JSON for a message may be. That leaves room for base64, or for many escapes.
pub fn json_limit(max_message_bytes: usize) -> usize {
    max_message_bytes.saturating_mul(2).saturating_add(128 << 10)
}

pub fn too_slow() -> Problem {
    Problem::new(Kind::TooSlow, "the body did not arrive within 30 s")
}

pub fn line_too_slow() -> Problem {
    Problem::new(Kind::TooSlow, "a long line arrived at less than 16 KiB a second")
}

/// `None` at the end of the body.
pub async fn next_piece(body: &mut RequestBody, app: &AppState) -> Result<Option<Bytes>, Problem> {
    let frame = (app.unless_closing(body.frame()).await)
        .ok_or_else(Problem::shutting_down)?
        .transpose()
        .map_err(|error| Problem::bad_request(format!("the body broke off: {error}")))?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

/// The budget is charged as bytes arrive, so a caller that only announces a body takes none of it.
///
/// `limit_for` gives the limit from `max_message_bytes`. The caller is left with the rules that the body was judged by.
pub async fn read_whole(
    mut body: RequestBody,
    limit_for: impl Fn(usize) -> usize,
    charge: &mut WindowCharge,
    caller: &mut Caller<'_>,
) -> Result<WholeBody, Problem> {
    let (announced, app) = (body.size_hint(), caller.app());
    let limit = |caller: &Caller<'_>| limit_for(caller.principal.snapshot.limits.max_http_body());
    let (mut size, mut bytes, mut upload, mut started) =
        (announced.lower(), Vec::new(), Upload::default(), None);
    while size <= limit(caller) as u64 && !body.is_end_stream() {
        // Most bodies are there at once, and need no timer.
        let deadline = async {
            Box::pin(sleep_until(*started.get_or_insert_with(Instant::now) + TIMEOUT + upload.waited)).await
        };
        let piece = tokio::select! {
            biased;
            piece = caller.renewing_during(next_piece(&mut body, app)) => piece?,
            () = deadline => return Err(too_slow()),
        };
        caller.renew().await?;
        let Some(piece) = piece else { break };
        size = size.max((bytes.len() + piece.len()) as u64);
        if size <= limit(caller) as u64 {
            // A longer body may have to wait for room, with the rest of it unread.
            let (held, most) =
                (bytes.len() + piece.len(), announced.exact().map_or(limit(caller), |it| it as usize));
            charge.cover_body(if held > UNCHARGED { most } else { held })?;
            upload.reserve(&mut bytes, piece.len(), most, caller).await?;
            bytes.extend_from_slice(&piece);
        }
    }
    charge.cover_body(bytes.len().min(UNCHARGED))?;
    Ok(WholeBody { size, bytes, upload })
}
