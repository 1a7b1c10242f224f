//! A backup: the decrypted records at one revision, inside age. It is held whole in memory.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use hearth_model::{Address, ClusterConfig, ClusterId, Invalid, NodeId, Refusal};
use hearth_pki::{CaBundle, RecoveryKey, RecoveryPublicKey};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use zeroize::Zeroizing;

use crate::records::*;
use crate::store::{Record, State, check_level, damage};
use crate::{Absentee, Etcd, StoreKeys};

const VERSION: u32 = 1;
const FIRST_WORDS: &str = "hearth backup ";
const AGE_MAGIC: &[u8] = b"age-encryption.org/v1\n";

/// Records that have been checked to make a cluster.
pub struct Backup {
    pub(crate) contents: Contents,
    pub(crate) state: State,
    summary: Summary,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Contents {
    pub taken: Timestamp,
    revision: i64,
    /// By path, as they are: kinds that this release does not know are kept too.
    pub records: BTreeMap<String, Box<RawValue>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    damaged: Vec<String>,
}

/// What a backup is of. None of it is secret.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    pub cluster_id: ClusterId,
    pub config: ClusterConfig,
    pub epoch: u64,
    pub revision: i64,
    pub taken: Timestamp,
    pub nodes: usize,
    /// Ids and names.
    pub members: Vec<(NodeId, String)>,
    pub ca_bundle: CaBundle,
    pub recovery_key: RecoveryPublicKey,
    /// The paths of the records that it lacks because they were damaged, less those that do not matter.
    pub damaged_records: Vec<String>,
}

impl Backup {
    /// `taken` is when the records were current. If that is not known, the latest time in them is used,
    /// which errs on the old side.
    pub async fn take(
        etcd: &Etcd,
        keys: &StoreKeys,
        taken: Option<Timestamp>,
    ) -> Result<Self, Refusal> {
        let (mut scan, mut entries) = (etcd.scan(0), Vec::new());
        while let Some(page) = scan.next_page().await? {
            // What a lease holds is true only of this moment.
            entries.extend(page.into_iter().filter(|entry| entry.lease() == 0));
        }
        let (keys, revision) = (keys.clone(), scan.revision);
        let decrypt = move || {
            let (mut records, mut damaged) = (BTreeMap::new(), Vec::new());
            for entry in &entries {
                let Some(opened) = keys.open(entry) else { continue };
                let record = opened.ok().and_then(|(path, json)| {
                    Some((path.to_owned(), serde_json::from_slice(&json).ok()?))
                });
                match record {
                    Some((path, json)) => drop(records.insert(path, json)),
                    None => damaged.push(entry.key().escape_ascii().to_string()),
                }
            }
            damaged.retain(|path| !damage::is_dispensable(path));
            let mut backup =
                Self::check(Contents { taken: Timestamp::UNIX_EPOCH, revision, records, damaged })?;
            let taken = taken.or(latest_time(&backup.state)).unwrap_or_default();
            (backup.contents.taken, backup.summary.taken) = (taken, taken);
            Ok(backup)
        };
        crate::in_background(decrypt).await
    }

    pub fn load(path: &Path, key: &RecoveryKey) -> Result<Self, Invalid> {
        let read = || {
            let (mut file, mut contents) = (std::fs::File::open(path)?, Vec::new());
            // Something else, which may be huge or endless, is not read through.
            if file.by_ref().take(AGE_MAGIC.len() as u64).read_to_end(&mut contents).is_ok()
                && contents == AGE_MAGIC
            {
                file.read_to_end(&mut contents)?;
            }
            std::io::Result::Ok(contents)
        };
        let opened = read()
            .map_err(|error| Invalid::new(error.to_string()))
            .and_then(|file| Self::open(&file, key));
        opened.map_err(|cause| {
            Invalid::new(format!("cannot use the backup {}: {cause}", path.display()))
        })
    }

    fn open(file: &[u8], key: &RecoveryKey) -> Result<Self, Invalid> {
        if !file.starts_with(AGE_MAGIC) {
            return Err(Invalid::new("it is not an age file, as `ctl backup create` writes"));
        }
        Self::parse(&key.decrypt(file)?)
    }

    fn parse(plain: &[u8]) -> Result<Self, Invalid> {
        let mut parts = plain
            .strip_prefix(FIRST_WORDS.as_bytes())
            .unwrap_or_default()
            .splitn(2, |byte| *byte == b'\n');
        match parts.next().and_then(|version| str::from_utf8(version).ok()?.parse().ok()) {
            Some(VERSION) => {}
            Some(version) => {
                return Err(Invalid::new(format!(
                    "it has format version {version}, which this release does not read; upgrade Hearth"
                )));
            }
            None => return Err(Invalid::new("it opens, but is not a backup")),
        }
        let contents = serde_json::from_slice(parts.next().unwrap_or_default());
        Self::check(
            contents.map_err(|_| Invalid::new("it is damaged: its contents are not valid"))?,
        )
    }

    /// The file, encrypted to the cluster's recovery key.
    pub fn to_file(&self) -> Result<Vec<u8>, Invalid> {
        let mut plain = Zeroizing::new(format!("{FIRST_WORDS}{VERSION}\n").into_bytes());
        serde_json::to_writer(&mut *plain, &self.contents).expect("records have only string keys");
        self.summary.recovery_key.encrypt(&plain)
    }

    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// The record at a path, as JSON.
    pub fn record(&self, path: &str) -> Option<&str> {
        self.contents.records.get(path).map(|json| json.get())
    }

    /// For each node that is up, its records as etcd would have them under these keys.
    #[doc(hidden)]
    pub fn node_values(&self, keys: &StoreKeys) -> Vec<Vec<(String, Vec<u8>)>> {
        let value = |path: String| {
            let value = keys.encrypt(&path, self.record(&path)?.as_bytes());
            Some((path, value))
        };
        let values = |id| {
            let paths = [NodeRecord::path(id), StatusRecord::path(id), AttestationRecord::path(id)];
            paths.into_iter().filter_map(value).collect()
        };
        let up =
            self.state.all::<NodeRecord>().filter(|(_, node)| node.cluster_unlock_key.is_some());
        up.map(|(id, _)| values(id)).collect()
    }

    /// The directory, and every node.
    pub fn whereabouts(&self) -> (Vec<Address>, Vec<Absentee>) {
        (self.state.directory(), Absentee::among(&self.state, |_| true))
    }

    fn check(contents: Contents) -> Result<Self, Invalid> {
        let mut state = State::default();
        contents.damaged.iter().for_each(|path| state.note_damage(path.as_bytes(), 1));
        let applied = contents.records.iter().map(|(path, json)| {
            state
                .apply(path, 1, Some(json.get().as_bytes()))
                .map(drop)
                .map_err(|cause| bad_record(path, cause))
        });
        let first_error = applied.fold(Ok(()), Result::and);
        // Records of a higher level would only look damaged.
        check_level(&state).map_err(|error| Invalid::new(error.to_string()))?;
        first_error?;
        let summarise = || {
            state.single::<FormatRecord>()?;
            let cluster = state.single::<ClusterRecord>()?;
            Ok(Summary {
                cluster_id: cluster.id,
                config: cluster.config.clone(),
                epoch: cluster.epoch,
                revision: contents.revision,
                taken: contents.taken,
                nodes: state.all::<NodeRecord>().count(),
                members: state.all::<MemberRecord>().map(|(id, _)| (*id, state.name(id))).collect(),
                ca_bundle: state.single::<AuthorityRecord>()?.bundle.clone(),
                recovery_key: state.single::<OwnerRecord>()?.recovery_key.clone(),
                damaged_records: contents.damaged.clone(),
            })
        };
        let summary = summarise().map_err(|refusal: Refusal| Invalid::new(refusal.message))?;
        // A restore does not have them at all.
        state.damaged.clear();
        Ok(Self { contents, state, summary })
    }
}

fn latest_time(state: &State) -> Option<Timestamp> {
    let renewals = state.all::<NodeRecord>().filter_map(|(_, node)| Some(node.certificate?.issued));
    let changes = state.all::<AuditRecord>().map(|(id, _)| id.time);
    state
        .all::<StatusRecord>()
        .map(|(_, status)| status.last_seen)
        .chain(renewals)
        .chain(changes)
        .max()
}

fn bad_record(path: &str, cause: impl std::fmt::Display) -> Invalid {
    Invalid::new(format!("cannot read the record {path}: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOLDEN: &[u8] = include_bytes!("../golden/backup-1.age");

    fn key() -> RecoveryKey {
        RecoveryKey::from_file(include_bytes!("../golden/recovery.key")).unwrap()
    }

    #[test]
    fn a_version_one_backup_opens_and_is_written_as_it_was() {
        let backup = Backup::open(GOLDEN, &key()).unwrap();
        assert_eq!((backup.summary.nodes, backup.summary.members.len()), (4, 3));
        assert!(key().decrypt(&backup.to_file().unwrap()) == key().decrypt(GOLDEN));
    }

    /// Anyone who has the public key can make a file that opens.
    #[test]
    fn fuzz_what_is_inside() {
        let plain = key().decrypt(GOLDEN).unwrap();
        hearth_fuzz::fuzz(&[plain], |plain| {
            Backup::parse(plain).map(|backup| backup.whereabouts()).is_ok()
        });
    }

    #[test]
    fn damage_a_wrong_key_and_a_newer_version_are_told_apart() {
        let error =
            |file: &[u8], key: &RecoveryKey| Backup::open(file, key).err().unwrap().to_string();
        assert!(error(GOLDEN, &RecoveryKey::generate()).contains("another recovery key"));
        assert!(error(&GOLDEN[..GOLDEN.len() - 1], &key()).contains("damaged"));
        assert!(
            error(&key().public().encrypt(b"hearth backup 2\n").unwrap(), &key())
                .contains("upgrade")
        );
        for index in (0..GOLDEN.len()).step_by(97) {
            let mut flipped = GOLDEN.to_vec();
            flipped[index] ^= 1;
            assert!(
                Backup::open(&flipped, &key()).is_err()
                    && Backup::open(&GOLDEN[..index], &key()).is_err()
            );
        }
    }
}
