//! What the server tells the HTTP thread.

use std::time::Duration;

use actix::Message;
use kvmesh_protocol::wire::credential::CredentialId;
use kvmesh_protocol::wire::handshake::Greeter;
use kvmesh_protocol::{NamespaceStatus, PrefixStatus, Request, Response, Status, View};
use tokio::sync::OnceCell;

use super::socket;
use crate::metrics::Timings;
use crate::raft::Health;
use crate::state::Credentials;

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
    pub prefixes: Vec<PrefixStatus>,
    pub(super) credentials: Credentials,
    pub(super) leaders_status: OnceCell<Option<Status>>,
}

pub(crate) struct Ask;

impl Message for Ask {
    type Result = Report;
}

impl Report {
    /// The prefix of a credential.
    pub fn prefix_of(&self, id: CredentialId) -> Option<&str> {
        self.credentials.get(&id.0).map(|credential| &*credential.prefix)
    }

    /// The cluster's status: our own if we lead, or else the leader's if it answers.
    pub async fn cluster_status(&self, greeter: &Greeter) -> Option<&Status> {
        if let Some((status, _)) = &self.catalog {
            return Some(status);
        }
        let leader = self.view.members.iter().find(|it| Some(it.id) == self.view.leader)?;
        let ask = || async {
            let call = socket::call(&leader.address, greeter, Request::Status);
            match tokio::time::timeout(LEADER_TIMEOUT, call).await {
                Ok(Some(Response::Status(status))) => Some(*status),
                _ => None,
            }
        };
        self.leaders_status.get_or_init(ask).await.as_ref()
    }
}
