//! How many pieces of artifacts one key may have on their way. A quota counts only what a caller sends, and a reply
//! that is never read would stay in memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use hearth_model::{Reason, Refusal};
use hearth_pki::{Certificate, PublicKey};

use super::lock;

/// A node has two fetches of eight calls each, and some may not have ended yet when it starts others.
const MAX_READS: usize = 32;
const CALLS: [&str; 2] =
    ["/hearth.v1.ArtifactService/ReadArtifact", "/hearth.v1.NeighbourService/ReadShared"];

#[derive(Clone, Default)]
pub(super) struct Reads(Arc<Mutex<HashMap<PublicKey, usize>>>);

/// Counts until dropped.
pub(super) struct Read(Reads, PublicKey);

impl Reads {
    /// `None` for any other call, and for a caller who has no key and so gets no bytes.
    pub fn open(&self, path: &str, certificate: Option<&[u8]>) -> Result<Option<Read>, Refusal> {
        let certificate = certificate.filter(|_| CALLS.contains(&path));
        let claims = certificate.and_then(|der| Certificate::try_from(der).ok()?.claims());
        claims.map(|claims| self.count(claims.key)).transpose()
    }

    fn count(&self, key: PublicKey) -> Result<Read, Refusal> {
        let mut reads = lock(&self.0);
        let open = reads.entry(key).or_default();
        if *open == MAX_READS {
            let message = format!("this caller is at its limit of {MAX_READS} open reads");
            return Err(Refusal::new(Reason::LimitReached, message));
        }
        *open += 1;
        Ok(Read(self.clone(), key))
    }
}

impl Drop for Read {
    fn drop(&mut self) {
        let mut reads = lock(&self.0.0);
        if let Some(open) = reads.remove(&self.1).filter(|open| *open > 1) {
            reads.insert(self.1, open - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use hearth_pki::PrivateKey;

    use super::*;

    #[test]
    fn each_key_has_a_limit_of_its_own_and_leaves_nothing_behind() {
        let (reads, [one, other]) = (Reads::default(), [(); 2].map(|()| PrivateKey::generate()));
        let open: Vec<_> = (0..100).map_while(|_| reads.count(one.public()).ok()).collect();
        assert_eq!(open.len(), MAX_READS);
        assert!(reads.count(other.public()).is_ok());
        drop(open);
        assert!(lock(&reads.0).is_empty());
    }
}
