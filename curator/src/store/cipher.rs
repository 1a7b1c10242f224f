//! The encryption of each value in etcd, so that etcd's files and its peer traffic show no secret.

use etcd_client::KeyValue;
use hearth_model::Invalid;
use hearth_pki::{Bytes, PrivateKey, PublicKey, SecretKey};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

const VERSION: u8 = 1;

/// Once the key has been replaced, etcd has the keys too, encrypted to each member's node key. So a member that was
/// away gets a key with the records that need it. The path sorts before every record's.
pub(super) const KEYS_PATH: &str = "/hearth-keys";

/// The keys to the store's values. A value is its version (1 byte), its key's id (8 bytes) and its
/// ciphertext, which is bound to those nine bytes and to its path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoreKeys {
    current: SecretKey,
    /// Only for reading.
    earlier: Vec<SecretKey>,
    /// Opens the later keys that are in etcd.
    #[serde(skip)]
    node_key: Option<PrivateKey>,
}

/// What is at [`KEYS_PATH`].
#[derive(Serialize, Deserialize)]
struct Envelopes {
    version: u8,
    /// Each is an age file of the keys, for one member.
    envelopes: Vec<Bytes>,
}

type Opened<'a> = (&'a str, Zeroizing<Vec<u8>>);

impl StoreKeys {
    pub fn generate() -> Self {
        Self { current: SecretKey::generate(), earlier: Vec::new(), node_key: None }
    }

    /// These keys, and whichever later ones etcd has for this member.
    #[doc(hidden)]
    pub fn with_node_key(self, node_key: PrivateKey) -> Self {
        Self { node_key: Some(node_key), ..self }
    }

    /// The value for [`KEYS_PATH`] that gives these members a new key, and all earlier ones.
    pub(super) fn next_for(
        &self,
        members: impl Iterator<Item = PublicKey>,
    ) -> Result<Vec<u8>, Invalid> {
        let next = Self { earlier: self.all().cloned().collect(), ..Self::generate() };
        let json = Zeroizing::new(serde_json::to_vec(&next).expect("it has only string keys"));
        let envelopes =
            members.map(|key| key.encrypt(&json).map(Bytes)).collect::<Result<_, _>>()?;
        Ok(serde_json::to_vec(&Envelopes { version: VERSION, envelopes })
            .expect("it has only string keys"))
    }

    /// Takes a later key from an entry, if it has one. Whoever reads entries in order passes each to this first.
    pub(crate) fn learn(&mut self, entry: &KeyValue) {
        if entry.key() == KEYS_PATH.as_bytes() {
            self.learn_from(entry.value());
        }
    }

    fn learn_from(&mut self, value: &[u8]) {
        let open = || {
            let Envelopes { version: VERSION, envelopes } = serde_json::from_slice(value).ok()?
            else {
                return None;
            };
            let json = envelopes
                .iter()
                .find_map(|envelope| self.node_key.as_ref()?.decrypt(&envelope.0).ok())?;
            serde_json::from_slice::<Self>(&json).ok()
        };
        // A learner reads old entries after it has been given the latest key.
        if let Some(later) = open().filter(|later| self.all().all(|own| *own != later.current)) {
            let own = self.all().filter(|own| !later.earlier.contains(own)).cloned();
            let earlier = own.chain(later.earlier.iter().cloned()).collect();
            (self.current, self.earlier) = (later.current, earlier);
        }
    }

    #[doc(hidden)]
    pub fn is_replaced_by(&self, later: &Self) -> bool {
        later.earlier.contains(&self.current)
    }

    /// Each key by itself, the latest first.
    #[doc(hidden)]
    pub fn each(&self) -> Vec<Self> {
        let alone =
            |key: &SecretKey| Self { current: key.clone(), earlier: Vec::new(), node_key: None };
        self.all().map(alone).collect()
    }

    fn all(&self) -> impl Iterator<Item = &SecretKey> {
        std::iter::once(&self.current).chain(&self.earlier)
    }

    pub(super) fn is_current(&self, value: &[u8]) -> bool {
        value.get(1..9) == Some(&self.current.id())
    }

    pub(crate) fn to_wire(&self) -> Vec<Vec<u8>> {
        self.all().map(|key| key.expose().into()).collect()
    }

    pub fn from_wire(keys: &[Vec<u8>]) -> Result<Self, Invalid> {
        let mut keys = keys.iter().map(|key| SecretKey::try_from(key.as_slice()));
        let current = keys.next().ok_or_else(|| Invalid::new("there is no store key"))??;
        Ok(Self { current, earlier: keys.collect::<Result<_, _>>()?, node_key: None })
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
        // A former member knows the earlier keys.
        self.is_current(proof) && self.decrypt(&format!("statement {statement}"), proof).is_ok()
    }

    /// An entry's path and record. `None` means that it is not Hearth's.
    pub(crate) fn open<'a>(&self, entry: &'a KeyValue) -> Option<Result<Opened<'a>, Invalid>> {
        match entry.key_str().ok().filter(|path| path.starts_with("/hearth/")) {
            Some(path) => Some(self.decrypt(path, entry.value()).map(|json| (path, json))),
            // One of Hearth's values under another's key is one whose key has changed.
            None => (self.all().any(|key| entry.value().get(1..9) == Some(&key.id())))
                .then(|| Err(Invalid::new("its path is damaged"))),
        }
    }

    pub(crate) fn decrypt(&self, path: &str, value: &[u8]) -> Result<Zeroizing<Vec<u8>>, Invalid> {
        let Some((header @ [VERSION, key_id @ ..], ciphertext)) = value.split_first_chunk::<9>()
        else {
            return Err(Invalid::new("it is damaged, or from a newer release"));
        };
        let key = self.all().find(|key| key.id() == *key_id);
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
    fn only_a_member_learns_a_later_key_and_it_never_goes_back() {
        let (first, member) = (StoreKeys::generate(), PrivateKey::generate());
        let (mut awake, mut asleep) = (
            first.clone().with_node_key(member.clone()),
            first.clone().with_node_key(member.clone()),
        );
        let mut values = Vec::new();
        for _ in 0..2 {
            values.push(awake.next_for([member.public()].into_iter()).unwrap());
            awake.learn_from(values.last().unwrap());
        }
        values.iter().rev().for_each(|value| asleep.learn_from(value));
        assert_eq!(asleep, awake);
        assert!(asleep.decrypt("a", &first.encrypt("a", b"old")).is_ok());
        assert!(
            asleep.is_vouched("a", &awake.vouch("a")) && !asleep.is_vouched("a", &first.vouch("a"))
        );

        let mut former = first.with_node_key(PrivateKey::generate());
        values.iter().for_each(|value| former.learn_from(value));
        assert!(former.decrypt("a", &awake.encrypt("a", b"new")).is_err());
    }

    #[test]
    fn fuzz_a_value() {
        let keys = StoreKeys::from_wire(&[vec![1; 32], vec![2; 32]]).unwrap();
        hearth_fuzz::fuzz(&[keys.encrypt("a", b"record")], |value| {
            assert!(!keys.is_vouched("a", value));
            keys.decrypt("a", value).inspect(|record| assert_eq!(***record, *b"record")).is_ok()
        });
    }

    #[test]
    fn fuzz_the_envelopes_of_a_later_key() {
        let member = PrivateKey::generate();
        let first = StoreKeys::generate().with_node_key(member.clone());
        hearth_fuzz::fuzz(&[first.next_for([member.public()].into_iter()).unwrap()], |value| {
            let mut later = first.clone();
            later.learn_from(value);
            assert!(later == first || first.is_replaced_by(&later));
            later != first
        });
    }

    #[test]
    fn a_value_opens_only_at_its_path_and_after_its_key_is_replaced() {
        let old = StoreKeys::generate();
        let value = old.encrypt("/hearth/nodes/a", b"record");
        assert!(old.decrypt("/hearth/nodes/b", &value).is_err());
        assert!(StoreKeys::generate().decrypt("/hearth/nodes/a", &value).is_err());
        let new = StoreKeys { earlier: vec![old.current], ..StoreKeys::generate() };
        assert_eq!(**new.decrypt("/hearth/nodes/a", &value).unwrap(), *b"record");
    }
}
