//! Kubernetes' data, in a backup and in the artifact that a restore gives its first controller.

use std::collections::BTreeMap;

use hearth_model::Invalid;
use hearth_pki::Bytes;
use serde::{Deserialize, Serialize};

const FIRST_LINE: &[u8] = b"hearth kubernetes 1\n";

/// What Kubernetes' etcd held at one revision, less what a lease held. Secrets stay encrypted in it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KubernetesData {
    pub entries: BTreeMap<String, Bytes>,
}

impl KubernetesData {
    /// Of the keys and values together. A backup is held whole in memory.
    pub const MAX_BYTES: usize = 512 << 20;

    pub fn to_artifact(&self) -> Vec<u8> {
        let mut file = FIRST_LINE.to_vec();
        serde_json::to_writer(&mut file, self).expect("it has only string keys");
        file
    }

    pub fn from_artifact(file: &[u8]) -> Result<Self, Invalid> {
        let data = file.strip_prefix(FIRST_LINE).and_then(|json| serde_json::from_slice(json).ok());
        data.ok_or_else(|| {
            Invalid::new("the artifact is not Kubernetes' data in a form that this release reads")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_one_is_read_and_written_as_it_was() {
        let golden = include_bytes!("../golden/kubernetes-1");
        let data = KubernetesData::from_artifact(golden).unwrap();
        assert_eq!(data.entries["/registry/configmaps/default/a"].0, b"k8s\0");
        assert_eq!(data.to_artifact(), golden);
        assert!(KubernetesData::from_artifact(&golden[1..]).is_err());
    }

    #[test]
    fn fuzz_artifacts() {
        hearth_fuzz::fuzz(&[include_bytes!("../golden/kubernetes-1")], |file| {
            let Ok(data) = KubernetesData::from_artifact(file) else { return false };
            assert_eq!(KubernetesData::from_artifact(&data.to_artifact()), Ok(data));
            true
        });
    }
}
