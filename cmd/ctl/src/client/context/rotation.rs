//! Replacing a context's keys. At every instant, whichever key the cluster has is on disk.

use std::fs::File;
use std::path::PathBuf;

use hearth_model::{Reason, Refusal};
use hearth_pki::{PrivateKey, RecoveryKey};
use hearth_terminal::Failure;

use super::{Context, NEXT, OWNER_KEY, RECOVERY_KEY, RETIRED};

impl Context {
    /// Keeps out another command that changes keys, while the handle lives.
    pub fn lock(&self) -> Result<File, Failure> {
        hearth_files::create_dir(&self.dir)?;
        let busy = || {
            let message = format!("another ctl is changing the keys of context {}", self.name);
            Failure::new(Reason::Conflict, message)
        };
        hearth_files::try_lock(&self.dir)?.ok_or_else(busy)
    }

    /// The owner key's successor. It is made once, so a rotation that is interrupted can be finished.
    pub fn next_owner_key(&self) -> Result<PrivateKey, Failure> {
        self.keep(
            &next(OWNER_KEY),
            PrivateKey::generate().to_pem().as_bytes(),
            PrivateKey::from_pem,
        )
    }

    pub fn next_recovery_key(&self) -> Result<RecoveryKey, Failure> {
        self.keep(
            &next(RECOVERY_KEY),
            RecoveryKey::generate().to_file().as_bytes(),
            RecoveryKey::from_file,
        )
    }

    pub fn has_next(&self, key: &str) -> bool {
        self.path(&next(key)).exists()
    }

    /// For a successor that the cluster has refused, and has never had.
    pub fn discard_next(&self, key: &str) -> Result<(), Failure> {
        Ok(hearth_files::remove(&self.path(&next(key))).map(drop)?)
    }

    /// Puts a key's successor in its place, and returns where the old one is kept.
    pub fn promote_next(&self, key: &str) -> Result<Option<PathBuf>, Failure> {
        let next = self.path(&next(key));
        let new = hearth_files::read(&next)?
            .ok_or_else(|| Failure::failed(format!("{} has gone", next.display())))?;
        let retired = self.copy_to_retired(key)?;
        hearth_files::replace(&self.path(key), &new)?;
        hearth_files::remove(&next)?;
        Ok(retired)
    }

    /// Moves a key, if it is there, out of use, and returns where it is kept.
    pub fn retire(&self, key: &str) -> Result<Option<PathBuf>, Failure> {
        let retired = self.copy_to_retired(key)?;
        hearth_files::remove(&self.path(key))?;
        Ok(retired)
    }

    /// The latest few.
    pub fn retired_owner_keys(&self) -> Result<Vec<PrivateKey>, Failure> {
        let mut files = hearth_files::list(&self.path(RETIRED))?;
        files.retain(|file| file.to_string_lossy().ends_with(OWNER_KEY));
        files.sort();
        let keys = files
            .iter()
            .rev()
            .filter_map(|file| PrivateKey::from_pem(&hearth_files::read(file).ok()??).ok());
        Ok(keys.take(8).collect())
    }

    pub fn explain_unfinished_rotation(&self, mut refusal: Refusal) -> Refusal {
        if refusal.reason == Reason::NotAllowed && self.has_next(OWNER_KEY) {
            refusal.message =
                "`ctl owner rotate` was interrupted in this context; run the command again to finish".into();
        }
        refusal
    }

    /// An old key is kept, since backups from before still need it.
    fn copy_to_retired(&self, key: &str) -> Result<Option<PathBuf>, Failure> {
        let Some(old) = hearth_files::read(&self.path(key))? else { return Ok(None) };
        let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
        let place =
            self.path(RETIRED).join(format!("{time}-{:.8}-{key}", hearth_pki::sha256_hex(&old)));
        hearth_files::create_dir(&self.path(RETIRED))?;
        hearth_files::create(&place, &old)?;
        Ok(Some(place))
    }
}

fn next(key: &str) -> String {
    format!("{key}{NEXT}")
}
