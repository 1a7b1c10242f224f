//! One try to complete an artifact: from this disk, then from the site's other nodes, and then from the members.
//!
//! Whatever a source gave that was right stays, so a source that fails costs only time.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hearth_artifact::{Chunker, Opened, Pace, Part, Partial, Reserve, blocking};
use hearth_model::artifact::ArtifactKind;
use hearth_model::{ArtifactContents, Reason, Refusal};
use hearth_proto::v1::{LocateArtifactRequest, LocateArtifactResponse};
use tokio::time::{Instant, sleep};

use super::source::Source;
use super::{ArtifactStatus, Artifacts, scrub};
use crate::state::locked;

/// After so many, the site is no help.
const MAX_NEIGHBOURS: usize = 12;
/// How often a node that uses the uplink asks whether a neighbour has taken that job over. The time
/// doubles, since each question costs the curator a pass over all nodes.
const FIRST_RELOCATION: Duration = Duration::from_secs(3);
const LAST_RELOCATION: Duration = Duration::from_mins(1);
/// How far a neighbour may fall behind its least rate. It gets more time for a large artifact, since it first
/// fetches the manifest and searches its own disk.
const PATIENCE: Duration = Duration::from_secs(15);
const SEARCH_BYTES_PER_SECOND: u64 = 50 << 20;

pub(super) struct Fetch {
    pub worker: Artifacts,
    pub contents: ArtifactContents,
    pub reserve: Reserve,
    pub tally: Arc<Tally>,
}

/// The bytes that came over the network, in all tries. The first two include the manifest.
#[derive(Default)]
pub(super) struct Tally {
    neighbours: AtomicU64,
    members: AtomicU64,
    chunks: AtomicU64,
}

enum Failure {
    /// Another source may do better.
    Source(Refusal),
    Own(Refusal),
}

impl Fetch {
    pub async fn run(self) -> Result<(), Refusal> {
        let opened = match self.open().await? {
            Opened::Whole if scrub::check(&self.worker.store, &self.contents, false).await? => {
                return Ok(());
            }
            Opened::Whole => self.open().await?,
            opened => opened,
        };
        let is_complete = match opened {
            Opened::Partial(partial) => {
                self.search(&partial).await.map(|()| partial.missing(0, 0).is_none())?
            }
            _ => false,
        };
        if !is_complete {
            self.download().await?;
        }
        if let Opened::Partial(partial) = self.open().await? {
            repeat(&partial, Partial::copy_repeats).await?;
            let store = self.worker.store.clone();
            blocking(move || store.finish(&partial)).await?;
        }
        let Tally { neighbours, members, chunks } = &*self.tally;
        tracing::info!(
            "fetched the artifact {}: {} bytes from this disk, {} from neighbours, {} from members",
            self.contents.digest,
            self.contents.size.saturating_sub(chunks.load(Relaxed)),
            neighbours.load(Relaxed),
            members.load(Relaxed),
        );
        Ok(())
    }

    /// Tries each source in turn, until no chunk is missing.
    async fn download(&self) -> Result<(), Refusal> {
        let (mut avoid, mut causes) = (Vec::new(), Vec::new());
        let mut tried_members = Vec::new();
        let holders = loop {
            let located = self.locate(&avoid).await?;
            let (connection, assigned) = self.worker.inbox.clone().wait().await;
            let target = connection.client.target();
            let asks_site = located.has_site && avoid.len() < MAX_NEIGHBOURS;
            if let Some(neighbour) = located.neighbour.filter(|_| asks_site) {
                match self.take_from(Source::neighbour(&neighbour, &target).await).await {
                    Err(Failure::Source(refusal)) => {
                        self.log_neighbour(&neighbour.address, &refusal)
                    }
                    Err(Failure::Own(refusal)) => return Err(refusal),
                    Ok(()) => return Ok(()),
                }
                avoid.push(neighbour.node_id);
                continue;
            }
            let member = match Source::member(target, &assigned.curators, &mut tried_members).await
            {
                Some(Ok(member)) => member,
                Some(Err(refusal)) if causes.is_empty() => {
                    causes.push(refusal.message);
                    break located.holders;
                }
                _ => break located.holders,
            };
            let address = member.address().clone();
            tokio::select! {
                outcome = self.take_from(Ok(member)) => match outcome {
                    Err(Failure::Source(refusal)) => causes.push(format!("{address}: {refusal}")),
                    Err(Failure::Own(refusal)) => return Err(refusal),
                    Ok(()) => return Ok(()),
                },
                () = self.upstream_appears(&avoid), if asks_site => tried_members.clear(),
            }
        };
        for holder in holders {
            let target = self.worker.inbox.clone().wait().await.0.client.target();
            match self.take_from(Source::neighbour(&holder, &target).await).await {
                Err(Failure::Source(refusal)) => self.log_neighbour(&holder.address, &refusal),
                Err(Failure::Own(refusal)) => return Err(refusal),
                Ok(()) => return Ok(()),
            }
        }
        causes.sort();
        Err(Refusal::new(
            Reason::Unavailable,
            format!("no member gave the artifact: {}", causes.join("; ")),
        ))
    }

    fn log_neighbour(&self, address: &str, refusal: &Refusal) {
        let digest = self.contents.digest;
        match refusal.reason {
            Reason::NotFound => tracing::debug!("{address} lacks the artifact {digest}"),
            _ => tracing::info!(
                "gave up the neighbour {address} for the artifact {digest}: {refusal}"
            ),
        }
    }

    async fn locate(&self, avoid: &[String]) -> Result<LocateArtifactResponse, Refusal> {
        let (connection, _) = self.worker.inbox.clone().wait().await;
        let request =
            LocateArtifactRequest { digest: self.contents.digest.to_string(), avoid: avoid.into() };
        let locate = connection.client.call("LocateArtifact", |curator| {
            let request = request.clone();
            async move { curator.artifacts().locate_artifact(request).await }
        });
        locate.await
    }

    /// The nodes of a site do not all start at once, so several may each begin as its root.
    async fn upstream_appears(&self, avoid: &[String]) {
        let mut interval = FIRST_RELOCATION;
        loop {
            sleep(interval).await;
            interval = LAST_RELOCATION.min(interval * 2);
            if self.locate(avoid).await.is_ok_and(|located| located.neighbour.is_some()) {
                return;
            }
        }
    }

    /// Takes all that is missing from one source.
    async fn take_from(&self, source: Result<Source, Refusal>) -> Result<(), Failure> {
        let source = &source.map_err(Failure::Source)?;
        let (mut pace, paid_until) = (Pace::default(), &Mutex::new(Instant::now()));
        let partial = loop {
            match self.open().await.map_err(Failure::Own)? {
                Opened::Whole => return Ok(()),
                Opened::NeedsManifest => self.take_manifest(source, paid_until).await?,
                Opened::Partial(partial) => break partial,
            }
        };
        self.search(&partial).await.map_err(Failure::Own)?;
        *locked(paid_until) = Instant::now();
        let mut from = 0;
        let pieces = pace.run(|most| {
            let range = partial.missing(from, most)?;
            from = range.end;
            Some((range.end - range.start, self.take_chunks(source, &partial, range, paid_until)))
        });
        pieces.await
    }

    async fn take_manifest(
        &self,
        source: &Source,
        paid_until: &Mutex<Instant>,
    ) -> Result<(), Failure> {
        let (contents, mut pace, mut next) = (self.contents, Pace::default(), Some(0));
        while let Some(offset) = next {
            let range = offset..contents.manifest_size.min(offset + pace.piece_bytes());
            let start = Instant::now();
            let piece = self.read(source, Part::Manifest, range, paid_until).await?;
            pace.note(piece.len() as u64, start.elapsed());
            let store = self.worker.store.clone();
            let stored = blocking(move || store.receive_manifest(&contents, offset, &piece)).await;
            next = self.blame(source, stored).await?;
        }
        self.note_progress();
        Ok(())
    }

    async fn take_chunks(
        &self,
        source: &Source,
        partial: &Arc<Partial>,
        mut range: Range<u64>,
        paid_until: &Mutex<Instant>,
    ) -> Result<(), Failure> {
        while !range.is_empty() {
            let bytes = self.read(source, Part::Bytes, range.clone(), paid_until).await?;
            let (partial, offset, length) = (partial.clone(), range.start, bytes.len() as u64);
            self.blame(source, blocking(move || partial.write(offset, &bytes)).await).await?;
            self.tally.chunks.fetch_add(length, Relaxed);
            self.note_progress();
            range.start += length;
        }
        Ok(())
    }

    /// At least one byte of the range.
    async fn read(
        &self,
        source: &Source,
        part: Part,
        range: Range<u64>,
        paid_until: &Mutex<Instant>,
    ) -> Result<Vec<u8>, Failure> {
        let patience = PATIENCE + Duration::from_secs(self.contents.size / SEARCH_BYTES_PER_SECOND);
        let failure = |reason, message| Err(Failure::Source(Refusal::new(reason, message)));
        loop {
            let bytes = source
                .read(&self.contents.digest, part, range.clone())
                .await
                .map_err(Failure::Source)?;
            let counter =
                if source.is_member() { &self.tally.members } else { &self.tally.neighbours };
            counter.fetch_add(bytes.len() as u64, Relaxed);
            if bytes.len() as u64 > range.end - range.start {
                return failure(Reason::InvalidInput, "it sent more than it was asked for");
            } else if bytes.is_empty() && !source.is_upstream() {
                return failure(Reason::NotFound, "it does not have all the bytes");
            } else if lag(&mut locked(paid_until), bytes.len(), source.least_rate()) > patience {
                return failure(Reason::TimedOut, "it has stalled, or is too slow");
            } else if !bytes.is_empty() {
                return Ok(bytes);
            }
            // An honest neighbour has waited already. This keeps another from making the loop spin.
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// An earlier try's error is shown until then, so that a try that fails in the same way changes no report.
    fn note_progress(&self) {
        self.worker.set_status(self.contents.digest, ArtifactStatus::Fetching);
    }

    /// Wrong bytes are the source's fault, and it is told so. Any other error is this disk's.
    async fn blame<T>(&self, source: &Source, stored: Result<T, Refusal>) -> Result<T, Failure> {
        match stored {
            Err(refusal) if refusal.reason == Reason::InvalidInput => {
                source.complain(&self.contents.digest).await;
                Err(Failure::Source(refusal))
            }
            stored => stored.map_err(Failure::Own),
        }
    }

    async fn open(&self) -> Result<Opened, Refusal> {
        let (store, contents, reserve) = (self.worker.store.clone(), self.contents, self.reserve);
        blocking(move || store.open(&contents, reserve)).await
    }

    /// Takes what the node's other artifacts and its running system have.
    async fn search(&self, partial: &Arc<Partial>) -> Result<(), Refusal> {
        let first = partial.clone();
        if !blocking(move || first.search()).await? {
            self.note_progress();
            repeat(partial, Partial::search).await?;
        }
        let is_update = matches!(self.contents.kind, ArtifactKind::Image | ArtifactKind::Program);
        let Some(seed) = self.worker.seed.clone().filter(|_| is_update && partial.claim_seeding())
        else {
            return Ok(());
        };
        let partial = partial.clone();
        let copy = move || {
            // With no seed, or half of one, the rest is only fetched.
            let opened = seed()
                .inspect_err(|error| tracing::debug!("cannot read the running system: {error}"));
            let Ok(mut chunker) = opened.map(Chunker::new) else { return Ok(()) };
            while let Ok(Some(chunk)) = chunker.next_chunk() {
                partial.offer(chunk)?;
            }
            Ok(())
        };
        blocking(copy).await
    }
}

/// How far a source is behind, in time. Its bytes pay for time at its least rate, and never in advance.
fn lag(paid_until: &mut Instant, bytes: usize, least_rate: Option<u32>) -> Duration {
    let paid = least_rate.map(|rate| *paid_until + Duration::from_secs(bytes as u64) / rate);
    *paid_until = paid.map_or_else(Instant::now, |paid| paid.min(Instant::now()));
    paid_until.elapsed()
}

/// Takes steps of work on the disk until they are done.
async fn repeat(
    partial: &Arc<Partial>,
    step: fn(&Partial) -> Result<bool, Refusal>,
) -> Result<(), Refusal> {
    loop {
        let partial = partial.clone();
        if blocking(move || step(&partial)).await? {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_source_that_trickles_falls_behind_and_a_burst_buys_no_time() {
        let mut paid_until = Instant::now();
        assert_eq!(lag(&mut paid_until, 1 << 20, Some(1000)), Duration::ZERO);
        for (bytes, least_rate, seconds) in
            [(1000, Some(1000), 6), (1000, Some(1000), 12), (16_000, Some(1000), 3), (1, None, 0)]
        {
            sleep(Duration::from_secs(7)).await;
            assert_eq!(lag(&mut paid_until, bytes, least_rate), Duration::from_secs(seconds));
        }
    }
}
