//! Finds which cluster a backup is from, by reading the four records that every cluster has.

use std::path::Path;

use hearth_model::{ClusterConfig, ClusterId, Invalid};
use hearth_pki::{CaBundle, RecoveryKey, RecoveryPublicKey};
use jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{Contents, KubernetesData, Signer, check_format_level};

/// A backup that opens, is of a format level that this release serves, and names a cluster.
pub struct Backup {
    contents: Contents,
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
    pub ca_bundle: CaBundle,
    pub signer: Signer,
    pub recovery_key: RecoveryPublicKey,
    /// The paths of the records that it lacks because they were damaged, less those that do not matter.
    pub damaged_records: Vec<String>,
}

/// The fields that a summary needs. Each of the four records has its own, and the rest are the curator's.
#[derive(Deserialize)]
struct Format {
    level: u32,
}

#[derive(Deserialize)]
struct Cluster {
    id: ClusterId,
    epoch: u64,
    config: ClusterConfig,
}

#[derive(Deserialize)]
struct Authority {
    bundle: CaBundle,
}

#[derive(Deserialize)]
struct Owner {
    recovery_key: RecoveryPublicKey,
}

impl Backup {
    pub fn load(path: &Path, key: &RecoveryKey) -> Result<Self, Invalid> {
        Contents::load(path, key, Self::check)
    }

    pub fn open(file: &[u8], key: &RecoveryKey) -> Result<Self, Invalid> {
        Contents::open(file, key).and_then(Self::check)
    }

    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    pub fn into_contents(self) -> Contents {
        self.contents
    }

    /// The record at a path, as JSON.
    pub fn record(&self, path: &str) -> Option<&str> {
        self.contents.record(path)
    }

    pub fn kubernetes(&self) -> Option<&KubernetesData> {
        self.contents.kubernetes.as_ref()
    }

    fn check(contents: Contents) -> Result<Self, Invalid> {
        check_format_level(read::<Format>(&contents, "/hearth/format")?.level)?;
        let cluster: Cluster = read(&contents, "/hearth/cluster")?;
        let summary = Summary {
            cluster_id: cluster.id,
            config: cluster.config,
            epoch: cluster.epoch,
            revision: contents.revision,
            taken: contents.taken,
            nodes: contents.records.keys().filter(|key| key.starts_with("/hearth/nodes/")).count(),
            ca_bundle: ca_bundle(&contents)?,
            signer: Signer::of(&contents)?,
            recovery_key: read::<Owner>(&contents, "/hearth/owner")?.recovery_key,
            damaged_records: contents.damaged.clone(),
        };
        Ok(Self { contents, summary })
    }
}

pub(crate) fn ca_bundle(contents: &Contents) -> Result<CaBundle, Invalid> {
    Ok(read::<Authority>(contents, "/hearth/authority")?.bundle)
}

/// Serde's message may quote the value, and records hold keys, so it is left out.
fn read<T: DeserializeOwned>(contents: &Contents, path: &str) -> Result<T, Invalid> {
    let json = contents.record(path);
    let json = json.ok_or_else(|| Invalid::new(format!("it is damaged: it has no {path}")))?;
    serde_json::from_str(json)
        .map_err(|_| Invalid::new(format!("cannot read the record {path}: it is not valid")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plain() -> String {
        let key = RecoveryKey::from_file(include_bytes!("../../../curator/golden/recovery.key"));
        let plain = key.unwrap().decrypt(include_bytes!("../../../curator/golden/backup-1.age"));
        String::from_utf8(plain.unwrap().to_vec()).unwrap()
    }

    fn check(plain: &[u8]) -> Result<Summary, Invalid> {
        Ok(Backup::check(Contents::parse(plain)?)?.summary)
    }

    #[test]
    fn a_backup_needs_a_known_level_and_the_records_of_a_cluster() {
        assert_eq!(check(plain().as_bytes()).unwrap().nodes, 4);
        let error = |old, new| check(plain().replace(old, new).as_bytes()).unwrap_err().to_string();
        assert!(error(r#"{"level":1}"#, r#"{"level":2}"#).contains("upgrade"));
        assert!(error(r#""/hearth/owner""#, r#""/hearth/other""#).contains("no /hearth/owner"));
        assert!(error(r#""bundle""#, r#""other""#).contains("/hearth/authority"));
    }

    /// Anyone who has the public key can make a file that opens.
    #[test]
    fn fuzz_what_is_inside() {
        hearth_fuzz::fuzz(&[plain()], |plain| check(plain).is_ok());
    }
}
