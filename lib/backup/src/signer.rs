//! Whose backup a file is.
//!
//! Anyone who has the recovery public key can make a file that opens, with a CA of their own. So a signature counts
//! only beside a pin from elsewhere. The successions in the backup show which pins its CA answers to.

use hearth_model::{CaPin, Invalid};
use hearth_pki::succession::{Anchor, Succession};

use crate::Contents;
use crate::summary::ca_bundle;

/// The CA in a backup's records.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Signer {
    pub pin: CaPin,
    /// Whether it has signed the file.
    pub has_signed: bool,
    /// The pin of the cluster's first CA.
    pub origin: CaPin,
    chain: Vec<Succession>,
}

impl Signer {
    pub fn of(contents: &Contents) -> Result<Self, Invalid> {
        let pin = ca_bundle(contents)?.pins().first().copied();
        let pin = pin.ok_or_else(|| Invalid::new("it is damaged: it has no CA"))?;
        let records =
            contents.records.iter().filter(|(path, _)| path.starts_with("/hearth/successions/"));
        let mut chain: Vec<_> =
            records.filter_map(|(_, json)| Succession::parse(json.get().as_bytes()).ok()).collect();
        chain.sort_by_key(|one| one.statement().position);
        let claimed = chain.last().map(|last| last.statement().origin);
        let signer = Self { pin, has_signed: contents.is_signed(), origin: pin, chain };
        // A forger could name any origin.
        Ok(Self {
            origin: claimed.filter(|origin| signer.answers_to(*origin)).unwrap_or(pin),
            ..signer
        })
    }

    /// Whether a client that has this pin would trust the CA.
    pub fn answers_to(&self, pin: CaPin) -> bool {
        self.pin == pin
            || Anchor::find(&[pin], &self.chain)
                .is_some_and(|found| found.cas().pins().contains(&self.pin))
    }

    pub fn require(&self, pin: CaPin) -> Result<(), Invalid> {
        self.answers_to(pin).then_some(()).ok_or_else(|| {
            Invalid::new(format!(
                "its CA has the pin {}, and does not follow from {pin}: it is from another cluster, from before that CA, or forged",
                self.pin
            ))
        })
    }

    /// What to tell a user about a backup that has no signature.
    pub fn warning(&self) -> Option<&'static str> {
        (!self.has_signed).then_some(
            "this backup has no signature (release 0.1.0 signs none), so it may have been altered",
        )
    }
}
