//! The server-named queues that a connection has declared and not deleted. It needs no grant for them.

use std::collections::{HashSet, VecDeque};

use crate::key::KeyBuf;

/// Queues that go away by themselves are never removed here, so the oldest are forgotten. At least half as many stay.
const MOST: usize = 65_536;

#[derive(Default)]
pub struct GeneratedQueues {
    names: HashSet<KeyBuf>,
    /// Oldest first, with some that are deleted.
    order: VecDeque<KeyBuf>,
}

impl GeneratedQueues {
    pub fn names(&self) -> &HashSet<KeyBuf> {
        &self.names
    }

    /// Roughly the memory that it holds. RabbitMQ's names fit in a [`KeyBuf`] itself.
    #[inline]
    pub fn held(&self) -> usize {
        (self.names.capacity() + self.order.capacity()) * size_of::<KeyBuf>()
    }

    pub fn insert(&mut self, name: &[u8]) {
        if self.order.len() == MOST {
            self.order.retain(|name| self.names.contains(name));
            let surplus = self.order.len().saturating_sub(MOST / 2);
            self.order.drain(..surplus).for_each(|oldest| _ = self.names.remove(&oldest));
        }
        self.names.insert(name.into());
        self.order.push_back(name.into());
    }

    pub fn remove(&mut self, name: &[u8]) {
        self.names.remove(name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_oldest_are_forgotten_and_deleted_ones_take_no_room() {
        let mut queues = GeneratedQueues::default();
        let has =
            |queues: &GeneratedQueues, number: usize| queues.names().contains(&number.to_be_bytes()[..]);
        for number in 0..2 * MOST {
            queues.insert(&number.to_be_bytes());
            if number > 0 {
                queues.remove(&number.to_be_bytes());
            }
        }
        assert!(has(&queues, 0));
        for number in 2 * MOST..4 * MOST {
            queues.insert(&number.to_be_bytes());
            assert!(has(&queues, (number - MOST / 2).max(2 * MOST)) && queues.names().len() <= MOST);
        }
    }
}
