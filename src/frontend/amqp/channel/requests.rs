//! The methods that a client sends on a channel.

use super::{Channel, Fence, Mode};
use crate::auth::Principal;
use crate::frontend::amqp::context::{Context, Halt, Intake, OutBuffers, Pause, Presence, close_for_refusal};
use crate::frontend::amqp::trial::Spelling;
use crate::key::REPLY_QUEUE;
use crate::pipeline::WorkerScratch;
use crate::policy::{Action, KnownQueues, Refusal, Ruling, Scratch};
use crate::wire::command::Command;
use crate::wire::frame::Frame;
use crate::wire::method::{self, Close, Code, Method, MethodId};

/// Only a client that does not wait for its answers has more than one.
const MAX_OPEN_REQUESTS: usize = 1 << 20;

impl Channel {
    #[inline]
    pub(super) fn handle_request(
        &mut self,
        frame: Frame<'_>,
        following: &mut &[u8],
        context: &mut Context,
        worker: &mut WorkerScratch,
        out: &mut OutBuffers<'_>,
    ) -> Intake {
        let method = Method::parse(frame.payload())?;
        match method.id {
            MethodId::PUBLISH => self.handle_publish(method.arguments, following, context, worker, out)?,
            MethodId::ACK | MethodId::NACK | MethodId::REJECT => {
                if self.consumers.handle_settlement(method, self.mode != Mode::Transaction) {
                    out.broker.extend_from_slice(frame.bytes);
                } else if self.mode == Mode::Transaction {
                    // Without this ack, a commit would be half a transaction.
                    self.begin_closing();
                }
            }
            _ => self.handle_rare_request(frame, method, context, &mut worker.cache.scratch, out)?,
        }
        Ok(())
    }

    #[inline(never)]
    fn handle_rare_request(
        &mut self,
        frame: Frame<'_>,
        method: Method<'_>,
        context: &mut Context,
        scratch: &mut Scratch,
        out: &mut OutBuffers<'_>,
    ) -> Intake {
        let awaited = [self.home.open_fences(), self.awaited_queues.len(), self.awaited_unbinds.len()];
        if awaited.iter().sum::<usize>() + self.consumers.open_requests() >= MAX_OPEN_REQUESTS {
            return Err(Close::new(Code::NOT_ALLOWED, "too many requests await their answers").into());
        }
        // A consumer that the client is about to start may have the tag of one that keyway is ending.
        self.write_cancels(out);
        match method.id {
            MethodId::CHANNEL_CLOSE => {
                self.begin_closing().client_sent_close();
                return Ok(());
            }
            MethodId::CHANNEL_CLOSE_OK => return Ok(()),
            MethodId::CONFIRM_SELECT => {
                self.awaited_replies = self.awaited_replies.saturating_add((!method.flag()?).into());
                if self.leave_plain_mode(Mode::Confirm { tag_base: self.home.last_tag() }, out) {
                    self.ledger.select_confirms();
                }
            }
            MethodId::TX_SELECT => drop(self.leave_plain_mode(Mode::Transaction, out)),
            MethodId::TX_COMMIT | MethodId::TX_ROLLBACK => {
                self.home.note_fence(Fence::Clients);
                let returns = self.uncommitted_returns.drain(..).filter(|_| method.id == MethodId::TX_COMMIT);
                returns.for_each(|(message, _)| self.ledger.queue_return(message));
            }
            MethodId::FLOW => self.note_flow(Fence::Clients),
            MethodId::CANCEL => {
                return Ok(self.consumers.handle_client_cancel(method, out.broker, self.number)?);
            }
            MethodId::QOS | MethodId::RECOVER | MethodId::RECOVER_ASYNC => {}
            MethodId::CANCEL_OK | MethodId::FLOW_OK | MethodId::ACCESS_REQUEST => {}
            id => {
                match Command::parse(method)? {
                    Some(command) => self.handle_command(command, context, scratch, out)?,
                    None if context.presence == Presence::Revoked => {}
                    None => match context.rights().caller.permit_unknown(id) {
                        Ok(()) => {
                            context.is_reusable = false;
                            out.broker.extend_from_slice(frame.bytes);
                        }
                        Err(refusal) => self.refuse(close_for_refusal(&refusal, id)),
                    },
                }
                return Ok(());
            }
        }
        out.broker.extend_from_slice(frame.bytes);
        Ok(())
    }

    /// From any other mode there is no way out, and the broker says so.
    fn leave_plain_mode(&mut self, mode: Mode, out: &mut OutBuffers<'_>) -> bool {
        let was_plain = self.mode == Mode::Plain;
        if was_plain {
            if self.home.unfenced() > 0 {
                self.home.fence(Fence::Ours, out.broker, self.number);
            }
            self.mode = mode;
        }
        was_plain
    }

    fn send_flow(&mut self, purpose: Fence, out: &mut OutBuffers<'_>) {
        method::put(out.broker, self.number, MethodId::FLOW, &[1]);
        self.note_flow(purpose);
    }

    fn note_flow(&mut self, purpose: Fence) {
        if self.mode == Mode::Transaction {
            self.home.note_idle_fence(purpose)
        } else {
            self.home.note_fence(purpose)
        }
    }

    fn handle_command(
        &mut self,
        mut command: Command,
        context: &mut Context,
        scratch: &mut Scratch,
        out: &mut OutBuffers<'_>,
    ) -> Intake {
        let is_dropped = match command.id {
            MethodId::CONSUME | MethodId::GET => {
                context.presence != Presence::Present && *command.names[0] != *REPLY_QUEUE
            }
            // Its publishes may need these.
            MethodId::EXCHANGE_DECLARE
            | MethodId::EXCHANGE_BIND
            | MethodId::QUEUE_DECLARE
            | MethodId::QUEUE_BIND => false,
            _ => context.presence == Presence::Revoked,
        };
        if is_dropped {
            return Ok(());
        }
        let Principal { snapshot, caller, .. } = context.rights();
        let queues = KnownQueues { generated: context.generated_queues.names(), last: &self.last_queue };
        let Ruling { action, reported, older_spelling } =
            snapshot.rule_on(caller, &mut command, queues, scratch);
        let older_spelling = older_spelling.filter(|_| action == Ok(Action::Relay));
        if command.id == MethodId::QUEUE_DECLARE && older_spelling.is_some() && context.spelling.is_none() {
            return Err(self.prepare_trial(command, out).into());
        }
        for (refusal, is_enforced) in [(reported.as_ref(), false), (action.as_ref().err(), true)] {
            if let Some(refusal) = refusal {
                context.metrics.count_refused_command(
                    &caller.name,
                    command.exchange(),
                    refusal.reason(),
                    is_enforced,
                );
            }
        }
        if action.is_ok() && (command.id != MethodId::GET || self.last_read != command.names[0]) {
            context.metrics.needs.note_command(&caller.name, &command);
        }
        let (id, spelling) = (command.id, context.spelling.take());
        self.is_fenced_for_trial = false;
        let sent = action.and_then(|action| match (action, older_spelling) {
            (Action::Answer(reply), _) => {
                // The broker's answer to a fence stands in for ours, which so comes in its turn.
                if command.expects_reply() {
                    self.send_flow(Fence::Answer(reply), out);
                }
                Ok(())
            }
            (Action::Relay, Some(older)) if older.is_binding() => {
                // Either binding may be there, and to remove one that is not is no error.
                self.awaited_unbinds.extend(older.expects_reply().then_some(false));
                older.put(out.broker, self.number);
                self.relay_command(command, context, out)
            }
            (Action::Relay, Some(older)) if spelling == Some(Spelling::AsSent) => {
                self.relay_command(older, context, out)
            }
            (Action::Relay, _) => self.relay_command(command, context, out),
        });
        sent.unwrap_or_else(|refusal| self.refuse(close_for_refusal(&refusal, id)));
        Ok(())
    }

    /// The spare channel must not overtake this one, whose last commands may delete the queue or fail.
    fn prepare_trial(&mut self, declare: Command, out: &mut OutBuffers<'_>) -> Halt {
        if !std::mem::replace(&mut self.is_fenced_for_trial, true) {
            self.send_flow(Fence::Ours, out);
        }
        if self.home.open_fences() > 0 {
            return Halt::Pause(Pause::ForBroker);
        }
        Halt::Try(declare)
    }

    fn relay_command(
        &mut self,
        mut command: Command,
        context: &mut Context,
        out: &mut OutBuffers<'_>,
    ) -> Result<(), Refusal> {
        let queue = &command.names[0];
        context.is_reusable &= !command.is_exclusive_declare();
        match command.id {
            MethodId::CONSUME => self.consumers.add(&mut command)?,
            MethodId::GET => {
                self.last_read = queue.clone();
                self.consumers.note_get(&command);
            }
            MethodId::QUEUE_DECLARE => {
                self.last_queue = queue.clone();
                self.awaited_queues.extend(command.expects_reply().then_some(queue.is_empty()));
                self.awaits_last_name = queue.is_empty() && command.expects_reply();
            }
            MethodId::QUEUE_DELETE => context.generated_queues.remove(queue),
            MethodId::QUEUE_UNBIND | MethodId::EXCHANGE_UNBIND => {
                self.awaited_unbinds.extend(command.expects_reply().then_some(true));
            }
            _ => {}
        }
        command.put(out.broker, self.number);
        Ok(())
    }

    /// From a `queue.declare-ok`.
    pub(super) fn name_queue(&mut self, name: &[u8], context: &mut Context) {
        if self.awaited_queues.pop_front() != Some(true) {
            return;
        }
        if self.awaited_queues.is_empty() && std::mem::take(&mut self.awaits_last_name) {
            self.last_queue = name.into();
        }
        context.generated_queues.insert(name);
    }

    /// After a reload: closes the channel if it consumes from a queue that is no longer granted.
    pub fn review_consumers(&mut self, context: &Context, scratch: &mut Scratch) {
        let Principal { snapshot, caller, .. } = context.rights();
        let permit =
            |queue: &[u8]| snapshot.permit_consumer(caller, queue, context.generated_queues.names(), scratch);
        if let Err(refusal) = self.consumers.review(context.now, permit) {
            self.give_notice(close_for_refusal(&refusal, MethodId::CONSUME));
        }
    }
}
