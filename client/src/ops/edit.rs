//! Changing stored objects without touching their bytes.

use kvmesh_protocol::{Edit, EditKeys, Edited, Request};

use super::call::{for_each_key, payload};
use crate::session::Handle;
use crate::{Error, ErrorKind, Result};

const HELD: Error = Error::fixed(
    ErrorKind::Held,
    "a lookup holds this object; wait for the hold to end, or force the removal",
);

/// For each key, whether it had an object.
pub(crate) fn edit(handle: &Handle, keys: &[impl AsRef<str>], edit: Edit) -> Vec<Result<bool>> {
    for_each_key(handle, keys, |call, keys| {
        let response = call.write(|id| {
            Request::Edit(EditKeys { id, namespace: call.namespace(), keys: keys.clone(), edit })
        })?;
        let outcomes = payload!(response, Edited)?.into_iter().map(|edited| match edited {
            Edited::Done => Ok(true),
            Edited::Absent => Ok(false),
            Edited::Held => Err(HELD),
        });
        Ok(outcomes.collect())
    })
}
