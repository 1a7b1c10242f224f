//! The frame around every stored file: a line `hearth KIND VERSION SHA256`, then JSON with that hash.

use std::path::{Path, PathBuf};

use hearth_pki::sha256_hex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use zeroize::Zeroizing;

use super::Layout;

/// A kind of file.
pub(super) trait Format: Serialize + DeserializeOwned {
    const KIND: &str;
    /// The highest that this release reads.
    const VERSION: u32;

    /// The lowest that can hold this value, so that an earlier release reads as much as it can.
    fn version(&self) -> u32 {
        Self::VERSION
    }
}

/// A file that is there and cannot be used. An absent file is not one of these.
#[derive(Debug, thiserror::Error)]
pub(crate) enum FileError {
    #[error(transparent)]
    Unavailable(#[from] hearth_files::Error),
    #[error("{} is damaged ({why}); replace the file with a good copy", path.display())]
    Damaged { path: PathBuf, why: &'static str },
    #[error("{} has format version {version}, which is newer than this release; upgrade hearthd", path.display())]
    Newer { path: PathBuf, version: u32 },
}

pub(super) fn read<T: Format>(layout: &Layout, path: &Path) -> Result<Option<T>, FileError> {
    layout.files.read(path)?.map(|contents| decode(path, &contents)).transpose()
}

pub(super) fn write<T: Format>(
    layout: &Layout,
    path: &Path,
    value: &T,
) -> Result<(), hearth_files::Error> {
    let contents = encode(value);
    // Better not to write a file than to write one that could not be read again.
    if contents.len() as u64 > hearth_files::MAX_SIZE {
        return Err(hearth_files::Error::at("write", path)(
            std::io::ErrorKind::FileTooLarge.into(),
        ));
    }
    layout.files.replace(path, &contents)
}

pub(super) fn encode<T: Format>(value: &T) -> Zeroizing<Vec<u8>> {
    let mut body = to_json(value);
    body.push(b'\n');
    let line = format!("hearth {} {} {}\n", T::KIND, value.version(), sha256_hex(&body));
    Zeroizing::new([line.as_bytes(), &body].concat())
}

pub(super) fn decode<T: Format>(path: &Path, contents: &[u8]) -> Result<T, FileError> {
    let damaged = |why| FileError::Damaged { path: path.into(), why };
    let mut parts = contents.splitn(2, |byte| *byte == b'\n');
    let (line, body) = (
        String::from_utf8_lossy(parts.next().unwrap_or_default()),
        parts.next().unwrap_or_default(),
    );
    let mut words = line.split(' ');
    let is_ours = words.next() == Some("hearth") && words.next() == Some(T::KIND);
    match words.next().and_then(|version| version.parse().ok()).filter(|_| is_ours) {
        Some(version) if version > T::VERSION => {
            Err(FileError::Newer { path: path.into(), version })
        }
        Some(1..) if words.next() == Some(&sha256_hex(body)) => from_json(path, body),
        Some(1..) => Err(damaged("it is truncated or altered: its checksum does not match")),
        _ => Err(damaged("it is truncated or altered: its first line is wrong")),
    }
}

pub(super) fn to_json(value: &impl Serialize) -> Zeroizing<Vec<u8>> {
    Zeroizing::new(serde_json::to_vec_pretty(value).expect("stored values have only plain keys"))
}

/// Serde's message is dropped, since it may quote a key.
pub(super) fn from_json<T: DeserializeOwned>(path: &Path, json: &[u8]) -> Result<T, FileError> {
    serde_json::from_slice(json)
        .map_err(|_| FileError::Damaged { path: path.into(), why: "its contents are not valid" })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::private::PrivateFile;
    use crate::state::storage::VaultFile;
    use crate::state::{
        Directory, Envelope, EtcdNote, JoinKeyFile, RecoveryAccess, SavedTime, SealedFile,
        UpdateFile,
    };

    /// Also reads the body alone, or the damage would get no further than the checksum.
    fn has_valid_body<T: Format>(file: &[u8]) -> bool {
        let path = Path::new("file");
        let body = file.splitn(2, |byte| *byte == b'\n').last().unwrap();
        if decode::<T>(path, file).is_ok() {
            assert!(String::from_utf8_lossy(file).contains(&sha256_hex(body)));
        }
        let Ok(value) = from_json::<T>(path, body) else { return false };
        assert!(decode::<T>(path, &encode(&value)).is_ok());
        true
    }

    #[test]
    fn fuzz_stored_files() {
        let golden = Path::new(env!("CARGO_MANIFEST_DIR")).join("golden");
        let read = |name: &str| std::fs::read(golden.join(name)).unwrap();
        let names = [
            "recovery-access-1/recovery-access",
            "state-1/boot/clock",
            "state-1/boot/directory",
            "state-1/boot/sealed",
            "state-1/data/vault",
            "state-1/join-key-plain",
            "state-1-integrity/etcd-note",
            "state-1-offline/offline",
            "state-1-updates/update",
        ];
        let mut samples = names.map(read).to_vec();
        let key = hearth_pki::RecoveryKey::from_file(&read("state-1/recovery.key")).unwrap();
        samples.push(key.decrypt(&read("state-1/boot/recovery.age")).unwrap().to_vec());
        hearth_fuzz::fuzz(&samples, |file| {
            match String::from_utf8_lossy(file).split(' ').nth(1).unwrap_or_default() {
                "clock" => has_valid_body::<SavedTime>(file),
                "directory" => has_valid_body::<Directory>(file),
                "etcd-note" => has_valid_body::<EtcdNote>(file),
                "join-key" => has_valid_body::<JoinKeyFile>(file),
                "private" => has_valid_body::<PrivateFile>(file),
                "recovery" => has_valid_body::<Envelope>(file),
                "recovery-access" => has_valid_body::<RecoveryAccess>(file),
                "update" => has_valid_body::<UpdateFile>(file),
                "vault" => has_valid_body::<VaultFile>(file),
                _ => has_valid_body::<SealedFile>(file),
            }
        });
    }
}
