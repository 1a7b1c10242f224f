//! Flipping one bit of a stopped member's files, where it matters. Most of etcd's bytes are unused or outdated.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use fastrand::Rng;

use crate::database::{Record, live_records};

const DATABASE: &str = "data/etcd/member/snap/db";
const LOG: &str = "data/etcd/member/wal";
const ENVELOPE: &str = "boot/recovery.age";

/// The newest users are those that are about to be revoked.
const NEWEST_USERS: usize = 3;

/// Flips a bit under a state directory. `None` if there is no such file, or nothing in it.
pub type Flip = fn(&Path, &mut Rng) -> Option<Damage>;

pub struct Damage {
    /// Which bit it was.
    pub place: String,
    trace: Trace,
}

/// How to see that the damage is still there, which a member's health need not show.
enum Trace {
    Record {
        database: PathBuf,
        bytes: Vec<u8>,
    },
    File {
        path: PathBuf,
        bytes: Vec<u8>,
    },
    /// The member may keep it, or etcd looks for it at each start, as in its log.
    None,
}

pub fn in_database(state: &Path, random: &mut Rng) -> Option<Damage> {
    let database = state.join(DATABASE);
    let mut file = std::fs::read(&database).ok()?;
    let records = live_records(&file)?;
    // By kind, or nearly every bit would be in the audit log.
    let mut kinds = BTreeMap::<_, Vec<&Record>>::new();
    for record in &records {
        kinds.entry(record.path.split('/').nth(2)).or_default().push(record);
    }
    let record = match kinds.get(&Some("users")).filter(|_| random.u8(..3) == 0) {
        Some(users) => random.choice(users.iter().rev().take(NEWEST_USERS))?,
        None => random.choice(kinds.values()).and_then(|kind| random.choice(kind))?,
    };
    // Transactions compare `mod_revision`, so it is chosen twice as often.
    let twice = record.fields.iter().filter(|(name, _)| *name == "mod_revision");
    let (field, range) = random.choice(record.fields.iter().chain(twice).collect::<Vec<_>>())?;
    let (offset, bit) = flip(&database, range.clone(), random)?;
    file[offset] ^= 1 << bit;
    let place =
        format!("bit {bit} of byte {} of the {field} of {}", offset - range.start, record.path);
    // The key in the tree only orders the changes. Where it still does, every read gives the right answer.
    let trace = match *field {
        "revision" => Trace::None,
        _ => Trace::Record { database, bytes: file[record.bytes.clone()].into() },
    };
    Some(Damage { place, trace })
}

/// One time in four it is in the last record, where etcd may take damage for a write that was cut off.
pub fn in_log(state: &Path, random: &mut Rng) -> Option<Damage> {
    let files = std::fs::read_dir(state.join(LOG)).ok()?.flatten().map(|entry| entry.path());
    let path = files.filter(|path| path.extension().is_some_and(|end| end == "wal")).max()?;
    let records = log_records(&path)?;
    let last = records.len().checked_sub(1)?;
    let index = if random.u8(..4) == 0 { last } else { random.usize(..=last) };
    let (offset, bit) = flip(&path, records[index].clone(), random)?;
    let byte = offset - records[index].start;
    let place = format!("bit {bit} of byte {byte} of record {} of {}", index + 1, records.len());
    Some(Damage { place, trace: Trace::None })
}

pub fn in_envelope(state: &Path, random: &mut Rng) -> Option<Damage> {
    let path = state.join(ENVELOPE);
    let mut bytes = std::fs::read(&path).ok()?;
    let (offset, bit) = flip(&path, 0..bytes.len(), random)?;
    bytes[offset] ^= 1 << bit;
    Some(Damage {
        place: format!("bit {bit} of byte {offset}"),
        trace: Trace::File { path, bytes },
    })
}

impl Damage {
    /// Whether the member still has it. One whose file cannot be read is taken to.
    pub fn remains(&self) -> bool {
        match &self.trace {
            Trace::Record { database, bytes } => {
                let file = std::fs::read(database).unwrap_or_default();
                let is_it = |record: &Record| file[record.bytes.clone()] == bytes[..];
                live_records(&file).is_none_or(|records| records.iter().any(is_it))
            }
            Trace::File { path, bytes } => !std::fs::read(path).is_ok_and(|now| now != *bytes),
            Trace::None => false,
        }
    }
}

/// Each record follows 8 bytes: 56 bits of its length, and then 3 of its padding's. Zeros follow the last.
fn log_records(path: &Path) -> Option<Vec<Range<usize>>> {
    let (mut log, mut records) = (BufReader::new(File::open(path).ok()?), Vec::new());
    let (mut header, mut start) = ([0; 8], 0);
    while log.read_exact(&mut header).is_ok() && header != [0; 8] {
        let length = usize::try_from(u64::from_le_bytes(header) << 8 >> 8).ok()?;
        let padded = length + usize::from(header[7] & 7);
        log.seek_relative(padded.try_into().ok()?).ok()?;
        records.push(start..start + header.len() + length);
        start += header.len() + padded;
    }
    Some(records)
}

/// Returns the byte's offset, and the bit. It is synced, so that no power cut undoes it.
fn flip(path: &Path, within: Range<usize>, random: &mut Rng) -> Option<(usize, u8)> {
    let (offset, bit, mut byte) = (random.choice(within)?, random.u8(..8), [0]);
    let file = File::options().read(true).write(true).open(path).ok()?;
    file.read_exact_at(&mut byte, offset as u64).ok()?;
    file.write_all_at(&[byte[0] ^ 1 << bit], offset as u64).ok()?;
    file.sync_all().ok()?;
    Some((offset, bit))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use hearth_launcher::{Service, Stop, shell};

    use super::*;

    /// Has a real etcd write four revisions of each of three paths, and delete one of those.
    fn stopped_member() -> tempfile::TempDir {
        let dir = tempfile::tempdir().unwrap();
        let mut etcd = Command::new(std::env::var_os("HEARTH_ETCD").unwrap_or("etcd".into()));
        etcd.current_dir(&dir)
            .args(["--data-dir=data/etcd", "--initial-cluster=default=unix://peer:0"]);
        etcd.args([
            "--listen-client-urls=unix://client:0",
            "--advertise-client-urls=unix://client:0",
        ]);
        etcd.args([
            "--listen-peer-urls=unix://peer:0",
            "--initial-advertise-peer-urls=unix://peer:0",
        ]);
        let service = Service::new(dir.path(), "etcd");
        drop(service.start(etcd).unwrap());
        let script = r#"cd "$1"
            ctl() { ETCDCTL_API=3 etcdctl --endpoints unix://client:0 --dial-timeout 90s --command-timeout 90s "$@"; }
            for path in users/a nodes/b nodes/gone; do
                for round in 1 2 3 4; do ctl put "/hearth/$path" "$(printf %0900d $round)"; done
            done
            ctl del /hearth/nodes/gone"#;
        let written = shell(script, &[dir.path().as_os_str()]);
        service.stop(Stop::Gently).unwrap();
        written.unwrap();
        dir
    }

    #[test]
    fn each_flip_changes_one_bit_that_etcd_uses() {
        let dir = stopped_member();
        let (state, database) = (dir.path(), dir.path().join(DATABASE));
        let whole = std::fs::read(&database).unwrap();
        let records = live_records(&whole).unwrap();
        let paths: Vec<_> = records.iter().map(|record| record.path.as_str()).collect();
        assert_eq!(paths, ["/hearth/users/a", "/hearth/nodes/b"]);
        let field =
            |name| records[1].fields.iter().find(|field| field.0 == name).unwrap().1.clone();
        let numbers =
            ["create_revision", "mod_revision", "version"].map(|name| &whole[field(name)]);
        assert_eq!(numbers, [[6], [9], [4]]);
        assert_eq!(whole[field("value")], *format!("{:0900}", 4).as_bytes());

        let mut random = Rng::with_seed(1);
        for _ in 0..20 {
            let damage = in_database(state, &mut random).unwrap();
            let damaged = std::fs::read(&database).unwrap();
            let changed: Vec<_> =
                (0..whole.len()).filter(|at| whole[*at] != damaged[*at]).collect();
            let [at] = changed[..] else { panic!("{changed:?}") };
            assert_eq!((whole[at] ^ damaged[at]).count_ones(), 1);
            assert!(records.iter().any(|record| record.bytes.contains(&at)), "{}", damage.place);
            let is_in_key = damage.place.contains("of the revision of");
            assert_eq!(damage.remains(), !is_in_key, "{}", damage.place);
            std::fs::write(&database, &whole).unwrap();
            assert!(!damage.remains(), "{}", damage.place);
        }

        let log = state.join(LOG).join("0000000000000000-0000000000000000.wal");
        let records = log_records(&log).unwrap();
        assert_eq!(records.iter().filter(|record| record.len() > 900).count(), 12);
        assert!(
            in_log(state, &mut random).unwrap().place.ends_with(&format!("of {}", records.len()))
        );
    }
}
