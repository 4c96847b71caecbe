//! Why a publish or a method is not allowed. The text is for the client: it may hold ids, so it is not logged.

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("tenant '{tenant}' may not publish key '{key}' to exchange '{exchange}'")]
    Publish { tenant: String, exchange: String, key: String },
    #[error("tenant '{tenant}' may not {action}")]
    Action { tenant: String, action: String },
    #[error("cannot publish to internal exchange '{0}'")]
    Internal(String),
    /// The rule and the word come first, since an AMQP reply is cut at 255 bytes.
    #[error("contract rule '{rule}' is broken ({culprit}) by key '{key}' on exchange '{exchange}'")]
    Contract { exchange: String, key: String, rule: String, culprit: String },
    #[error("exchange '{exchange}' exists only in keyway's rules, so on the broker it cannot {purpose}")]
    LocalExchange { exchange: String, purpose: &'static str },
    #[error("the routing key is {0} bytes long; the limit is 255")]
    KeyTooLong(usize),
    #[error("message size {size} is larger than configured max size {limit}")]
    TooLarge { size: u64, limit: usize },
    #[error("the size of the properties, {size}, is larger than the {limit} bytes that a frame holds")]
    HeaderTooLarge { size: usize, limit: usize },
    #[error("user_id property set to '{claimed}' but authenticated user was '{login}'")]
    ForgedUser { claimed: String, login: String },
    #[error("invalid expiration '{0}': give whole milliseconds, of at most ten years")]
    Expiration(String),
    #[error("invalid message: {0}")]
    Invalid(String),
    #[error("the tenant is over its rate; retry in {0:.1?}")]
    RateLimited(std::time::Duration),
    #[error("no exchange '{0}'")]
    NoExchange(String),
    #[error("{0}")]
    Unsupported(&'static str),
}

/// The result of one check of a publish. The refusal is boxed, so that passing costs no more than a null pointer.
pub(super) type Checked = Result<(), Box<Refusal>>;

/// The kind of a refusal. It decides the reply code, and labels the metric.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Forbidden,
    Contract,
    BadKey,
    TooLarge,
    BadMessage,
    RateLimited,
    NoExchange,
    Unsupported,
}

impl Refusal {
    pub fn reason(&self) -> Reason {
        match self {
            Self::Publish { .. } | Self::Action { .. } | Self::Internal(_) => Reason::Forbidden,
            Self::Contract { .. } => Reason::Contract,
            Self::KeyTooLong(_) => Reason::BadKey,
            Self::TooLarge { .. } | Self::HeaderTooLarge { .. } => Reason::TooLarge,
            Self::ForgedUser { .. } | Self::Expiration(_) | Self::Invalid(_) => Reason::BadMessage,
            Self::RateLimited(_) => Reason::RateLimited,
            Self::NoExchange(_) => Reason::NoExchange,
            Self::Unsupported(_) | Self::LocalExchange { .. } => Reason::Unsupported,
        }
    }
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Forbidden => "forbidden",
            Self::Contract => "contract",
            Self::BadKey => "bad_key",
            Self::TooLarge => "too_large",
            Self::BadMessage => "bad_message",
            Self::RateLimited => "rate_limited",
            Self::NoExchange => "no_exchange",
            Self::Unsupported => "unsupported",
        }
    }
}
