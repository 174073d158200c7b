//! A master with a new id takes the place of the dead member at its address.
//!
//! It asks the leader for what an operator would: to remove that member, and to add this one.

use std::sync::Arc;
use std::time::Duration;

use kvmesh_protocol::wire::Address;
use kvmesh_protocol::{MasterRole, MasterStatus, Member, MemberChange, Request, Response};

use super::mailbox::{Event, Shared};
use super::socket::call;
use super::version::introduce;
use super::waiting::Waiting;

const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// The address of a serving leader that one of `peers` knows, and the group as it sees it.
pub(super) async fn find_leader(
    peers: &[Member],
    shared: &Shared,
) -> Option<(Address, Vec<MasterStatus>)> {
    let greeter = &shared.greeter;
    for peer in peers {
        if let Some(Response::View(view)) = call(&peer.address, greeter, Request::View).await
            && let Some(leader) = view.members.into_iter().find(|it| Some(it.id) == view.leader)
            && let Some(Response::Status(status)) =
                call(&leader.address, greeter, Request::Status).await
        {
            return Some((leader.address, status.masters));
        }
    }
    None
}

/// Runs until the group has `own` as a member. Every step may be repeated, also after a restart.
pub(super) async fn run(own: Member, peers: Vec<Member>, shared: Arc<Shared>) {
    let mut waiting = Waiting::default();
    while let Err(problem) = attempt(&own, &peers, &shared).await {
        waiting.report("cannot rejoin the group yet", &[problem]);
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

async fn attempt(own: &Member, peers: &[Member], shared: &Shared) -> Result<(), String> {
    let found = find_leader(peers, shared).await;
    let (leader, masters) = found.ok_or("no leader; most of the masters must be running")?;
    let change =
        async |change| match call(&leader, &shared.greeter, Request::ChangeMember(change)).await {
            Some(Response::Done) => Ok(()),
            Some(Response::Refused(refusal)) => Err(refusal.to_string()),
            _ => Err(format!("the leader at {leader} did not answer")),
        };
    // A second process with a member's settings must not oust it, even while that one restarts.
    let ours = shared.ask(Event::Introduce).await.map_err(|error| error.to_string())?;
    let address = &own.address;
    match introduce(address, ours, &shared.greeter).await {
        Ok((there, _)) if there.id == own.id => {}
        Ok((there, _)) => {
            return Err(format!(
                "master {} still answers at {address}; stop one of the two, or correct --id or \
                 --advertise",
                there.id
            ));
        }
        Err(problem) => return Err(format!("this master is not reached at {address}: {problem}")),
    }
    if let Some(old) = masters.iter().find(|it| it.address == *address && it.id != own.id) {
        if old.role != MasterRole::Unreachable {
            return Err(format!("the leader still hears from master {}", old.id));
        }
        change(MemberChange::Remove(old.id)).await?;
    }
    change(MemberChange::Add(own.clone())).await
}
