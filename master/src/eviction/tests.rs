use std::collections::{BTreeMap, BTreeSet};

use super::*;

const MEDIUM: Scope = Scope::Medium(0);

fn arrival(slot: Slot) -> Arrival<'static> {
    let key_hash = twox_hash::XxHash3_64::oneshot(&slot.to_le_bytes());
    Arrival { slot, key_hash, size: 4096, namespace: 0, parent: None, group: None, media: &[0] }
}

fn lru_with(objects: Slot) -> Evictor {
    let mut evictor = Evictor::new(Box::new(Lru));
    evictor.inserted(&(0..objects).map(arrival).collect::<Vec<_>>());
    evictor
}

fn drain(evictor: &mut Evictor, scope: Scope) -> Vec<Slot> {
    std::iter::from_fn(|| evictor.victim(scope).inspect(|&slot| evictor.evicted(slot))).collect()
}

#[test]
fn lru_evicts_in_order_of_last_use() {
    let mut evictor = lru_with(4);
    evictor.used(&[1, 0, 99], 0);
    assert_eq!(drain(&mut evictor, MEDIUM), [2, 3, 1, 0]);
}

#[test]
fn a_long_prompt_in_scattered_slots_leaves_from_its_end() {
    let mut evictor = Evictor::default();
    evictor.inserted(&(0..300).map(arrival).collect::<Vec<_>>());
    let mut prompt: Vec<Slot> = (0..300).map(|at| at * 7 % 300).collect();
    evictor.used(&prompt, 0);
    prompt.reverse();
    assert_eq!(drain(&mut evictor, MEDIUM), prompt);
}

#[test]
fn a_prompt_over_several_media_leaves_each_from_its_end() {
    let mut evictor = Evictor::default();
    let spread = |slot| Arrival { media: [&[0], &[1]][slot as usize % 2], ..arrival(slot) };
    evictor.inserted(&(0..300).map(spread).collect::<Vec<_>>());
    evictor.used(&Vec::from_iter(0..200), 0);
    let mut order = drain(&mut evictor, MEDIUM);
    order.retain(|&slot| slot < 200);
    assert_eq!(order, Vec::from_iter((0..200).step_by(2).rev()));
}

#[test]
fn a_snapshot_of_pages_keeps_what_is_overwritten_later() {
    let mut live = Paged::<u32>::default();
    (live[1], live[5000]) = (1, 2);
    let first = live.snapshot();
    (live[1], live[2000]) = (3, 4);
    let second = live.snapshot();
    live[5000] = 5;
    let read = |pages: &Paged<u32>| [1, 2000, 5000].map(|index| pages[index]);
    assert_eq!([&first, &second, &live].map(read), [[1, 0, 2], [3, 4, 2], [3, 4, 5]]);
}

#[test]
fn soft_pins_leave_last_and_hard_pins_and_holds_never() {
    let mut evictor = lru_with(5);
    evictor.set_pin(0, Pin::Soft);
    evictor.set_pin(1, Pin::Hard);
    evictor.set_protected(2, true);
    assert_eq!(drain(&mut evictor, MEDIUM), [3, 4, 0]);
    evictor.set_protected(2, false);
    evictor.set_pin(1, Pin::None);
    assert_eq!(drain(&mut evictor, MEDIUM), [1, 2]);
}

#[test]
fn demoted_objects_leave_first_unless_used_again() {
    let mut evictor = lru_with(6);
    let cooled: Vec<Slot> = std::iter::from_fn(|| evictor.next_to_demote(0, 3 * 4000)).collect();
    assert_eq!(cooled, [0, 1, 2]);
    evictor.used(&[1], 0);
    assert_eq!(
        (evictor.next_to_demote(0, 3 * 4000), evictor.next_to_demote(0, 3 * 4000)),
        (Some(3), None)
    );
    assert_eq!(drain(&mut evictor, MEDIUM), [0, 2, 3, 4, 5, 1]);
}

#[test]
fn siblings_are_the_rest_of_the_group_that_may_leave() {
    let mut evictor = lru_with(1);
    for slot in 1..6 {
        evictor.inserted(&[Arrival { group: Some(7), ..arrival(slot) }]);
    }
    evictor.set_protected(2, true);
    evictor.set_pin(3, Pin::Soft);
    evictor.removed(4);
    assert_eq!((evictor.siblings(0), evictor.siblings(1)), (vec![], vec![5]));
}

#[test]
fn order_and_groups_survive_a_snapshot() {
    let mut evictor = lru_with(3000);
    evictor.inserted(&[5, 2500].map(|slot| Arrival { group: Some(7), ..arrival(slot) }));
    (0..3000).step_by(7).for_each(|slot| evictor.used(&[slot], 0));
    let saved = evictor.save();
    let order = drain(&mut evictor, MEDIUM);

    let mut copy = Evictor::new(Box::new(Lru));
    (0..3000).for_each(|slot| copy.restored(&arrival(slot)));
    saved.chain([vec![], vec![200, 1], vec![1, 255]]).for_each(|piece| copy.load(&piece));
    copy.loaded();
    assert_eq!(copy.siblings(5), [2500]);
    assert_eq!(drain(&mut copy, MEDIUM), order);
}

#[test]
fn a_victim_is_found_exactly_when_one_may_leave() {
    struct Model {
        namespace: NamespaceId,
        media: BTreeSet<MediumId>,
        pin: Pin,
        protected: bool,
    }
    let mut random = fastrand::Rng::with_seed(1);
    let mut evictor = Evictor::default();
    let mut models: BTreeMap<Slot, Model> = BTreeMap::new();
    for _ in 0..100_000 {
        let (slot, medium, namespace) = (random.u32(..60), random.u32(..3), random.u32(..20));
        match (random.u8(..8), models.get_mut(&slot)) {
            (_, None) => {
                let parent = Some(random.u32(..60));
                evictor.inserted(&[Arrival {
                    namespace,
                    parent,
                    media: &[medium],
                    ..arrival(slot)
                }]);
                let media = [medium].into();
                models.insert(slot, Model { namespace, media, pin: Pin::None, protected: false });
            }
            (0, Some(model)) => {
                evictor.placed(slot, model.namespace, medium);
                model.media.insert(medium);
            }
            (1, Some(model)) => {
                evictor.unplaced(slot, medium);
                model.media.remove(&medium);
            }
            (2, Some(model)) => {
                model.pin = [Pin::None, Pin::Soft, Pin::Hard][random.usize(..3)];
                evictor.set_pin(slot, model.pin);
            }
            (3, Some(model)) => {
                model.protected = random.bool();
                evictor.set_protected(slot, model.protected);
            }
            (4, _) => evictor.used(&[slot, random.u32(..60), random.u32(..60)], 0),
            (5, _) => drop(evictor.next_to_demote(medium, 20_000)),
            _ => {
                evictor.evicted(slot);
                models.remove(&slot);
            }
        }
        let scope = if random.bool() { Scope::Medium(medium) } else { Scope::Namespace(namespace) };
        let may_leave = |model: &&Model| {
            let within = match scope {
                Scope::Medium(medium) => model.media.contains(&medium),
                Scope::Namespace(id) => model.namespace == id && !model.media.is_empty(),
            };
            within && !model.protected && model.pin != Pin::Hard
        };
        let is_soft = |model: &Model| model.pin == Pin::Soft;
        let victim = evictor.victim(scope).map(|slot| &models[&slot]);
        assert!(victim.iter().all(may_leave));
        assert_eq!(victim.map(is_soft), models.values().filter(may_leave).map(is_soft).min());
    }
}

/// The hit rate over `prompts`, in points.
fn hit_rate(pool: &mut Simulation, prompts: &[Vec<u64>]) -> f64 {
    let hits: usize = prompts.iter().map(|prompt| pool.request(prompt)).sum();
    100.0 * hits as f64 / prompts.iter().map(Vec::len).sum::<usize>() as f64
}

fn gain_over_lru(prompts: &[Vec<u64>], capacity: usize) -> f64 {
    let rate = |evictor| hit_rate(&mut Simulation::new(evictor, capacity), prompts);
    rate(Evictor::default()) - rate(Evictor::new(Box::new(Lru)))
}

fn workload(name: &str) -> Vec<Vec<u64>> {
    workloads::all(1).into_iter().find(|workload| workload.0 == name).unwrap().1
}

#[test]
fn the_default_policy_does_not_fall_behind_lru_on_any_shape_of_workload() {
    for (name, prompts) in workloads::all(1) {
        for capacity in [300, 1000, 3000] {
            let gain = gain_over_lru(&prompts, capacity);
            println!("{name}, {capacity} blocks: {gain:+.2}");
            assert!(gain > -0.3, "{name}: {gain:.2} points with {capacity} blocks");
        }
    }
}

#[test]
fn the_default_policy_learns_what_each_workload_rewards() {
    for name in ["conversations", "shared documents", "scans", "read once"] {
        let gain = gain_over_lru(&workload(name), 1000);
        assert!(gain > 4.0, "{name}: {gain:.2} points");
    }
}

#[test]
fn a_block_is_never_left_without_its_parent() {
    for name in ["conversations", "shared documents", "agents"] {
        let prompts = workload(name);
        let mut pool = Simulation::new(Evictor::default(), 700);
        for batch in prompts.chunks(100) {
            hit_rate(&mut pool, batch);
            for pair in batch.iter().flat_map(|prompt| prompt.windows(2)) {
                assert!(pool.slot(&pair[0]).is_some() || pool.slot(&pair[1]).is_none(), "{name}");
            }
        }
    }
}

#[test]
fn what_was_learnt_survives_a_snapshot() {
    let prompts = workload("shared documents");
    let (before, after) = prompts.split_at(prompts.len() - 500);
    let rate_after = |takeover: fn(&mut Evictor, &mut Evictor)| {
        let mut pool = Simulation::new(Evictor::default(), 1000);
        hit_rate(&mut pool, before);
        let mut next = Evictor::default();
        let stored = (0..1000).filter(|&slot| pool.evictor.knows(slot));
        stored.for_each(|slot| next.restored(&arrival(slot)));
        takeover(&mut pool.evictor, &mut next);
        next.loaded();
        pool.evictor = next;
        hit_rate(&mut pool, after)
    };
    let mut undisturbed = Simulation::new(Evictor::default(), 1000);
    hit_rate(&mut undisturbed, before);
    let undisturbed = hit_rate(&mut undisturbed, after);
    let loaded = rate_after(|old, new| old.save().for_each(|piece| new.load(&piece)));
    let forgotten = rate_after(|_, _| {});
    assert!(loaded > undisturbed - 1.0, "{loaded} against {undisturbed}");
    assert!(loaded > forgotten + 4.0, "{loaded} against {forgotten}");
}

#[test]
fn history_stays_bounded_however_many_blocks_pass() {
    let mut pool = Simulation::new(Evictor::default(), 1000);
    for first in (0..1_000_000).step_by(500) {
        pool.request(&(first..first + 500).collect::<Vec<_>>());
    }
    let pieces: Vec<usize> = pool.evictor.save().map(|piece| piece.len()).collect();
    assert!(pieces.iter().all(|&bytes| bytes < 1 << 20), "{pieces:?}");
    assert!(pieces.iter().sum::<usize>() < 4 << 20, "{pieces:?}");
}
