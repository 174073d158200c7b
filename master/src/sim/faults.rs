//! Fault injection for the masters, and the membership changes that an operator makes meanwhile.

use kvmesh_protocol::{MasterId, MemberChange, Refusal, Request, Response};

use super::task::Task;
use super::world::{Endpoint, World, member};
use super::{CLIENTS, FAULT_PHASE_MS, STORES};

/// Crashes, pauses and partitions masters until the fault phase ends, and then heals everything.
pub async fn inject(mut task: Task) {
    let longest_gap_ms = task.random(300..2500);
    while task.in_fault_phase() {
        inject_one(&mut task.world());
        let left_ms = FAULT_PHASE_MS - task.world().now_ms;
        task.sleep(task.random(1..longest_gap_ms).min(left_ms)).await;
        if !task.one_in(3) {
            heal(&mut task.world());
            task.sleep_within(0..longest_gap_ms).await;
        }
    }
    heal(&mut task.world());
}

fn inject_one(world: &mut World) {
    let ids: Vec<_> = world.hosts.keys().copied().collect();
    let serves = |id: &&_| world.hosts[*id].node.as_ref().is_some_and(|node| node.is_serving());
    let leader = ids.iter().find(serves).copied().filter(|_| world.random.u8(..3) > 0);
    let victim = leader.unwrap_or_else(|| world.any_master());
    let masters = ids.iter().copied().map(Endpoint::Master);
    let fault = match world.random.u8(..13) {
        0..3 => {
            world.crash(victim);
            "crashes"
        }
        3 => {
            ids.iter().for_each(|id| world.crash(*id));
            "power cuts"
        }
        4..6 => {
            let until_ms = FAULT_PHASE_MS.min(world.now_ms + world.random.u64(100..2500));
            world.hosts.entry(victim).and_modify(|host| host.paused_until_ms = until_ms);
            "pauses"
        }
        6..9 => {
            // Its callers still reach it, so it goes on deciding what can never commit.
            let victim = Endpoint::Master(victim);
            world.cuts.extend(masters.flat_map(|other| [(victim, other), (other, victim)]));
            "isolations"
        }
        9..11 => {
            let endpoints = masters.chain((0..STORES + CLIENTS).map(Endpoint::Task));
            let (left, right): (Vec<_>, Vec<_>) = endpoints.partition(|_| world.random.bool());
            for left in left {
                world.cuts.extend(right.iter().flat_map(|right| [(left, *right), (*right, left)]));
            }
            "partitions"
        }
        11 => {
            let endpoints: Vec<_> =
                masters.chain((0..STORES + CLIENTS).map(Endpoint::Task)).collect();
            let pair = (Endpoint::Master(victim), world.random.choice(endpoints).unwrap());
            world.cuts.extend([pair, (pair.1, pair.0)]);
            "cuts from one master"
        }
        _ => {
            let cuts = masters.clone().flat_map(|from| masters.clone().map(move |to| (from, to)));
            world.cuts.extend(cuts.filter(|_| world.random.u8(..3) == 0));
            "one-way cuts"
        }
    };
    world.oracle.count(fault);
}

fn heal(world: &mut World) {
    world.cuts.clear();
    world.hosts.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| world.start(id));
}

/// Replaces masters and moves the lead, one request at a time.
pub async fn operate(mut task: Task) {
    task.world().oracle.busy_tasks += 1;
    let mut last_id = task.world().hosts.len() as MasterId;
    task.sleep_within(0..FAULT_PHASE_MS).await;
    while task.in_fault_phase() {
        let masters = task.status().await.masters;
        let chosen = masters[task.random(0..masters.len() as u64) as usize].id;
        match task.random(0..3) {
            0 => _ = task.call(Request::ChangeMember(MemberChange::Transfer(chosen))).await,
            1 if wipe(&mut task.world(), chosen) => {
                change(&mut task, MemberChange::Remove(chosen), "members removed").await;
                add(&mut task, &mut last_id).await;
            }
            _ if masters.len() <= 5 => {
                add(&mut task, &mut last_id).await;
                task.sleep_within(0..1000).await;
                change(&mut task, MemberChange::Remove(chosen), "members removed").await;
            }
            _ => {}
        }
        task.sleep_within(0..2000).await;
    }
    task.world().oracle.busy_tasks -= 1;
}

/// Destroys a master with its disk, if the others know for sure that they can do without it.
fn wipe(world: &mut World, id: MasterId) -> bool {
    let group_of =
        |id| Some(world.hosts.get(&id).filter(|it| it.is_idle())?.node.as_ref()?.group());
    let can_spare = group_of(id).is_some_and(|group| {
        group.voters().count() >= 3
            && group.ids().all(|other| group.votes(other) && group_of(other) == Some(group))
    });
    if can_spare {
        world.crash(id);
        world.hosts.remove(&id);
        world.oracle.count("wiped masters");
    }
    can_spare
}

async fn add(task: &mut Task, last_id: &mut MasterId) {
    *last_id += 1;
    task.world().add_host(*last_id, Vec::new());
    change(task, MemberChange::Add(member(*last_id)), "members added").await;
}

async fn change(task: &mut Task, change: MemberChange, what: &'static str) {
    loop {
        match task.call(Request::ChangeMember(change.clone())).await {
            Response::Done => return task.count(what),
            Response::Refused(Refusal::Invalid(why)) if why.contains("supports only") => {
                let MemberChange::Add(member) = &change else { unreachable!("{why}") };
                task.count("old releases refused as members");
                task.world().upgrade(member.id);
            }
            Response::Refused(Refusal::Busy(_)) => task.sleep(200).await,
            Response::Refused(Refusal::Invalid(why)) if why.contains("only voter") => {
                task.sleep(200).await;
            }
            other => task.unexpected(&other).await,
        }
    }
}
