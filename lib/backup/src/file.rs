//! The file: a line that gives the version, then the records as JSON, all inside age.

use std::collections::BTreeMap;
use std::path::Path;

use hearth_model::Invalid;
use hearth_pki::{Authority, Bytes, RecoveryKey, RecoveryPublicKey, age_header, sha256};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use zeroize::Zeroizing;

use crate::KubernetesData;

const VERSION: u32 = 1;
const FIRST_WORDS: &str = "hearth backup ";
/// The signature is the JSON's first field, and covers the bytes after it. So an earlier release reads the file too.
const SIGNATURE_START: &[u8] = br#"{"signature":"#;
const AGE_MAGIC: &[u8] = b"age-encryption.org/v1\n";

/// The store's decrypted records at one revision. They are held whole in memory, and are not yet checked.
#[derive(Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Contents {
    pub taken: Timestamp,
    pub revision: i64,
    /// By path, as they are: kinds that this release does not know are kept too.
    pub records: BTreeMap<String, Box<RawValue>>,
    /// The paths of the records that are missing because the store could not read them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub damaged: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubernetes: Option<KubernetesData>,
    #[serde(default, skip_serializing)]
    signature: Option<Bytes>,
}

impl Contents {
    /// Reads a file and gives its contents to `check`. Every error names the file, that of `check` too.
    pub fn load<T>(
        path: &Path,
        key: &RecoveryKey,
        check: impl FnOnce(Self) -> Result<T, Invalid>,
    ) -> Result<T, Invalid> {
        let file = hearth_files::read_if_it_starts_well(path, age_header::MAX_BYTES, has_header)
            .map_err(|error| Invalid::new(error.to_string()));
        file.and_then(|file| Self::open(&file, key)).and_then(check).map_err(|cause| {
            Invalid::new(format!("cannot use the backup {}: {cause}", path.display()))
        })
    }

    pub fn open(file: &[u8], key: &RecoveryKey) -> Result<Self, Invalid> {
        if !file.starts_with(AGE_MAGIC) {
            return Err(Invalid::new("it is not an age file, as `ctl backup create` writes"));
        }
        Self::parse(&key.decrypt(file)?)
    }

    /// Reads what is inside age.
    pub fn parse(plain: &[u8]) -> Result<Self, Invalid> {
        let rest = plain.strip_prefix(FIRST_WORDS.as_bytes()).unwrap_or_default();
        let mut parts = rest.splitn(2, |byte| *byte == b'\n');
        match parts.next().and_then(|version| str::from_utf8(version).ok()?.parse().ok()) {
            Some(VERSION) => Self::parse_json(parts.next().unwrap_or_default()),
            Some(version) => Err(Invalid::new(format!(
                "it has format version {version}, which this release does not read; upgrade Hearth"
            ))),
            None => Err(Invalid::new("it opens, but is not a backup")),
        }
    }

    fn parse_json(json: &[u8]) -> Result<Self, Invalid> {
        let contents: Self = serde_json::from_slice(json)
            .map_err(|_| Invalid::new("it is damaged: its contents are not valid"))?;
        if let Some(signature) = &contents.signature {
            let signed = json
                .strip_prefix(SIGNATURE_START)
                .and_then(|rest| rest.splitn(2, |byte| *byte == b',').nth(1));
            let cas = crate::summary::ca_bundle(&contents)?;
            if !signed
                .zip(cas.iter().next())
                .is_some_and(|(signed, ca)| ca.has_signed(&statement(signed), &signature.0))
            {
                return Err(Invalid::new(
                    "its signature is wrong: it has been altered since it was taken",
                ));
            }
        }
        Ok(contents)
    }

    /// Whether it was read from a file that the CA in its own records has signed. Release 0.1.0 signs none.
    pub fn is_signed(&self) -> bool {
        self.signature.is_some()
    }

    /// As [`Self::to_plain`], with the signature of the CA that signs in these records.
    pub fn to_signed_plain(&self, ca: &Authority) -> Zeroizing<Vec<u8>> {
        let mut plain = self.to_plain();
        let brace = format!("{FIRST_WORDS}{VERSION}\n").len();
        let signature = serde_json::json!(Bytes(ca.sign(&statement(&plain[brace + 1..]))));
        plain.splice(brace..=brace, [SIGNATURE_START, format!("{signature},").as_bytes()].concat());
        plain
    }

    pub fn to_file(&self, key: &RecoveryPublicKey) -> Result<Vec<u8>, Invalid> {
        key.encrypt(&self.to_plain())
    }

    /// What goes inside age.
    pub fn to_plain(&self) -> Zeroizing<Vec<u8>> {
        let mut plain = Zeroizing::new(format!("{FIRST_WORDS}{VERSION}\n").into_bytes());
        serde_json::to_writer(&mut *plain, self).expect("records have only string keys");
        plain
    }

    /// The record at a path, as JSON.
    pub fn record(&self, path: &str) -> Option<&str> {
        self.records.get(path).map(|json| json.get())
    }
}

fn statement(signed: &[u8]) -> Vec<u8> {
    [b"hearth backup\0", &sha256(signed)[..]].concat()
}

fn has_header(start: &[u8]) -> bool {
    start.starts_with(AGE_MAGIC) && age_header::ends_soon(start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_may_have_many_recipients_but_must_end_soon() {
        let header = |stanza: &str, count| {
            let text = format!("age-encryption.org/v1\n{}--- mac\n", stanza.repeat(count));
            has_header(text.as_bytes())
        };
        let recipient = format!("-> X25519 {0}\n{0}\n", "A".repeat(43));
        assert!(header(&recipient, 400));
        assert!(!header("-> a\n\n", 1000));
        assert!(!header(&format!("-> {}\n\n", "a".repeat(age_header::MAX_BYTES)), 1));
    }
}
