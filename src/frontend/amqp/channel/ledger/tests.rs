//! Three brokers answer in any order, singly and in ranges. A client that reads our frames by the
//! protocol's rules must end up believing exactly what a plain list of their answers says.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::backend::channel::{BrokerChannel, Fingerprint, Origin, Precision, Watch};
use crate::testing::{header_with, seeded};
use crate::wire::address::Address;
use crate::wire::frame::{Frame, Kind};
use crate::wire::method::{self, Close, Code, Method, MethodId};

static METRICS: LazyLock<Arc<Metrics>> = LazyLock::new(Metrics::new);

#[derive(Debug, Clone)]
enum Event {
    /// For each broker: `None` if it gets no copy, else whether it returns its copy.
    Publish([Option<bool>; 3]),
    Ack {
        broker: usize,
        which: Index,
        multiple: bool,
        positive: bool,
    },
    Write,
}

fn event() -> impl Strategy<Value = Event> {
    let confirm = (0..3usize, any::<Index>(), any::<bool>(), prop::bool::weighted(0.8));
    prop_oneof![
        3 => any::<[Option<bool>; 3]>().prop_map(Event::Publish),
        3 => confirm.prop_map(|(broker, which, multiple, positive)| Event::Ack { broker, which, multiple, positive }),
        1 => Just(Event::Write),
    ]
}

fn message(tag: u64) -> Message {
    let key = tag.to_string();
    let head =
        Head::new(Address { exchange: b"e", key: key.as_bytes() }, &header_with(&serde_json::json!({})));
    Message { head, body: Default::default() }
}

struct World {
    ledger: Ledger,
    brokers: [BrokerChannel<u64>; 3],
    /// The model: for each broker, its open tags and the client's tag behind each.
    broker_open: [BTreeMap<u64, u64>; 3],
    /// The model: by client tag less one, whether any broker nacked, and whether all returned.
    truth: Vec<(bool, bool)>,
    /// The client's belief: by tag, whether it was acked.
    answered: BTreeMap<u64, bool>,
    returned: Vec<u64>,
}

impl World {
    fn new() -> Self {
        let broker = |()| {
            let mut channel = BrokerChannel::open(1, &mut Vec::new());
            channel.select(Method { id: MethodId::CONFIRM_SELECT, arguments: &[0] }, &mut Vec::new());
            channel
        };
        let (ledger, brokers) = (Ledger::new(1, 0, METRICS.clone()), [(); 3].map(broker));
        let (truth, returned) = Default::default();
        Self { ledger, brokers, broker_open: Default::default(), truth, answered: BTreeMap::new(), returned }
    }

    fn hear(&mut self, broker: usize, write: impl FnOnce(&mut Output)) {
        let (mut bytes, mut used, metrics) = (Output::default(), 0, METRICS.health.upstream("any"));
        write(&mut bytes);
        while let Some(frame) = Frame::split(&bytes[used..], 4096).unwrap() {
            used += frame.bytes.len();
            let (channel, ledger) = (&mut self.brokers[broker], &mut self.ledger);
            if frame.kind == Kind::Method {
                channel
                    .handle_method(Method::parse(frame.payload()).unwrap(), ledger, &metrics, &mut Vec::new())
                    .unwrap();
            } else {
                channel.handle_content(frame, ledger, &metrics).unwrap();
            }
        }
    }

    fn apply(&mut self, event: Event) {
        match event {
            Event::Publish(copies) => self.publish(copies),
            Event::Ack { broker, which, multiple, positive } if !self.broker_open[broker].is_empty() => {
                let open = &self.broker_open[broker];
                let tag = *open.keys().nth(which.index(open.len())).unwrap();
                self.confirm(broker, Ack { tag, multiple, positive });
            }
            Event::Ack { .. } => {}
            Event::Write => self.read_as_client(),
        }
    }

    fn publish(&mut self, copies: [Option<bool>; 3]) {
        let count = copies.iter().flatten().count();
        self.truth.push((false, count > 0 && copies.iter().flatten().all(|returns| *returns)));
        if count == 0 {
            self.ledger.open_settled();
            return;
        }
        let (tag, mut merge) = (self.truth.len() as u64, Merge::of(count as u32));
        merge.keep_for_return(message(tag));
        let publish = self.ledger.open(merge);
        let fingerprint = Fingerprint::of_message(&message(tag).head, &[], Precision::Body);
        for (broker, returns) in
            copies.into_iter().enumerate().filter_map(|(broker, copy)| Some((broker, copy?)))
        {
            let (channel, watch) =
                (&mut self.brokers[broker], Watch { fingerprint, origin: Origin::UNCHANGED });
            channel.publish(&message(tag), Some(watch), 4096, &mut Output::default()).track(|| publish);
            self.broker_open[broker].insert(channel.in_flight().last_tag(), tag);
            if returns {
                self.hear(broker, |out| message(tag).put_return(out, 1, 4096));
            }
        }
    }

    fn confirm(&mut self, broker: usize, confirm: Ack) {
        let first = if confirm.multiple { 0 } else { confirm.tag };
        for (_, tag) in self.broker_open[broker].extract_if(first..=confirm.tag, |_, _| true) {
            self.truth[tag as usize - 1].0 |= !confirm.positive;
        }
        self.hear(broker, |out| confirm.put(out, 1));
        assert_eq!(self.ledger.take_failure(), None);
    }

    fn read_as_client(&mut self) {
        for (id, arguments) in written(&mut self.ledger) {
            if id == MethodId::RETURN {
                let tag =
                    crate::key::text(method::returned_address(&arguments).unwrap().key).parse().unwrap();
                assert!(!self.answered.contains_key(&tag), "the return of {tag} came after its confirm");
                self.returned.push(tag);
                continue;
            }
            let confirm = Ack::parse(Method { id, arguments: &arguments }).unwrap();
            assert!(!self.answered.contains_key(&confirm.tag), "{} was answered twice", confirm.tag);
            for tag in if confirm.multiple { 1 } else { confirm.tag }..=confirm.tag {
                self.answered.entry(tag).or_insert(confirm.positive);
            }
        }
        let is_open = |tag: &u64| self.broker_open.iter().any(|open| open.values().any(|open| open == tag));
        let settled = (1..).zip(&self.truth).filter(|(tag, _)| !is_open(tag));
        assert_eq!(self.answered, settled.map(|(tag, (nacked, _))| (tag, !nacked)).collect());
    }
}

fn written(ledger: &mut Ledger) -> Vec<(MethodId, Vec<u8>)> {
    let (mut bytes, mut methods, mut used) = (Output::default(), Vec::new(), 0);
    ledger.write(&mut bytes, 4096);
    while let Some(frame) = Frame::split(&bytes[used..], 4096).unwrap() {
        used += frame.bytes.len();
        if frame.kind == Kind::Method {
            let method = Method::parse(frame.payload()).unwrap();
            methods.push((method.id, method.arguments.to_vec()));
        }
    }
    methods
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn the_ledger_agrees_with_a_simple_model(before_select in 0..3usize, events in prop::collection::vec(event(), 0..200)) {
        let mut world = World::new();
        (0..before_select).for_each(|_| _ = world.ledger.open_settled());
        world.ledger.select_confirms();
        events.into_iter().for_each(|event| world.apply(event));
        (0..3).for_each(|broker| world.confirm(broker, Ack { tag: u64::MAX, multiple: true, positive: true }));
        world.read_as_client();

        prop_assert_eq!(world.answered.len(), world.truth.len());
        world.returned.sort_unstable();
        let expected: Vec<u64> = (1..).zip(&world.truth).filter(|(_, truth)| truth.1).map(|(tag, _)| tag).collect();
        prop_assert_eq!(world.returned, expected);
    }
}

#[test]
fn no_range_covers_a_publish_that_closed_the_channel() {
    let mut ledger = Ledger::new(1, 0, METRICS.clone());
    ledger.select_confirms();
    let [first, second, third] = [(); 3].map(|()| ledger.open(Merge::of(1)));
    let refused = Arc::new(Failure::Refused(Close::new(Code::NOT_FOUND, "no exchange").into()));
    ledger.settle(second, Err(refused.clone()));
    [first, third].into_iter().for_each(|publish| ledger.settle(publish, Ok(())));
    assert_eq!([ledger.take_failure(), ledger.take_failure()], [Some(refused), None]);

    let confirms = written(&mut ledger);
    let confirms = confirms.iter().map(|(id, arguments)| Ack::parse(Method { id: *id, arguments }).unwrap());
    assert!(confirms.eq([1, 3].map(|tag| Ack { tag, multiple: false, positive: true })));
}
