//! Reads a stored artifact back, to find damage before anyone needs the bytes.

use hearth_artifact::{Hashing, Part, Store, blocking};
use hearth_model::artifact::Digest;
use hearth_model::{ArtifactContents, Refusal};
use tokio::time::Instant;

/// Takes half of the disk's time at most.
pub(super) async fn in_background(
    store: &Store,
    contents: &ArtifactContents,
) -> Result<(), Refusal> {
    check(store, contents, true).await.map(drop)
}

/// Returns whether the artifact is right. One that is wrong or unreadable becomes partial.
pub(super) async fn check(
    store: &Store,
    contents: &ArtifactContents,
    rests: bool,
) -> Result<bool, Refusal> {
    let digest = contents.digest;
    for (part, expected) in [(Part::Manifest, contents.manifest_digest), (Part::Bytes, digest)] {
        let cause = match hash(store, &digest, part, rests).await {
            Ok(found) if found == expected => continue,
            Ok(_) => format!("{} has changed", store.path(&digest, part).display()),
            Err(refusal) => refusal.message,
        };
        tracing::warn!("the artifact {digest} is damaged, and is fetched again: {cause}");
        let store = store.clone();
        return blocking(move || store.mark_damaged(&digest).map(|()| false)).await;
    }
    Ok(true)
}

async fn hash(store: &Store, digest: &Digest, part: Part, rests: bool) -> Result<Digest, Refusal> {
    let path = store.path(digest, part);
    let mut hashing = blocking(move || Hashing::open(&path)).await?;
    loop {
        let (start, found);
        start = Instant::now();
        (found, hashing) = blocking(move || Ok((hashing.step()?, hashing))).await?;
        match found {
            Some(digest) => return Ok(digest),
            None if rests => tokio::time::sleep(start.elapsed()).await,
            None => {}
        }
    }
}
