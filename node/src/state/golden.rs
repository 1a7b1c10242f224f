//! `golden/state-1` is a first node's state as version 1 wrote it. Its files never change: a later
//! version gets a folder of its own.

use std::path::{Path, PathBuf};

use hearth_pki::RecoveryKey;
use serde_json::Value;

use super::frame::{self, Format};
use super::storage::VaultFile;
use super::*;

fn golden(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("golden/state-1").join(file)
}

/// Reads a file's contents, and checks that all of them would be written again, in the same frame.
fn pinned<T: Format>(contents: &[u8]) -> T {
    let value = frame::decode(Path::new(T::KIND), contents).unwrap();
    let parts = |file: &[u8]| {
        let (line, json) = str::from_utf8(file).unwrap().split_once('\n').unwrap();
        (line.rsplit_once(' ').unwrap().0.to_owned(), serde_json::from_str(json).unwrap())
    };
    let (old, new) = (parts(contents), parts(&frame::encode(&value)));
    assert_eq!(old.0, new.0);
    assert_kept(&old.1, &new.1);
    value
}

/// Objects may gain fields.
fn assert_kept(old: &Value, new: &Value) {
    match old {
        Value::Object(fields) => {
            fields.iter().for_each(|(name, field)| assert_kept(field, &new[name]))
        }
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(index, item)| assert_kept(item, &new[index]))
        }
        _ => assert_eq!(old, new),
    }
}

fn read(file: &str) -> Vec<u8> {
    std::fs::read(golden(file)).unwrap()
}

#[test]
fn every_file_is_read_and_written_as_it_was() {
    for file in ["boot/sealed", "intent-bootstrap", "intent-register"] {
        pinned::<SealedFile>(&read(file));
    }
    assert_eq!(pinned::<Directory>(&read("boot/directory")).epoch, 1);
    pinned::<VaultFile>(&read("data/vault"));
    pinned::<SavedTime>(&read("boot/clock"));
}

#[test]
fn what_a_node_knows_of_stale_and_damaged_data_is_read_as_it_was() {
    let directory: Directory = pinned(&read("../state-1-integrity/directory"));
    assert_eq!(directory.roster.generation, 9);
    let note: EtcdNote = pinned(&read("../state-1-integrity/etcd-note"));
    assert_eq!(note.fault, Some(StoreFault::Diverged));
}

#[test]
fn an_images_recovery_access_is_read_as_it_was() {
    let access: RecoveryAccess = pinned(&read("../recovery-access-1/recovery-access"));
    let key = RecoveryKey::from_file(&read("recovery.key")).unwrap();
    assert!(access.is_restoring && access.recovery_key == key.public());
}

#[tokio::test]
async fn a_join_key_that_was_made_ahead_is_the_same_key() {
    pinned::<JoinKeyFile>(&read("join-key-sealed"));
    let dir = tempfile::tempdir().unwrap();
    std::fs::create_dir(dir.path().join("boot")).unwrap();
    std::fs::copy(golden("join-key-plain"), dir.path().join("boot/join-key")).unwrap();
    let key =
        JoinKeyFile::open(&Layout::new(dir.path()), &crate::tpm::TpmSource::none()).await.unwrap();
    assert_eq!(
        key.unwrap().public().to_string(),
        "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIGR3qcK3Jc6vMJ9ahOpXOdzZdUyAmDclGarWUm9/Sjg5"
    );
}

#[tokio::test]
async fn the_envelope_opens_the_vault() {
    let recovery_key = RecoveryKey::from_file(&read("recovery.key")).unwrap();
    let envelope: Envelope = pinned(&recovery_key.decrypt(&read("boot/recovery.age")).unwrap());
    let dir = tempfile::tempdir().unwrap();
    let disk = Disk::open(&Options::new(dir.path())).unwrap();
    std::fs::create_dir(disk.layout().data()).unwrap();
    std::fs::write(disk.layout().vault(), read("data/vault")).unwrap();

    let (sealed, key) =
        (Sealed::plain(envelope.configuration), envelope.cluster_unlock_key.unwrap());
    let vault = Storage::open(&Seal::new(&disk, sealed.clone()), &key, None).await.unwrap().vault();
    let claims = sealed.configuration.identity.ca_bundle.verify_client(&vault.certificate.unwrap());
    assert_eq!(claims.unwrap().key, vault.node_key.public());
    assert!(vault.store.unwrap().created);
}

/// `volume` is the start of a data device, up to the end of its key slot.
#[tokio::test]
async fn the_envelope_opens_the_volume() {
    let recovery_key = RecoveryKey::from_file(&read("recovery.key")).unwrap();
    let envelope: Envelope = pinned(&recovery_key.decrypt(&read("boot/recovery.age")).unwrap());
    let (dir, mut bytes) = (tempfile::tempdir().unwrap(), read("volume"));
    bytes.resize(32 << 20, 0);
    let device = dir.path().join("device");
    std::fs::write(&device, bytes).unwrap();

    let mut options = Options::new(dir.path());
    options.data_device = Some(device.clone());
    let storage = hearth_model::StorageMode::Encrypted;
    let configuration = Configuration { storage, ..envelope.configuration };
    Storage::check(&Disk::open(&options).unwrap(), &configuration).await.unwrap();
    let key = storage::volume_key(&configuration, &envelope.cluster_unlock_key.unwrap()).unwrap();
    let open =
        crate::state::tools::CRYPTSETUP.with(["open", "--test-passphrase", "--disable-locks"]);
    open.with([device]).with_key(&key).run().await.unwrap();
}

#[test]
fn no_truncation_and_no_changed_byte_goes_unnoticed() {
    let good = read("boot/directory");
    let decode = |contents: &[u8]| frame::decode::<Directory>(Path::new("directory"), contents);
    for index in 0..good.len() {
        let mut flipped = good.clone();
        flipped[index] ^= 1;
        assert!(decode(&good[..index]).is_err() && decode(&flipped).is_err(), "{index}");
    }
}

#[test]
fn what_an_update_leaves_is_read_as_it_was() {
    let file: UpdateFile = pinned(&read("../state-1-updates/update"));
    assert!(file.trial.is_some() && file.failed.is_some());
    pinned::<SealedFile>(&read("../state-1-updates/sealed"));

    let dir = tempfile::tempdir().unwrap();
    let mut copy = std::process::Command::new("cp");
    assert!(
        copy.arg("-a")
            .args([&golden("../state-1-updates/programs"), dir.path()])
            .status()
            .unwrap()
            .success()
    );
    let installed = dir.path().join("hearthd");
    std::fs::write(&installed, "installed").unwrap();
    let (programs, text) =
        (Programs::new(dir.path(), &installed), |path| std::fs::read_to_string(path).unwrap());
    let DueProgram::Trial(trial, limit) = programs.take_due().unwrap() else {
        panic!("no trial is due")
    };
    assert!(text(trial).ends_with("hearthd 3\n") && limit.as_secs() == 1005);
    assert_eq!(programs.discard().unwrap().unwrap().log, ["its last line"]);
    let DueProgram::Committed(committed) = programs.take_due().unwrap() else {
        panic!("none is committed")
    };
    assert!(text(committed.clone()).ends_with("hearthd 2\n"));
    std::fs::write(committed, "damaged").unwrap();
    assert!(programs.take_due().unwrap_err().to_string().contains("is damaged"));
}

/// The golden files are encrypted with a key of ones.
pub(crate) fn assert_private_file_is_kept<T: Private>() {
    let (path, key) = (golden("../state-1-offline").join(T::KIND), [1; 32].into());
    let value: T = private::read(&Layout::new(Path::new("")), &path, &key).unwrap().unwrap();
    let file: Value =
        serde_json::to_value(pinned::<private::PrivateFile>(&std::fs::read(path).unwrap()))
            .unwrap();
    let ciphertext: hearth_pki::Bytes = serde_json::from_value(file["ciphertext"].clone()).unwrap();
    let json = key.decrypt(&ciphertext.0, T::KIND.as_bytes()).unwrap();
    assert_kept(&serde_json::from_slice(&json).unwrap(), &serde_json::to_value(value).unwrap());
}

#[test]
fn an_offline_grant_is_read_as_it_was() {
    assert_private_file_is_kept::<OfflineFile>();
}
