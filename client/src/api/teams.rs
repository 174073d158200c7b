//! What operators ask about teams: credentials, and prefixes of namespaces.

use std::time::{Duration, SystemTime};

use kvmesh_protocol::wire::credential::{CredentialId, SecretKey, parse_credential};
use kvmesh_protocol::{self as protocol, PrefixChange, Request, parse_prefix};

use super::admin::Admin;
use crate::ops::call::{Call, payload};
use crate::{Credential, CredentialOptions, Error, ErrorKind, PrefixStatus, Result};

/// How long a call waits for the cluster version that teams need, which a new cluster soon has.
const VERSION_WAIT: Duration = Duration::from_secs(5);

impl Admin<'_> {
    /// Issues a credential. Its [`Credential::secret`] is set.
    pub fn create_credential(&self, options: &CredentialOptions) -> Result<Credential> {
        let minted = CredentialId::mint().and_then(|id| Ok((id, SecretKey::mint()?)));
        let (id, key) = minted.map_err(|error| Error::new(ErrorKind::Busy, error))?;
        self.set_credential(id, Some(key), options)
    }

    /// Adds a credential from a backup: with its secret, or without as a revoked one. One that the
    /// cluster has revoked stays so.
    pub fn restore_credential(
        &self,
        id: &str,
        secret: Option<&str>,
        options: &CredentialOptions,
    ) -> Result<()> {
        let id = parse_id(id)?;
        let key = secret.map(|text| match parse_credential(text) {
            Some((named, key)) if named == id => Ok(key),
            _ => Err(Error::new(
                ErrorKind::Invalid,
                format!("that is not the secret of credential {id}"),
            )),
        });
        self.set_credential(id, key.transpose()?, options).map(drop)
    }

    /// Revokes a credential for good, and ends the connections that use it.
    pub fn revoke_credential(&self, id: &str) -> Result<()> {
        self.change(Request::RevokeCredential(parse_id(id)?))
    }

    /// All credentials, without their secrets.
    pub fn credentials(&self) -> Result<Vec<Credential>> {
        self.list_credentials(false)
    }

    /// All credentials with their secrets, for a backup.
    pub fn export_credentials(&self) -> Result<Vec<Credential>> {
        self.list_credentials(true)
    }

    /// The prefixes that have a quota, a credential or dedicated stores, by name.
    pub fn prefixes(&self) -> Result<Vec<PrefixStatus>> {
        let prefixes = payload!(self.ask(Request::Prefixes)?, Prefixes)?;
        Ok(prefixes.into_iter().map(PrefixStatus::from_wire).collect())
    }

    /// Sets or lifts the limit in bytes on all namespaces within `prefix` together. Over it, they
    /// evict their coldest objects.
    pub fn set_prefix_quota(&self, prefix: &str, bytes: Option<u64>) -> Result<()> {
        self.change(Request::ChangePrefix(parse_prefix(prefix)?.into(), PrefixChange::Quota(bytes)))
    }

    /// Sets whether the objects within `prefix` go only to stores that are dedicated to it. The
    /// first such store to join sets it too, and it outlasts the last.
    pub fn set_dedicated(&self, prefix: &str, dedicated: bool) -> Result<()> {
        self.change(Request::ChangePrefix(
            parse_prefix(prefix)?.into(),
            PrefixChange::Dedicated(dedicated),
        ))
    }

    /// Removes every object within `prefix` in one step, and returns their number.
    pub fn clear_prefix(&self, prefix: &str) -> Result<u64> {
        let prefix = parse_prefix(prefix)?;
        let clear = |id| Request::ChangePrefix(prefix.into(), PrefixChange::Clear(id));
        payload!(Call::begin(self.0, 0, 0)?.write(clear)?, Count)
    }

    fn set_credential(
        &self,
        id: CredentialId,
        key: Option<SecretKey>,
        options: &CredentialOptions,
    ) -> Result<Credential> {
        let millis = |at: SystemTime| {
            let since = at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            since.as_millis().try_into().unwrap_or(u64::MAX)
        };
        let credential = protocol::Credential {
            id,
            name: options.name.clone(),
            prefix: parse_prefix(&options.prefix)?.into(),
            read_only: options.read_only,
            expires_ms: options.expires.map(millis),
            revoked: key.is_none(),
            key,
        };
        self.change(Request::SetCredential(credential.clone()))?;
        Ok(Credential::from_wire(credential))
    }

    fn list_credentials(&self, with_keys: bool) -> Result<Vec<Credential>> {
        let all = payload!(self.ask(Request::Credentials { with_keys })?, Credentials)?;
        Ok(all.into_iter().map(Credential::from_wire).collect())
    }

    fn change(&self, request: Request) -> Result<()> {
        let (call, mut refusals) = (Call::begin(self.0, 0, 0)?, 0);
        loop {
            match call.ask(request.clone()) {
                Err(busy)
                    if busy.kind() == ErrorKind::Busy && call.started.elapsed() < VERSION_WAIT =>
                {
                    refusals += 1;
                    call.pause(refusals).map_err(|stopped| stopped.or_cause(Some(busy)))?;
                }
                answer => return answer.map(drop),
            }
        }
    }
}

/// The text may be a secret given by mistake, so the error does not repeat it.
fn parse_id(text: &str) -> Result<CredentialId> {
    text.parse().map_err(|why| Error::new(ErrorKind::Invalid, why))
}
