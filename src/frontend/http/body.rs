//! Reading a request's body within the limits.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Body;
use tokio::time::{Instant, sleep_until};

use super::authentication::Caller;
use super::long_json::{JsonBuffer, Limits};
use super::problem::{Kind, Problem};
use super::server::RequestBody;
use super::upload::{UNCHARGED, Upload};
use super::window_charge::WindowCharge;
use crate::state::AppState;

/// For a whole body, or for each piece of a batch.
pub const TIMEOUT: Duration = Duration::from_secs(30);

pub struct WholeBody<T> {
    /// Past the limit, this is only as much as was announced or seen, and `content` is incomplete.
    pub size: u64,
    pub content: T,
    pub upload: Upload,
}

/// What a body is collected in. Each method is given `max_message_bytes`.
pub trait Content: Default {
    fn longest_body(max: usize) -> usize;
    fn most_held(max: usize) -> usize;
    fn buffer(&mut self) -> &mut Vec<u8>;
    fn add(&mut self, piece: &[u8], max: usize);
}

impl Content for Vec<u8> {
    fn longest_body(max: usize) -> usize {
        max
    }

    fn most_held(max: usize) -> usize {
        max
    }

    fn buffer(&mut self) -> &mut Vec<u8> {
        self
    }

    fn add(&mut self, piece: &[u8], _: usize) {
        self.extend_from_slice(piece);
    }
}

impl Content for JsonBuffer {
    fn longest_body(max: usize) -> usize {
        Limits::of(max).text
    }

    fn most_held(max: usize) -> usize {
        Limits::of(max).held
    }

    fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    fn add(&mut self, piece: &[u8], max: usize) {
        self.push(piece, Limits::of(max));
    }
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
/// The caller is left with the rules that the body was judged by.
pub async fn read_whole<T: Content>(
    mut body: RequestBody,
    charge: &mut WindowCharge,
    caller: &mut Caller<'_>,
) -> Result<WholeBody<T>, Problem> {
    let (announced, app) = (body.size_hint(), caller.app());
    let max = |caller: &Caller<'_>| caller.principal.snapshot.limits.max_http_body();
    let (mut received, mut content, mut upload, mut started) = (0, T::default(), Upload::default(), None);
    let mut size = announced.lower();
    while size <= T::longest_body(max(caller)) as u64 && !body.is_end_stream() {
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
        received += piece.len();
        size = size.max(received as u64);
        if size <= T::longest_body(max(caller)) as u64 {
            // A longer body may have to wait for room, with the rest of it unread.
            let most = T::most_held(max(caller)).min(announced.exact().map_or(usize::MAX, |it| it as usize));
            charge.cover_body(if received > UNCHARGED { most } else { received })?;
            upload.reserve(content.buffer(), piece.len(), most, caller).await?;
            content.add(&piece, max(caller));
        }
    }
    charge.cover_body(received.min(UNCHARGED))?;
    Ok(WholeBody { size, content, upload })
}
