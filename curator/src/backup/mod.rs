//! Taking a backup, and checking that a file's records make a cluster. `hearth-backup` has the file's format.
//!
//! A backup is the decrypted records at one revision, and is held whole in memory.

mod kubernetes;
pub(crate) mod remote;
mod restore;

use std::path::Path;

use etcd_client::KeyValue;
use hearth_backup::Contents;
use hearth_model::{Address, ClusterConfig, ClusterId, Invalid, NodeId, Refusal};
use hearth_pki::{CaBundle, RecoveryKey, RecoveryPublicKey};
use jiff::Timestamp;
pub use restore::SoleMember;

use crate::records::*;
use crate::sessions::{AbsentNode, NodeSessions};
use crate::store::{
    Etcd, State, Store, StoreKeys, check_level, damage, in_background, is_compacted,
};

/// Records that have been checked to make a cluster.
pub struct Backup {
    contents: Contents,
    state: State,
    summary: Summary,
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
    pub signer: hearth_backup::Signer,
    pub recovery_key: RecoveryPublicKey,
    /// The paths of the records that it lacks because they were damaged, less those that do not matter.
    pub damaged_records: Vec<String>,
    /// Why a backup that has just been taken lacks Kubernetes' data.
    pub kubernetes_problem: Option<String>,
}

impl Summary {
    /// It sorts by the age of the records, whatever the clock has done.
    pub fn file_name(&self) -> String {
        format!(
            "{:04}-{:012}-{}.age",
            self.epoch,
            self.revision,
            self.taken.strftime("%Y%m%dT%H%M%SZ")
        )
    }
}

impl Backup {
    /// `taken` is when the records were current. If that is not known, the latest time in them is used,
    /// which errs on the old side.
    pub async fn take(
        etcd: &Etcd,
        keys: &StoreKeys,
        taken: Option<Timestamp>,
    ) -> Result<Self, Refusal> {
        let mut contents = match read(etcd, keys).await {
            // A decommission, or upkeep, has dropped the revision between two pages.
            Err(refusal) if is_compacted(&refusal) => read(etcd, keys).await,
            outcome => outcome,
        }?;
        let check = move || {
            contents.damaged.retain(|path| !damage::is_dispensable(path));
            let mut backup = Self::check(contents)?;
            let taken = taken.or(latest_time(&backup.state)).unwrap_or_default();
            (backup.contents.taken, backup.summary.taken) = (taken, taken);
            Ok(backup)
        };
        in_background(check).await
    }

    pub fn load(path: &Path, key: &RecoveryKey) -> Result<Self, Invalid> {
        Contents::load(path, key, Self::check)
    }

    /// As [`Self::load`], for a file that is in memory.
    pub fn open(file: &[u8], key: &RecoveryKey) -> Result<Self, Invalid> {
        Contents::open(file, key).and_then(Self::check)
    }

    /// Reads what is inside a backup that someone else has opened.
    pub fn parse(plain: &[u8]) -> Result<Self, Invalid> {
        Contents::parse(plain).and_then(Self::check)
    }

    /// The file, which `second` opens as well as the cluster's recovery key.
    pub fn to_file_also_for(&self, second: &RecoveryPublicKey) -> Result<Vec<u8>, Invalid> {
        self.summary.recovery_key.encrypt_also_to(second, &self.to_plain()?)
    }

    /// The file, encrypted to the cluster's recovery key.
    pub fn to_file(&self) -> Result<Vec<u8>, Invalid> {
        self.summary.recovery_key.encrypt(&self.to_plain()?)
    }

    /// As [`Self::to_file`], with less memory: the records take twice the room of the file, and encrypting it needs
    /// as much again.
    fn into_file(self) -> Result<(Summary, Vec<u8>), Invalid> {
        let (plain, summary) = (self.to_plain()?, self.summary.clone());
        drop(self);
        let file = summary.recovery_key.encrypt(&plain)?;
        Ok((summary, file))
    }

    fn to_plain(&self) -> Result<zeroize::Zeroizing<Vec<u8>>, Invalid> {
        let authority = self
            .state
            .single::<AuthorityRecord>()
            .map_err(|refusal| Invalid::new(refusal.message))?;
        Ok(self.contents.to_signed_plain(&authority.signer))
    }

    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// The record at a path, as JSON.
    pub fn record(&self, path: &str) -> Option<&str> {
        self.contents.record(path)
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
    pub fn addresses(&self) -> (Vec<Address>, Vec<AbsentNode>) {
        (self.state.directory(), AbsentNode::among(&self.state, |_| true))
    }

    #[deprecated(note = "use `addresses`")]
    pub fn whereabouts(&self) -> (Vec<Address>, Vec<AbsentNode>) {
        self.addresses()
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
        check_level(&state)?;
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
                signer: hearth_backup::Signer::of(&contents)?,
                recovery_key: state.single::<OwnerRecord>()?.recovery_key.clone(),
                damaged_records: contents.damaged.clone(),
                kubernetes_problem: None,
            })
        };
        let summary = summarise().map_err(|refusal: Refusal| Invalid::new(refusal.message))?;
        // A restore does not have them at all.
        state.damaged.clear();
        Ok(Self { contents, state, summary })
    }
}

async fn read(etcd: &Etcd, keys: &StoreKeys) -> Result<Contents, Refusal> {
    let mut scan = etcd.scan(0);
    let mut contents = scan.fold(keys, Contents::default(), with_entry).await?;
    contents.revision = scan.revision;
    Ok(contents)
}

fn with_entry(mut contents: Contents, entry: &KeyValue, keys: &StoreKeys) -> Contents {
    // What a lease holds is true only of this moment.
    if entry.lease() == 0
        && let Some(opened) = keys.open(entry)
    {
        let record = opened
            .ok()
            .and_then(|(path, json)| Some((path.to_owned(), serde_json::from_slice(&json).ok()?)));
        match record {
            Some((path, json)) => drop(contents.records.insert(path, json)),
            None => contents.damaged.push(entry.key().escape_ascii().to_string()),
        }
    }
    contents
}

/// Reads a store that is being served.
pub(crate) async fn begin(store: &Store) -> Result<Backup, Refusal> {
    if store.cached().all::<MemberRecord>().len() == 1 {
        store.repair_from_cache().await?;
    }
    Backup::take(store.etcd(), &store.keys(), Some(Timestamp::now())).await
}

/// Adds Kubernetes' data, which can take minutes. Returns the summary and the file.
pub(crate) async fn finish(
    mut backup: Backup,
    sessions: &NodeSessions,
) -> Result<(Summary, Vec<u8>), Refusal> {
    // Hearth's own records are worth keeping whatever has become of Kubernetes.
    if let Some(record) = backup
        .state
        .get::<KubernetesRecord>(&Only)
        .filter(|record| !record.voters.is_empty() || record.first_data.is_some())
    {
        match kubernetes::fetch(sessions, record).await {
            Ok(data) => backup.contents.kubernetes = Some(data),
            Err(refusal) => backup.summary.kubernetes_problem = Some(refusal.message),
        }
    }
    in_background(move || backup.into_file()).await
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

    const GOLDEN: &[u8] = include_bytes!("../../golden/backup-1.age");

    fn key() -> RecoveryKey {
        RecoveryKey::from_file(include_bytes!("../../golden/recovery.key")).unwrap()
    }

    fn open(file: &[u8], key: &RecoveryKey) -> Result<Backup, Invalid> {
        Contents::open(file, key).and_then(Backup::check)
    }

    #[test]
    fn a_version_one_backup_opens_and_is_written_as_it_was() {
        let backup = open(GOLDEN, &key()).unwrap();
        assert_eq!((backup.summary.nodes, backup.summary.members.len()), (4, 3));
        let again = Contents::open(&backup.to_file().unwrap(), &key()).unwrap();
        assert!(again.is_signed() && Ok(again.to_plain()) == key().decrypt(GOLDEN));
    }

    /// Anyone who has the public key can make a file that opens.
    #[test]
    fn fuzz_what_is_inside() {
        let plain = key().decrypt(GOLDEN).unwrap();
        hearth_fuzz::fuzz(&[plain], |plain| {
            Contents::parse(plain).and_then(Backup::check).map(|backup| backup.addresses()).is_ok()
        });
    }

    #[test]
    fn damage_a_wrong_key_and_a_newer_version_are_told_apart() {
        let error = |file: &[u8], key: &RecoveryKey| open(file, key).err().unwrap().to_string();
        assert!(error(GOLDEN, &RecoveryKey::generate()).contains("another recovery key"));
        assert!(error(&GOLDEN[..GOLDEN.len() - 1], &key()).contains("damaged"));
        assert!(
            error(&key().public().encrypt(b"hearth backup 2\n").unwrap(), &key())
                .contains("upgrade")
        );
        for index in (0..GOLDEN.len()).step_by(97) {
            let mut flipped = GOLDEN.to_vec();
            flipped[index] ^= 1;
            assert!(open(&flipped, &key()).is_err() && open(&GOLDEN[..index], &key()).is_err());
        }
    }
}
