//! What operators ask of a cluster.

use kvmesh_protocol::wire::Address;
use kvmesh_protocol::{
    MasterId, Member, MemberChange, NamespaceChange, Request, Response, StoreChange, StoreId,
};

use crate::ops::call::{Call, payload};
use crate::session::Handle;
use crate::{ClusterStatus, NamespaceStatus, Result, Status};

/// The cluster-wide calls of a [`Client`](crate::Client). They block, and a change returns once it
/// is replicated.
pub struct Admin<'a>(pub(super) &'a Handle);

impl Admin<'_> {
    pub(super) fn ask(&self, request: Request) -> Result<Response> {
        Call::begin(self.0, 0, 0)?.ask(request)
    }

    /// The leader's view of the masters and stores.
    pub fn status(&self) -> Result<Status> {
        self.cluster_status().map(|cluster| cluster.status)
    }

    /// Like [`Admin::status`], with the cluster version and room for what later releases add.
    pub fn cluster_status(&self) -> Result<ClusterStatus> {
        payload!(self.ask(Request::Status)?, Status).map(|status| ClusterStatus::from_wire(*status))
    }

    /// The namespaces that have objects or a quota, by name.
    pub fn namespaces(&self) -> Result<Vec<NamespaceStatus>> {
        let namespaces = payload!(self.ask(Request::Namespaces)?, Namespaces)?;
        Ok(namespaces.into_iter().map(NamespaceStatus::from_wire).collect())
    }

    /// Sets or lifts a namespace's limit in bytes. Over it, the namespace evicts its own objects.
    pub fn set_quota(&self, namespace: &str, bytes: Option<u64>) -> Result<()> {
        self.ask(Request::ChangeNamespace(namespace.to_owned(), NamespaceChange::Quota(bytes)))
            .map(drop)
    }

    /// Starts moving a store's replicas to the others. [`Admin::status`] shows when it is drained.
    pub fn drain_store(&self, store: StoreId) -> Result<()> {
        self.ask(Request::ChangeStore(StoreChange::Drain(store))).map(drop)
    }

    /// Ends a drain: the store takes writes again. What has moved or been evicted stays so.
    pub fn undrain_store(&self, store: StoreId) -> Result<()> {
        self.ask(Request::ChangeStore(StoreChange::Undrain(store))).map(drop)
    }

    /// Gives a store up now, with whatever it still holds.
    pub fn remove_store(&self, store: StoreId) -> Result<()> {
        self.ask(Request::ChangeStore(StoreChange::Remove(store))).map(drop)
    }

    /// Adds a master as a learner. It gets its vote when it has caught up.
    pub fn add_member(&self, id: MasterId, address: Address) -> Result<()> {
        self.ask(Request::ChangeMember(MemberChange::Add(Member { id, address }))).map(drop)
    }

    /// Removes a master from the group.
    pub fn remove_member(&self, id: MasterId) -> Result<()> {
        self.ask(Request::ChangeMember(MemberChange::Remove(id))).map(drop)
    }

    /// Makes a master the leader.
    pub fn transfer_leadership(&self, id: MasterId) -> Result<()> {
        self.ask(Request::ChangeMember(MemberChange::Transfer(id))).map(drop)
    }
}
