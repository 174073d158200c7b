//! A model client. It follows the protocol, stalls at the worst moments, and checks all it reads.

use kvmesh_protocol::wire::Epoch;
use kvmesh_protocol::{
    Commit, Confirm, Edit, EditKeys, Found, Grant, Keys, Landing, Locate, NewObject, Parent, Pin,
    Purpose, PutTerms, Refusal, Request, Reserve, Reserved, Response, WriteId,
};

use super::Bug;
use super::host::WRITER_TIMEOUT_MS;
use super::oracle::{Acknowledged, CELL_BYTES, Value, Write};
use super::task::Task;
use super::world::Event;

pub const NAMESPACE: &str = "simulated";

/// Keys below this are put by everyone, and the first put wins. Each client has this many more
/// that only it replaces and removes, so that their history is known.
const KEYS: u64 = 8;
/// How many of a client's own keys are pinned.
const PINNED_KEYS: u64 = 2;

#[derive(Default)]
pub struct Writer {
    epoch: Option<Epoch>,
    sequence: u64,
}

impl Writer {
    pub async fn next_id(&mut self, task: &mut Task) -> WriteId {
        let epoch = match self.epoch {
            Some(epoch) => epoch,
            None => match task.call(Request::OpenEpoch).await {
                Response::Epoch(epoch) => *self.epoch.insert(epoch),
                other => task.unexpected(&other).await,
            },
        };
        self.sequence += 1;
        WriteId { epoch, sequence: self.sequence, settled_below: self.sequence }
    }

    /// None if the epoch has ended, in which case the write may or may not have happened.
    async fn call(&mut self, task: &mut Task, request: Request) -> Option<Response> {
        match task.call(request).await {
            Response::Refused(Refusal::EpochEnded) => {
                *self = Self::default();
                None
            }
            response => Some(response),
        }
    }
}

pub async fn run(mut task: Task) {
    task.world().oracle.busy_tasks += 1;
    let first_own = {
        let acknowledged = &mut task.world().oracle.acknowledged;
        let first = KEYS + acknowledged.len() as u64;
        acknowledged.extend((first..first + KEYS).map(|key| (key, Acknowledged::default())));
        first
    };
    let mut writer = Writer::default();
    while task.in_fault_phase() {
        let own = first_own + task.random(0..KEYS).min(task.random(0..KEYS));
        let known_keys = KEYS + task.world().oracle.acknowledged.len() as u64;
        let (shared, any) = (task.random(0..KEYS), task.random(0..known_keys));
        match task.random(0..16) {
            0..6 => _ = put(&mut task, &mut writer, own).await,
            6..9 => _ = put(&mut task, &mut writer, shared).await,
            9 => remove(&mut task, &mut writer, own).await,
            _ => _ = get(&mut task, any).await,
        }
        task.sleep_within(0..50).await;
    }
    for key in first_own..first_own + KEYS {
        get(&mut task, key).await;
    }
    while !(put(&mut task, &mut writer, first_own).await && get(&mut task, first_own).await) {
        task.sleep(100).await;
    }
    task.world().oracle.busy_tasks -= 1;
}

/// Sleeps briefly, or now and then for long enough that its epoch times out.
async fn maybe_stall(task: &mut Task) {
    let longest = if task.in_fault_phase() && task.one_in(25) { 3 * WRITER_TIMEOUT_MS } else { 3 };
    task.sleep_within(0..longest).await;
}

/// From here on the key may be gone or elsewhere, whatever the outcome.
fn begin_change(task: &Task, key: u64) -> u64 {
    let oracle = &mut task.world().oracle;
    oracle.acknowledged.entry(key).and_modify(|acked| acked.kept_by.clear());
    oracle.mint()
}

async fn put(task: &mut Task, writer: &mut Writer, key: u64) -> bool {
    let is_pinned = key >= KEYS && key % KEYS < PINNED_KEYS;
    let cells = task.random(1..if is_pinned { 4 } else { 14 });
    let value = Value { key, version: begin_change(task, key), cells };
    let id = writer.next_id(task).await;
    let terms = PutTerms {
        replicas: task.random(1..3) as u8,
        replace: key >= KEYS,
        pin: if is_pinned { Pin::Hard } else { Pin::None },
        ..PutTerms::plain(NAMESPACE)
    };
    let size = cells * CELL_BYTES;
    let objects = vec![NewObject {
        key: key.to_string().as_str().into(),
        size,
        parent: Parent::None,
        group: None,
    }];
    let Reserved { grants, routes } =
        match writer.call(task, Request::Reserve(Reserve { id, terms, objects })).await {
            Some(Response::Reserved(reserved)) => reserved,
            Some(other) => task.unexpected(&other).await,
            None => return false,
        };
    let Grant::Write(placements) = &grants[0] else { return false };
    let (mut writes, mut stores) = (Vec::new(), Vec::new());
    for placement in placements {
        let (route, extents) = (&routes[placement.route as usize], placement.extents.clone());
        let (replica, epoch) = (placement.replica, Some(id.epoch));
        writes.push(Write { replica, epoch, region: route.region, extents, cells: value.bytes() });
        stores.push(route.store);
    }
    let landing = write(task, writes).await;
    let commit = Request::Commit(Commit { id, landings: vec![landing] });
    let response = writer.call(task, commit).await;
    if landing == Landing::Unknown {
        *writer = Writer::default();
    }
    if response != Some(Response::Flags(vec![true])) {
        return false;
    }
    task.count("acknowledged puts");
    let acked =
        Acknowledged { oldest: value.version, kept_by: if is_pinned { stores } else { vec![] } };
    task.world().oracle.acknowledged.entry(key).and_modify(|it| *it = acked);
    true
}

async fn write(task: &mut Task, writes: Vec<Write>) -> Landing {
    writes.iter().for_each(|write| task.world().oracle.begin_write(write));
    maybe_stall(task).await;
    if task.in_fault_phase() && task.one_in(30) {
        let ms = task.random(0..3 * WRITER_TIMEOUT_MS);
        writes.into_iter().for_each(|write| task.world().after(ms, Event::Land(write)));
        return Landing::Unknown;
    }
    let oracle = &mut task.world().oracle;
    writes.iter().for_each(|write| oracle.end_write(write));
    if writes.iter().all(|write| oracle.land(write)) { Landing::Landed } else { Landing::Dropped }
}

async fn remove(task: &mut Task, writer: &mut Writer, key: u64) {
    let (version, id) = (begin_change(task, key), writer.next_id(task).await);
    let (namespace, keys) = (NAMESPACE.into(), Keys::from_iter([key.to_string()]));
    let edit = Request::Edit(EditKeys { id, namespace, keys, edit: Edit::Remove });
    match writer.call(task, edit).await {
        Some(Response::Edited(_)) => {
            task.world().oracle.acknowledged.entry(key).and_modify(|it| it.oldest = version);
        }
        Some(other) => task.unexpected(&other).await,
        None => {}
    }
}

/// Whether it read the key.
async fn get(task: &mut Task, key: u64) -> bool {
    let acked = task.world().oracle.acknowledged.get(&key).cloned().unwrap_or_default();
    let (namespace, keys) = (NAMESPACE.into(), Keys::from_iter([key.to_string()]));
    let locate = Request::Locate(Locate { namespace, keys, purpose: Purpose::Get, hold: None });
    let located = match task.call(locate).await {
        Response::Located(located) => located,
        other => task.unexpected(&other).await,
    };
    let Found::At(location) = &located.found[0] else {
        check_miss(task, key, &acked).await;
        return false;
    };
    maybe_stall(task).await;
    let placement = &location.placements[task.random(0..location.placements.len() as u64) as usize];
    let region = located.routes[placement.route as usize].region;
    let Some(cells) = task.world().oracle.read(region, &placement.extents, location.size) else {
        return false;
    };
    let replicas = vec![(location.slot, placement.replica)];
    let confirm = Request::Confirm(Confirm { cluster: located.cluster, replicas });
    if !task.has_bug(Bug::NoConfirm) && task.call(confirm).await != Response::Flags(vec![true]) {
        task.count("refused confirms");
        return false;
    }
    let (oracle, (value, _)) = (&mut task.world().oracle, cells[0]);
    oracle.count("checked gets");
    if value.key != key || cells != value.bytes() {
        oracle.fail(format!("a get of key {key} returned wrong bytes, starting with {value:?}"));
    } else if value.version < acked.oldest {
        oracle.fail(format!("a get returned {value:?} after its end had been acknowledged"));
    }
    true
}

async fn check_miss(task: &mut Task, key: u64, acked: &Acknowledged) {
    if acked.kept_by.is_empty() {
        return task.count("gets of evicted keys");
    }
    if task.world().oracle.acknowledged[&key] == *acked
        && task.status().await.stores.iter().any(|store| acked.kept_by.contains(&store.id))
    {
        task.world().oracle.fail(format!("the acknowledged put of pinned key {key} is gone"));
    }
}
