use std::collections::{BTreeMap, BTreeSet};

use kvmesh_protocol::Pin;

use super::*;

const SHELF: Scope = Scope::Shelf(0);

fn arrival(slot: Slot) -> Arrival<'static> {
    let key_hash = xxhash_rust::xxh3::xxh3_64(&slot.to_le_bytes());
    Arrival { slot, key_hash, size: 4096, namespace: 0, parent: None, group: None, shelves: &[0] }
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
    assert_eq!(drain(&mut evictor, SHELF), [2, 3, 1, 0]);
}

#[test]
fn soft_pins_leave_last_and_hard_pins_and_holds_never() {
    let mut evictor = lru_with(5);
    evictor.set_pin(0, Pin::Soft);
    evictor.set_pin(1, Pin::Hard);
    evictor.set_held(2, true);
    assert_eq!(drain(&mut evictor, SHELF), [3, 4, 0]);
    evictor.set_held(2, false);
    evictor.set_pin(1, Pin::None);
    assert_eq!(drain(&mut evictor, SHELF), [1, 2]);
}

#[test]
fn cooled_objects_leave_first_unless_used_again() {
    let mut evictor = lru_with(6);
    let cooled: Vec<Slot> = std::iter::from_fn(|| evictor.cool(0, 3 * 4000)).collect();
    assert_eq!(cooled, [0, 1, 2]);
    evictor.used(&[1], 0);
    assert_eq!((evictor.cool(0, 3 * 4000), evictor.cool(0, 3 * 4000)), (Some(3), None));
    assert_eq!(drain(&mut evictor, SHELF), [0, 2, 3, 4, 5, 1]);
}

#[test]
fn siblings_are_the_rest_of_the_group_that_may_leave() {
    let mut evictor = lru_with(1);
    for slot in 1..6 {
        evictor.inserted(&[Arrival { group: Some(7), ..arrival(slot) }]);
    }
    evictor.set_held(2, true);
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
    let order = drain(&mut evictor, SHELF);

    let mut copy = Evictor::new(Box::new(Lru));
    (0..3000).for_each(|slot| copy.restored(&arrival(slot)));
    saved.chain([vec![], vec![200, 1], vec![1, 255]]).for_each(|piece| copy.load(&piece));
    copy.loaded();
    assert_eq!(copy.siblings(5), [2500]);
    assert_eq!(drain(&mut copy, SHELF), order);
}

#[test]
fn a_victim_is_found_exactly_when_one_may_leave() {
    struct Model {
        namespace: NamespaceId,
        shelves: BTreeSet<Shelf>,
        pin: Pin,
        held: bool,
    }
    let mut random = fastrand::Rng::with_seed(1);
    let mut evictor = Evictor::default();
    let mut models: BTreeMap<Slot, Model> = BTreeMap::new();
    for _ in 0..100_000 {
        let (slot, shelf, namespace) = (random.u32(..60), random.u64(..3), random.u32(..20));
        match (random.u8(..8), models.get_mut(&slot)) {
            (_, None) => {
                let parent = Some(random.u32(..60));
                evictor.inserted(&[Arrival {
                    namespace,
                    parent,
                    shelves: &[shelf],
                    ..arrival(slot)
                }]);
                let shelves = [shelf].into();
                models.insert(slot, Model { namespace, shelves, pin: Pin::None, held: false });
            }
            (0, Some(model)) => {
                evictor.placed(slot, model.namespace, shelf);
                model.shelves.insert(shelf);
            }
            (1, Some(model)) => {
                evictor.unplaced(slot, shelf);
                model.shelves.remove(&shelf);
            }
            (2, Some(model)) => {
                model.pin = [Pin::None, Pin::Soft, Pin::Hard][random.usize(..3)];
                evictor.set_pin(slot, model.pin);
            }
            (3, Some(model)) => {
                model.held = random.bool();
                evictor.set_held(slot, model.held);
            }
            (4, _) => evictor.used(&[slot, random.u32(..60), random.u32(..60)], 0),
            (5, _) => drop(evictor.cool(shelf, 20_000)),
            _ => {
                evictor.evicted(slot);
                models.remove(&slot);
            }
        }
        let scope = if random.bool() { Scope::Shelf(shelf) } else { Scope::Namespace(namespace) };
        let may_leave = |model: &&Model| {
            let within = match scope {
                Scope::Shelf(shelf) => model.shelves.contains(&shelf),
                Scope::Namespace(id) => model.namespace == id && !model.shelves.is_empty(),
            };
            within && !model.held && model.pin != Pin::Hard
        };
        let is_soft = |model: &Model| model.pin == Pin::Soft;
        let victim = evictor.victim(scope).map(|slot| &models[&slot]);
        assert!(victim.iter().all(may_leave));
        assert_eq!(victim.map(is_soft), models.values().filter(may_leave).map(is_soft).min());
    }
}
