//! Changes to stored objects and to namespaces.

use kvmesh_protocol::limits::check_name;
use kvmesh_protocol::{
    Absence, Edit, EditKeys, Edited, NamespaceChange, Refusal, Response, WriteId,
};

use super::epochs::sequence_reused;
use super::reads::{Finder, check_keys};
use super::{Outcome, millis};
use crate::catalog::record::{Receipt, Record};
use crate::catalog::{Standing, Write};
use crate::eviction::{NamespaceId, Slot};
use crate::state::State;

/// The most namespaces that have objects or a quota.
pub const MAX_NAMESPACES: usize = 16_384;

impl State {
    pub(super) fn edit(&mut self, EditKeys { id, namespace, keys, edit }: &EditKeys) -> Outcome {
        check_keys(namespace, keys)?;
        let receipt = self.once(*id, |state| {
            let finder = Finder::new(state, namespace);
            let edit_key = |key| match finder.slot(state, key) {
                Some(slot) => state.edit_object(slot, *edit),
                None => Edited::Absent,
            };
            Receipt::Edited(keys.iter().map(edit_key).collect())
        })?;
        match receipt {
            Receipt::Edited(outcomes) => Ok(Response::Edited(outcomes.to_vec())),
            _ => Err(sequence_reused()),
        }
    }

    pub(super) fn change_namespace(&mut self, name: &str, change: NamespaceChange) -> Outcome {
        check_name("namespace", name)?;
        match change {
            NamespaceChange::Clear(id) => match self.once(id, |state| state.clear(name))? {
                Receipt::Cleared(count) => Ok(Response::Count(count)),
                _ => Err(sequence_reused()),
            },
            NamespaceChange::Quota(quota) => {
                let namespace = self.open_namespace(name)?;
                self.decide(Record::QuotaSet(namespace, quota));
                self.leader.may_exceed_quota = true;
                self.trim_step();
                Ok(Response::Done)
            }
        }
    }

    pub(super) fn open_namespace(&mut self, name: &str) -> Result<NamespaceId, Refusal> {
        if let Some(id) = self.catalog.namespaces.id(name) {
            return Ok(id);
        }
        if self.catalog.namespaces.count() >= MAX_NAMESPACES {
            return Err(Refusal::Invalid(format!(
                "{MAX_NAMESPACES} namespaces are the limit; free one with `kvmesh namespace clear`"
            )));
        }
        let id = self.catalog.namespaces.unused_id();
        self.decide(Record::NamespaceOpened(id, name.into()));
        Ok(id)
    }

    /// Does a write unless it was done before, and gives its receipt either way.
    fn once(
        &mut self,
        id: WriteId,
        write: impl FnOnce(&mut Self) -> Receipt,
    ) -> Result<Receipt, Refusal> {
        match self.admit(id)? {
            (_, Some(Write::Done(receipt))) => Ok(receipt),
            (_, Some(Write::Open(_))) => Err(sequence_reused()),
            (writer, None) => {
                let (sequence, receipt) = (id.sequence, write(self));
                self.decide(Record::Answered { writer, sequence, receipt: receipt.clone() });
                Ok(receipt)
            }
        }
    }

    /// It reaches an object on a disk that is away, too, so that the object does not come back.
    fn edit_object(&mut self, slot: Slot, edit: Edit) -> Edited {
        if let Standing::Gone(why) = self.standing(slot) {
            // Logged, so that a next leader with a slower clock does not revive it.
            self.drop_object(slot, why);
            return Edited::Absent;
        }
        match edit {
            Edit::RemoveUnheld if self.catalog.mark(slot).holds > 0 => return Edited::Held,
            Edit::Remove | Edit::RemoveUnheld => self.drop_object(slot, Absence::Removed),
            Edit::Pin(pin) => self.decide(Record::Pinned(slot, pin)),
            Edit::Expire(after) => {
                let expires = after.map(|after| self.expiry_after(millis(after)));
                self.decide(Record::Expiring(slot, expires));
            }
        }
        Edited::Done
    }

    fn clear(&mut self, name: &str) -> Receipt {
        let namespaces = &self.catalog.namespaces;
        let Some(namespace) = namespaces.id(name) else { return Receipt::Cleared(0) };
        let (count, successor) = (namespaces[namespace].usage.entries, namespaces.unused_id());
        self.decide(Record::Cleared { namespace, successor });
        self.sweep_step();
        Receipt::Cleared(count)
    }
}
