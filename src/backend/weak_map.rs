//! A table of things that are shared for as long as anyone holds them.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

#[derive(Debug)]
pub struct WeakMap<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K, V> Default for WeakMap<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V> WeakMap<K, V> {
    pub fn get_or_insert_with(&self, key: K, make: impl FnOnce() -> V) -> Arc<V> {
        let mut map = self.0.lock();
        map.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            // Sweeping only when the table is full keeps the cost of an insert constant.
            if map.len() == map.capacity() {
                map.retain(|_, value| value.strong_count() > 0);
                let live = map.len();
                map.reserve(live);
            }
            let value = Arc::new(make());
            map.insert(key, Arc::downgrade(&value));
            value
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_nobody_holds_is_forgotten() {
        let map = WeakMap::default();
        let kept = map.get_or_insert_with(0, || "first");
        (1..10_000).for_each(|key| drop(map.get_or_insert_with(key, || "passing")));
        assert!(Arc::ptr_eq(&kept, &map.get_or_insert_with(0, || "second")));
        assert!(map.0.lock().capacity() < 100);
    }
}
