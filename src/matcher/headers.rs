//! Headers bindings, indexed by their conditions.
//!
//! Each condition is interned, and a set of conditions that must all hold is a path in a trie. A message
//! walks only the paths that its own headers open, so bindings that share a common condition cost nothing
//! until their rarer ones hold too.

use std::hash::Hash;

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::wire::table::Value;

type ConditionId = u32;

/// That a header is there, or that it has a value.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Condition(SmallVec<[u8; 48]>);

impl Condition {
    pub fn present(name: &[u8]) -> Self {
        let mut bytes = SmallVec::from_slice(&[name.len() as u8]);
        bytes.extend_from_slice(name);
        Self(bytes)
    }

    /// Values that RabbitMQ finds equal give equal conditions.
    pub fn equals(name: &[u8], value: Value<'_>) -> Self {
        let Self(mut bytes) = Self::present(name);
        let mut put = |letter: u8, value: &[u8]| {
            bytes.push(letter);
            bytes.extend_from_slice(value);
        };
        let millis =
            || i64::try_from(u64::from_be_bytes(value.bytes.try_into().ok()?)).ok()?.checked_mul(1000);
        let integer = if value.letter == b'T' { millis() } else { value.as_integer() };
        match (value.letter, integer, value.as_float()) {
            (_, Some(integer), _) => put(b'l', &integer.to_be_bytes()),
            (_, _, Some(float)) => put(b'd', &float.to_be_bytes()),
            (b't', ..) => put(b't', &[u8::from(value.bytes != [0])]),
            (b'x', ..) => put(b'S', value.bytes),
            (b'F', ..) if value.bytes.is_empty() => put(b'A', &[]),
            (letter, ..) => put(letter, value.bytes),
        }
        Self(bytes)
    }
}

#[derive(Debug)]
pub struct HeaderIndex {
    conditions: HashMap<Condition, ConditionId>,
    /// The root is first.
    nodes: Vec<Node>,
}

#[derive(Debug, Default)]
struct Node {
    children: HashMap<ConditionId, u32>,
    values: Vec<u32>,
}

#[derive(Debug, Default)]
pub(super) struct Scratch {
    /// The conditions that hold, in order.
    holding: Vec<ConditionId>,
    reached: Vec<u32>,
}

impl HeaderIndex {
    /// A value is matched when all the conditions of one of its sets hold.
    pub fn new(sets: impl IntoIterator<Item = (Vec<Condition>, u32)>) -> Self {
        let mut index = Self { conditions: HashMap::default(), nodes: vec![Node::default()] };
        for (set, value) in sets {
            let mut path: Vec<_> =
                set.into_iter().map(|condition| intern(&mut index.conditions, condition)).collect();
            path.sort_unstable();
            path.dedup();
            let mut at = 0;
            for condition in path {
                let fresh = index.nodes.len() as u32;
                at = *index.nodes[at].children.entry(condition).or_insert(fresh) as usize;
                index.nodes.resize_with(index.nodes.len().max(at + 1), Node::default);
            }
            index.nodes[at].values.push(value);
        }
        index
    }

    /// A value may come more than once. Of a repeated header, the last counts.
    pub fn matches<'a, 'h>(
        &'a self,
        headers: impl Iterator<Item = (&'h [u8], Value<'h>)>,
        scratch: &'a mut super::Scratch,
    ) -> impl Iterator<Item = u32> {
        let Scratch { holding, reached } = &mut scratch.headers;
        let mut headers: SmallVec<[_; 16]> = headers.collect();
        headers.reverse();
        headers.sort_by_key(|header| header.0);
        headers.dedup_by_key(|header| header.0);
        let conditions = headers
            .iter()
            .flat_map(|&(name, value)| [Condition::present(name), Condition::equals(name, value)]);
        holding.clear();
        holding.extend(conditions.filter_map(|condition| self.conditions.get(&condition)));
        holding.sort_unstable();

        reached.clear();
        reached.push(0);
        let mut next = 0;
        while let Some(children) = reached.get(next).map(|&node| &self.nodes[node as usize].children) {
            next += 1;
            // Iterates over the smaller set, so that neither many bindings nor many headers make a step slow.
            if children.len() < holding.len() {
                reached.extend(
                    children
                        .iter()
                        .filter(|child| holding.binary_search(child.0).is_ok())
                        .map(|child| child.1),
                );
            } else {
                reached.extend(holding.iter().filter_map(|condition| children.get(condition)));
            }
        }
        reached.iter().flat_map(|&node| self.nodes[node as usize].values.iter().copied())
    }
}

fn intern<K: Eq + Hash>(ids: &mut HashMap<K, u32>, key: K) -> u32 {
    let unused = ids.len() as u32;
    *ids.entry(key).or_insert(unused)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_compare_as_in_rabbitmq() {
        let is = |letter, bytes: &[u8]| Condition::equals(b"v", Value { letter, bytes });
        let long = |number: i64| is(b'l', &number.to_be_bytes());
        let double = |number: f64| is(b'd', &number.to_be_bytes());
        assert_eq!([is(b'b', &[1]), is(b'u', &[0, 1]), is(b'I', &[0, 0, 0, 1])], [long(1), long(1), long(1)]);
        assert_eq!(is(b'T', &1u64.to_be_bytes()), long(1000));
        assert_eq!(is(b'f', &1.5f32.to_be_bytes()), double(1.5));
        assert_eq!((is(b'x', b"a"), is(b'F', b"")), (is(b'S', b"a"), is(b'A', b"")));
        assert_ne!(is(b'f', &0.1f32.to_be_bytes()), double(0.1));
        assert_ne!(double(0.0), double(-0.0));
        assert!([double(1.0), is(b'S', b"1"), is(b't', &[1])].iter().all(|other| *other != long(1)));
    }

    #[test]
    fn the_last_of_a_repeated_header_is_matched() {
        let values = [Value::string(b"first"), Value::string(b"last")];
        let index =
            HeaderIndex::new(values.map(|value| vec![Condition::equals(b"v", value)]).into_iter().zip(0..));
        assert!(
            index
                .matches(values.into_iter().map(|value| (&b"v"[..], value)), &mut Default::default())
                .eq([1])
        );
    }
}
