//! Asking a broker whether destinations exist, for `keyway check --online`.

use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::types::FieldTable;
use lapin::{Channel, ExchangeKind};

use super::connection::{connect, in_time};
use crate::backend::EndpointHealth;
use crate::config::Upstream;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place<'a> {
    Exchange(&'a str),
    Queue(&'a str),
}

/// The places that the broker does not have, each with its words. Passive declares change nothing.
pub async fn find_missing<'a>(
    upstream: &Upstream,
    places: impl Iterator<Item = Place<'a>>,
) -> Result<Vec<(Place<'a>, String)>, String> {
    if upstream.login.is_none() {
        return Err("checking online needs a `user` and `password`".into());
    }
    let connected = connect(upstream, &EndpointHealth::default()).await;
    let Some(connection) = connected.map_err(|cause| format!("cannot log in: {cause}"))? else {
        return Ok(Vec::new());
    };
    let mut channel = in_time(connection.create_channel()).await?;
    let mut missing = Vec::new();
    for place in places {
        if let Err(cause) = in_time(place.look_for(&channel)).await {
            // No answer says nothing about the place.
            let refusal = cause.refusal().ok_or_else(|| cause.to_string())?;
            // An exclusive queue is there, although nobody else may ask about it.
            if *refusal.kind() != AMQPErrorKind::Soft(AMQPSoftError::RESOURCELOCKED) {
                let text = refusal.get_message().as_str();
                missing.push((place, text.split_once(" - ").map_or(text, |(_code, words)| words).to_owned()));
            }
            channel = in_time(connection.create_channel()).await?;
        }
    }
    in_time(connection.close(200, "checked".into())).await?;
    Ok(missing)
}

impl Place<'_> {
    async fn look_for(self, channel: &Channel) -> lapin::Result<()> {
        match self {
            Self::Exchange(name) => {
                let options = ExchangeDeclareOptions { passive: true, ..Default::default() };
                channel
                    .exchange_declare(name.into(), ExchangeKind::Direct, options, FieldTable::default())
                    .await
            }
            Self::Queue(name) => {
                let options = QueueDeclareOptions { passive: true, ..Default::default() };
                channel.queue_declare(name.into(), options, FieldTable::default()).await.map(drop)
            }
        }
    }
}
