//! Changes to credentials and to the settings of prefixes.

use kvmesh_protocol::limits::check_name;
use kvmesh_protocol::wire::credential::{CredentialId, SecretKey};
use kvmesh_protocol::{self as protocol, Refusal, Response, parse_prefix};

use crate::catalog::ClusterVersion;
use crate::catalog::record::Record;
use crate::catalog::teams::{Credential, PrefixSettings};
use crate::leader::context::{Context, Handled};

/// Every store gets them all whenever one changes.
const MAX_CREDENTIALS: usize = 4096;
const MAX_PREFIXES: usize = 4096;

/// A new cluster raises its version within moments, so a caller may wait for it.
fn check_version(cx: &Context) -> Result<(), Refusal> {
    if cx.catalog.version() >= ClusterVersion::TEAMS {
        return Ok(());
    }
    Err(Refusal::Busy(format!(
        "credentials, prefixes and dedicated stores need cluster version {}; upgrade all masters, \
         and lift --max-cluster-version",
        ClusterVersion::TEAMS
    )))
}

/// Refuses a prefix that is not in its one written form.
pub fn check_prefix(prefix: &str) -> Result<(), Refusal> {
    match parse_prefix(prefix)? == prefix {
        true => Ok(()),
        false => Err(Refusal::Invalid(format!("the prefix {prefix:?} ends in a slash; drop it"))),
    }
}

pub fn set_prefix(cx: &mut Context, prefix: &str, settings: PrefixSettings) -> Result<(), Refusal> {
    let before = cx.catalog.prefixes().get(prefix);
    if settings == before {
        return Ok(());
    }
    check_version(cx)?;
    if before == PrefixSettings::default() && cx.catalog.prefixes().iter().len() >= MAX_PREFIXES {
        let text = format!("{MAX_PREFIXES} prefixes are the limit; lift the quotas of unused ones");
        return Err(Refusal::Invalid(text));
    }
    cx.decide(Record::PrefixSet(prefix.into(), settings));
    Ok(())
}

pub fn set_dedicated(cx: &mut Context, prefix: &str, dedicated: bool) -> Result<(), Refusal> {
    check_prefix(prefix)?;
    if !dedicated
        && let Some(store) = cx.catalog.registrations().find(|it| it.offer.team() == Some(prefix))
    {
        return Err(Refusal::Invalid(format!(
            "store {} is dedicated to {prefix:?}; stop it, or run `kvmesh node remove`, first",
            store.store.0
        )));
    }
    set_prefix(cx, prefix, PrefixSettings { dedicated, ..cx.catalog.prefixes().get(prefix) })
}

/// A revoked credential stays revoked, so neither a late duplicate nor an old backup revives it.
pub fn set_credential(cx: &mut Context, given: &protocol::Credential) -> Handled {
    check_version(cx)?;
    check_prefix(&given.prefix)?;
    check_name("credential's name", &given.name)?;
    if given.id.0 == 0 || given.revoked == given.key.is_some() {
        return Err(Refusal::Invalid(
            "a credential needs an id, and a key unless it is revoked".into(),
        ));
    }
    let credential = Credential {
        name: given.name.clone(),
        prefix: given.prefix.as_str().into(),
        read_only: given.read_only,
        expires_ms: given.expires_ms,
        key: given.key.map(|key| key.0),
    };
    match cx.catalog.credentials().get(&given.id.0) {
        Some(known) if known.key.is_none() || *known == credential => return Ok(Response::Done),
        Some(_) if given.revoked => return revoke_credential(cx, given.id),
        // Open connections would keep the rights that they were admitted with.
        Some(_) => {
            return Err(Refusal::Invalid(format!(
                "credential {} exists and differs; a credential never changes, so create another",
                given.id
            )));
        }
        None => make_room(cx)?,
    }
    cx.decide(Record::CredentialSet(given.id.0, Some(credential.into())));
    Ok(Response::Done)
}

pub fn revoke_credential(cx: &mut Context, id: CredentialId) -> Handled {
    let known = cx.catalog.credentials().get(&id.0).ok_or_else(|| {
        Refusal::Invalid(format!("no credential has the id {id}; see `kvmesh credential list`"))
    })?;
    let revoked = Credential { key: None, ..known.clone() };
    cx.decide(Record::CredentialSet(id.0, Some(revoked.into())));
    Ok(Response::Done)
}

pub fn credentials(cx: &Context, with_keys: bool) -> Response {
    let describe = |(&id, credential): (&u64, &Credential)| protocol::Credential {
        id: CredentialId(id),
        name: credential.name.clone(),
        prefix: credential.prefix.to_string(),
        read_only: credential.read_only,
        expires_ms: credential.expires_ms,
        revoked: credential.key.is_none(),
        key: credential.key.filter(|_| with_keys).map(SecretKey),
    };
    Response::Credentials(cx.catalog.credentials().iter().map(describe).collect())
}

/// At the limit, forgets a credential that has expired, or else one that is revoked.
fn make_room(cx: &mut Context) -> Result<(), Refusal> {
    let all = cx.catalog.credentials();
    if all.len() < MAX_CREDENTIALS {
        return Ok(());
    }
    let expired = all.iter().find(|(_, it)| it.expires_ms.is_some_and(|at| at <= cx.unix_ms));
    let (&id, _) =
        expired.or_else(|| all.iter().find(|(_, it)| it.key.is_none())).ok_or_else(|| {
            Refusal::Invalid(format!(
                "{MAX_CREDENTIALS} credentials are the limit; revoke unused ones"
            ))
        })?;
    cx.decide(Record::CredentialSet(id, None));
    Ok(())
}
