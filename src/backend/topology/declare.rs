//! Creating a `declare` section's exchanges, queues and bindings on a broker.

use amq_protocol::types::parsing::parse_field_table;
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{FieldTable, ShortString};
use lapin::{Channel, ExchangeKind};

use super::connection::{LapinError, connect, in_time};
use crate::backend::EndpointHealth;
use crate::config::Upstream;
use crate::config::topology::{Binding, DestinationType, Exchange, Queue, Topology};
use crate::wire::json::OwnedTable;

/// An item that the broker refuses is reported, and the others are still made.
pub async fn declare(
    upstream: &Upstream,
    topology: &Topology,
    endpoint_health: &EndpointHealth,
    report: impl Fn(&str, &str),
) -> Result<(), LapinError> {
    let Some(connection) = connect(upstream, endpoint_health).await? else { return Ok(()) };
    let Topology { exchanges, queues, bindings } = topology;
    let mut items: Vec<_> = exchanges.iter().map(Item::Exchange).collect();
    items.extend(queues.iter().map(Item::Queue));
    items.extend(bindings.iter().map(Item::Binding));
    let mut channel = in_time(connection.create_channel()).await?;
    for item in items {
        if let Err(cause) = in_time(item.declare(&channel)).await {
            if matches!(cause, LapinError::TimedOut) {
                return Err(cause);
            }
            report(&item.describe(), &cause.to_string());
            channel = in_time(connection.create_channel()).await?;
        }
    }
    in_time(connection.close(200, "declared".into())).await
}

enum Item<'a> {
    Exchange(&'a Exchange),
    Queue(&'a Queue),
    Binding(&'a Binding),
}

impl Item<'_> {
    fn describe(&self) -> String {
        match self {
            Self::Exchange(exchange) => format!("exchange {}", exchange.name.0),
            Self::Queue(queue) => format!("queue {}", queue.name.0),
            Self::Binding(binding) => {
                format!("binding from {} to {}", binding.source.0, binding.destination.0)
            }
        }
    }

    async fn declare(&self, channel: &Channel) -> lapin::Result<()> {
        let name = |text: &str| ShortString::try_new(text).map_err(std::io::Error::other);
        match *self {
            Self::Exchange(Exchange { name: exchange, kind, durable, auto_delete, internal, arguments }) => {
                let durable = durable.unwrap_or(true);
                let auto_delete = *auto_delete;
                let internal = *internal;
                let options = ExchangeDeclareOptions { durable, auto_delete, internal, ..Default::default() };
                channel
                    .exchange_declare(
                        name(&exchange.0)?,
                        ExchangeKind::Custom(kind.0.clone()),
                        options,
                        table(arguments)?,
                    )
                    .await
            }
            Self::Queue(Queue { name: queue, durable, auto_delete, arguments }) => {
                let options = QueueDeclareOptions {
                    durable: durable.unwrap_or(true),
                    auto_delete: *auto_delete,
                    ..Default::default()
                };
                channel.queue_declare(name(&queue.0)?, options, table(arguments)?).await.map(drop)
            }
            Self::Binding(Binding { source, destination, destination_type, routing_key, arguments }) => {
                let to = name(&destination.0)?;
                let from = name(&source.0)?;
                let key = name(routing_key.as_deref().unwrap_or_default())?;
                match destination_type {
                    DestinationType::Queue => {
                        channel.queue_bind(to, from, key, Default::default(), table(arguments)?).await
                    }
                    DestinationType::Exchange => {
                        channel.exchange_bind(to, from, key, Default::default(), table(arguments)?).await
                    }
                }
            }
        }
    }
}

fn table(arguments: &OwnedTable) -> std::io::Result<FieldTable> {
    let entries = arguments.table().0;
    let sized = [&(entries.len() as u32).to_be_bytes(), entries].concat();
    parse_field_table(&sized[..])
        .map(|parsed| parsed.1)
        .map_err(|_| std::io::Error::other("the arguments cannot be encoded"))
}
