//! Doing harm to a stopped machine's disk.

use std::path::{Path, PathBuf};
use std::process::Command;

use hearth_launcher::Stop;
use prost::Message;

use super::{Host, eventually, files_under, processes_in, run};

/// A copy of a part of a state directory.
pub struct Snapshot {
    of: PathBuf,
    copy: tempfile::TempDir,
}

/// Where in a record a bit is flipped.
#[derive(Clone, Copy)]
pub enum Part {
    ModRevision,
    Value,
    Path,
}

/// A value in etcd's database, up to the record itself.
#[derive(Message)]
struct Head {
    #[prost(bytes, tag = "1")]
    key: Vec<u8>,
    #[prost(int64, tag = "2")]
    create_revision: i64,
}

impl Host {
    /// Stops the daemon in good order, so that etcd's database has all that its log has.
    pub fn shut_down(&self) {
        self.daemon().stop(Stop::Gently).unwrap();
        eventually(|| processes_in(&self.state_dir()), Vec::is_empty);
    }

    /// As [`Self::snapshot`], of a running machine, which is shut down for it and then started.
    pub fn snapshot_between_runs(&self, path: &str) -> Snapshot {
        self.shut_down();
        let snapshot = self.snapshot(path);
        self.start();
        snapshot
    }

    /// Of a stopped machine. An empty path is the whole state directory.
    pub fn snapshot(&self, path: &str) -> Snapshot {
        let (of, copy) = (self.file(path), tempfile::tempdir().unwrap());
        copy_contents(&of, copy.path());
        Snapshot { of, copy }
    }

    /// Flips one bit in every version of the record whose path starts so. Returns its whole path.
    #[track_caller]
    pub fn flip_bit(&self, start: &str, part: Part) -> String {
        use std::os::unix::fs::FileExt;

        let file = self.file("data/etcd/member/snap/db");
        let (database, mut found) = (std::fs::read(&file).unwrap(), None);
        // In place, since a running etcd has the file mapped.
        let file = std::fs::File::options().write(true).open(file).unwrap();
        for at in memchr::memmem::find_iter(&database, start) {
            let (length, mut head) = (usize::from(database[at - 1]), Head::default());
            let Some(rest) = database.get(at + length..).filter(|_| database[at - 2] == 0x0a)
            else {
                continue;
            };
            head.key = database[at..at + length].into();
            head.create_revision = prost::encoding::decode_varint(&mut &rest[1..]).unwrap() as i64;
            // A deletion has only the key.
            if rest[0] != 0x10 || *found.get_or_insert(head.key.clone()) != head.key {
                continue;
            }
            let mod_revision = at - 2 + head.encoded_len() + 1;
            let offset = match part {
                Part::ModRevision => mod_revision,
                Part::Value => mod_revision + 40,
                Part::Path => at + 1,
            };
            let bit = if matches!(part, Part::Path) { 0x80 } else { 1 };
            file.write_all_at(&[database[offset] ^ bit], offset as u64).unwrap();
        }
        String::from_utf8(found.expect("there is no such record")).unwrap()
    }

    /// Whether it has moved etcd's data aside.
    pub fn has_data_aside(&self) -> bool {
        self.file("data/etcd.damaged/member/wal").exists()
    }

    /// The backups that it has saved before giving its data up.
    pub fn superseded_backups(&self) -> Vec<PathBuf> {
        let mut files = files_under(&self.file("backups"));
        files.retain(|file| file.to_string_lossy().ends_with(".superseded.age"));
        files
    }
}

impl Snapshot {
    pub fn put_back(&self) {
        std::fs::remove_dir_all(&self.of).unwrap();
        copy_contents(self.copy.path(), &self.of);
    }
}

fn copy_contents(from: &Path, to: &Path) {
    run(Command::new("cp").args(["-aT", "--sparse=always"]).args([from, to])).succeeds();
}
