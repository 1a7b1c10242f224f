//! Removes the artifacts that the node no longer needs.
//!
//! An assignment can be stale, so it only makes an artifact a candidate. A curator with a quorum has the last word.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hearth_artifact::{Reserve, blocking};
use hearth_model::Refusal;
use hearth_model::artifact::Digest;
use hearth_proto::convert::{list_from_wire, list_to_wire};
use hearth_proto::v1::FindUnusedRequest;
use tokio::time::Instant;

use super::{Artifacts, AssignedArtifacts};

/// It covers the time from a push's last byte to its record.
const GRACE: Duration = Duration::from_secs(10);
/// How long a member keeps a push that was cut off.
const PUSH_GRACE: Duration = Duration::from_hours(1);
const RETRY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Collector {
    /// Each has its grace, and when that ends.
    candidates: BTreeMap<Digest, (Duration, Instant)>,
    /// The files that have been assigned, and so are no push.
    fetched: BTreeSet<Digest>,
}

impl Collector {
    /// `files` has each artifact on the disk, and whether it is whole.
    pub fn update(
        &mut self,
        files: &BTreeMap<Digest, bool>,
        assigned: &AssignedArtifacts,
        keeps_all: bool,
    ) {
        self.fetched.extend(assigned.artifacts.keys());
        self.fetched.retain(|digest| files.contains_key(digest));
        let unassigned = files
            .iter()
            .filter(|(digest, _)| !keeps_all && !assigned.artifacts.contains_key(digest));
        let candidates = unassigned.map(|(digest, is_whole)| {
            let is_push =
                !is_whole && assigned.reserve == Reserve::Member && !self.fetched.contains(digest);
            let grace = if is_push { PUSH_GRACE } else { GRACE };
            let known = self.candidates.get(digest).filter(|(old, _)| *old == grace);
            (*digest, known.copied().unwrap_or((grace, Instant::now() + grace)))
        });
        self.candidates = candidates.collect();
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.candidates.values().map(|(_, due)| *due).min()
    }

    pub async fn collect(&mut self, worker: &Artifacts) {
        let (now, mut ripe) = (Instant::now(), BTreeMap::new());
        for (digest, (grace, due)) in self.candidates.iter_mut().filter(|(_, (_, due))| *due <= now)
        {
            *due = now + RETRY;
            ripe.insert(*digest, *grace);
        }
        if let Err(refusal) = remove_unused(worker, ripe).await {
            tracing::debug!("cannot remove unused artifacts yet: {refusal}");
        }
    }
}

async fn remove_unused(
    worker: &Artifacts,
    ripe: BTreeMap<Digest, Duration>,
) -> Result<(), Refusal> {
    let Some((connection, _)) = worker.inbox.clone().current() else { return Ok(()) };
    let request = FindUnusedRequest { digests: list_to_wire(ripe.keys()) };
    let find = connection.client.call("FindUnused", |curator| {
        let request = request.clone();
        async move { curator.artifacts().find_unused(request).await }
    });
    for digest in list_from_wire::<Digest>(&find.await?.digests)? {
        let (store, Some(grace)) = (worker.store.clone(), ripe.get(&digest).copied()) else {
            continue;
        };
        if blocking(move || store.remove(&digest, grace)).await? {
            tracing::info!("removed the artifact {digest}, which this node no longer needs");
        }
    }
    Ok(())
}
