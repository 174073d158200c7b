//! The frames between a caller and a master.

use std::sync::Arc;

use kvmesh_wire::credential::CredentialId;
use kvmesh_wire::{ClusterId, Epoch};
use serde::{Deserialize, Serialize};

use crate::{
    Absence, AskPolicy, Changes, CheckDisk, Commit, Confirm, Credential, EditKeys, Edited, HoldId,
    Join, Joined, KeepEpoch, Keys, LinkReport, List, Locate, Located, MasterId, Member,
    MemberChange, NamespaceChange, NamespaceStatus, ObjectInfo, Order, Page, Poll, PrefixChange,
    PrefixStatus, Refusal, Rehold, Reserve, Reserved, Return, Status, StoreChange, StoreId,
    StorePolicy, Traffic, Watch, is_within,
};

/// What a client or store asks. Any request may be sent twice, to the same master or another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Who leads? Every master answers at once, with [`Response::View`].
    View,
    /// Answered by [`Response::Epoch`]. Without heartbeats, an epoch times out.
    OpenEpoch,
    /// Answered by [`Response::Done`].
    KeepEpoch(KeepEpoch),
    /// Ends an epoch. What it reserves at or above `settled_below` is quarantined. Answered by
    /// [`Response::Done`], also when it had ended.
    EndEpoch(KeepEpoch),
    /// Answered by [`Response::Reserved`].
    Reserve(Reserve),
    /// Answered by [`Response::Flags`].
    Commit(Commit),
    /// Answered by [`Response::Edited`].
    Edit(EditKeys),
    /// Answered by [`Response::Located`].
    Locate(Locate),
    /// Answered by [`Response::Flags`].
    Confirm(Confirm),
    /// Answered by [`Response::Done`].
    Rehold(Rehold),
    /// Ends holds. Answered by [`Response::Done`].
    Release(Vec<HoldId>),
    /// Answered by [`Response::Page`].
    List(List),
    /// Answered by [`Response::Stats`].
    Stat {
        /// The keys' namespace.
        namespace: String,
        /// The keys.
        keys: Keys,
    },
    /// A client of release 0.1.0 could not reach this store. It does not say which client, so it is
    /// ignored. Answered by [`Response::Done`].
    Unreachable(ClusterId, StoreId),
    /// Answered by [`Response::Status`].
    Status,
    /// Answered by [`Response::Namespaces`].
    Namespaces,
    /// Answered by [`Response::Count`] for a clear, else by [`Response::Done`].
    ChangeNamespace(String, NamespaceChange),
    /// Answered by [`Response::Done`].
    ChangeStore(StoreChange),
    /// Answered by [`Response::Done`].
    ChangeMember(MemberChange),
    /// Answered by [`Response::Joined`].
    Join(Join),
    /// Answered by [`Response::Orders`].
    Poll(Poll),
    /// Answered by [`Response::Flags`].
    CheckDisk(CheckDisk),
    /// The store is stopping: its memory's replicas are dropped, and its disks' are kept for its
    /// return. Answered by
    /// [`Response::Done`], also when it had left.
    Leave(Joined),
    /// What a client has moved since it last said so, for [`Status::counters`]. Answered by
    /// [`Response::Done`].
    Moved(Vec<Traffic>),
    /// Answered by [`Response::Joined`].
    Return(Return),
    /// Like [`Request::Leave`], from a store whose memory outlives it: the replicas there are kept
    /// for its return too.
    Suspend(Joined),
    /// [`Request::KeepEpoch`] for several. Answered by [`Response::Flags`], set for those still open.
    KeepEpochs(Vec<KeepEpoch>),
    /// Answered by [`Response::Flags`].
    Links(LinkReport),
    /// Answered by [`Response::Changes`].
    Watch(Watch),
    /// [`Request::Reserve`] with the size of each object's value. One whose own size is smaller is
    /// packed bf16. Below cluster version 3 it is refused as invalid.
    ReservePacked(Reserve, Vec<u64>),
    /// Adds a credential, or restores it from a backup. Answered by [`Response::Done`].
    SetCredential(Credential),
    /// Answered by [`Response::Done`], also when it was revoked before.
    RevokeCredential(CredentialId),
    /// Answered by [`Response::Credentials`].
    Credentials {
        /// Whether to include their keys, for a backup.
        with_keys: bool,
    },
    /// Answered by [`Response::Prefixes`].
    Prefixes,
    /// Answered by [`Response::Count`] for a clear, else by [`Response::Done`].
    ChangePrefix(String, PrefixChange),
    /// Answered by [`Response::Policy`] or [`Response::Done`].
    Policy(AskPolicy),
}

impl Request {
    /// What a store offers, if it asks to join or to return.
    pub fn offer(&self) -> Option<&Join> {
        match self {
            Self::Join(join) | Self::Return(Return { join, .. }) => Some(join),
            _ => None,
        }
    }
}

/// What one master knows of its group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    /// The master that answers.
    pub id: MasterId,
    /// Its cluster, once the log has one.
    pub cluster: Option<ClusterId>,
    /// Its Raft term.
    pub term: u64,
    /// Whether it leads and is ready for requests.
    pub serving: bool,
    /// The leader, as far as it knows.
    pub leader: Option<MasterId>,
    /// The group, learners included.
    pub members: Vec<Member>,
}

/// What a master answers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Response {
    /// The answer to [`Request::View`]. To any other request it means that this master does not
    /// serve, or stopped serving before the outcome was known: ask the leader.
    View(View),
    /// The request was refused as a whole.
    Refused(Refusal),
    /// It is done.
    Done,
    /// A new epoch.
    Epoch(Epoch),
    /// Space for a put.
    Reserved(Reserved),
    /// One flag for each item of the request.
    Flags(Vec<bool>),
    /// One outcome for each key.
    Edited(Vec<Edited>),
    /// Where keys are.
    Located(Located),
    /// Part of a listing.
    Page(Page),
    /// One description for each key.
    Stats(Vec<Result<ObjectInfo, Absence>>),
    /// The cluster's state.
    Status(Box<Status>),
    /// The namespaces that have objects or a quota, by name.
    Namespaces(Vec<NamespaceStatus>),
    /// How many objects were affected.
    Count(u64),
    /// The store has joined.
    Joined(Joined),
    /// Work for a store.
    Orders(Vec<Order>),
    /// What a watcher has yet to hear.
    Changes(Box<Changes>),
    /// All credentials, by id.
    Credentials(Vec<Credential>),
    /// The prefixes that have a quota, a credential or dedicated stores, by name.
    Prefixes(Vec<PrefixStatus>),
    /// Whom a store admits.
    Policy(Box<StorePolicy>),
}

impl Response {
    /// Leaves out of a listing what could name a team other than the one with `prefix`.
    pub fn restrict_to(&mut self, prefix: &str) {
        match self {
            Self::Status(status) => status.restrict_to(prefix),
            Self::Namespaces(all) => all.retain(|it| is_within(&it.name, prefix)),
            Self::Prefixes(all) => all.retain(|it| is_within(&it.prefix, prefix)),
            _ => {}
        }
    }
}

/// A frame to a master.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    /// Chosen by the caller, to match the reply.
    pub id: u64,
    /// The request.
    pub request: Arc<Request>,
}

/// A frame from a master.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reply {
    /// The [`Call::id`] that it answers.
    pub id: u64,
    /// The answer.
    pub response: Response,
}
