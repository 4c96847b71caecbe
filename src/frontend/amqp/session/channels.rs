//! A connection's channels by number. A flush visits only those that something happened to.

use crate::frontend::amqp::channel::Channel;
use crate::frontend::amqp::closing::Closing;
use crate::frontend::amqp::context::{Context, OutBuffers};

#[derive(Default)]
pub struct Channels {
    by_number: Vec<Option<Box<Channel>>>,
    pub open: usize,
    incarnations: u32,
    /// Those that something happened to since the last flush.
    touched: Vec<u16>,
    /// The sum of [`Channel::backlog`], as of the last flush.
    pub backlog: usize,
}

impl Channels {
    /// The channel, which the next flush will then visit.
    #[inline]
    pub fn touch(&mut self, number: u16) -> Option<&mut Channel> {
        let channel = self.by_number.get_mut(usize::from(number))?.as_deref_mut()?;
        if !channel.is_listed {
            channel.is_listed = true;
            self.touched.push(number);
        }
        Some(channel)
    }

    pub fn touch_all(&mut self, mut visit: impl FnMut(&mut Channel)) {
        for number in 0..self.by_number.len() {
            if let Some(channel) = self.touch(number as u16) {
                visit(channel);
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Channel> {
        self.by_number.iter().flatten().map(|channel| &**channel)
    }

    pub fn get(&self, number: u16) -> Option<&Channel> {
        self.by_number.get(usize::from(number))?.as_deref()
    }

    pub fn insert(&mut self, number: u16) {
        self.remove(number);
        self.by_number.resize_with(self.by_number.len().max(usize::from(number) + 1), || None);
        self.incarnations = self.incarnations.wrapping_add(1);
        self.by_number[usize::from(number)] = Some(Box::new(Channel::opening(number, self.incarnations)));
        self.open += 1;
    }

    fn remove(&mut self, number: u16) {
        if let Some(channel) = self.by_number.get_mut(usize::from(number)).and_then(Option::take) {
            self.open -= 1;
            self.backlog -= channel.reported_backlog;
        }
    }

    pub fn flush(&mut self, context: &Context, out: &mut OutBuffers<'_>) {
        while let Some(number) = self.touched.pop() {
            let Some(channel) = &mut self.by_number[usize::from(number)] else { continue };
            channel.is_listed = false;
            channel.flush(context, out);
            let backlog = channel.backlog();
            self.backlog = self.backlog + backlog - std::mem::replace(&mut channel.reported_backlog, backlog);
            if channel.closing().is_some_and(Closing::is_over) {
                self.remove(number);
            }
        }
    }
}
