//! What a team's credential may ask of the leader. The cluster token may ask anything.

use std::sync::Arc;

use kvmesh_protocol::wire::Epoch;
use kvmesh_protocol::wire::credential::CredentialId;
use kvmesh_protocol::wire::keyring::Lapse;
use kvmesh_protocol::{
    Join, Joined, KeepEpoch, NamespaceChange, PrefixChange, Refusal, Request, is_within, team_of,
};

use crate::catalog::Catalog;
use crate::catalog::teams::Credential;
use crate::catalog::types::{DiskOffer, StoreId, WriterId};

/// The length of a name is checked later, so a denial quotes no more than this.
const MAX_QUOTED_BYTES: usize = 1024;

/// What a request touches, and so what a credential must cover.
enum Need<'a> {
    /// It names nothing of any team, or its answer is cut down to the caller's prefix.
    Nothing,
    Read(&'a str),
    /// A write, with its namespace and its epoch if it has them.
    Write(Option<&'a str>, Option<Epoch>),
    Epochs(&'a [KeepEpoch]),
    /// To be a store that is dedicated to this prefix.
    Team(Option<&'a str>),
    Offer(&'a Join),
    Store(Joined),
    Administrator,
}

/// The rule for each request, with the words for it. Keep the matches exhaustive, so that a new
/// request must have one.
fn rule(request: &Request) -> (&'static str, Need<'_>) {
    use Need::{Administrator, Epochs, Nothing, Offer, Read, Store, Team, Write};
    match request {
        Request::View | Request::Status => ("see the status", Nothing),
        Request::Namespaces | Request::Prefixes => ("list namespaces", Nothing),
        // Replica ids tell no name, and the id of a hold is a secret of its client.
        Request::Confirm(_) | Request::Release(_) => ("finish a read", Nothing),
        Request::Unreachable(..) | Request::Links(_) | Request::Moved(_) => ("report", Nothing),
        Request::Locate(locate) => ("read", Read(&locate.namespace)),
        Request::Rehold(rehold) => ("read", Read(&rehold.namespace)),
        Request::Stat { namespace, .. } => ("read", Read(namespace)),
        Request::List(list) => ("list keys", Read(&list.namespace)),
        Request::Watch(watch) => ("watch", watch.namespace.as_deref().map_or(Nothing, Read)),
        Request::OpenEpoch => ("write", Write(None, None)),
        Request::KeepEpoch(keep) | Request::EndEpoch(keep) => {
            ("write", Write(None, Some(keep.epoch)))
        }
        Request::KeepEpochs(epochs) => ("write", Epochs(epochs)),
        Request::Reserve(reserve) | Request::ReservePacked(reserve, _) => {
            ("write", Write(Some(&reserve.terms.namespace), Some(reserve.id.epoch)))
        }
        Request::Commit(commit) => ("write", Write(None, Some(commit.id.epoch))),
        Request::Edit(edit) => {
            ("change objects", Write(Some(&edit.namespace), Some(edit.id.epoch)))
        }
        Request::ChangeNamespace(name, NamespaceChange::Clear(id))
        | Request::ChangePrefix(name, PrefixChange::Clear(id)) => {
            ("clear objects", Write(Some(name), Some(id.epoch)))
        }
        Request::ChangeNamespace(_, NamespaceChange::Quota(_))
        | Request::ChangePrefix(_, PrefixChange::Quota(_)) => ("set a quota", Administrator),
        Request::ChangePrefix(_, PrefixChange::Dedicated(_)) | Request::ChangeStore(_) => {
            ("administer stores", Administrator)
        }
        Request::ChangeMember(_) => ("change the group of masters", Administrator),
        Request::SetCredential(_) | Request::RevokeCredential(_) | Request::Credentials { .. } => {
            ("administer credentials", Administrator)
        }
        Request::Policy(ask) => ("run a store", Team(ask.team.as_deref())),
        Request::Join(join) => ("run a store", Offer(join)),
        Request::Return(request) => ("run a store", Offer(&request.join)),
        Request::Poll(poll) => ("run a store", Store(poll.member)),
        Request::CheckDisk(check) => ("run a store", Store(check.member)),
        Request::Leave(store) | Request::Suspend(store) => ("run a store", Store(*store)),
    }
}

/// A request that a credential does not allow.
#[derive(Debug)]
pub struct Denial {
    /// What was asked, in a few words.
    pub action: &'static str,
    /// Why not, and the remedy.
    pub reason: String,
    /// The request names an epoch that is not the caller's.
    is_for_epoch: bool,
}

impl Denial {
    /// What the caller is told.
    pub fn refusal(&self, id: CredentialId) -> Refusal {
        // A client whose token has been replaced by a credential then opens a new epoch.
        if self.is_for_epoch {
            return Refusal::EpochEnded;
        }
        Refusal::Denied(format!("denied: credential {id} may not {}: {}", self.action, self.reason))
    }
}

/// The prefix of credential `id`, if that allows `request` at `unix_ms`.
pub fn authorize(
    catalog: &Catalog,
    id: CredentialId,
    request: &Request,
    unix_ms: u64,
) -> Result<Arc<str>, Denial> {
    let (action, need) = rule(request);
    let deny = |reason: String| Denial { action, reason, is_for_epoch: false };
    let credential = in_force(catalog, id, unix_ms).map_err(|lapse| deny(lapse.to_string()))?;
    check(catalog, credential, &need).map_err(deny)?;
    let is_anothers = |Epoch { term, serial, .. }| {
        let writer = catalog.writers().get(&WriterId { term, serial });
        writer.is_some_and(|writer| writer.owner.as_ref() != Some(&credential.prefix))
    };
    let is_for_epoch = match need {
        Need::Write(_, Some(epoch)) => is_anothers(epoch),
        Need::Epochs(epochs) => epochs.iter().any(|keep| is_anothers(keep.epoch)),
        _ => false,
    };
    if is_for_epoch {
        return Err(Denial { action, reason: "the epoch is another's".into(), is_for_epoch });
    }
    Ok(credential.prefix.clone())
}

fn in_force(catalog: &Catalog, id: CredentialId, unix_ms: u64) -> Result<&Credential, Lapse> {
    match catalog.credentials().get(&id.0).ok_or(Lapse::Unknown)? {
        Credential { key: None, .. } => Err(Lapse::Revoked),
        Credential { expires_ms: Some(at), .. } if *at <= unix_ms => Err(Lapse::Expired),
        credential => Ok(credential),
    }
}

fn check(catalog: &Catalog, credential: &Credential, need: &Need) -> Result<(), String> {
    let prefix = &*credential.prefix;
    let covers = |namespace: &str| match is_within(namespace, prefix) {
        true => Ok(()),
        false => Err(format!(
            "namespace {namespace:?} is outside its prefix {prefix:?}; set --namespace or \
             KVMESH_NAMESPACE to one within it",
            namespace = &namespace[..namespace.floor_char_boundary(MAX_QUOTED_BYTES)],
        )),
    };
    let owns = |team: Option<&str>| match team.is_some_and(|team| is_within(team, prefix)) {
        true => Ok(()),
        false => Err(format!("the store is not dedicated to its prefix; pass --team {prefix:?}")),
    };
    match *need {
        Need::Nothing => Ok(()),
        Need::Read(namespace) => covers(namespace),
        Need::Administrator => Err("that needs the cluster token; ask an administrator".into()),
        _ if credential.read_only => Err("it is read-only; use one that may write".into()),
        Need::Write(namespace, _) => namespace.map_or(Ok(()), covers),
        Need::Epochs(_) => Ok(()),
        Need::Team(team) => owns(team),
        // Whoever offers a disk takes it from the store that had it.
        Need::Offer(join) => {
            owns(team_of(&join.labels))?;
            let is_offered = |disk: &DiskOffer| join.disks.iter().any(|it| disk.id == it.id.into());
            let holders =
                catalog.registrations().filter(|it| it.offer.disks.iter().any(is_offered));
            holders.map(|it| it.offer.team()).try_for_each(owns)
        }
        // A store that is not present can do nothing, and must learn that it was given up.
        Need::Store(member) => match catalog.stores().get(&StoreId::from(member.store)) {
            Some(store) => owns(store.registration.offer.team()),
            None => Ok(()),
        },
    }
}
