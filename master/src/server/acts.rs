//! The words for administrative acts in the audit trail.

use kvmesh_protocol::{
    MemberChange, NamespaceChange, PrefixChange, Request, Response, StoreChange,
};

/// `None` unless `request` is an administrative act. No key may show here.
pub(super) fn describe(request: &Request) -> Option<String> {
    let limit = |quota: &Option<u64>| quota.map_or("none".into(), |bytes| format!("{bytes} bytes"));
    Some(match request {
        Request::ChangeNamespace(name, change) => match change {
            NamespaceChange::Clear(_) => format!("clear namespace {name:.1024}"),
            NamespaceChange::Quota(quota) => {
                format!("set the quota of namespace {name:.1024} to {}", limit(quota))
            }
        },
        Request::ChangePrefix(prefix, change) => match change {
            PrefixChange::Clear(_) => format!("clear prefix {prefix:.1024}"),
            PrefixChange::Quota(quota) => {
                format!("set the quota of prefix {prefix:.1024} to {}", limit(quota))
            }
            PrefixChange::Dedicated(true) => {
                format!("keep prefix {prefix:.1024} on dedicated stores")
            }
            PrefixChange::Dedicated(false) => {
                format!("return prefix {prefix:.1024} to shared stores")
            }
        },
        Request::ChangeStore(change) => match change {
            StoreChange::Drain(store) => format!("drain store {}", store.0),
            StoreChange::Undrain(store) => format!("undrain store {}", store.0),
            StoreChange::Remove(store) => format!("remove store {}", store.0),
        },
        Request::ChangeMember(change) => match change {
            MemberChange::Add(member) => format!("add member {} at {}", member.id, member.address),
            MemberChange::Remove(id) => format!("remove member {id}"),
            MemberChange::Transfer(id) => format!("transfer the leadership to member {id}"),
        },
        Request::SetCredential(it) if it.revoked => format!("revoke credential {}", it.id),
        Request::SetCredential(it) => {
            let access = if it.read_only { "read-only " } else { "" };
            format!("create {access}credential {} for prefix {:.1024}", it.id, it.prefix)
        }
        Request::RevokeCredential(id) => format!("revoke credential {id}"),
        Request::Credentials { with_keys: true } => "export credentials".into(),
        _ => return None,
    })
}

pub(super) fn outcome(response: &Response) -> String {
    match response {
        Response::Refused(refusal) => format!("refused: {refusal}"),
        Response::View(_) => "unknown: the leader changed".into(),
        _ => "done".into(),
    }
}
