//! What the server tells the HTTP thread.

use std::sync::Arc;
use std::time::Duration;

use actix::Message;
use kvmesh_protocol::wire::handshake::{Greeter, Role};
use kvmesh_protocol::wire::{Address, Incarnation, Trust, codec};
use kvmesh_protocol::{Call, NamespaceStatus, Reply, Request, Response, Status, View};
use tokio::sync::OnceCell;

use super::framing::{Budget, Inbound, write_one};
use super::socket;
use crate::metrics::Timings;
use crate::raft::Health;

const LEADER_TIMEOUT: Duration = Duration::from_secs(1);

/// One master at one moment.
pub(crate) struct Report {
    pub view: View,
    pub health: Health,
    pub connections: usize,
    pub open_requests: usize,
    pub timings: Timings,
    /// Only a serving leader knows these.
    pub catalog: Option<(Status, Vec<NamespaceStatus>)>,
    pub(super) leaders_status: OnceCell<Option<Status>>,
}

pub(crate) struct Ask;

impl Message for Ask {
    type Result = Report;
}

impl Report {
    /// The cluster's status: our own if we lead, or else the leader's if it answers.
    pub async fn cluster_status(&self, trust: &Trust) -> Option<&Status> {
        if let Some((status, _)) = &self.catalog {
            return Some(status);
        }
        let leader = self.view.members.iter().find(|it| Some(it.id) == self.view.leader)?;
        let ask = || async {
            tokio::time::timeout(LEADER_TIMEOUT, ask_status(&leader.address, trust)).await.ok()?
        };
        self.leaders_status.get_or_init(ask).await.as_ref()
    }
}

async fn ask_status(address: &Address, trust: &Trust) -> Option<Status> {
    let greeter = Greeter::new(trust.clone(), Role::Client, Incarnation::mint());
    let (mut stream, greeted) = socket::dial(address, &greeter).await.ok()?;
    write_one(&mut stream, greeted.version, &Call { id: 0, request: Arc::new(Request::Status) })
        .await
        .ok()?;
    let mut frames = Default::default();
    Inbound::new(stream, &Budget::default()).receive(&mut frames).await.ok()?;
    match codec::decode(frames.front()?).ok()? {
        Reply { response: Response::Status(status), .. } => Some(*status),
        _ => None,
    }
}
