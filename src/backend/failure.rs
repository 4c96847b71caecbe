//! Why a delivery failed, and what a broker means by a close. The listeners make replies of these.

use crate::policy::Refusal;
use crate::wire::method::{Close, Code};

/// The texts are for people. Code goes by the variant, and by [`BrokerError::kind`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("the broker nacked the message; a queue may be full")]
    Nacked,
    /// The broker does not have the message.
    #[error("{0}")]
    Unavailable(String),
    /// The broker may or may not have the message.
    #[error("{0}")]
    Unknown(String),
    /// The broker closed the channel over this message.
    #[error(transparent)]
    Refused(BrokerError),
    /// The message was not sent, because the broker would have closed the connection over it.
    #[error(transparent)]
    Unsendable(Refusal),
    /// The broker turned the login or its vhost down.
    #[error(transparent)]
    Login(BrokerError),
}

impl Failure {
    pub fn unclear_return() -> Self {
        Self::Unknown("the broker returned a message, and it cannot be told which one".into())
    }

    pub fn shutting_down() -> Self {
        Self::Unavailable(Self::SHUTTING_DOWN.into())
    }

    pub const SHUTTING_DOWN: &str = "keyway is shutting down";

    /// Whether the message or its sender is at fault, so that sending it again would not help.
    pub fn is_refusal(&self) -> bool {
        match self {
            Self::Refused(_) | Self::Unsendable(_) | Self::Login(_) => true,
            Self::Nacked | Self::Unavailable(_) | Self::Unknown(_) => false,
        }
    }
}

/// A broker's refusal. Its code and text are kept only to be shown to the client.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct BrokerError {
    pub kind: CloseKind,
    pub code: u16,
    pub text: String,
}

impl From<Close> for BrokerError {
    fn from(close: Close) -> Self {
        Self { kind: CloseKind::of(&close), code: close.code, text: close.text }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CloseKind {
    /// The broker is stopping, or an operator closed the connection.
    Forced,
    /// The login, or the routing key of one message.
    AccessRefused,
    /// Every publish of this user to the exchange.
    ExchangeRefused,
    NotFound,
    MessageTooLarge,
    /// The queue exists with another `x-dead-letter-routing-key`.
    DeadLetterKeyDiffers,
    /// This node takes no more connections. Another may.
    NodeFull,
    /// The user or the vhost is at its limit on connections, which holds on every node.
    AccountFull,
    NoSuchVhost,
    VhostRefused,
    Other,
}

impl CloseKind {
    /// RabbitMQ uses one code for several causes, so this has to read its text. Nothing else in keyway does.
    pub fn of(close: &Close) -> Self {
        let (says, ends_with) = (|words| close.text.contains(words), |words| close.text.ends_with(words));
        if close.is(Code::CONNECTION_FORCED) {
            Self::Forced
        } else if close.is(Code::NOT_FOUND) {
            Self::NotFound
        } else if close.is(Code::ACCESS_REFUSED) {
            let is_exchange = says("cannot publish to internal exchange") || says("access to exchange");
            if is_exchange { Self::ExchangeRefused } else { Self::AccessRefused }
        } else if close.is(Code::NOT_ALLOWED) {
            match (says("connection limit "), ends_with("is reached")) {
                (true, true) if says("node connection limit") => Self::NodeFull,
                (true, true) => Self::AccountFull,
                // The node could not look the limit up.
                (true, false) => Self::Other,
                (false, _) if ends_with("not found") => Self::NoSuchVhost,
                (false, _) => Self::VhostRefused,
            }
        } else if says("inequivalent arg 'x-dead-letter-routing-key'") {
            Self::DeadLetterKeyDiffers
        } else if says("is larger than") {
            Self::MessageTooLarge
        } else {
            Self::Other
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn closes_with_one_code_are_told_apart_by_rabbitmqs_words() {
        use CloseKind::*;
        let (refused, barred, failed) = (Code::ACCESS_REFUSED, Code::NOT_ALLOWED, Code::PRECONDITION_FAILED);
        for (code, text, kind) in [
            (refused, "write access to exchange 'e' in vhost '/' refused for user 'u'", ExchangeRefused),
            (refused, "cannot publish to internal exchange 'e' in vhost '/'", ExchangeRefused),
            (refused, "write access to topic 'k' in exchange 'e' in vhost '/' refused", AccessRefused),
            (barred, "connection refused: node connection limit (5) is reached", NodeFull),
            (barred, "connection refused for user 'u': user connection limit (5) is reached", AccountFull),
            (barred, "vhost v not found", NoSuchVhost),
            (barred, "access to vhost 'v' refused for user 'u'", VhostRefused),
            (failed, "message size 9 is larger than configured max size 5", MessageTooLarge),
            (failed, "inequivalent arg 'x-dead-letter-routing-key' for queue 'q'", DeadLetterKeyDiffers),
            (failed, "inequivalent arg 'durable' for queue 'q'", Other),
        ] {
            assert_eq!(CloseKind::of(&Close::new(code, text)), kind, "{text}");
        }
    }
}
