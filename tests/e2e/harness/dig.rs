//! Digging out a node's secrets with the recovery key, by `docs/formats.md` alone.

use std::collections::BTreeMap;

use data_encoding::BASE64;
use hearth_pki::tls::Credential;
use hearth_pki::{ClusterUnlockKey, NodeUnlockKey, PrivateKey, RecoveryKey, SecretKey};
use hearth_proto::v1::JoinRequest;
use serde_json::{Value, from_slice, from_value};

use super::{Host, Lab, block_on, text};

impl Lab {
    pub fn envelope(&self, host: &Host) -> Value {
        let key =
            RecoveryKey::from_file(&std::fs::read(self.context_file("recovery.key")).unwrap())
                .unwrap();
        let envelope =
            key.decrypt(&std::fs::read(host.file("boot/recovery.age")).unwrap()).unwrap();
        from_slice(&envelope[memchr::memchr(b'\n', &envelope).unwrap()..]).unwrap()
    }

    /// The names of the members whose unlock keys are in a host's sealed configuration.
    pub fn keys_held(&self, host: &Host) -> Vec<String> {
        let envelope = self.envelope(host);
        let members =
            envelope["configuration"]["roster"]["members"].as_array().into_iter().flatten();
        let held = members.filter(|member| !member["cluster_unlock_key"].is_null());
        let mut names: Vec<_> = held.map(|member| text(&member["name"]).to_owned()).collect();
        names.sort();
        names
    }

    /// A node's configuration, its CUK and its vault.
    pub fn open_node(&self, curator: &Host, host: &Host) -> (Value, ClusterUnlockKey, Value) {
        let envelope = self.envelope(host);
        let configuration = envelope["configuration"].clone();
        assert_eq!(configuration["node_id"], host.status()["node_id"]);
        assert!(configuration["intent"].is_null() && configuration["endorsement_key"].is_string());

        let join_key: PrivateKey = from_value(configuration["join_key"].clone()).unwrap();
        let client = self.client(curator, Some(Credential::self_signed(&join_key).unwrap()));
        let joined =
            block_on(client.call("Join", async |curator| {
                curator.enrolment().join(JoinRequest::default()).await
            }));
        let unlock_key =
            ClusterUnlockKey(joined.unwrap().cluster_unlock_key.as_slice().try_into().unwrap());
        let own_copy: Option<ClusterUnlockKey> =
            from_value(envelope["cluster_unlock_key"].clone()).unwrap();
        assert_eq!(own_copy, configuration["roster"].is_object().then(|| unlock_key.clone()));

        let ciphertext = bytes(&host.stored("data/vault").unwrap()["ciphertext"]);
        let vault = disk_key(&configuration, &unlock_key)
            .unwrap()
            .derive("hearth vault")
            .decrypt(&ciphertext, b"hearth vault");
        (configuration, unlock_key, from_slice(&vault.unwrap()).unwrap())
    }

    pub fn store_key(&self, member: &Host) -> SecretKey {
        from_value(self.open_node(member, member).2["store"]["keys"]["current"].clone()).unwrap()
    }

    /// Every value in etcd, each of which must be encrypted under the store key.
    pub fn open_store(&self, member: &Host) -> BTreeMap<String, Value> {
        self.open_records(member, "/")
    }

    /// Likewise, those whose paths start so.
    pub fn open_records(&self, member: &Host, start: &str) -> BTreeMap<String, Value> {
        let key = self.store_key(member);
        let open = |entry: &Value| {
            let (path, value) = (bytes(&entry["key"]), bytes(&entry["value"]));
            let json = key.decrypt(&value[9..], &[&value[..9], &path].concat()).unwrap();
            (String::from_utf8(path).unwrap(), from_slice(&json).unwrap())
        };
        member.etcdctl(&format!("get --prefix {start}"))["kvs"]
            .as_array()
            .unwrap()
            .iter()
            .map(open)
            .collect()
    }
}

#[track_caller]
pub fn bytes(base64: &Value) -> Vec<u8> {
    BASE64.decode(base64.as_str().unwrap().as_bytes()).unwrap()
}

/// `None` if a configuration that has a wrapped key does not open with this CUK.
pub fn disk_key(configuration: &Value, key: &ClusterUnlockKey) -> Option<SecretKey> {
    let node_half: NodeUnlockKey = from_value(configuration["node_unlock_key"].clone()).unwrap();
    let (derived, wrapped) = (node_half.disk_key(key), &configuration["wrapped_key"]);
    let Some(copies) = wrapped["copies"].as_array() else { return Some(derived) };
    let open =
        |copy| derived.decrypt(&bytes(copy), b"hearth disk key").ok()?.as_slice().try_into().ok();
    copies.iter().chain([&wrapped["for_restore"]]).find_map(open)
}
