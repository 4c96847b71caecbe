//! The client's frames that are for none of its open channels.

use amq_protocol::protocol::AMQPClass;
use amq_protocol::protocol::connection::AMQPMethod;

use crate::frontend::amqp::channels::Channels;
use crate::frontend::amqp::context::{Context, Halt, OutBuffers};
use crate::wire::frame::{Frame, Kind};
use crate::wire::method::{self, Close, Code, Method, MethodId};

/// What such a frame leaves for the connection to do.
pub enum Control {
    Handled,
    /// The client asks to close the connection.
    Close,
    /// The client has heard of keyway's close, and sends no more.
    CloseHeard,
}

/// `is_told` says whether the client has been sent the connection's close.
#[inline(never)]
pub fn handle(
    frame: Frame<'_>,
    is_told: bool,
    channels: &mut Channels,
    context: &mut Context,
    out: &mut OutBuffers<'_>,
) -> Result<Control, Box<Halt>> {
    let id = match (frame.kind, frame.channel) {
        (Kind::Heartbeat, 0) => return Ok(Control::Handled),
        (Kind::Method, _) => Method::parse(frame.payload())?.id,
        (_, number) => {
            return Err(
                Close::new(Code::UNEXPECTED_FRAME, format!("unexpected frame on channel {number}")).into()
            );
        }
    };
    match (frame.channel, id) {
        (0, MethodId::CONNECTION_CLOSE | MethodId::CONNECTION_CLOSE_OK) if is_told => {
            return Ok(Control::CloseHeard);
        }
        (0, MethodId::CONNECTION_CLOSE) => return Ok(Control::Close),
        (0, MethodId::UPDATE_SECRET) if is_told => {}
        (0, MethodId::UPDATE_SECRET) => update_secret(frame, context, out)?,
        (0, MethodId::BLOCKED | MethodId::UNBLOCKED) => {}
        (0, _) => {
            return Err(Close::new(Code::COMMAND_INVALID, format!("unexpected method {id}"))
                .caused_by(id)
                .into());
        }
        (number, MethodId::CHANNEL_OPEN) => channels.open(number, context, out.broker)?,
        // Both can be left over from closes that crossed.
        (_, MethodId::CHANNEL_CLOSE_OK) => {}
        (number, MethodId::CHANNEL_CLOSE) => Close::put_ok(out.client, number),
        _ => return Err(Close::new(Code::CHANNEL_ERROR, "expected 'channel.open'").caused_by(id).into()),
    }
    Ok(Control::Handled)
}

fn update_secret(frame: Frame<'_>, context: &mut Context, out: &mut OutBuffers<'_>) -> Result<(), Close> {
    let AMQPClass::Connection(AMQPMethod::UpdateSecret(update)) = method::decode(frame.payload())? else {
        return Ok(());
    };
    let principal = context.principal.with_password(update.new_secret.as_bytes());
    context.principal = principal.map_err(|error| Close::new(Code::NOT_ALLOWED, error))?.into();
    // keyway has checked a tenant's secret itself, and the broker must not learn it.
    if context.principal.borrows_logins() {
        method::put(out.client, 0, MethodId::UPDATE_SECRET_OK, &[]);
    } else {
        context.home.forbid_reuse();
        out.broker.extend_from_slice(frame.bytes);
    }
    Ok(())
}
