//! Why a publish or a method is not allowed. The text is for the client: it may hold ids, so it is not logged.

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("tenant '{tenant}' may not publish key '{key}' to exchange '{exchange}'")]
    Publish { tenant: String, exchange: String, key: String },
    #[error("tenant '{tenant}' may not {action}")]
    Action { tenant: String, action: String },
    #[error("the routing key is {0} bytes long; the limit is 255")]
    KeyTooLong(usize),
    #[error("message size {size} is larger than configured max size {limit}")]
    TooLarge { size: u64, limit: usize },
    #[error("the size of the properties, {size}, is larger than the {limit} bytes that a frame holds")]
    HeaderTooLarge { size: usize, limit: usize },
    #[error("user_id property set to '{claimed}' but authenticated user was '{login}'")]
    ForgedUser { claimed: String, login: String },
    #[error("invalid message: {0}")]
    Invalid(String),
    #[error("no exchange '{0}'")]
    NoExchange(String),
    #[error("{0}")]
    Unsupported(&'static str),
}

/// The kind of a refusal. It decides the reply code, and labels the metric.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Forbidden,
    BadKey,
    TooLarge,
    BadMessage,
    NoExchange,
    Unsupported,
}

impl Refusal {
    pub fn reason(&self) -> Reason {
        match self {
            Self::Publish { .. } | Self::Action { .. } => Reason::Forbidden,
            Self::KeyTooLong(_) => Reason::BadKey,
            Self::TooLarge { .. } | Self::HeaderTooLarge { .. } => Reason::TooLarge,
            Self::ForgedUser { .. } | Self::Invalid(_) => Reason::BadMessage,
            Self::NoExchange(_) => Reason::NoExchange,
            Self::Unsupported(_) => Reason::Unsupported,
        }
    }
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Forbidden => "forbidden",
            Self::BadKey => "bad_key",
            Self::TooLarge => "too_large",
            Self::BadMessage => "bad_message",
            Self::NoExchange => "no_exchange",
            Self::Unsupported => "unsupported",
        }
    }
}
