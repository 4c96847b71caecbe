//! A connection's channels by number. A flush visits only those that something happened to.

use super::channel::{Channel, Load};
use super::context::{Context, Halt, OutBuffers, Retry, Taken};
use crate::pipeline::WorkerScratch;
use crate::wire::frame::{Frame, Kind};
use crate::wire::method::{Close, Code, Method, MethodId};
use crate::wire::output::Output;

pub struct Channels {
    by_number: Vec<Option<Box<Slot>>>,
    channel_max: u16,
    count: usize,
    incarnations: u32,
    /// Those that something happened to since the last flush.
    touched: Vec<u16>,
    /// The sum of the slots'.
    load: Load,
}

struct Slot {
    channel: Channel,
    is_touched: bool,
    /// As of the last flush.
    load: Load,
}

impl Channels {
    pub fn new(channel_max: u16) -> Self {
        Self {
            by_number: Vec::new(),
            channel_max,
            count: 0,
            incarnations: 0,
            touched: Vec::new(),
            load: Load::default(),
        }
    }

    /// The channel, which the next flush will then visit.
    #[inline]
    pub fn touch(&mut self, number: u16) -> Option<&mut Channel> {
        let slot = self.by_number.get_mut(usize::from(number))?.as_deref_mut()?;
        if !slot.is_touched {
            slot.is_touched = true;
            self.touched.push(number);
        }
        Some(&mut slot.channel)
    }

    pub fn touch_all(&mut self, mut visit: impl FnMut(&mut Channel)) {
        for number in 0..self.by_number.len() {
            if let Some(channel) = self.touch(number as u16) {
                visit(channel);
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Channel> + Clone {
        self.by_number.iter().flatten().map(|slot| &slot.channel)
    }

    pub fn any(&self, test: impl Fn(&Channel) -> bool) -> bool {
        self.iter().any(test)
    }

    /// As of the last flush.
    #[inline]
    pub fn load(&self) -> Load {
        let own = self.count * size_of::<Slot>() + self.by_number.capacity() * size_of::<usize>();
        Load { state: self.load.state + own, ..self.load }
    }

    /// What they hold of the budget and give back only after more of the client's frames: without the unfinished message
    /// on channel `except`, and with it.
    pub fn held_for_input(&self, except: u16) -> (usize, usize) {
        let all = self.iter().map(|channel| channel.buffered() + channel.held_for_input()).sum();
        let own = self
            .by_number
            .get(usize::from(except))
            .and_then(Option::as_ref)
            .map_or(0, |it| it.channel.buffered());
        (all - own, all)
    }

    /// A number that the client does not use, if the broker allows another channel.
    pub fn spare_number(&self) -> Option<u16> {
        let is_free = |&number: &u16| self.by_number.get(usize::from(number)).is_none_or(Option::is_none);
        (1..=self.channel_max).rev().find(is_free).filter(|_| self.count < self.channel_max.into())
    }

    /// Takes `frame` off the start of `input`, and those right after it that are for the same channel.
    /// `None` if it is not for an open channel.
    #[inline(never)]
    pub fn handle_client_frames<'a>(
        &mut self,
        mut frame: Frame<'a>,
        input: &mut &'a [u8],
        context: &mut Context,
        worker: &mut WorkerScratch,
        to_broker: &mut Output,
    ) -> Option<Taken> {
        let number = frame.channel;
        let channel = self.touch(number).filter(|_| is_for_channel(frame))?;
        loop {
            let mut following = &input[frame.bytes.len()..];
            if let Err(halt) = channel.handle_client_frame(frame, &mut following, context, worker, to_broker)
            {
                return Some(Err(halt));
            }
            (*input, context.retry) = (following, Retry::default());
            match Frame::split(input, context.frame_max) {
                Ok(Some(next)) if next.channel == number && is_for_channel(next) => frame = next,
                _ => return Some(Ok(())),
            }
        }
    }

    /// For the client's `channel.open`.
    pub fn open(&mut self, number: u16, context: &Context, to_broker: &mut Vec<u8>) -> Taken {
        let error = |code, text| Err(Close::new(code, text).caused_by(MethodId::CHANNEL_OPEN).into());
        if let Some(old) = self.touch(number) {
            if !old.is_told() || old.home.broker.is_publishing() {
                return error(Code::CHANNEL_ERROR, "second 'channel.open' seen");
            }
            // The client may have been told before the broker's side ended.
            old.begin_closing();
            if !old.home.broker.is_closed() {
                return Err(Halt::AwaitBroker.into());
            }
            self.remove(number);
        }
        // Channels that wait only for the client's `close-ok` are gone from the broker, which counts the rest.
        if self.count >= 2 * usize::from(self.channel_max) {
            return error(Code::NOT_ALLOWED, "too many channels were never closed");
        }
        self.by_number.resize_with(self.by_number.len().max(usize::from(number) + 1), || None);
        self.incarnations = self.incarnations.wrapping_add(1);
        let channel = Channel::open(number, self.incarnations, context.app.metrics.clone(), to_broker);
        self.by_number[usize::from(number)] =
            Some(Box::new(Slot { channel, is_touched: false, load: Load::default() }));
        self.count += 1;
        Ok(())
    }

    fn remove(&mut self, number: u16) {
        if let Some(slot) = self.by_number.get_mut(usize::from(number)).and_then(Option::take) {
            tracing::debug!(channel = number, to = "Closed", "client channel");
            self.count -= 1;
            self.load.replace(slot.load, Load::default());
        }
    }

    pub fn flush(&mut self, context: &Context, out: &mut OutBuffers<'_>) {
        while let Some(number) = self.touched.pop() {
            let Some(slot) = &mut self.by_number[usize::from(number)] else { continue };
            slot.is_touched = false;
            slot.channel.flush(context, out);
            let load = slot.channel.load();
            self.load.replace(std::mem::replace(&mut slot.load, load), load);
            if slot.channel.is_over() {
                self.remove(number);
            }
        }
        debug_assert!(self.count > 0 || self.load == Load::default(), "a closed channel still counts");
    }
}

#[inline]
fn is_for_channel(frame: Frame<'_>) -> bool {
    match frame.kind {
        Kind::Method => {
            !Method::parse(frame.payload()).is_ok_and(|method| method.id == MethodId::CHANNEL_OPEN)
        }
        Kind::Header | Kind::Body => true,
        Kind::Heartbeat => false,
    }
}
