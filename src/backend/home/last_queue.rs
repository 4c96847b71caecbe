//! The queue that a channel declared last, which is what an empty queue name stands for.

use std::collections::VecDeque;

use crate::key::KeyBuf;
use crate::wire::command::Command;

#[derive(Default)]
pub struct LastQueue {
    /// `None` while the broker has yet to say what it has named the queue.
    name: Option<KeyBuf>,
    /// For each unanswered `queue.declare`: whether the broker will name the queue.
    awaited: VecDeque<bool>,
}

impl LastQueue {
    /// Empty if there is none, or its name is not known.
    pub fn name(&self) -> &[u8] {
        self.name.as_deref().unwrap_or_default()
    }

    #[inline]
    pub fn held(&self) -> usize {
        self.awaited.capacity()
    }

    pub fn note_declare(&mut self, declare: &Command) {
        let (name, expects_reply) = (&declare.names[0], declare.expects_reply());
        self.awaited.extend(expects_reply.then_some(name.is_empty()));
        self.name = (!(name.is_empty() && expects_reply)).then(|| name.clone());
    }

    /// Whether the broker chose the name.
    pub fn handle_declare_ok(&mut self, name: &[u8]) -> bool {
        let is_generated = self.awaited.pop_front() == Some(true);
        if is_generated && self.awaited.is_empty() {
            self.name.get_or_insert_with(|| name.into());
        }
        is_generated
    }
}
