use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

const MIB: usize = 1 << 20;
const LIMIT: usize = 64 * MIB;
const LARGEST: usize = 16 * MIB;

fn share(budget: &Arc<Budget>, upstream: &str, tenant: impl ToString) -> Arc<Share> {
    budget.share(Purpose::Upstream(upstream.into()), &tenant.to_string())
}

/// As much of a message as finds room, a MiB at a time.
fn arrive(share: &Arc<Share>, size: usize) -> Permit {
    let mut permit = Permit::new(share.clone());
    while permit.bytes() < size && permit.try_grow(MIB.min(size - permit.bytes()), Claim::Usual) {}
    permit
}

fn fill(share: &Arc<Share>, size: usize) -> Vec<Permit> {
    std::iter::repeat_with(|| arrive(share, size)).take_while(|permit| permit.bytes() > 0).collect()
}

#[test]
fn one_tenant_takes_a_third_and_the_next_a_third_of_the_rest() {
    let budget = Budget::new(LIMIT);
    let shares = ["a", "b", "c"].map(|name| share(&budget, name, name));
    let _held = shares.each_ref().map(|share| fill(share, 4096));
    assert_eq!(shares.map(|share| share.used() / MIB), [21, 14, 9]);
}

#[test]
fn however_many_tenants_wait_for_a_sick_upstream_a_large_message_reaches_another() {
    for size in [300, 100_000, MIB, LARGEST] {
        let budget = Budget::new(LIMIT);
        let _held = Vec::from_iter((0..30).map(|tenant| fill(&share(&budget, "sick", tenant), size)));
        for tenant in [0, 99] {
            assert_eq!(arrive(&share(&budget, "healthy", tenant), LARGEST).bytes(), LARGEST, "{size}");
        }
    }
}

#[test]
fn nor_do_thousands_of_them_with_one_small_message_each() {
    let budget = Budget::new(LIMIT);
    budget.learn_of_sick_upstreams(|name| name == "sick");
    let _held = Vec::from_iter((0..4000).map(|tenant| arrive(&share(&budget, "sick", tenant), 60_000)));
    assert_eq!(arrive(&share(&budget, "healthy", "good"), LARGEST).bytes(), LARGEST);
}

#[test]
fn a_sick_upstream_neither_keeps_nor_gets_the_turn_of_the_whole_budget() {
    let (budget, is_known) = (Budget::new(LIMIT), Arc::new(AtomicBool::new(false)));
    let is_sick = is_known.clone();
    budget.learn_of_sick_upstreams(move |name| name == "sick" && is_sick.load(Relaxed));
    let _uploads = Permit::of(budget.share(Purpose::Clients, "others"), LIMIT - 8 * MIB);
    let parked = arrive(&share(&budget, "sick", "first"), LARGEST);
    assert_eq!((parked.bytes(), arrive(&share(&budget, "healthy", "good"), LARGEST).bytes()), (LARGEST, 0));
    is_known.store(true, Relaxed);
    assert_eq!(arrive(&share(&budget, "healthy", "good"), LARGEST).bytes(), LARGEST);
    for claim in [Claim::Usual, Claim::Moved(None)] {
        assert!(!Permit::new(share(&budget, "sick", "second")).try_grow(MIB, claim));
    }
}

#[test]
fn a_tenant_that_fills_its_share_leaves_room_for_a_large_message_to_the_same_upstream() {
    for size in [300, MIB, LARGEST] {
        let budget = Budget::new(LIMIT);
        let _held = fill(&share(&budget, "a", "hog"), size);
        assert_eq!(arrive(&share(&budget, "a", "good"), LARGEST).bytes(), LARGEST, "{size}");
    }
}

#[test]
fn nor_does_one_with_an_overdraft_and_a_stalled_message() {
    let budget = Budget::new(LIMIT);
    let hog = share(&budget, "a", "hog");
    let _held = (Permit::of(hog.clone(), budget.overdraft_limit()), arrive(&hog, LARGEST));
    assert_eq!(arrive(&share(&budget, "a", "good"), LARGEST).bytes(), LARGEST);
}

#[test]
fn nor_does_one_that_fills_all_its_shares_with_the_longest_lines() {
    for size in [MIB, LARGEST, LARGEST / 5 * 7 + MIB] {
        for first in 0..4 {
            let budget = Budget::new(LIMIT);
            let mut purposes = ["a", "b", "c"].map(|name| Purpose::Upstream(name.into())).to_vec();
            purposes.insert(first, Purpose::Clients);
            let size_in =
                |purpose: &Purpose| if *purpose == Purpose::Clients { size } else { size.min(LARGEST) };
            let shares =
                Vec::from_iter(purposes.iter().map(|it| (budget.share(it.clone(), "hog"), size_in(it))));
            let _held =
                Vec::from_iter(shares.iter().map(|(share, size)| (fill(share, 100_000), fill(share, *size))));
            for purpose in purposes {
                assert_eq!(
                    arrive(&budget.share(purpose, "good"), LARGEST).bytes(),
                    LARGEST,
                    "{size}, {first}"
                );
            }
        }
    }
}

#[test]
fn a_turn_from_a_peak_that_is_over_keeps_nobody_waiting() {
    let budget = Budget::new(LIMIT);
    let peak = Permit::of(share(&budget, "a", "busy"), 36 * MIB);
    let _stalled = arrive(&share(&budget, "a", "hog"), LARGEST);
    drop(peak);
    let _busy_again = Permit::of(share(&budget, "a", "busy"), 15 * MIB);
    assert_eq!(arrive(&share(&budget, "a", "good"), LARGEST).bytes(), LARGEST);
}

#[tokio::test(start_paused = true)]
async fn a_busy_share_leaves_the_turn_to_one_that_waits() {
    let budget = Budget::new(LIMIT);
    let (hog, good) = (share(&budget, "a", "hog"), share(&budget, "a", "good"));
    let _held = [Permit::of(hog.clone(), 28 * MIB), Permit::of(share(&budget, "a", "other"), 8 * MIB)];
    let mut waiting = Permit::new(good);
    let mut wait_behind_hog = || {
        let passing = arrive(&hog, LARGEST);
        assert!(passing.bytes() == LARGEST && !waiting.try_grow(LARGEST, Claim::Usual));
    };
    wait_behind_hog();
    assert!(arrive(&hog, LARGEST).bytes() <= 2 * MIB);
    // A share that has stopped asking has no place.
    tokio::time::sleep(2 * RECHECK).await;
    wait_behind_hog();
    assert!(waiting.try_grow(LARGEST, Claim::Usual));
    drop(waiting);
    assert_eq!(arrive(&hog, LARGEST).bytes(), LARGEST);
}

#[tokio::test(start_paused = true)]
async fn a_share_that_holds_much_is_not_passed_over_for_ever() {
    let budget = Budget::new(LIMIT);
    let mut unfinished = Permit::of(budget.share(Purpose::Clients, "rich"), LIMIT + MIB);
    let mut passing = arrive(&share(&budget, "a", 0), LARGEST);
    // Each message is of a tenant that has just connected.
    let mut tenants = 1..10;
    while passing.bytes() == LARGEST {
        assert!(!unfinished.try_grow(MIB, Claim::Usual));
        tokio::time::sleep(RECHECK).await;
        drop(passing);
        passing = arrive(&share(&budget, "a", tenants.next().unwrap()), LARGEST);
    }
    assert!(unfinished.try_grow(MIB, Claim::Usual));
}

#[test]
fn buffers_keep_no_turn_from_the_message_that_would_free_them() {
    for held in [40 * MIB, 80 * MIB] {
        let budget = Budget::new(LIMIT);
        let mut buffers = Permit::of(budget.share(Purpose::Buffers, "acme"), held);
        assert!(buffers.try_grow(100_000, Claim::Usual) && buffers.has_turn());
        assert_eq!(arrive(&share(&budget, "a", "acme"), LARGEST).bytes(), LARGEST);
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_with_the_tenants_turn_does_not_wait_for_a_message_that_needs_it() {
    let budget = Budget::new(LIMIT);
    let (uploads, upstream) = (budget.share(Purpose::Clients, "acme"), share(&budget, "a", "acme"));
    let _held = Permit::of(upstream.clone(), 24 * MIB);
    let mut unfinished = arrive(&upstream, 4 * MIB);
    let body = arrive(&uploads, LARGEST);
    assert!(body.bytes() == LARGEST && !unfinished.try_grow(MIB, Claim::Usual));
    assert!(!Permit::new(upstream.clone()).try_grow(LARGEST, Claim::Moved(None)));
    assert!(Permit::new(upstream).try_grow(LARGEST, Claim::Moved(body.awaited_turn())));
}

#[test]
fn a_share_outlives_its_connections_while_their_messages_wait() {
    let budget = Budget::new(LIMIT);
    let _held = fill(&share(&budget, "a", "acme"), MIB);
    assert!(!share(&budget, "a", "acme").fits(MIB));
}

#[test]
fn a_message_that_is_larger_than_the_budget_passes_alone() {
    for is_sick in [false, true] {
        let budget = Budget::new(1000);
        budget.learn_of_sick_upstreams(move |_| is_sick);
        let first = arrive(&share(&budget, "a", "acme"), LARGEST);
        assert_eq!((first.bytes(), arrive(&share(&budget, "a", "acme"), LARGEST).bytes()), (LARGEST, 0));
        drop(first);
        assert_eq!(arrive(&share(&budget, "a", "acme"), LARGEST).bytes(), LARGEST);
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    /// Messages arrive side by side, and none is delivered until nothing can grow any more.
    #[test]
    fn it_stays_bounded_a_newcomer_finds_room_and_one_message_always_finishes(
        messages in prop::collection::vec((0..4usize, 0..12usize, 1..=LARGEST), 1..60),
        step in 64usize << 10..MIB,
    ) {
        let clock = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let (_on_that_clock, budget) = (clock.enter(), Budget::new(LIMIT));
        let new = |(upstream, tenant, size): (usize, _, _)| (Permit::new(share(&budget, &upstream.to_string(), tenant)), size);
        let mut messages = Vec::from_iter(messages.into_iter().map(new));
        while !messages.is_empty() {
            let grow = |(permit, size): &mut (Permit, usize)| {
                permit.bytes() < *size && permit.try_grow(step.min(*size - permit.bytes()), Claim::Usual)
            };
            for _ in 0..3 {
                while messages.iter_mut().map(grow).filter(|&has_grown| has_grown).count() > 0 {}
                clock.block_on(tokio::time::advance(RECHECK));
            }
            prop_assert!(budget.used() <= LIMIT * 3 / 2, "{} MiB", budget.used() / MIB);
            prop_assert!(share(&budget, "new", "newcomer").fits(10_000));
            prop_assert!(messages.extract_if(.., |(permit, size)| permit.bytes() == *size).count() > 0);
        }
        prop_assert_eq!(budget.used(), 0);
    }
}
