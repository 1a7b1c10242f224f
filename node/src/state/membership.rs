//! Erases a node's member data when the node stops being a consensus member.

use super::{Layout, Seal, Storage};

/// What becomes of etcd's data when a membership ends.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OldData {
    Erase,
    /// It may be all that shows what went wrong. It goes when the node loses the role.
    MoveAside,
    /// It is only a learner's, and must not take the place of what was moved aside before.
    Discard,
}

impl Seal {
    /// Erases the other members' keys, etcd's data, and the store key. etcd must have stopped. A vault that
    /// is not open keeps its store key, and never opens again.
    pub async fn erase_membership(
        &self,
        storage: Option<&Storage>,
        old_data: OldData,
    ) -> anyhow::Result<()> {
        if let Some(roster) = self.configuration().roster {
            self.change(None, |sealed| sealed.configuration.roster = None).await?;
            tracing::info!("this node is no longer a consensus member, and erases its member data");
            hearth_faults::point(format_args!("membership {}: roster erased", roster.generation));
        }
        let store = storage.and_then(|storage| storage.vault().store);
        let has_served = store.is_none_or(|store| store.created);
        let clear = move |layout: &Layout| match old_data {
            OldData::Erase => layout.erase_etcd(),
            OldData::Discard => layout.remove_etcd(),
            OldData::MoveAside => layout.move_etcd_aside(has_served),
        };
        self.disk.with(clear).await?;
        if let Some(storage) = storage.filter(|storage| storage.vault().store.is_some()) {
            storage.change_vault(|vault| vault.store = None).await?;
        }
        Ok(())
    }
}
