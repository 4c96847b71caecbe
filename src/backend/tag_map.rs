//! Values under consecutive tags, settled in any order, singly or in ranges.

use std::collections::VecDeque;

#[derive(Debug)]
pub struct TagMap<T> {
    /// Ordered by tag. The first is always open; settled ones behind it are swept out once they outnumber the rest.
    entries: VecDeque<(u64, Option<T>)>,
    open: usize,
    last_tag: u64,
}

impl<T> Default for TagMap<T> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), open: 0, last_tag: 0 }
    }
}

impl<T> TagMap<T> {
    /// Tags start at 1. The value is made in its place: copying one that was just written stalls the processor.
    #[inline(always)]
    pub fn push(&mut self, value: impl FnOnce() -> T) -> u64 {
        let tag = self.last_tag + 1;
        self.entries.push_back_mut((tag, None)).1.get_or_insert_with(value);
        (self.last_tag, self.open) = (tag, self.open + 1);
        tag
    }

    pub fn len(&self) -> usize {
        self.open
    }

    pub fn is_empty(&self) -> bool {
        self.open == 0
    }

    pub fn shrink_to_fit(&mut self) {
        self.entries.shrink_to_fit();
    }

    /// The memory that it holds, apart from what its values point to.
    #[inline]
    pub fn held(&self) -> usize {
        self.entries.capacity() * size_of::<(u64, Option<T>)>()
    }

    pub fn last_tag(&self) -> u64 {
        self.last_tag
    }

    pub fn oldest(&self) -> Option<(u64, &T)> {
        self.entries.front().and_then(|(tag, value)| Some((*tag, value.as_ref()?)))
    }

    /// Where the first entry with at least this tag is. Without a sweep, that is plain subtraction.
    #[inline]
    fn position(&self, tag: u64) -> usize {
        let guess = tag.saturating_sub(self.entries.front().map_or(0, |entry| entry.0)) as usize;
        match self.entries.get(guess) {
            Some(entry) if entry.0 == tag => guess,
            _ => self.entries.partition_point(|entry| entry.0 < tag),
        }
    }

    #[inline]
    fn slot(&mut self, tag: u64) -> Option<&mut Option<T>> {
        let position = self.position(tag);
        self.entries.get_mut(position).filter(|entry| entry.0 == tag).map(|entry| &mut entry.1)
    }

    #[inline]
    pub fn get_mut(&mut self, tag: u64) -> Option<&mut T> {
        self.slot(tag)?.as_mut()
    }

    pub fn contains(&self, tag: u64) -> bool {
        self.entries.get(self.position(tag)).is_some_and(|entry| entry.0 == tag && entry.1.is_some())
    }

    /// The open entries whose tags are above `tag`.
    pub fn after(&self, tag: u64) -> impl Iterator<Item = (u64, &T)> {
        self.entries.range(self.position(tag + 1)..).filter_map(|(tag, value)| Some((*tag, value.as_ref()?)))
    }

    #[inline]
    pub fn take(&mut self, tag: u64) -> Option<T> {
        if self.entries.front()?.0 == tag {
            return self.take_through(tag);
        }
        let value = self.slot(tag)?.take()?;
        self.open -= 1;
        if self.entries.len() > 2 * self.open + 64 {
            self.entries.retain(|entry| entry.1.is_some());
        }
        Some(value)
    }

    /// Removes the entry if `conclude` gives something for it.
    #[inline(always)]
    pub fn conclude<R>(&mut self, tag: u64, conclude: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        if let (oldest, Some(value)) = self.entries.front_mut()?
            && *oldest == tag
        {
            return conclude(value).inspect(|_| drop(self.take_oldest()));
        }
        conclude(self.get_mut(tag)?).inspect(|_| drop(self.take(tag)))
    }

    /// Takes the oldest entry, if its tag is at most `tag`.
    #[inline(always)]
    pub fn take_through(&mut self, tag: u64) -> Option<T> {
        if self.entries.front()?.0 <= tag { self.take_oldest() } else { None }
    }

    #[inline(always)]
    fn take_oldest(&mut self) -> Option<T> {
        let (_, value) = self.entries.pop_front()?;
        debug_assert!(value.is_some(), "the first entry is always open");
        self.open -= 1;
        if self.entries.len() > self.open {
            self.skip_settled();
        }
        value
    }

    #[inline(never)]
    fn skip_settled(&mut self) {
        while self.entries.pop_front_if(|entry| entry.1.is_none()).is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_entry_that_is_never_settled_does_not_hold_the_others() {
        let mut by_tag = TagMap::default();
        by_tag.push(|| "stuck");
        for _ in 0..10_000 {
            let tag = by_tag.push(|| "passing");
            assert_eq!(by_tag.take(tag), Some("passing"));
        }
        assert!(by_tag.entries.len() < 100);
        assert_eq!((by_tag.take(5), by_tag.take_through(u64::MAX)), (None, Some("stuck")));
    }
}
