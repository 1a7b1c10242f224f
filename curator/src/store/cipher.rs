//! The encryption of each value in etcd, so that etcd's files and its peer traffic show no secret.

use etcd_client::KeyValue;
use hearth_model::Invalid;
use hearth_pki::SecretKey;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

const VERSION: u8 = 1;

/// The keys to the store's values. A value is its version (1 byte), its key's id (8 bytes) and its
/// ciphertext, which is bound to those nine bytes and to its path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoreKeys {
    current: SecretKey,
    /// Only for reading, so that the key can be replaced without a new format.
    earlier: Vec<SecretKey>,
}

type Opened<'a> = (&'a str, Zeroizing<Vec<u8>>);

impl StoreKeys {
    pub fn generate() -> Self {
        Self { current: SecretKey::generate(), earlier: Vec::new() }
    }

    pub(crate) fn to_wire(&self) -> Vec<Vec<u8>> {
        std::iter::once(&self.current).chain(&self.earlier).map(|key| key.expose().into()).collect()
    }

    pub fn from_wire(keys: &[Vec<u8>]) -> Result<Self, Invalid> {
        let mut keys = keys.iter().map(|key| SecretKey::try_from(key.as_slice()));
        let current = keys.next().ok_or_else(|| Invalid::new("there is no store key"))??;
        Ok(Self { current, earlier: keys.collect::<Result<_, _>>()? })
    }

    pub(crate) fn encrypt(&self, path: &str, plaintext: &[u8]) -> Vec<u8> {
        let header = [&[VERSION], &self.current.id()[..]].concat();
        let ciphertext = self.current.encrypt(plaintext, &[&header, path.as_bytes()].concat());
        [header, ciphertext].concat()
    }

    /// Shows that whoever makes a statement has these keys.
    #[doc(hidden)]
    pub fn vouch(&self, statement: &str) -> Vec<u8> {
        self.encrypt(&format!("statement {statement}"), &[])
    }

    #[doc(hidden)]
    pub fn is_vouched(&self, statement: &str, proof: &[u8]) -> bool {
        self.decrypt(&format!("statement {statement}"), proof).is_ok()
    }

    /// An entry's path and record. `None` means that it is not Hearth's.
    pub(crate) fn open<'a>(&self, entry: &'a KeyValue) -> Option<Result<Opened<'a>, Invalid>> {
        match entry.key_str().ok().filter(|path| path.starts_with("/hearth/")) {
            Some(path) => Some(self.decrypt(path, entry.value()).map(|json| (path, json))),
            // One of Hearth's values under another's key is one whose key has changed.
            None => (entry.value().get(1..9) == Some(&self.current.id()))
                .then(|| Err(Invalid::new("its path is damaged"))),
        }
    }

    pub(crate) fn decrypt(&self, path: &str, value: &[u8]) -> Result<Zeroizing<Vec<u8>>, Invalid> {
        let Some((header @ [VERSION, key_id @ ..], ciphertext)) = value.split_first_chunk::<9>()
        else {
            return Err(Invalid::new("it is damaged, or from a newer release"));
        };
        let key =
            std::iter::once(&self.current).chain(&self.earlier).find(|key| key.id() == *key_id);
        let key = key.ok_or_else(|| {
            Invalid::new("it is encrypted with a store key that this member does not have")
        })?;
        key.decrypt(ciphertext, &[header, path.as_bytes()].concat())
            .map_err(|_| Invalid::new("it is damaged"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_at_its_path_and_after_its_key_is_replaced() {
        let old = StoreKeys::generate();
        let value = old.encrypt("/hearth/nodes/a", b"record");
        assert!(old.decrypt("/hearth/nodes/b", &value).is_err());
        assert!(StoreKeys::generate().decrypt("/hearth/nodes/a", &value).is_err());
        let new = StoreKeys { current: SecretKey::generate(), earlier: vec![old.current] };
        assert_eq!(**new.decrypt("/hearth/nodes/a", &value).unwrap(), *b"record");
    }
}
