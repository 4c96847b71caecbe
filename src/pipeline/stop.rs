//! Why a publish is not admitted, or not yet.

use std::sync::Arc;
use std::time::Duration;

use crate::backend::Share;
use crate::policy::Refusal;
use crate::wire::Malformed;

/// It is boxed, so that admitting a publish costs nothing for it.
#[derive(Debug)]
pub enum Stop {
    Pause(Pause),
    Refusal(Box<Refusal>),
    Malformed(Malformed),
}

#[derive(Debug)]
pub enum Pause {
    ForRoom { share: Arc<Share>, bytes: usize },
    ForRate(Duration),
}

impl Pause {
    /// Ends when the publish is worth offering again.
    pub async fn wait(self) {
        match self {
            Self::ForRoom { share, .. } => share.changed().await,
            Self::ForRate(wait) => tokio::time::sleep(wait).await,
        }
    }
}

impl Stop {
    #[cold]
    pub(super) fn map_refusal(self: Box<Self>, map: impl FnOnce(Box<Refusal>) -> Box<Self>) -> Box<Self> {
        if let Self::Refusal(refusal) = *self { map(refusal) } else { self }
    }
}

impl From<Pause> for Box<Stop> {
    #[cold]
    fn from(pause: Pause) -> Self {
        Self::new(Stop::Pause(pause))
    }
}

impl From<Refusal> for Box<Stop> {
    #[cold]
    fn from(refusal: Refusal) -> Self {
        Self::new(Stop::Refusal(refusal.into()))
    }
}

impl From<Malformed> for Box<Stop> {
    #[cold]
    fn from(error: Malformed) -> Self {
        Self::new(Stop::Malformed(error))
    }
}

impl From<Box<Refusal>> for Box<Stop> {
    #[cold]
    fn from(refusal: Box<Refusal>) -> Self {
        Self::new(Stop::Refusal(refusal))
    }
}
