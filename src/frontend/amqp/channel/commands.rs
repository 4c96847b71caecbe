//! A client's methods on one channel, other than publishes, acks and closes: the rules judge them, and most go on.

use super::ledger::Ledger;
use crate::auth::Principal;
use crate::backend::home::{Fence, HomeChannel, Spelling};
use crate::frontend::amqp::close::close_for_refusal;
use crate::frontend::amqp::context::{Access, Context, DeclareStep, Halt, Taken};
use crate::key::{KeyBuf, REPLY_QUEUE};
use crate::policy::{Action, KnownQueues, Refusal, Ruling, Scratch};
use crate::wire::command::Command;
use crate::wire::method::{Close, Method, MethodId};

#[derive(Default)]
pub struct Commands {
    /// The queue of the last `basic.get`. The metrics need not hear of each poll of it.
    last_polled: KeyBuf,
}

impl Commands {
    /// `out` leads to the home broker.
    #[inline(never)]
    pub fn handle(
        &mut self,
        method: Method<'_>,
        home: &mut HomeChannel,
        ledger: &mut Ledger,
        context: &mut Context,
        scratch: &mut Scratch,
        out: &mut Vec<u8>,
    ) -> Taken {
        // A consumer that the client is about to start may have the tag of one that keyway is ending.
        home.write_cancels(out);
        match method.id {
            MethodId::CONFIRM_SELECT | MethodId::TX_SELECT => {
                if home.select(method, out)? && method.id == MethodId::CONFIRM_SELECT {
                    ledger.select_confirms();
                }
            }
            MethodId::TX_COMMIT | MethodId::TX_ROLLBACK => {
                home.end_transaction(method, out);
                ledger.end_transaction(method.id == MethodId::TX_COMMIT);
            }
            MethodId::FLOW => home.broker.send_as_fence(method, Fence::Clients, out),
            MethodId::CANCEL => home.consumers.handle_client_cancel(method, out, home.broker.number())?,
            MethodId::QOS
            | MethodId::RECOVER
            | MethodId::RECOVER_ASYNC
            | MethodId::CANCEL_OK
            | MethodId::FLOW_OK
            | MethodId::ACCESS_REQUEST => home.broker.send(method, out),
            id => match Command::parse(method)? {
                Some(command) if is_dropped(&command, context.access) => {}
                Some(command) => self.handle_command(command, home, context, scratch, out)?,
                None if context.access == Access::OnlyPublishing => {}
                None => {
                    context.rights().caller.permit_unknown(id).map_err(|refusal| refused(&refusal, id))?;
                    context.home.forbid_reuse();
                    home.broker.send(method, out);
                }
            },
        }
        Ok(())
    }

    fn handle_command(
        &mut self,
        mut command: Command,
        home: &mut HomeChannel,
        context: &mut Context,
        scratch: &mut Scratch,
        out: &mut Vec<u8>,
    ) -> Taken {
        context.begin_costly_frame()?;
        let (Principal { snapshot, caller, .. }, id) = (context.rights(), command.id);
        let queues =
            KnownQueues { generated: context.home.generated_queues.names(), last: home.last_queue.name() };
        let Ruling { action, reported, older_spelling } =
            snapshot.rule_on(caller, &mut command, queues, scratch);
        let older_spelling = older_spelling.filter(|_| action == Ok(Action::Relay));
        let is_checked = matches!(context.retry.declare, DeclareStep::Checked(_));
        if id == MethodId::QUEUE_DECLARE && older_spelling.is_some() && !is_checked {
            return Err(prepare_check(command, home, &mut context.retry.declare, out).into());
        }

        let metrics = &context.app.metrics;
        for (refusal, is_enforced) in [(reported.as_ref(), false), (action.as_ref().err(), true)] {
            if let Some(refusal) = refusal {
                metrics.count_refused_command(
                    &caller.name,
                    command.exchange(),
                    refusal.reason(),
                    is_enforced,
                );
            }
        }
        let action = action.map_err(|refusal| refused(&refusal, id))?;
        if id != MethodId::GET || self.last_polled != command.names[0] {
            metrics.needs.note_command(&caller.name, &command);
        }
        if id == MethodId::GET {
            self.last_polled.clone_from(&command.names[0]);
        }

        match (action, older_spelling) {
            (Action::Answer(reply), _) => {
                if command.expects_reply() {
                    home.broker.fence(Fence::Reply(reply), out);
                }
                return Ok(());
            }
            // Either binding may be there, and to remove one that is not is no error.
            (Action::Relay, Some(older)) if older.is_binding() => home.send_own_unbind(&older, out),
            (Action::Relay, Some(older))
                if context.retry.declare == DeclareStep::Checked(Spelling::AsSent) =>
            {
                command = older
            }
            (Action::Relay, _) => {}
        }
        home.send_command(command, &mut context.home, out).map_err(|refusal| refused(&refusal, id))
    }
}

/// After a reload. If the grant of any consumer is gone, all of the channel's are ended.
pub fn review_consumers(
    home: &mut HomeChannel,
    context: &Context,
    scratch: &mut Scratch,
) -> Result<(), Close> {
    let Principal { snapshot, caller, .. } = context.rights();
    let permit = |queue: &[u8]| {
        snapshot.permit_consumer(caller, queue, context.home.generated_queues.names(), scratch)
    };
    home.consumers
        .review(context.now, permit)
        .map_err(|refusal| close_for_refusal(&refusal, MethodId::CONSUME))
}

fn is_dropped(command: &Command, access: Access) -> bool {
    match command.id {
        MethodId::CONSUME | MethodId::GET => access != Access::Full && *command.names[0] != *REPLY_QUEUE,
        // The client's publishes may need these.
        MethodId::EXCHANGE_DECLARE
        | MethodId::EXCHANGE_BIND
        | MethodId::QUEUE_DECLARE
        | MethodId::QUEUE_BIND => false,
        _ => access == Access::OnlyPublishing,
    }
}

/// The spare channel must not overtake this one, whose last commands may delete the queue or fail.
fn prepare_check(
    declare: Command,
    home: &mut HomeChannel,
    step: &mut DeclareStep,
    out: &mut Vec<u8>,
) -> Halt {
    if std::mem::replace(step, DeclareStep::Fenced) == DeclareStep::New {
        home.broker.fence(Fence::Ours, out);
    }
    if home.broker.in_flight().open_fences() > 0 { Halt::AwaitBroker } else { Halt::CheckDeclare(declare) }
}

fn refused(refusal: &Refusal, cause: MethodId) -> Box<Halt> {
    Halt::ChannelError(close_for_refusal(refusal, cause)).into()
}
