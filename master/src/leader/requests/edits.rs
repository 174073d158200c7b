//! Changes to stored objects and to namespaces.

use kvmesh_protocol::limits::check_name;
use kvmesh_protocol::{Edit, EditKeys, NamespaceChange, PrefixChange, Refusal, Response, WriteId};

use super::finder::{Finder, check_keys};
use super::teams;
use crate::catalog::record::{Receipt, Record};
use crate::catalog::teams::PrefixSettings;
use crate::catalog::types::{Absence, Edited};
use crate::catalog::{Availability, Write};
use crate::eviction::{NamespaceId, Slot};
use crate::leader::components::Components;
use crate::leader::context::{Context, Handled, millis};
use crate::leader::writers::sequence_reused;

/// The most namespaces that have objects or a quota.
const MAX_NAMESPACES: usize = 16_384;

pub fn edit(
    cx: &mut Context,
    parts: &mut Components,
    EditKeys { id, namespace, keys, edit }: &EditKeys,
) -> Handled {
    check_keys(namespace, keys)?;
    let receipt = once(cx, parts, *id, |cx, parts| {
        let finder = Finder::new(cx, namespace);
        let edit_key = |key| match finder.slot(cx, key) {
            Some(slot) => edit_object(cx, parts, slot, *edit),
            None => Edited::Absent,
        };
        Receipt::Edited(keys.iter().map(edit_key).collect())
    })?;
    match receipt {
        Receipt::Edited(outcomes) => {
            Ok(Response::Edited(outcomes.iter().map(|&it| it.into()).collect()))
        }
        _ => Err(sequence_reused()),
    }
}

pub fn change_namespace(
    cx: &mut Context,
    parts: &mut Components,
    name: &str,
    change: NamespaceChange,
) -> Handled {
    check_name("namespace", name)?;
    match change {
        NamespaceChange::Clear(id) => {
            let namespaces = cx.catalog.namespaces().id(name).into_iter().collect();
            clear(cx, parts, id, namespaces)
        }
        NamespaceChange::Quota(quota) => {
            let namespace = open_namespace(cx, name)?;
            cx.decide(Record::QuotaSet(namespace, quota));
            match quota {
                Some(quota_bytes) => tracing::info!(namespace = name, quota_bytes, "quota set"),
                None => tracing::info!(namespace = name, "quota lifted"),
            }
            parts.gc.on_quota_set(cx, &mut parts.reclaimer);
            Ok(Response::Done)
        }
    }
}

pub fn change_prefix(
    cx: &mut Context,
    parts: &mut Components,
    prefix: &str,
    change: PrefixChange,
) -> Handled {
    teams::check_prefix(prefix)?;
    match change {
        PrefixChange::Clear(id) => {
            let namespaces = cx.catalog.namespaces().within(prefix).map(|(id, _)| id).collect();
            return clear(cx, parts, id, namespaces);
        }
        PrefixChange::Quota(quota) => {
            teams::set_prefix(
                cx,
                prefix,
                PrefixSettings { quota, ..cx.catalog.prefixes().get(prefix) },
            )?;
            parts.gc.on_quota_set(cx, &mut parts.reclaimer);
        }
        PrefixChange::Dedicated(dedicated) => teams::set_dedicated(cx, prefix, dedicated)?,
    }
    Ok(Response::Done)
}

pub fn open_namespace(cx: &mut Context, name: &str) -> Result<NamespaceId, Refusal> {
    if let Some(id) = cx.catalog.namespaces().id(name) {
        return Ok(id);
    }
    if cx.catalog.namespaces().count() >= MAX_NAMESPACES {
        return Err(Refusal::Invalid(format!(
            "{MAX_NAMESPACES} namespaces are the limit; free one with `kvmesh namespace clear`"
        )));
    }
    let id = cx.catalog.namespaces().unused_id();
    cx.decide(Record::NamespaceOpened(id, name.into()));
    Ok(id)
}

/// Makes a write idempotent: runs it unless it ran before, and returns its receipt either way.
fn once(
    cx: &mut Context,
    parts: &mut Components,
    id: WriteId,
    write: impl FnOnce(&mut Context, &mut Components) -> Receipt,
) -> Result<Receipt, Refusal> {
    match parts.writers.admit(cx, id)? {
        (_, Some(Write::Done(receipt))) => Ok(receipt),
        (_, Some(Write::Open(_))) => Err(sequence_reused()),
        (writer, None) => {
            let (sequence, receipt) = (id.sequence, write(cx, parts));
            cx.decide(Record::Answered { writer, sequence, receipt: receipt.clone() });
            Ok(receipt)
        }
    }
}

/// This also edits an object on a disk that is away, so that a removed one does not come back.
fn edit_object(cx: &mut Context, parts: &mut Components, slot: Slot, edit: Edit) -> Edited {
    if let Availability::Gone(why) = cx.availability(slot) {
        // Logged, so that a next leader with a slower clock does not revive it.
        parts.reclaimer.drop_object(cx, slot, why);
        return Edited::Absent;
    }
    match edit {
        Edit::RemoveUnheld if cx.catalog.mark(slot).holds > 0 => return Edited::Held,
        Edit::Remove | Edit::RemoveUnheld => {
            parts.reclaimer.drop_object(cx, slot, Absence::Removed)
        }
        Edit::Pin(pin) => cx.decide(Record::Pinned(slot, pin.into())),
        Edit::Expire(after) => {
            let expires = after.map(|after| cx.expiry_after(millis(after)));
            cx.decide(Record::Expiring(slot, expires));
        }
    }
    Edited::Done
}

fn clear(
    cx: &mut Context,
    parts: &mut Components,
    id: WriteId,
    namespaces: Vec<NamespaceId>,
) -> Handled {
    let receipt = once(cx, parts, id, |cx, parts| {
        let mut count = 0;
        for namespace in namespaces {
            let all = cx.catalog.namespaces();
            let (objects, successor) = (all[namespace].usage.entries, all.unused_id());
            if objects == 0 {
                continue;
            }
            tracing::info!(namespace = all[namespace].name, objects, "namespace cleared");
            cx.decide(Record::Cleared { namespace, successor });
            count += objects;
        }
        parts.gc.collect_step(cx, &mut parts.reclaimer);
        Receipt::Cleared(count)
    })?;
    match receipt {
        Receipt::Cleared(count) => Ok(Response::Count(count)),
        _ => Err(sequence_reused()),
    }
}
